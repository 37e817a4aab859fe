//! An incident's report. It holds no content.
//!
//! Its digests go into the trace, and it carries the proof of that record and of those that it
//! rests on. So with only the public key, all of it can be shown to be what the gateway wrote.

mod graph;
mod page;

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use serde_json::{Value, json};
use smol_str::SmolStr;

use super::job::Run;
use super::revert::{Change, Plan, Settled, Totals};
use super::scope::{Fate, Scope};
use super::summary::{self, Effect, Summary, counted};
use super::{Error, Scene};
use crate::call::Name;
use crate::clock::Time;
use crate::segment::sha256;
use crate::session::Containment;
use crate::trace::{Approver, Handover, Held, LOG, Proof, Receipt, Verifier, signers};

const FORMAT: &str = "aegis-report 1";
/// Of each list.
const MAX_LISTED: usize = 200;
const BARS: usize = 60;
const DATA: [&str; 2] = ["<script type=\"application/json\" id=\"aegis-report\">", "</script>\n"];

#[derive(Serialize)]
struct Body<'a> {
    made: Time,
    #[serde(flatten)]
    summary: Summary<'a>,
    timeline: Vec<Moment>,
    activity: Activity,
    agents: BTreeMap<&'a str, Agent>,
    /// How many of its writes and calls each decided.
    policy_versions: BTreeMap<&'a str, u64>,
    approved_calls: usize,
    approvals: Vec<Approved<'a>>,
    is_contained: bool,
    /// What a rollback would do now. An item is `unchanged` once it is undone.
    items: Totals,
    /// The items that a rollback has to leave.
    left: Vec<&'a Settled>,
    needs_a_person: Vec<String>,
}

#[derive(Serialize)]
struct Moment {
    time: Time,
    seq: u64,
    what: String,
}

/// How many calls were sent in each of some equal periods.
#[derive(Default, Serialize)]
struct Activity {
    from: Time,
    to: Time,
    calls: Vec<u64>,
}

#[derive(Default, Serialize)]
struct Agent {
    sessions: u64,
    writes: u64,
    calls: u64,
    stopped: u64,
}

#[derive(Serialize)]
struct Approved<'a> {
    seq: u64,
    action: &'a SmolStr,
    approvers: &'a [Approver],
}

/// A report that is yet to be recorded and proved.
pub struct Report {
    body: Box<RawValue>,
    page: String,
    cited: BTreeSet<u64>,
    /// A few figures, for a message.
    pub headline: Value,
    pub lines: Vec<String>,
}

#[derive(Serialize, Deserialize)]
struct Sealed<'a> {
    format: String,
    #[serde(borrow)]
    report: &'a RawValue,
    key: Verifier,
    handovers: Vec<Handover>,
    /// The last is that of the record with the digests.
    proofs: Vec<Proved>,
}

#[derive(Serialize, Deserialize)]
struct Proved {
    record: String,
    proof: String,
}

impl Scene {
    pub async fn report(&self, scope: &Scope, receipt: &Receipt) -> Result<Report, Error> {
        let plan = Box::pin(self.undo(scope, &Run::preview(receipt))).await?;
        let body = Body::of(scope, &plan, self.gateway.containments.get(scope.root.seq).as_deref());
        let approvals = body.approvals.iter().flat_map(|it| {
            it.approvers.iter().filter_map(|by| crate::trace::number_in(&by.record)).chain([it.seq])
        });
        let cited = body.timeline.iter().map(|it| it.seq).chain(approvals).collect();
        let (totals, items) = (&body.summary.totals, &body.items);
        let headline = json!({
            "incident": scope.root.record, "agents": totals.agents, "sessions": totals.sessions, "writes": totals.writes, "calls": totals.calls,
            "items_undone": items.unchanged, "items_to_undo": items.restored + items.deleted, "items_left": items.conflicts + items.failed,
        });
        let lines =
            [format!("Record {}: {}", scope.root.record, scope.root.name()), body.in_short()]
                .into_iter()
                .chain(body.needs_a_person.iter().take(10).cloned())
                .collect();
        let json = serde_json::to_string(&body)
            .and_then(|json| RawValue::from_string(json.replace('<', "\\u003c")));
        Ok(Report {
            body: json.map_err(|it| Error::Failed(it.to_string()))?,
            page: page::render(&body),
            cited,
            headline,
            lines,
        })
    }

    /// `receipt` is that of the record with the report's digests. Gives it as JSON, and as HTML.
    pub async fn seal(
        &self,
        report: &Report,
        receipt: &Receipt,
    ) -> Result<(String, String), Error> {
        let (own, key) = (receipt.number(), self.gateway.trace.verifier().clone());
        let cited: BTreeSet<_> = report.cited.iter().copied().chain([own]).collect();
        let proved = self.with_logs(move |logs, gateway| {
            let (mut proofs, mut handovers) = (Vec::new(), Vec::new());
            // The node's own log comes last, and so does the record with the digests.
            for Held { stored, base, .. } in logs.all().iter().rev() {
                let records =
                    stored.fetch(&cited.range(*base..base + LOG).map(|it| it - base).collect())?;
                if records.is_empty() {
                    continue;
                }
                let verifier = gateway.trace.verifier().for_log(base / LOG);
                let each =
                    Proof::inclusions(stored, &verifier, &Vec::from_iter(records.keys().copied()))?;
                proofs.extend(records.values().zip(each).map(|(record, proof)| Proved {
                    record: String::from_utf8_lossy(record).into(),
                    proof: proof.to_string(),
                }));
                handovers = stored.handovers().to_vec();
            }
            Ok((proofs, handovers))
        });
        let (proofs, handovers) = proved.await?;
        let json = serde_json::to_string(&Sealed {
            format: FORMAT.into(),
            report: &report.body,
            key,
            handovers,
            proofs,
        });
        let json = json.map_err(|it| Error::Failed(it.to_string()))?.replace('<', "\\u003c");
        Ok((format!("{json}\n"), [&report.page, DATA[0], &json, DATA[1]].concat()))
    }
}

impl Report {
    pub fn digests(&self) -> Value {
        json!({ "report_sha256": digest(self.body.get()), "page_sha256": digest(&self.page) })
    }
}

/// Checks a report in either form, and gives how many records it proves. One of `trusted` must have
/// signed the trace by the time that it was written.
pub fn verify(text: &str, trusted: &[Verifier]) -> Result<usize, String> {
    let text = text.replace("\r\n", "\n");
    let (page, json) = match text.split_once(DATA[0]) {
        Some((page, rest)) => (
            Some(page),
            rest.trim_end().strip_suffix(DATA[1].trim_end()).ok_or("something follows its data")?,
        ),
        None => (None, &*text),
    };
    let sealed = serde_json::from_str::<Sealed<'_>>(json)
        .ok()
        .filter(|it| it.format == FORMAT && !json.contains('<'));
    let sealed =
        sealed.ok_or("it is not a report, or it is damaged, or a later version wrote it")?;
    let signer = trusted
        .iter()
        .flat_map(|key| [Some(key.clone()), key.for_origin(&sealed.key.origin)])
        .find_map(|key| {
            signers(&sealed.handovers, &key?).ok()?.pop().filter(|it| *it == sealed.key)
        });
    let signer = signer.ok_or("it was signed by another key; after a key's rotation or a restore, check it with the key of its time, or on the node without --key")?;
    for Proved { record, proof } in &sealed.proofs {
        let proof = Proof::parse(proof).ok_or("a proof is damaged")?;
        let beside = signer.for_origin(proof.origin());
        (proof.check_record(beside.as_ref().unwrap_or(&signer), record.as_bytes()))
            .map_err(|fault| fault.to_string())?;
    }
    let own: Value = sealed
        .proofs
        .last()
        .and_then(|it| serde_json::from_str(&it.record).ok())
        .unwrap_or_default();
    let says = |name: &str, value: &str| own.get(name).is_some_and(|it| it == value);
    match says("action", "incident.report") && says("report_sha256", &digest(sealed.report.get())) && page.is_none_or(|it| says("page_sha256", &digest(it))) {
        true => Ok(sealed.proofs.len()),
        false => Err("its text is not the one that the trace has the digest of; it must be kept exactly as it was written".into()),
    }
}

fn digest(text: &str) -> String {
    hex::encode(sha256(&[text.as_bytes()]))
}

impl<'a> Body<'a> {
    fn of(scope: &'a Scope, plan: &'a Plan, containment: Option<&Containment>) -> Self {
        let (summary, mut agents, mut policy_versions) =
            (scope.summary(), BTreeMap::<_, Agent>::new(), BTreeMap::new());
        scope.sessions.iter().for_each(|it| agents.entry(&*it.agent_id).or_default().sessions += 1);
        let mut lasting = Vec::new();
        for step in &scope.steps {
            *policy_versions.entry(&*step.policy_version).or_default() += 1;
            let agent = agents.entry(&*step.agent_id).or_default();
            match (step.fate, step.writes) {
                (Fate::Stopped, _) => agent.stopped += 1,
                (_, true) => agent.writes += 1,
                (_, false) => {
                    agent.calls += 1;
                    summary::tally(&mut lasting, step);
                }
            }
        }
        let approved = scope.steps.iter().filter(|step| !step.approvers.is_empty());
        let left =
            plan.items.iter().filter(|it| matches!(it.change, Change::Conflict | Change::Failed));
        Self {
            made: Time::now(),
            timeline: timeline(scope, &summary),
            activity: activity(scope),
            agents,
            policy_versions,
            approved_calls: approved.clone().count(),
            approvals: approved
                .take(MAX_LISTED)
                .map(|it| Approved { seq: it.seq, action: &it.action, approvers: &it.approvers })
                .collect(),
            is_contained: containment.is_some(),
            items: plan.totals(),
            left: left.take(MAX_LISTED).collect(),
            needs_a_person: chores(scope, &lasting, &plan.totals(), containment),
            summary,
        }
    }

    fn in_short(&self) -> String {
        let totals = &self.summary.totals;
        format!(
            "It reached {} of {}. {} cannot be undone. Of {}, {} undone.",
            counted(totals.sessions as u64, "session"),
            counted(totals.agents as u64, "agent"),
            counted(totals.calls, "call"),
            counted(totals.items as u64, "item"),
            summary::grouped(self.items.unchanged as u64)
                + if self.items.unchanged == 1 { " is" } else { " are" },
        )
    }
}

fn chores(
    scope: &Scope,
    lasting: &[Effect],
    items: &Totals,
    containment: Option<&Containment>,
) -> Vec<String> {
    let (seq, count) = (scope.query.record.trim(), |number: usize| counted(number as u64, "item"));
    let calls =
        lasting.iter().map(|it| format!("Put right what {} did: {}.", it.action, it.counts()));
    let others = [
        (
            items.restored + items.deleted > 0,
            format!(
                "Roll back {}: aegis incident rollback {seq} --apply",
                count(items.restored + items.deleted)
            ),
        ),
        (
            items.conflicts > 0,
            format!("Look at {} that someone else has changed since.", count(items.conflicts)),
        ),
        (items.failed > 0, format!("Mend {} that a rollback cannot restore.", count(items.failed))),
        (
            containment.is_some_and(|it| !it.sessions.is_empty()),
            format!(
                "Reset or end the sessions, and then resume them: aegis incident release {seq} --keep-hidden --apply"
            ),
        ),
        (
            containment.is_none() && !scope.sessions.is_empty(),
            "See that the sessions it reached have ended; they are not suspended.".into(),
        ),
    ];
    let gaps = scope.gaps.iter().cloned();
    calls
        .chain(gaps)
        .chain(others.into_iter().filter(|(is_due, _)| *is_due).map(|(_, text)| text))
        .collect()
}

fn timeline(scope: &Scope, summary: &Summary<'_>) -> Vec<Moment> {
    let moment = |(seq, time), what| Moment { time, seq, what };
    let mut spread: Vec<_> =
        summary.groups.iter().map(|it| moment((it.since, it.time), it.name())).collect();
    for (agent, effect) in
        summary.groups.iter().flat_map(|group| group.effects.iter().map(|it| (&group.agent_id, it)))
    {
        let is_one = effect.first == effect.last;
        spread.push(moment(
            effect.first,
            format!("{agent}: {}{}", if is_one { "" } else { "first " }, effect.name()),
        ));
        spread.extend((!is_one).then(|| {
            moment(effect.last, format!("{agent}: last {} ({})", effect.name(), effect.counts()))
        }));
    }
    // Records of several logs have no order but their times.
    let order = |it: &Moment| ((scope.root.seq >= LOG).then_some(it.time), it.seq);
    spread.sort_by_key(order);
    let operations = scope.operations.iter().rev().take(MAX_LISTED).map(|it| {
        let (by, comment): (&Name, _) =
            (&it.operator, it.comment.as_ref().map(|text| format!(": {text}")));
        moment((it.seq, it.time), format!("{} by {by}{}", it.action, comment.unwrap_or_default()))
    });
    let first = moment((scope.root.seq, scope.root.time), scope.root.name());
    let mut all: Vec<_> =
        [first].into_iter().chain(spread.into_iter().take(MAX_LISTED)).chain(operations).collect();
    all.sort_by_key(order);
    all
}

fn activity(scope: &Scope) -> Activity {
    let times =
        scope.steps.iter().filter(|it| !it.writes && it.fate != Fate::Stopped).map(|it| it.time);
    let Some((from, to)) = times.clone().min().zip(times.clone().max()) else {
        return Activity::default();
    };
    let (mut calls, span) = (vec![0; BARS], to.since(from).as_micros() + 1);
    for time in times {
        calls
            .get_mut((time.since(from).as_micros() * BARS as u128 / span) as usize)
            .into_iter()
            .for_each(|count| *count += 1);
    }
    Activity { from, to, calls }
}
