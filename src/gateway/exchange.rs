//! A call from its receipt to its outcome.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::judge::judge;
use super::{Arrival, Gateway, record, unblocking};
use crate::call::{
    Action, Call, Code, Decision, Executed, Finding, Item, Mode, Name, Observed, Refusal, Subject,
    Tool,
};
use crate::clock::Time;
use crate::policy::{PolicySet, could_allow};
use crate::trace::{DecisionRecord, Outcome, OutcomeRecord, Receipt};

/// Judges the reply of one call, and records the outcome when it is dropped, whatever drops it.
#[derive(Debug)]
pub struct Exchange {
    gateway: Arc<Gateway>,
    policies: Arc<PolicySet>,
    subject: Subject,
    request: Arc<DecisionRecord>,
    request_id: String,
    arrival: Arrival,
    latency: Duration,
    decision: Decision,
    /// The verdicts on the reply that have a record. A long stream repeats them.
    recorded: Vec<(Decision, Vec<Name>, Option<Observed>)>,
    outcome: OutcomeRecord,
}

impl Exchange {
    pub(super) fn open(
        gateway: Arc<Gateway>,
        policies: Arc<PolicySet>,
        subject: Subject,
        request: DecisionRecord,
        receipt: &Receipt,
        arrival: Arrival,
    ) -> Self {
        let latency = arrival.instant.elapsed();
        gateway.count(&request, Some(latency));
        Self {
            gateway,
            policies,
            subject,
            decision: request.verdict.decision,
            request: Arc::new(request),
            request_id: receipt.id().to_owned(),
            arrival,
            latency,
            recorded: Vec::new(),
            outcome: OutcomeRecord::new(receipt.seq(), Outcome::Unknown, Executed::Unknown),
        }
    }

    /// The record of the request.
    pub fn request(&self) -> &DecisionRecord {
        &self.request
    }

    pub(super) fn decision(&self) -> Decision {
        self.decision
    }

    /// Whether a rule could change or withhold the reply. If none can, nothing need be held back.
    pub fn filters(&self) -> bool {
        self.subject.mode == Mode::Enforce
            && self.policies.enforces(Action::Receive, &self.subject.resource)
    }

    /// Whether the caller could also do `action` to this resource.
    pub fn would_allow(&self, action: Action) -> bool {
        let call = self.call(action, Item::default());
        let verdict = judge(&call, &self.gateway.scanner, &self.policies, Time::now()).verdict;
        self.subject.mode == Mode::Shadow || Refusal::of(&verdict).is_none()
    }

    /// Whether some content could make the policies let the caller do this.
    pub fn could_allow(&self, action: Action, tool: Option<Tool>) -> bool {
        let subject = Subject {
            action,
            tool: tool.unwrap_or_else(|| self.subject.tool.clone()),
            ..self.subject.clone()
        };
        could_allow(&subject, &self.policies)
    }

    /// Notes that the target has answered.
    pub fn answered(&mut self, status: u16) {
        (self.outcome.outcome, self.outcome.executed) = (Outcome::Interrupted, Executed::Yes);
        self.outcome.status = Some(status);
    }

    /// Judges a reply, or one piece of it. Gives what takes its place, if it is sanitized.
    pub fn receive(&mut self, item: Item) -> Result<Option<Item>, Refusal> {
        self.outcome.unscanned |= item.unscanned;
        if !self.policies.has_rules(Action::Receive, &self.subject.resource) {
            let scan = || {
                item.parts
                    .iter()
                    .flat_map(|part| self.gateway.scanner.scan(part))
                    .collect::<Vec<_>>()
            };
            self.outcome.dlp.extend(
                unblocking(std::slice::from_ref(&item), scan).iter().flat_map(Finding::kinds),
            );
            return Ok(None);
        }
        let link = self.arrival.link;
        let arrival = Arrival {
            time: Time::now(),
            instant: Instant::now(),
            link: link.map(|link| link.child()),
        };
        let call = self.call(Action::Receive, item);
        let judged = unblocking(&call.items, || {
            judge(&call, &self.gateway.scanner, &self.policies, arrival.time)
        });
        let verdict = &judged.verdict;
        self.outcome.dlp.extend(&judged.dlp);
        self.decision = self.decision.max(verdict.decision);

        let grounds = (verdict.decision, verdict.policy_ids.clone(), verdict.shadow.clone());
        if (verdict.decision != Decision::Allow || verdict.shadow.is_some())
            && !self.recorded.contains(&grounds)
        {
            let record = record::describe(
                &call,
                &judged,
                &self.policies,
                &self.gateway.keys,
                link,
                arrival.time,
            );
            let record = DecisionRecord { call: Some(self.outcome.call), ..record };
            self.gateway.trace.append(&record);
            self.gateway.count(&record, None);
            self.gateway.export(arrival, &Arc::new(record), None, arrival.instant.elapsed(), None);
            self.recorded.push(grounds);
        }
        match (self.subject.mode, Refusal::of(verdict)) {
            (Mode::Shadow, _) => Ok(None),
            (Mode::Enforce, None) => Ok(judged.sanitized.and_then(|mut items| items.pop())),
            (Mode::Enforce, Some(refusal)) => Err(refusal),
        }
    }

    /// Notes that the whole reply has been handed on.
    pub fn complete(mut self) {
        self.outcome.outcome = Outcome::Completed;
    }

    /// Notes why the call ends here, and gives the refusal as the agent should get it.
    pub fn fail(&mut self, mut refusal: Refusal) -> Refusal {
        let by_rule =
            matches!(refusal.code, Code::Forbidden | Code::PolicyError | Code::CannotSanitize);
        if self.outcome.executed == Executed::Yes {
            refusal.executed = Executed::Yes;
            refusal.reason = format!(
                "the call ran, so do not retry it; its reply was withheld: {}",
                refusal.reason
            );
        }
        self.outcome.outcome = if by_rule { Outcome::Withheld } else { Outcome::Failed };
        self.outcome.executed = refusal.executed;
        (self.outcome.code, self.outcome.reason) =
            (Some(refusal.code), Some(refusal.reason.clone()));
        refusal
    }

    fn call(&self, action: Action, item: Item) -> Call {
        Call {
            subject: Subject { action, cost: None, ..self.subject.clone() },
            items: vec![item],
            flaw: None,
        }
    }
}

impl Drop for Exchange {
    fn drop(&mut self) {
        let duration = self.arrival.instant.elapsed();
        (self.outcome.time, self.outcome.duration_us) =
            (Time::now(), Some(duration.as_micros() as u64));
        self.gateway.trace.outcome(&self.outcome);
        self.gateway.telemetry.metrics.finished(
            &self.request.action,
            self.outcome.outcome,
            duration,
        );
        self.gateway.export(
            self.arrival,
            &self.request,
            Some(&self.request_id),
            self.latency,
            Some(&self.outcome),
        );
    }
}
