//! Recording refusals. Those that keep coming are counted, so that they cannot fill the disk.

use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use super::{Arrival, Gateway, Handled, record};
use crate::call::{Code, Decision, Name, Refusal};
use crate::clock::Time;
use crate::evidence::Traces;
use crate::recent::Recent;
use crate::sync::lock;
use crate::trace::{DecisionRecord, HandleCounts, Receipt, SummaryRecord};

/// How many get a record at once, and how often one does after that: of the very same refusal,
const SAME: (u32, Duration) = (20, Duration::from_secs(60));
/// and of one agent's refusals of one action on the same grounds, whatever their content.
const ALIKE: (u32, Duration) = (1000, Duration::from_secs(1));
/// The first summary of a run comes soon, and each takes twice as long as the last.
const SUMMARY_AFTER: [Duration; 2] = [Duration::from_secs(1), Duration::from_secs(60)];

/// Agent, action, code and policies. There are only as many as the config allows.
type Grounds = (Option<Name>, Name, Code, Vec<Name>);
type Alike = HashMap<Grounds, (Run, Option<Tally>)>;

#[derive(Debug)]
pub struct Refusals {
    hasher: RandomState,
    runs: Mutex<(Recent<u64, Run>, Alike)>,
}

#[derive(Debug)]
struct Run {
    /// When the allowance will be whole again.
    whole_at: Instant,
    /// The id of its newest record.
    record: Option<String>,
}

#[derive(Debug)]
struct Tally {
    summary: SummaryRecord,
    due: Instant,
    interval: Duration,
}

impl Default for Refusals {
    fn default() -> Self {
        Self { hasher: RandomState::new(), runs: Mutex::new((Recent::new(4096), HashMap::new())) }
    }
}

impl Run {
    fn new(now: Instant) -> Self {
        Self { whole_at: now, record: None }
    }

    /// Uses up some of the allowance. Once there is none, gives the record that stands for the run.
    fn spent(&mut self, (burst, every): (u32, Duration), now: Instant) -> Option<String> {
        let whole_at = self.whole_at.max(now) + every;
        if whole_at <= now + every * burst {
            self.whole_at = whole_at;
            return None;
        }
        self.record.clone()
    }
}

impl Refusals {
    fn keys(&self, record: &DecisionRecord) -> (u64, Grounds) {
        let DecisionRecord {
            agent_id,
            action,
            verdict,
            content_hash,
            session,
            user,
            memory_key,
            ..
        } = record;
        let grounds = (agent_id.clone(), action.clone(), verdict.code, verdict.policy_ids.clone());
        // The reason of a call that was read may hold a wait that changes.
        let what = content_hash.as_ref().unwrap_or(&verdict.reason);
        (self.hasher.hash_one((&grounds, what, &record.tool, session, user, memory_key)), grounds)
    }

    /// Counts a refusal that is to get no record, and gives the id of one like it.
    fn tally(&self, record: &DecisionRecord) -> Option<String> {
        let ((key, grounds), now) = (self.keys(record), Instant::now());
        let (same, alike) = &mut *lock(&self.runs);
        let (run, tally) = alike.entry(grounds).or_insert_with(|| (Run::new(now), None));
        let mut own = same.remove(&key).unwrap_or_else(|| Run::new(now));
        let like = own.spent(SAME, now).or_else(|| run.spent(ALIKE, now));
        same.insert(key, own);
        let (like, verdict, [interval, _]) = (like?, &record.verdict, SUMMARY_AFTER);
        let (since, count, due, interval) = match tally.take() {
            Some(Tally { summary, due, interval }) if summary.count > 0 => {
                (summary.since, summary.count, due, interval)
            }
            Some(Tally { due, interval, .. }) => (record.time, 0, due, interval),
            None => (record.time, 0, now + interval, interval),
        };
        let summary = SummaryRecord {
            time: record.time,
            since,
            count: count + 1,
            agent_id: record.agent_id.clone(),
            action: record.action.clone(),
            decision: verdict.decision,
            code: verdict.code,
            reason: verdict.reason.clone(),
            policy_ids: verdict.policy_ids.clone(),
            like: like.clone(),
        };
        *tally = Some(Tally { summary, due, interval });
        Some(like)
    }

    fn recorded(&self, record: &DecisionRecord, id: &str) {
        let ((key, grounds), (same, alike)) = (self.keys(record), &mut *lock(&self.runs));
        if let Some(run) = same.remove(&key) {
            same.insert(key, Run { record: Some(id.to_owned()), ..run });
        }
        alike.entry(grounds).and_modify(|(run, _)| run.record = Some(id.to_owned()));
    }

    fn due(&self, all: bool) -> Vec<SummaryRecord> {
        let (now, mut due) = (Instant::now(), Vec::new());
        for (_, slot) in lock(&self.runs).1.values_mut() {
            let Some(tally) = slot.take_if(|tally| all || tally.due <= now) else { continue };
            if tally.summary.count > 0 {
                let (summary, interval) =
                    (tally.summary, (tally.interval * 2).min(SUMMARY_AFTER[1]));
                due.push(summary.clone());
                *slot = Some(Tally {
                    summary: SummaryRecord { count: 0, ..summary },
                    due: now + interval,
                    interval,
                });
            }
        }
        due
    }
}

impl Gateway {
    /// Records and refuses a request that has no caller or names no target.
    pub async fn turn_away<R>(
        &self,
        arrival: Arrival,
        agent: Option<Name>,
        refusal: Refusal,
    ) -> Handled<R> {
        let record = record::describe_stray(
            agent,
            &refusal,
            &self.policies.load(),
            arrival.link,
            Time::now(),
        );
        self.refuse(arrival, (record, Traces::default()), refusal).await
    }

    /// Records the counts that are due, or all of them.
    pub fn summarise_refusals(&self, all: bool) {
        self.refusals.due(all).iter().for_each(|summary| self.trace.summary(summary));
    }

    pub(super) async fn refuse<R>(
        &self,
        arrival: Arrival,
        record: (DecisionRecord, Traces),
        refusal: Refusal,
    ) -> Handled<R> {
        let decision = record.0.verdict.decision;
        match self.record_refusal(arrival, record).await {
            Ok(id) => Handled::refused(decision, Some(id), refusal),
            Err(failure) => Handled::refused(Decision::Deny, None, failure),
        }
    }

    /// Gives the id of its record, or of one that stands for it.
    pub(super) async fn record_refusal(
        &self,
        arrival: Arrival,
        (record, traces): (DecisionRecord, Traces),
    ) -> Result<String, Refusal> {
        if let Some(like) = self.refusals.tally(&record) {
            self.count(&record, None);
            self.telemetry.metrics.refusals_summarised.inc();
            return Ok(like);
        }
        let (receipt, record) = self.commit_refusal(arrival, (record, traces)).await?;
        self.refusals.recorded(&record, receipt.id());
        Ok(receipt.id().to_owned())
    }

    pub(super) async fn commit_refusal(
        &self,
        arrival: Arrival,
        (record, traces): (DecisionRecord, Traces),
    ) -> Result<(Receipt, Arc<DecisionRecord>), Refusal> {
        // It takes nothing, and nothing of it is passed on.
        let (limits, claims, approvers, sanitized_hash, callee_session) = Default::default();
        let handles = HandleCounts::default();
        let record = Arc::new(DecisionRecord {
            limits,
            claims,
            approvers,
            sanitized_hash,
            callee_session,
            handles,
            ..record
        });
        let receipt = self.trace.commit(&record).await?;
        self.evidence.keep(traces, &receipt);
        let latency = arrival.instant.elapsed();
        self.count(&record, Some(latency));
        self.export(arrival, &record, Some(receipt.id()), latency, None);
        Ok((receipt, record))
    }
}
