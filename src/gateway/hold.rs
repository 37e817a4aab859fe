//! Asking a person, and waiting a while for the answer.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Instant;

use base64::prelude::{BASE64_STANDARD, Engine};
use percent_encoding::{CONTROLS, percent_encode};
use tokio::sync::Semaphore;

use super::admit::overrule;
use super::case::Case;
use super::{Arrival, Gateway, Handled, Sent, unblocking};
use crate::approval::{Approval, HeldCall, Status, excerpt, preview};
use crate::call::{ApprovalId, Call, Code, Decision, Details, Item, Kind, Name, Part, Refusal};
use crate::clock::Time;
use crate::config::Config;
use crate::dlp::Spelling;
use crate::handles::Values;
use crate::trace::DecisionRecord;

/// For each agent. Retries share an approval, and each takes a connection while it is held.
const MAX_HELD: usize = 256;

/// The calls that are waiting for a person.
#[derive(Debug)]
pub struct Held(HashMap<Name, Semaphore>);

impl Held {
    pub fn new(config: &Config) -> Self {
        Self(config.agents.keys().map(|agent| (agent.clone(), Semaphore::new(MAX_HELD))).collect())
    }

    pub fn count(&self) -> usize {
        self.0.values().map(|places| MAX_HELD - places.available_permits()).sum()
    }
}

impl Gateway {
    /// Gives the arrival with which the call is to be decided again. The hold runs from `came`.
    pub(super) async fn hold<R>(
        &self,
        arrival: Arrival,
        came: Instant,
        call: &Call,
        case: Case,
        sent: Sent<'_>,
    ) -> Result<Arrival, Handled<R>> {
        let (reason, session) = (case.record.verdict.reason.clone(), case.record.session.clone());
        let (approval, record) = self.ask(arrival, call, case, &sent).await?;
        let place = self
            .held
            .0
            .get(&call.subject.caller.agent)
            .and_then(|places| places.try_acquire().ok());
        let changed = place.is_some()
            && tokio::select! {
                biased;
                // Nobody would learn that it ran. The approval stays for a retry.
                () = sent.hung_up.cancelled() => false,
                () = self.draining.cancelled() => false,
                _ = self.suspensions.watch(&call.subject, session.as_deref().unwrap_or_default()) => true,
                () = self.approvals.decided(approval.id) => true,
                () = tokio::time::sleep(self.config.approvals.hold.saturating_sub(came.elapsed())) => false,
            };
        if !changed {
            let pending = approval.refusal(Code::ApprovalNeeded, reason);
            return Err(Handled::refused(Decision::ApprovalNeeded, Some(record), pending));
        }
        let link = arrival.link.map(|link| link.sibling());
        Ok(Arrival {
            time: Time::now(),
            instant: Instant::now(),
            link,
            approval: Some(approval.id),
        })
    }

    /// Finds or opens the call's approval. Also gives the id of the call's record.
    async fn ask<R>(
        &self,
        arrival: Arrival,
        call: &Call,
        case: Case,
        sent: &Sent<'_>,
    ) -> Result<(Arc<Approval>, String), Handled<R>> {
        let unrecorded = |failure| Handled::refused(Decision::Deny, None, failure);
        let (digest, turn) = (self.digest(call, sent), self.approvals.turn().await);
        let mut record = case.record.clone();
        let name = |record: &mut DecisionRecord, id| {
            record.details = Some(Details { approval_id: Some(id), ..Details::default() }.into());
        };
        // One that was used since this call was decided is still the one that it shares.
        let same = self.approvals.of_call(&digest, Time::now());
        let just_used = |id| {
            self.approvals
                .get(id)
                .is_some_and(|it| it.votes.iter().any(|vote| vote.time >= arrival.time))
        };
        let used = same
            .iter()
            .filter(|(status, _)| *status == Status::Used)
            .map(|(_, it)| it)
            .max_by_key(|it| it.created);
        let found = self.approvals.find(&digest, &record.verdict, Time::now());
        if let Some(approval) = found.or(used.filter(|it| just_used(it.id)).cloned()) {
            drop(turn);
            name(&mut record, approval.id);
            return Ok((approval, self.record_refusal(arrival, record).await.map_err(unrecorded)?));
        }
        let (held, issued) =
            match self.has_room(call).and_then(|()| self.set_aside(call, &case, sent)) {
                Ok(stored) => stored,
                Err(refusal) => {
                    drop(turn);
                    overrule(&mut record, &refusal);
                    return Err(self.refuse(arrival, record, refusal).await);
                }
            };
        let id = ApprovalId(rand::random());
        name(&mut record, id);
        let (receipt, record) = self.commit_refusal(arrival, record).await.map_err(unrecorded)?;
        let (excerpt, excerpt_is_whole) = excerpt(&held.arguments);
        let approval = Approval {
            id,
            digest,
            agent_id: call.subject.caller.agent.clone(),
            action: record.action.clone(),
            resource: record.resource.clone(),
            session: record.session.clone(),
            user: record.user.clone(),
            labels: record.labels.clone(),
            chain: record.chain.clone(),
            cost: record.cost,
            reason: record.verdict.reason.clone(),
            policy_ids: record.verdict.policy_ids.clone(),
            groups: record.verdict.approval_groups.clone(),
            excerpt,
            excerpt_is_whole,
            unscanned: record.unscanned,
            repeats: used.map(|used| used.id),
            created: record.time,
            expires: record.time.after(self.config.approvals.expire),
            record: receipt.id().to_owned(),
            votes: Vec::new(),
        };
        let stored = async {
            self.vault
                .keep(&issued, &case.inspection.handles, &call.subject.caller, &receipt)
                .await?;
            turn.put(approval, Some(&held), &receipt).await
        };
        let failed = |error: crate::state::Error| {
            let reason = format!("the call needs approval, and cannot be stored: {error}");
            Handled::refused(
                Decision::Deny,
                Some(receipt.id().to_owned()),
                Refusal::new(Code::StoreUnavailable, reason),
            )
        };
        Ok((stored.await.map_err(failed)?, receipt.id().to_owned()))
    }

    fn has_room(&self, call: &Call) -> Result<(), Refusal> {
        let (most, pending) =
            (self.config.approvals.max_pending, self.approvals.pending(Time::now()));
        if pending.iter().filter(|it| it.agent_id == call.subject.caller.agent).count() < most {
            return Ok(());
        }
        let reason = format!(
            "the call needs approval, and this agent has reached its `max_pending` of {most}; retry when some are decided"
        );
        Err(Refusal::new(Code::TooManyApprovals, reason)
            .with(Details { retry_after: Some(60), ..Details::default() }))
    }

    /// The call as it is stored, and the handles in what approvers see of it.
    fn set_aside(
        &self,
        call: &Call,
        case: &Case,
        sent: &Sent<'_>,
    ) -> Result<(HeldCall, Values), Refusal> {
        let (caller, mut issued) = (&call.subject.caller, Values::new());
        let judge = self.judge_of(&call.subject, &case.policies, case.record.time);
        // An approver has to see an attempt at injection, to judge it.
        let kinds: BTreeSet<_> =
            self.scanner.kinds().filter(|kind| *kind != Kind::INJECTION).collect();
        let mut sanitize = |item: &Item| {
            let mut clean =
                self.vault.mint.sanitize(item, &kinds, &judge.lens, caller, Spelling::Bracketed)?;
            issued.append(&mut clean.issued);
            Ok::<_, Refusal>(clean.item)
        };
        let items: Result<Vec<_>, _> =
            unblocking(&call.items, || call.items.iter().map(&mut sanitize).collect());
        let keys = call.items.iter().filter_map(|item| Some(("key", item.key.as_deref()?)));
        let mut named = Vec::new();
        for (name, text) in sent.settings.iter().map(|(name, text)| (*name, &**text)).chain(keys) {
            let clean = sanitize(&Item::of(Part::text(text.to_owned().into())))?;
            named.push((
                name,
                clean.parts.iter().map(|part| String::from_utf8_lossy(part.raw())).collect(),
            ));
        }
        let headers =
            sent.head.headers.iter().filter(|(name, _)| !name.as_str().starts_with("aegis-"));
        let encode = |bytes| percent_encode(bytes, &const { CONTROLS.add(b'%') }).to_string();
        let held = HeldCall {
            method: sent.head.method.to_string(),
            target: sent.head.uri.path_and_query().map(ToString::to_string).unwrap_or_default(),
            headers: headers
                .map(|(name, value)| (name.to_string(), encode(value.as_bytes())))
                .collect(),
            body: BASE64_STANDARD.encode(sent.body.as_deref().unwrap_or_default()),
            session: caller.session.clone(),
            user: caller.user.clone(),
            arguments: preview(&named, &items?),
            handles: issued.keys().chain(&case.inspection.handles).cloned().collect(),
        };
        Ok((held, issued))
    }
}
