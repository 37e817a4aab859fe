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
use crate::trace::{DecisionRecord, Event, Outcome, OutcomeRecord, Receipt};

/// Judges the reply of one call, and records the outcome when it is dropped, whatever drops it.
#[derive(Debug)]
pub struct Exchange {
    gateway: Arc<Gateway>,
    policies: Arc<PolicySet>,
    subject: Subject,
    request: Arc<DecisionRecord>,
    receipt: Arc<Receipt>,
    arrival: Arrival,
    latency: Duration,
    decision: Decision,
    /// The verdicts on the reply that have a record. A long stream repeats them.
    recorded: Vec<(Name, Decision, Vec<Name>, Option<Observed>)>,
    outcome: OutcomeRecord,
}

impl Exchange {
    pub(super) fn open(
        gateway: Arc<Gateway>,
        policies: Arc<PolicySet>,
        subject: Subject,
        request: DecisionRecord,
        receipt: Arc<Receipt>,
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
            arrival,
            latency,
            recorded: Vec::new(),
            outcome: OutcomeRecord::new(receipt.seq(), Outcome::Unknown, Executed::Unknown),
            receipt,
        }
    }

    /// The record of the request.
    pub fn request(&self) -> &DecisionRecord {
        &self.request
    }

    /// For what a reply obliges the gateway to remember.
    pub fn receipt(&self) -> &Receipt {
        &self.receipt
    }

    pub fn event(&self, event: Event) {
        self.gateway.trace.event(event);
    }

    pub fn subject(&self) -> &Subject {
        &self.subject
    }

    pub fn policies(&self) -> &Arc<PolicySet> {
        &self.policies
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
        let call = self.call(action, self.subject.tool.clone(), Item::default());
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
        self.judge(Action::Receive, self.subject.tool.clone(), item)
    }

    /// Judges something that the target sent as `action`, and as coming from `tool`.
    pub fn judge(
        &mut self,
        action: Action,
        tool: Tool,
        item: Item,
    ) -> Result<Option<Item>, Refusal> {
        self.outcome.unscanned |= item.unscanned;
        let (gateway, asks) = (&self.gateway, action.needs_permit());
        if !asks && !self.policies.has_rules(action.clone(), &self.subject.resource) {
            let scan = || {
                item.parts.iter().flat_map(|part| gateway.scanner.scan(part)).collect::<Vec<_>>()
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
        let call = self.call(action, tool, item);
        let judged = unblocking(&call.items, || {
            judge(&call, &gateway.scanner, &self.policies, arrival.time)
        });
        let verdict = &judged.verdict;
        self.outcome.dlp.extend(&judged.dlp);
        self.decision = self.decision.max(verdict.decision);

        let grounds = (
            call.subject.tool.recorded.clone(),
            verdict.decision,
            verdict.policy_ids.clone(),
            verdict.shadow.clone(),
        );
        let restricted = verdict.decision != Decision::Allow || verdict.shadow.is_some();
        if asks || (restricted && !self.recorded.contains(&grounds)) {
            let record =
                record::describe(&call, &judged, &self.policies, &gateway.keys, link, arrival.time);
            let record = DecisionRecord { call: Some(self.outcome.call), ..record };
            gateway.trace.append(&record);
            gateway.count(&record, None);
            gateway.export(arrival, &Arc::new(record), None, arrival.instant.elapsed(), None);
            self.recorded.extend((!asks).then_some(grounds));
        }
        match (self.subject.mode, Refusal::of(verdict)) {
            (Mode::Shadow, _) => Ok(None),
            (Mode::Enforce, None) => Ok(judged.sanitized.and_then(|mut items| items.pop())),
            (Mode::Enforce, Some(refusal)) => Err(refusal),
        }
    }

    /// Has the rest of a stream judged by the set in force. One that listens for hours must not
    /// keep the rules of its start.
    pub fn renew_policies(&mut self) {
        self.policies = self.gateway.policies.load_full();
    }

    /// Notes that the whole reply has been handed on, unless some of it failed.
    pub fn complete(mut self) {
        if self.outcome.outcome == Outcome::Interrupted {
            self.outcome.outcome = Outcome::Completed;
        }
    }

    /// Notes why the call ends here, and gives the refusal as the agent should get it.
    pub fn fail(&mut self, mut refusal: Refusal) -> Refusal {
        let by_rule = matches!(
            refusal.code,
            Code::Forbidden
                | Code::NotPermitted
                | Code::ApprovalNeeded
                | Code::PolicyError
                | Code::CannotSanitize
        );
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

    fn call(&self, action: Action, tool: Tool, item: Item) -> Call {
        Call {
            subject: Subject { action, tool, cost: None, ..self.subject.clone() },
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
            Some(self.receipt.id()),
            self.latency,
            Some(&self.outcome),
        );
    }
}
