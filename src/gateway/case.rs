//! From a call to its verdict: all that the pure steps need is looked up around them.

use std::sync::Arc;

use super::inspect::Inspection;
use super::judge::{Judge, Judged};
use super::{Arrival, Gateway, record, unblocking};
use crate::call::{Call, Code, Item, Mode, Part, Refusal, Subject};
use crate::clock::Time;
use crate::dlp::Swap;
use crate::evidence::Traces;
use crate::policy::{PolicySet, could_allow};
use crate::trace::DecisionRecord;

/// A call that has been decided.
pub(super) struct Case {
    pub policies: Arc<PolicySet>,
    pub inspection: Inspection,
    pub judged: Judged,
    pub record: DecisionRecord,
    pub traces: Traces,
}

impl Gateway {
    pub(super) async fn decide(&self, call: &mut Call, arrival: Arrival) -> Box<Case> {
        let (policies, now) = (self.policies.load_full(), Time::now());
        let mut is_degraded = false;
        match self.recall(&mut call.subject, &policies, now).await {
            Ok(()) => {}
            // The rules then judge it without its session's labels, and with what was last known to be spent.
            Err(_) if call.subject.mode == Mode::Shadow => is_degraded = true,
            Err(failure) => call.flaw = Some(failure),
        }
        let barred = call.subjects().find_map(|subject| self.bar(&subject, now).err());
        if let Some(bar) = barred {
            (call.flaw, call.subject.mode) = (Some(bar), Mode::Enforce);
        }
        let judge = self.judge_of(&call.subject, &policies, now);
        let mut inspection = unblocking(&call.items, || judge.inspect(call, true));
        if inspection.flaw.is_none() && inspection.permitted().next().is_some() {
            inspection.flaw = Box::pin(self.look_up(&mut inspection, &call.subject)).await.err();
        }
        let tool = policies.tool(&call.subject.action, &call.subject.resource);
        let mut facts_read = Vec::new();
        if let Some(tool) = tool.filter(|tool| !tool.facts.is_empty() && inspection.flaw.is_none())
        {
            match Box::pin(self.facts(tool, call, &judge, &inspection)).await {
                Ok(found) => (Arc::make_mut(&mut call.subject.caller).facts, facts_read) = found,
                Err(refusal) => inspection.flaw = Some(refusal),
            }
        }
        let judge = self.judge_of(&call.subject, &policies, now);
        let judged = unblocking(&call.items, || judge.judge(call, &inspection));
        let mut record = record::describe(call, &judged, &policies, &self.keys, arrival.link, now);
        (record.parent_call, record.facts_read) = (arrival.parent, facts_read);
        record.degraded =
            !record.enforced && (is_degraded || record.verdict.code == Code::StoreUnavailable);
        record.candidate = self.second_opinion(call, (&inspection, &judged.verdict), now);
        let traces =
            unblocking(&call.items, || self.traces(call, &judge, &mut inspection, &judged));
        Box::new(Case { policies, inspection, judged, record, traces })
    }

    /// Looks up what the store knows of the caller.
    async fn recall(
        &self,
        subject: &mut Subject,
        policies: &PolicySet,
        now: Time,
    ) -> Result<(), Refusal> {
        if !(policies.limits_read().is_empty() && subject.caller.spent.is_empty()) {
            let spent = self.limits.spent_as_known(policies.limits_read(), subject, now);
            Arc::make_mut(&mut subject.caller).spent = spent;
        }
        self.recall_session(subject).await?;
        if !self.peers.exist() {
            return Ok(());
        }
        self.keep_up().await?;
        if let Some(candidate) = self.candidate.load_full() {
            Box::pin(self.limits.spent(candidate.limits_read(), subject, now)).await?;
        }
        if !policies.limits_read().is_empty() {
            let spent = Box::pin(self.limits.spent(policies.limits_read(), subject, now)).await?;
            Arc::make_mut(&mut subject.caller).spent = spent;
        }
        Ok(())
    }

    /// What stops a call whatever the rules say, and in shadow mode too.
    pub(super) fn bar(&self, subject: &Subject, now: Time) -> Result<(), Refusal> {
        let caller = &subject.caller;
        self.suspensions
            .check(subject, || self.keys.session(&caller.agent, caller.session.as_deref()))?;
        caller.check_token(now).and_then(|()| caller.credential.check(subject))
    }

    /// False if the call would be refused whatever its content, so that none need be taken in.
    pub fn could_pass(&self, subject: &Subject) -> bool {
        self.bar(subject, Time::now()).is_ok()
            && (subject.mode == Mode::Shadow || could_allow(subject, &self.policies.load()))
    }

    /// An operator's own words, in the form that is fit to record.
    pub fn redact(&self, text: &str) -> String {
        let item = Item::of(Part::text(text.trim().to_owned().into()));
        let redacted = self.scanner.lens(None).rewrite_item(&item, &mut |seen| {
            Some(Swap::Text(format!("[{}]", seen.kinds.first().map_or("handle", |kind| kind.0))))
        });
        let item = redacted.map_or_else(|_| Item::default(), |redacted| redacted.unwrap_or(item));
        item.parts.iter().map(|part| String::from_utf8_lossy(part.raw())).collect()
    }

    async fn look_up(&self, inspection: &mut Inspection, subject: &Subject) -> Result<(), Refusal> {
        let wanted = inspection.permitted().flat_map(|opening| &opening.handles);
        let wanted: Vec<_> = wanted.map(String::as_str).collect();
        let mut values = self.vault.open(&wanted, Some(&subject.caller)).await?;
        // A kind that the config has dropped must not open under the rule of another.
        for opening in inspection.permitted() {
            for handle in &opening.handles {
                if values.get(handle).is_some_and(|sealed| sealed.kind != opening.kind.0) {
                    values.remove(handle);
                }
            }
        }
        inspection.values = values;
        let is_known = |handle| inspection.values.contains_key(handle);
        let Some(opening) = inspection.permitted().find(|at| !at.handles.iter().all(is_known))
        else {
            return Ok(());
        };
        let place = Some(&opening.template)
            .filter(|template| !template.is_empty() && !template.contains("{}"));
        let place = place.map(|template| format!(" at `{template}`")).unwrap_or_default();
        let reason = format!(
            "the handle{place} is unknown, expired, erased, altered or of another scope, so it cannot be opened; copy it exactly, or fetch the value again"
        );
        Err(Refusal::new(Code::UnknownHandle, reason))
    }

    pub(super) fn judge_of<'a>(
        &'a self,
        subject: &'a Subject,
        policies: &'a PolicySet,
        now: Time,
    ) -> Judge<'a> {
        let lens = self.scanner.lens(Some((&subject.resource, &subject.tool.judged)));
        Judge { subject, lens, mint: &self.vault.mint, policies, now }
    }
}
