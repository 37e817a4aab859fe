//! `on_trace_failure = "forward"`: the one way past a trace that cannot be written. What takes it is
//! counted, and recorded as a gap once that can be done.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::Relaxed;

use serde_json::json;

use super::queue::Effect;
use super::{DecisionRecord, Event, Receipt, Trace};
use crate::call::{Decision, Name, Refusal};
use crate::clock::Time;
use crate::sync::lock;

#[derive(Debug)]
pub(super) struct Gap {
    since: Time,
    until: Time,
    /// By agent, action and decision, of which the config allows only so many.
    calls: BTreeMap<(Option<Name>, Name, Decision), u64>,
}

impl Trace {
    /// Like `commit`, for a call in shadow mode or a handle that it opens, which late shipping does not stop.
    /// If the config says so and the trace fails, the receipt is a waiver, which sends a call on and changes no state.
    pub async fn commit_in_shadow(&self, record: &DecisionRecord) -> Result<Receipt, Refusal> {
        if !self.may_be_waived {
            return self.commit_decision(record).await;
        }
        // The opening of a handle is part of a call that is counted already.
        if record.call == Some(Receipt::WAIVED) {
            return Ok(Receipt::waiver(self));
        }
        let effect = if record.admitted { Effect::OpensAnyway } else { Effect::None };
        if self.is_writable()
            && let Ok(receipt) = self.write("decision", record, effect).await
        {
            return Ok(receipt);
        }
        let (mut gap, time) = (lock(&self.gap), record.time);
        let gap = gap.get_or_insert_with(|| {
            tracing::error!("the trace cannot be written; calls in shadow mode go on unrecorded");
            Gap { since: time, until: time, calls: BTreeMap::new() }
        });
        (gap.since, gap.until) = (gap.since.min(time), gap.until.max(time));
        let key = (record.agent_id.clone(), record.action.clone(), record.verdict.decision);
        *gap.calls.entry(key).or_default() += 1;
        self.shared.counters.unrecorded.fetch_add(1, Relaxed);
        Ok(Receipt::waiver(self))
    }

    /// Records the gap, if there is one and it is over or the gateway `is_stopping`.
    pub fn record_gap(&self, is_stopping: bool) {
        let Some(Gap { since, until, calls }) =
            lock(&self.gap).take_if(|_| is_stopping || (self.is_writable() && !self.is_full()))
        else {
            return;
        };
        let count = calls.values().sum();
        tracing::warn!(count, %since, %until, "calls went on unrecorded");
        let calls = calls.into_iter().map(|((agent_id, action, decision), count)| {
            json!({ "agent_id": agent_id, "action": action, "decision": decision, "count": count })
        });
        self.event(Event::Gap { since, until, count, calls: calls.collect() });
    }
}
