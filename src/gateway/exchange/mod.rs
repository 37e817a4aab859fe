//! A call from its receipt to its outcome.

mod obligations;
mod stored;

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::admit::Admission;
use super::inspect::Inspection;
use super::{Arrival, Gateway, record, unblocking};
use crate::call::{
    Action, Call, Code, Decision, Executed, Item, Mode, Name, Observed, Refusal, Resource, Subject,
    Tool,
};
use crate::clock::Time;
use crate::dlp::{Echoes, Lens, Swap};
use crate::handles::Values;
use crate::policy::{PolicySet, could_allow};
use crate::session::Visit;
use crate::trace::{DecisionRecord, Event, Opinion, Outcome, OutcomeRecord, Receipt};

type Grounds = (Name, Decision, Vec<Name>, Option<Observed>, Option<Box<Opinion>>);

/// Judges the reply of one call, and records the outcome when it is dropped, whatever drops it.
#[derive(Debug)]
pub struct Exchange {
    gateway: Arc<Gateway>,
    policies: Arc<PolicySet>,
    subject: Subject,
    request: Arc<DecisionRecord>,
    admission: Admission,
    visit: Option<Visit>,
    receipt: Arc<Receipt>,
    arrival: Arrival,
    latency: Duration,
    decision: Decision,
    /// The verdicts on the reply that have a record. A long stream repeats them.
    recorded: Vec<Grounds>,
    outcome: OutcomeRecord,
    /// What the target has been given of the values behind handles.
    opened: Values,
    echoes: Option<Box<Echoes>>,
    owed: Option<Box<stored::Owed>>,
}

impl Exchange {
    pub(super) fn open(
        gateway: Arc<Gateway>,
        policies: Arc<PolicySet>,
        subject: Subject,
        request: DecisionRecord,
        mut admission: Admission,
        receipt: Arc<Receipt>,
        arrival: Arrival,
    ) -> Self {
        let latency = arrival.instant.elapsed();
        gateway.count(&request, Some(latency));
        admission.ticket.iter_mut().for_each(|ticket| ticket.recorded(receipt.number()));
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
            admission,
            visit: None,
            receipt,
            opened: Values::new(),
            echoes: None,
            owed: None,
        }
    }

    /// Does what must be durable before the call leaves: the chain is bound, each opening is
    /// recorded, and each new handle has its value stored.
    pub(super) async fn hand_over(
        &mut self,
        inspection: &mut Inspection,
        issued: &Values,
    ) -> Result<(), Refusal> {
        let kept = async {
            self.pass_marks().await?;
            if !(inspection.handles.is_empty() && issued.is_empty()) {
                Box::pin(self.open_handles(std::mem::take(inspection), issued)).await?;
            }
            // It may have been suspended while its record was on the way to the disk.
            self.gateway.bar(&self.subject, self.request.time)
        };
        kept.await.map_err(|refusal| refusal.executed(Executed::No))
    }

    async fn open_handles(
        &mut self,
        inspection: Inspection,
        issued: &Values,
    ) -> Result<(), Refusal> {
        self.keep(&inspection, issued).await?;
        let (gateway, call) = (&self.gateway, self.outcome.call);
        let records =
            record::describe_openings(&inspection, &self.request, call, &gateway.vault.mint);
        let commits = records.iter().map(|record| gateway.commit(record, self.request.enforced));
        let receipts = futures_util::future::try_join_all(commits).await?;
        for (record, receipt) in records.into_iter().zip(receipts) {
            self.publish(record, receipt.record(), self.begin());
        }
        // An application that asked for the values is to get them.
        match self.subject.action {
            Action::Tool(_) => self.watch_for(inspection.values),
            _ => Ok(()),
        }
    }

    async fn keep(&self, inspection: &Inspection, issued: &Values) -> Result<(), Refusal> {
        let (vault, caller) = (&self.gateway.vault, &self.subject.caller);
        Ok(vault.keep(issued, &inspection.handles, caller, &self.receipt).await?)
    }

    pub fn has_opened(&self) -> bool {
        self.echoes.is_some()
    }

    /// The handles that were opened for the target.
    pub fn opened(&self) -> Arc<[String]> {
        self.opened.keys().cloned().collect()
    }

    /// For a reply that comes apart from its call: has these handles' values known again in it.
    pub async fn expect_back(&mut self, handles: &[String]) -> Result<(), Refusal> {
        if handles.iter().all(|handle| self.opened.contains_key(handle)) {
            return Ok(());
        }
        let handles: Vec<_> = handles.iter().map(String::as_str).collect();
        let values = self.gateway.vault.open(&handles, None).await?;
        self.watch_for(values)
    }

    fn watch_for(&mut self, values: Values) -> Result<(), Refusal> {
        if values.is_empty() || self.subject.mode == Mode::Shadow {
            return Ok(());
        }
        let all = values.iter().map(|(handle, sealed)| (&**handle, &*sealed.kind, &*sealed.value));
        let too_long = || {
            Refusal::new(Code::TooLarge, "the opened values are too long to look for in the reply")
        };
        self.echoes = Some(Echoes::new(&self.gateway.scanner, all).ok_or_else(too_long)?.into());
        self.opened = values;
        Ok(())
    }

    /// How the reply is scanned, for cutting a stream where no value is split.
    pub fn lens(&self) -> Lens<'_> {
        let place = (&self.subject.resource, &*self.subject.tool.judged);
        self.gateway.scanner.lens(Some(place)).for_echoes(self.echoes.as_deref())
    }

    /// Puts its handle in place of each opened value that has come back.
    pub fn reseal(&mut self, item: &Item) -> Result<Option<Item>, Refusal> {
        let (Some(echoes), mut count) = (&self.echoes, 0) else { return Ok(None) };
        let resealed = unblocking(std::slice::from_ref(item), || {
            self.lens().rewrite_item(item, &mut |seen| {
                let handle = echoes.handle(seen)?;
                count += 1;
                Some(Swap::Text(handle.to_owned()))
            })
        });
        self.outcome.handles.returned += count;
        let reason = "it would not be well formed with its opened values hidden again";
        resealed.map_err(|_| Refusal::new(Code::CannotSanitize, reason))
    }

    /// The record of the request.
    pub fn request(&self) -> &DecisionRecord {
        &self.request
    }

    /// For what a reply obliges the gateway to remember.
    pub fn receipt(&self) -> &Receipt {
        &self.receipt
    }

    pub fn shared_receipt(&self) -> Arc<Receipt> {
        self.receipt.clone()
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
            && (self.echoes.is_some()
                || self.policies.enforces(Action::Receive, &self.subject.resource))
    }

    /// Whether the caller could also do `action` to a resource.
    pub fn would_allow(&self, action: Action, resource: &Resource) -> bool {
        let item = Item { resource: Some(resource.clone()), ..Item::default() };
        let call = self.call(action, self.subject.tool.clone(), item);
        let judge = self.gateway.judge_of(&call.subject, &self.policies, Time::now());
        let verdict = judge.judge(&call, &judge.inspect(&call, false)).verdict;
        self.gateway.bar(&call.subject, judge.now).is_ok()
            && (self.subject.mode == Mode::Shadow || Refusal::of(&verdict).is_none())
    }

    /// Whether some content could make the policies let the caller do this.
    pub fn could_allow(&self, action: Action, tool: Option<Tool>) -> bool {
        let tool = tool.unwrap_or_else(|| self.subject.tool.clone());
        self.could_pass(&Subject { action, tool, ..self.subject.clone() })
    }

    pub fn could_allow_on(&self, action: Action, resource: Resource) -> bool {
        self.could_pass(&Subject { action, resource, ..self.subject.clone() })
    }

    fn could_pass(&self, subject: &Subject) -> bool {
        could_allow(subject, &self.policies)
            && (!subject.action.needs_permit() || subject.caller.credential.check(subject).is_ok())
    }

    /// Notes that the target has answered.
    pub fn answered(&mut self, status: u16) {
        (self.outcome.outcome, self.outcome.executed) = (Outcome::Interrupted, Executed::Yes);
        self.outcome.status = Some(status);
    }

    /// Judges a reply, or one piece of it. Gives what takes its place, if it is sanitized.
    pub async fn receive(&mut self, item: Item) -> Result<Option<Item>, Refusal> {
        self.judge(Action::Receive, self.subject.tool.clone(), item).await
    }

    /// Judges something that the target sent as `action`, and as coming from `tool`.
    pub async fn judge(
        &mut self,
        action: Action,
        tool: Tool,
        item: Item,
    ) -> Result<Option<Item>, Refusal> {
        let (inspection, issued, changed) = self.judge_now(action, tool, item)?;
        if !(issued.is_empty() && inspection.handles.is_empty()) {
            Box::pin(self.keep(&inspection, &issued)).await?;
            self.outcome.handles.issued += issued.len();
        }
        Ok(changed)
    }

    fn judge_now(
        &mut self,
        action: Action,
        tool: Tool,
        item: Item,
    ) -> Result<(Inspection, Values, Option<Item>), Refusal> {
        if action == Action::Receive {
            self.measure(&item);
            self.note_ids(&item);
        }
        let mut call = self.call(action, tool, item);
        self.outcome.unscanned |= call.items.iter().any(|item| item.unscanned);
        if self.outcome.unscanned_parts.is_empty() {
            self.outcome.unscanned_parts = record::unread(&call.items);
        }
        let resealed = call.items.first().map_or(Ok(None), |item| self.reseal(item))?;
        let (gateway, asks, now) = (&self.gateway, call.subject.action.needs_permit(), Time::now());
        let judge = gateway.judge_of(&call.subject, &self.policies, now);
        if let Some((item, resealed)) = call.items.first_mut().zip(resealed.as_ref()) {
            judge.keeps_schema(item, resealed)?;
            item.clone_from(resealed);
        }
        let inspection = unblocking(&call.items, || judge.inspect(&call, false));
        self.outcome.dlp.extend(inspection.dlp.iter().flatten());
        let has_rules =
            |set: &PolicySet| set.has_rules(call.subject.action.clone(), &call.subject.resource);
        if !(asks
            || has_rules(&self.policies)
            || gateway.candidate.load().as_deref().is_some_and(has_rules))
        {
            return Ok((inspection, Values::new(), resealed));
        }
        let (began, enforced) = (self.begin(), self.subject.mode == Mode::Enforce);
        let judged = unblocking(&call.items, || judge.judge(&call, &inspection));
        let verdict = &judged.verdict;
        self.decision = self.decision.max(verdict.decision);

        let candidate = gateway.second_opinion(&call, (&inspection, verdict), now);
        let grounds = (
            call.subject.tool.recorded.clone(),
            verdict.decision,
            verdict.policy_ids.clone(),
            verdict.shadow.clone(),
            candidate.clone(),
        );
        let restricted = verdict.decision != Decision::Allow
            || verdict.shadow.is_some()
            || candidate.as_ref().is_some_and(|it| it.instead_of.is_some());
        if asks || (restricted && !self.recorded.contains(&grounds)) {
            let link = self.arrival.link;
            let record = record::describe(&call, &judged, &self.policies, &gateway.keys, link, now);
            let record = DecisionRecord { call: Some(self.outcome.call), candidate, ..record };
            gateway.trace.append(&record);
            self.publish(record, None, began);
            self.recorded.extend((!asks).then_some(grounds));
        }
        match Refusal::of(verdict).filter(|_| enforced) {
            Some(refusal) => Err(refusal),
            None => Ok((
                inspection,
                judged.issued,
                judged.changed.and_then(|mut items| items.pop()).or(resealed),
            )),
        }
    }

    /// The start of a decision within this call.
    fn begin(&self) -> Arrival {
        let link = self.arrival.link.map(|link| link.child());
        Arrival { time: Time::now(), instant: Instant::now(), link, ..self.arrival }
    }

    fn publish(&self, record: DecisionRecord, id: Option<&str>, began: Arrival) {
        self.gateway.count(&record, None);
        self.gateway.export(began, &Arc::new(record), id, began.instant.elapsed(), None);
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
        self.owed = None;
        let by_rule = matches!(
            refusal.code,
            Code::Forbidden
                | Code::NotPermitted
                | Code::ApprovalNeeded
                | Code::PolicyError
                | Code::CannotSanitize
                | Code::Suspended
                | Code::Contained
                | Code::TooManyResults
        );
        if self.outcome.executed == Executed::Yes {
            refusal.executed = Executed::Yes;
            refusal.reason = format!(
                "the call ran, so do not retry it; its reply was withheld: {}",
                refusal.reason
            );
        }
        let answered = self.outcome.executed == Executed::Yes;
        self.outcome.outcome =
            if by_rule && answered { Outcome::Withheld } else { Outcome::Failed };
        self.outcome.executed = refusal.executed;
        (self.outcome.code, self.outcome.reason) =
            (Some(refusal.code), Some(refusal.reason.clone()));
        refusal
    }

    fn call(&self, action: Action, tool: Tool, item: Item) -> Call {
        let resource = item.resource.as_ref().unwrap_or(&self.subject.resource).clone();
        Call {
            subject: Subject { action, tool, resource, ..self.subject.clone() },
            items: vec![item],
            flaw: None,
        }
    }
}

impl Drop for Exchange {
    fn drop(&mut self) {
        self.settle(self.outcome.outcome == Outcome::Completed);
        if self.request.verdict.code == Code::Repeated {
            self.outcome.executed = Executed::No;
        }
        let duration = self.arrival.instant.elapsed();
        (self.outcome.time, self.outcome.duration_us) =
            (Time::now(), Some(duration.as_micros() as u64));
        self.gateway.trace.outcome(&self.outcome);
        self.gateway.telemetry.metrics.finished(&self.request, &self.outcome, duration);
        self.gateway.export(
            self.arrival,
            &self.request,
            self.receipt.record(),
            self.latency,
            Some(&self.outcome),
        );
    }
}
