//! All that may have followed from one record: who read what it wrote, what they did afterwards,
//! and so on.

mod spread;

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};
use smol_str::SmolStr;

use super::records::{self, Seen, short};
use super::{Error, Scene};
use crate::call::{Cost, Label, Name, Provenance};
use crate::clock::Time;
use crate::gateway::Gateway;
use crate::memory::Reference;
use crate::session::Taint;
use crate::trace::{Approver, Logs, number_in};
use spread::Spread;

/// The operators' actions that write versions.
pub(super) const RESTORES: [&str; 3] = ["incident.rollback", "snapshot.restore", "snapshot.replay"];

/// An incident, as an analyst names and bounds it.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Query {
    /// A record, or the reference of one version.
    pub record: String,
    /// Reads before this do not count.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub since: Option<Time>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub until: Option<Time>,
    /// Records that count as harmless.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub exclude: BTreeSet<u64>,
}

/// As JSON it has what its [`super::Summary`] leaves out.
#[derive(Debug, Default, Serialize)]
pub struct Scope {
    #[serde(skip)]
    pub root: Root,
    #[serde(skip)]
    pub query: Query,
    #[serde(skip)]
    pub taint: Taint,
    /// Those of its versions that have a clean writer's content too, or an outsider's.
    #[serde(skip)]
    pub mixed: Taint,
    pub sessions: Vec<Exposure>,
    pub steps: Vec<Step>,
    /// By their keyed hashes.
    pub items: BTreeMap<String, Affected>,
    /// What operators have done about it.
    pub operations: Vec<Operation>,
    #[serde(skip)]
    pub caveats: BTreeSet<String>,
    /// What the hub lacks of the fleet's logs.
    #[serde(skip)]
    pub gaps: Vec<String>,
}

#[derive(Clone, Debug, Default, Serialize)]
pub struct Root {
    pub seq: u64,
    pub record: String,
    pub time: Time,
    pub start: Start,
    pub agent_id: Option<SmolStr>,
    pub action: SmolStr,
    pub resource: SmolStr,
    pub labels: BTreeSet<Label>,
    pub policy_version: String,
    /// The one item that it is about, if it was named so.
    pub item: Option<Reference>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Start {
    /// What the record wrote is poisoned.
    #[default]
    Write,
    /// What its session got in reply is.
    Reply,
    /// An item that was written behind the gateway's back is. The record is its first read.
    Unverified,
    /// A rollback, a restore or a replay is to be undone. Its readers are not in scope.
    Restore,
}

/// A session, from when it may have been influenced until it was reset.
#[derive(Debug, Serialize)]
pub struct Exposure {
    pub session: String,
    pub agent_id: SmolStr,
    pub standing: bool,
    /// The record by which it was reached.
    pub since: u64,
    pub time: Time,
    /// `read`, `reply` or `call`.
    pub by: &'static str,
    /// The index of the session that it came from.
    pub parent: Option<usize>,
    pub generation: usize,
}

/// A write or a call.
#[derive(Debug, Serialize)]
pub struct Step {
    pub seq: u64,
    pub time: Time,
    /// An index. The first write has none, and nor has a call that only its rules tie in.
    pub session: Option<usize>,
    pub agent_id: SmolStr,
    pub action: SmolStr,
    pub resource: SmolStr,
    pub writes: bool,
    pub fate: Fate,
    #[serde(skip)]
    pub cost: Option<Cost>,
    #[serde(skip)]
    pub policy_version: Name,
    #[serde(skip)]
    pub approvers: Vec<Approver>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Fate {
    Done,
    Unknown,
    /// Refused, held, or never sent.
    Stopped,
}

#[derive(Debug, Default, Serialize)]
pub struct Affected {
    /// The store that it is in, if it is in one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub upstream: Option<Name>,
    pub versions: BTreeSet<u64>,
    /// Those of them that may have been only revoked, or never written.
    #[serde(skip)]
    pub ended: BTreeSet<u64>,
}

#[derive(Debug, Serialize)]
pub struct Operation {
    pub seq: u64,
    pub time: Time,
    pub operator: Name,
    pub action: SmolStr,
    pub comment: Option<String>,
}

impl Scope {
    /// Whether a version is all poison, so that nothing is lost with it.
    pub fn condemns(&self, key: &str, provenance: &Provenance) -> bool {
        self.taint.has(key, provenance) && !self.mixed.has(key, provenance)
    }
}

impl Scene {
    /// The record that an incident starts at.
    pub async fn root(&self, query: &Query) -> Result<Root, Error> {
        let query = query.clone();
        self.with_logs(move |logs, gateway| root(logs, &query, gateway).map(|(root, _)| root)).await
    }

    /// It takes in the records before `end`.
    pub async fn scope(&self, query: &Query, end: u64) -> Result<Scope, Error> {
        let query = query.clone();
        let mut scope =
            self.with_logs(move |logs, gateway| follow(logs, query, end, gateway)).await?;
        scope.gaps.extend(self.gaps(scope.root.time));
        if scope
            .steps
            .iter()
            .any(|step| step.writes && step.fate == Fate::Unknown && step.resource.contains('/'))
        {
            self.add_unsettled(&mut scope).await?;
        }
        Ok(scope)
    }

    /// A write to a store that a crash cut short has no outcome to name its items.
    async fn add_unsettled(&self, scope: &mut Scope) -> Result<(), Error> {
        self.each_known(None, &mut |hash, known| {
            for state in known.possible().filter(|it| {
                number_in(&it.provenance.record)
                    .is_some_and(|seq| scope.taint.records.contains(&seq))
            }) {
                let affected = scope.items.entry(hash.to_owned()).or_default();
                affected.upstream = Some(known.upstream().into());
                affected.versions.insert(state.number);
            }
        })
        .await
    }
}

fn follow(logs: &Logs, query: Query, end: u64, gateway: &Gateway) -> Result<Scope, Error> {
    let (root, seen) = root(logs, &query, gateway)?;
    // That a read was withheld is known only from its outcome, when its session has been followed already.
    let mut undelivered = BTreeSet::new();
    loop {
        let mut spread = Spread::new(root.clone(), &seen, query.clone(), gateway, &undelivered);
        records::each(logs, (Some(root.seq), end), |record| spread.take(record))?;
        let (mut scope, more) = spread.finish();
        if more.is_empty() {
            if let Some(first) = logs.pruned_before().filter(|_| root.start == Start::Unverified) {
                scope.caveats.insert(format!(
                    "The trace is pruned before record {first}, so earlier reads are not known."
                ));
            }
            scope.gaps.extend(logs.unread.iter().cloned());
            return Ok(scope);
        }
        undelivered.extend(more);
    }
}

fn root(logs: &Logs, query: &Query, gateway: &Gateway) -> Result<(Root, Seen), Error> {
    if query.since.zip(query.until).is_some_and(|(since, until)| since >= until) {
        return Err(Error::Bad("`since` must be before `until`".into()));
    }
    let is_absent = |seq: &&u64| {
        logs.holding(**seq)
            .is_none_or(|it| logs.all().len() == 1 && **seq - it.base >= gateway.trace.size())
    };
    if let Some(seq) = query.exclude.iter().find(is_absent) {
        return Err(Error::Bad(format!("there is no record {seq} to exclude")));
    }
    let item = query
        .record
        .to_ascii_lowercase()
        .contains("/h1:")
        .then(|| query.record.parse::<Reference>());
    let item = item.transpose().map_err(|cause| Error::Bad(cause.into()))?;
    let mut seen = match &item {
        Some(reference) => first_of(logs, reference)?,
        None => records::named(logs, &query.record)?,
    };
    if let Some(call) = seen.call.or(seen.part_of.filter(|_| item.is_none())) {
        seen = records::numbered(logs, call)?;
    }
    let seq = seen.seq;
    let start = match &*seen.kind {
        _ if item.as_ref().is_some_and(|it| it.version == Some(0)) => Start::Unverified,
        "restore" => Start::Write,
        "operator" if RESTORES.contains(&&*seen.action) && seen.apply && seen.refused.is_none() => {
            Start::Restore
        }
        "decision" if !seen.admitted => {
            return Err(Error::Bad(format!(
                "record {seq} was not let through, so nothing followed from it; `aegis incident origin {seq}` shows what led to it"
            )));
        }
        "decision" if seen.changes_memory() => Start::Write,
        "decision" => Start::Reply,
        kind => {
            return Err(Error::Bad(format!(
                "record {seq} is of the kind `{kind}`; name a write, a call or a rollback"
            )));
        }
    };
    let Seen { time, agent_id, action, resource, labels, policy_version, .. } = seen.clone();
    Ok((
        Root {
            seq,
            record: gateway.trace.id_of(seq),
            time,
            start,
            agent_id,
            action,
            resource,
            labels,
            policy_version,
            item,
        },
        seen,
    ))
}

/// The record that wrote a version, or the first that read an unverified one.
fn first_of(logs: &Logs, reference: &Reference) -> Result<Seen, Error> {
    let number =
        reference.version.ok_or_else(|| Error::Bad("this reference lacks its version".into()))?;
    let (wanted, mut found) = (short(reference.hash.as_bytes()), None::<Seen>);
    records::each(logs, (None, u64::MAX), |record| {
        if record.hashes().any(|hash| hash == wanted) {
            let seen = record.parse()?;
            let named = if number == 0 { &seen.versions_read } else { &seen.versions_written };
            let is_it =
                named.iter().any(|it| it.memory_key == reference.hash && it.version == number);
            // A number is given out again after a write that failed. A revocation names it too.
            if is_it && (found.is_none() || (number > 0 && seen.action == "write")) {
                found = Some(seen);
            }
        }
        Ok(())
    })?;
    found.ok_or_else(|| {
        Error::Absent("no record names that version; it may have been pruned".into())
    })
}
