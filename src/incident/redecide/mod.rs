//! Deciding recorded calls again. Nothing is sent, looked up or charged.

mod again;
mod requests;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_json::Value;
use smol_str::SmolStr;
use tokio::sync::mpsc;

pub use again::Again;
pub use requests::{Recorded, Selection};

use super::records::by_policy;
use super::{Error, Scene};
use crate::call::{Decision, Name, Verdict};
use crate::clock::Time;
use crate::config::Bundle;
use crate::policy::{PolicySet, Written};
use crate::source::Problem;

const MAX_LISTED: usize = 10_000;
const EXAMPLES: usize = 3;

/// The policies to decide by, in place of those of each record's time.
#[derive(Debug, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Candidate {
    /// One that is kept, or `current`.
    Version(String),
    /// They are compiled with today's config, unless they bring one.
    Written {
        #[serde(flatten)]
        written: Written,
        config: Option<Bundle>,
    },
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Replayed {
    /// The candidate's.
    pub policy_version: Option<Name>,
    pub same: u64,
    pub different: u64,
    /// By why.
    pub undecided: BTreeMap<String, Tally>,
    /// Refused by something other than the policies, such as a limit.
    pub not_by_policy: u64,
    /// The limits, and the rules on replies, handles and the like, that differ from those in force.
    pub not_covered: BTreeSet<Name>,
    /// The largest first.
    pub changes: Vec<Change>,
    /// Of the same ones, those that went on in shadow mode, and that enforcing would stop.
    pub still_blocked: Vec<Change>,
    pub differences: Vec<Difference>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Tally {
    pub count: u64,
    pub first: u64,
}

/// How some calls come out differently.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Turn {
    pub agent_id: Option<SmolStr>,
    pub action: SmolStr,
    pub tool: Option<SmolStr>,
    pub was: Decision,
    pub was_by: Vec<Name>,
    pub now: Decision,
    pub now_by: Vec<Name>,
    pub reason: String,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Change {
    #[serde(flatten)]
    pub turn: Turn,
    pub count: u64,
    pub examples: Vec<u64>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Difference {
    pub seq: u64,
    pub time: Time,
    #[serde(flatten)]
    pub turn: Turn,
}

impl Scene {
    pub async fn redecide(
        &self,
        selection: Selection,
        candidate: Option<Candidate>,
        progress: &mpsc::Sender<Value>,
    ) -> Result<Replayed, Error> {
        let (mut replayed, mut places) = (Replayed::default(), HashMap::new());
        let candidate = match candidate {
            Some(candidate) => Some(self.candidate(candidate).await?),
            None => None,
        };
        if let Some(candidate) = &candidate {
            let current = self.gateway.policies.load_full();
            let (before, after) = (current.beyond_requests(), candidate.beyond_requests());
            let differing =
                before.keys().chain(after.keys()).filter(|id| before.get(*id) != after.get(*id));
            replayed.not_covered = differing.map(|id| (*id).clone()).collect();
            let [before, after] = [&current, candidate].map(|it| &it.sources().limits);
            let limits =
                before.keys().chain(after.keys()).filter(|id| before.get(*id) != after.get(*id));
            replayed.not_covered.extend(limits.map(|id| format!("the limit {id}").into()));
            replayed.policy_version = Some(candidate.version().clone());
        }
        let (mut requests, mut versions) =
            (self.requests(selection, progress).await, HashMap::new());
        while let Some(batch) = requests.next().await? {
            for recorded in &batch {
                let version = &recorded.seen.policy_version;
                if !versions.contains_key(version) {
                    let then = self.policies_of(version).await?;
                    let policies = candidate.clone().map_or_else(|| then.clone(), Ok);
                    versions.insert(version.clone(), policies.map(|it| Again::new(it, then.ok())));
                }
                let Some(again) = versions.get(version) else { continue };
                replayed.add(recorded, again.as_ref().map_err(String::as_str), &mut places);
            }
            // Agents' calls share this thread.
            tokio::task::yield_now().await;
        }
        for groups in [&mut replayed.changes, &mut replayed.still_blocked] {
            groups.sort_by_key(|it| std::cmp::Reverse(it.count));
        }
        Ok(replayed)
    }

    async fn candidate(&self, candidate: Candidate) -> Result<Arc<PolicySet>, Error> {
        let (today, current) = (&self.gateway.config, self.gateway.policies.load_full());
        let bad = |problem: Problem| Error::Bad(problem.brief());
        let (written, config) = match candidate {
            Candidate::Written { written, config } => (written, config),
            Candidate::Version(version) => match &*version.trim().to_ascii_lowercase() {
                "current" if current.written().is_some() => return Ok(current),
                "current" => (Written::read(today).map_err(bad)?, None),
                version => {
                    let kept = self.policies_of(version).await?;
                    return kept.map_err(|why| Error::Absent(why.replacen("its", "that", 1)));
                }
            },
        };
        crate::sync::blocking(|| {
            let config = config.map(|it| it.config()).transpose().map_err(bad)?;
            written.compile(config.as_ref().unwrap_or(today)).map(Arc::new).map_err(|problems| {
                let errors = problems.iter().filter(|it| !it.is_warning()).map(Problem::brief);
                Error::Bad(errors.collect::<Vec<_>>().join("; "))
            })
        })
        .await
    }
}

impl Replayed {
    /// `places` are the indices of the groups.
    fn add(
        &mut self,
        recorded: &Recorded,
        again: Result<&Again, &str>,
        places: &mut HashMap<Turn, usize>,
    ) {
        let Recorded { seen, grounds, .. } = recorded;
        let Some(was) = by_policy(&seen.code, seen.decision.unwrap_or(Decision::Deny)) else {
            if !seen.enforced {
                let turn = Turn::of(
                    recorded,
                    (Decision::Deny, Decision::Deny),
                    Vec::new(),
                    grounds.reason.clone(),
                    places,
                );
                group(&mut self.still_blocked, turn, seen.seq, places);
            }
            return self.not_by_policy += 1;
        };
        let verdict = match again.and_then(|again| again.decide(recorded)) {
            Ok(verdict) => verdict,
            Err(why) => {
                let tally = self.undecided.entry(why.into());
                return tally.or_insert(Tally { count: 0, first: seen.seq }).count += 1;
            }
        };
        let Verdict {
            decision: now, policy_ids: now_by, reason, sanitized, approval_groups, ..
        } = verdict;
        let other = match now {
            _ if now != was => Some(&*reason),
            Decision::Deny => None,
            _ if approval_groups != grounds.approval_groups => Some("other groups must approve"),
            _ => sanitized
                .iter()
                .map(|it| it.0)
                .ne(grounds.sanitized.iter().map(|it| &**it))
                .then_some("other kinds are replaced"),
        };
        let (is_same, reason) = (other.is_none(), other.unwrap_or(&reason).to_owned());
        self.same += u64::from(is_same);
        if is_same && (seen.enforced || now < Decision::ApprovalNeeded) {
            return;
        }
        let turn = Turn::of(recorded, (was, now), now_by, reason, places);
        let groups = if is_same { &mut self.still_blocked } else { &mut self.changes };
        group(groups, turn.clone(), seen.seq, places);
        let difference = Difference { seq: seen.seq, time: seen.time, turn };
        self.differences
            .extend((!is_same && self.differences.len() < MAX_LISTED).then_some(difference));
        self.different += u64::from(!is_same);
    }
}

impl Turn {
    /// Once there are very many `places`, calls are told apart by less.
    fn of(
        Recorded { seen, grounds, .. }: &Recorded,
        (was, now): (Decision, Decision),
        now_by: Vec<Name>,
        reason: String,
        places: &HashMap<Turn, usize>,
    ) -> Self {
        let has_room = places.len() < MAX_LISTED;
        let tool = match seen.is_tool() {
            true => seen.tool.clone().filter(|_| seen.action.ends_with('*')),
            false => seen.resource.split('"').nth(1).map(SmolStr::from),
        };
        let (agent_id, action, was_by) =
            (seen.agent_id.clone(), seen.action.clone(), grounds.policy_ids.clone());
        let (tool, reason) = if has_room { (tool, reason) } else { Default::default() };
        Self { agent_id, action, tool, was, was_by, now, now_by, reason }
    }
}

fn group(groups: &mut Vec<Change>, turn: Turn, seq: u64, places: &mut HashMap<Turn, usize>) {
    let place = *places.entry(turn).or_insert_with_key(|turn| {
        groups.push(Change { turn: turn.clone(), count: 0, examples: Vec::new() });
        groups.len() - 1
    });
    if let Some(Change { count, examples, .. }) = groups.get_mut(place) {
        examples.extend((examples.len() < EXAMPLES).then_some(seq));
        *count += 1;
    }
}
