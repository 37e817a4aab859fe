//! Between a verdict and its record: repeats, the approval, and then limits and budgets.

use std::sync::Arc;

use super::case::Case;
use super::{Gateway, Preparation, Sent, Target};
use crate::approval::{Approval, Status};
use crate::call::{
    ApprovalId, Call, Code, Cost, Decision, Details, Item, Numbers, Refusal, Verdict,
};
use crate::config::Protocol;
use crate::limits::{self, Booking, First, KeptReply, Lane, Meter, Obstacle, Ticket};
use crate::trace::{Claim, ClaimSort, DecisionRecord};

/// What a call that is let through holds until its outcome.
#[derive(Debug, Default)]
pub(super) struct Admission {
    pub ticket: Option<Ticket>,
    pub meter: Option<Box<Meter>>,
    /// The call is a repeat. It is not sent, and gets this.
    pub first_reply: Option<Box<KeptReply>>,
    /// The call's digest, if its reply is to be kept for repeats.
    pub keep_as: Option<String>,
    /// See [`Sent::session`].
    pub named_session: Option<String>,
}

pub(super) enum Halt {
    Refused(Refusal),
    Unapproved,
    /// What the call was judged by has changed since.
    Stale,
}

impl From<Refusal> for Halt {
    fn from(refusal: Refusal) -> Self {
        Self::Refused(refusal)
    }
}

impl From<crate::state::Error> for Halt {
    fn from(error: crate::state::Error) -> Self {
        Self::Refused(error.into())
    }
}

impl Gateway {
    /// Completes the record of a call that goes on. `wanted` is the approval that it must use.
    pub(super) async fn admit(
        &self,
        call: &Call,
        case: &mut Case,
        target: &mut impl Target,
        wanted: Option<ApprovalId>,
    ) -> Result<Admission, Halt> {
        let (verdict, enforced) = (&case.record.verdict, case.record.enforced);
        if let Some(denial) =
            Refusal::of(verdict).filter(|_| enforced && verdict.decision == Decision::Deny)
        {
            return Err(denial.into());
        }
        let admitted = async {
            let (sent, mut admission) = (target.sent(), Admission::default());
            admission.named_session = sent.session.map(str::to_owned);
            match self.take_place(call, case, &sent, wanted, &mut admission).await {
                Err(Halt::Refused(Refusal { code: Code::StoreUnavailable, .. })) if !enforced => {
                    case.record.degraded = true
                }
                Err(Halt::Refused(refusal)) if !enforced => overrule(&mut case.record, &refusal),
                other => other?,
            }
            if admission.ticket.is_none()
                && admission.first_reply.is_none()
                && !case.record.degraded
            {
                // Shadow mode lets through what would have been stopped, and counts that apart.
                admission.ticket =
                    self.reserve(call, &mut case.record, Lane::Excess, Vec::new()).await.ok();
            }
            let prepared = target.prepare(&mut Preparation::new(self, call, case)).await;
            prepared.inspect_err(|_| case.record.enforced = true)?;
            Ok(admission)
        };
        let admitted = admitted.await;
        let Case { record, inspection, .. } = case;
        match &admitted {
            Ok(_) => {
                (record.admitted, record.handles.opened) = (true, inspection.values.len());
                record.handles.closed =
                    inspection.handles.len().saturating_sub(inspection.values.len());
            }
            Err(Halt::Refused(refusal)) => {
                // The record of a call that goes no further must not seem to have taken anything.
                (record.versions, record.limits, record.claims) = Default::default();
                overrule(record, refusal);
            }
            Err(_) => {}
        }
        admitted
    }

    async fn take_place(
        &self,
        call: &Call,
        Case { policies, judged, record, .. }: &mut Case,
        sent: &Sent<'_>,
        wanted: Option<ApprovalId>,
        admission: &mut Admission,
    ) -> Result<(), Halt> {
        let (subject, now, lane) = (&call.subject, record.time, Lane::of(call.subject.mode));
        record.callee_session = self.callee_session(subject)?;
        let (mut claims, nothing) = (Vec::new(), Item::default());
        if let Some(tool) = policies.tool(&subject.action, &subject.resource) {
            let item = judged.changed.as_ref().unwrap_or(&call.items).first().unwrap_or(&nothing);
            (record.cost, admission.meter) = limits::estimate(tool, item)?;
            claims = limits::claims_of(tool, subject, (&sent.head.headers, item), &self.keys, now)?;
        }
        let on_memory =
            call.subjects().filter_map(|it| self.config.namespace(&it.resource)?.cost(&it.action));
        record.cost = on_memory.chain(record.cost).reduce(Cost::plus);
        // Nobody is asked to approve what has been done already.
        if let Some(once) = claims.iter().find(|claim| claim.sort == ClaimSort::Once) {
            let is_http =
                self.upstream(&subject.resource).is_some_and(|it| it.protocol == Protocol::Http);
            let keeps = is_http && record.enforced && sent.body.is_some();
            admission.keep_as = keeps.then(|| self.digest(call, sent));
            if let Some(first) = self.limits.holder(once.sort, &once.key, lane, now).await? {
                return Ok(Box::pin(self.repeat(first, record, admission)).await?);
            }
        }
        let approval = match (record.enforced, record.verdict.decision) {
            (false, Decision::ApprovalNeeded | Decision::Deny) => return Ok(()),
            (true, decision) if decision == Decision::ApprovalNeeded || wanted.is_some() => {
                self.catch_up().await?;
                Some(self.approval(call, sent, record, wanted)?)
            }
            _ => None,
        };
        claims.extend(approval.as_deref().map(Approval::claim));
        admission.ticket = Some(self.reserve(call, record, lane, claims).await.map_err(
            |obstacle| match obstacle {
                // The next round finds out more of whoever was quicker.
                Obstacle::Stale | Obstacle::Claimed(ClaimSort::Once, _) => Halt::Stale,
                Obstacle::Claimed(sort, first) => {
                    self.conflict(sort, first, approval.as_deref(), record).into()
                }
                Obstacle::Refused(refusal) => refusal.into(),
            },
        )?);
        if let Some(approval) = approval {
            // It may have been withdrawn between being read and being claimed.
            self.catch_up().await?;
            if self.approvals.get(approval.id).is_none_or(|now| now.denial().is_some()) {
                return Err(Halt::Stale);
            }
            record.approvers = approval.votes.iter().map(|vote| vote.by.clone()).collect();
            let names: Vec<_> = record.approvers.iter().map(|by| &*by.operator).collect();
            let reason = format!("approved by {}", names.join(" and "));
            lift(
                record,
                Code::Approved,
                reason,
                Details { approval_id: Some(approval.id), ..Details::default() },
            );
        }
        Ok(())
    }

    async fn reserve(
        &self,
        call: &Call,
        record: &mut DecisionRecord,
        lane: Lane,
        claims: Vec<Claim>,
    ) -> Result<Ticket, Obstacle> {
        let (cost, limits) = (record.cost.unwrap_or_default(), self.limits.charges(call));
        let booking = Booking { time: record.time, lane, cost, limits, claims };
        let ticket = self.limits.reserve(booking, &call.subject.caller.spent).await?;
        if let Some(Booking { limits, claims, .. }) = ticket.booking() {
            (record.limits, record.claims) = (limits.clone(), claims.clone());
        }
        Ok(ticket)
    }

    /// Only the very same call of the same caller may have the first one's reply.
    async fn repeat(
        &self,
        first: First,
        record: &mut DecisionRecord,
        admission: &mut Admission,
    ) -> Result<(), Refusal> {
        let (mut conflict, digest) =
            (self.conflict(ClaimSort::Once, first, None, record), admission.keep_as.take());
        let first_record = first.seq.filter(|_| digest.is_some()).map(|seq| self.trace.id_of(seq));
        let Some(id) = first_record.clone() else { return Err(conflict) };
        let Some(kept) = self.replies.of(&id).await.ok().flatten() else { return Err(conflict) };
        if Some(&kept.digest) != digest.as_ref() {
            conflict.reason += "; that call had other arguments or another caller";
            return Err(conflict);
        }
        // A value that is no longer known could not be hidden again.
        let opened: Vec<_> = kept.opened.iter().map(String::as_str).collect();
        if !self.vault.open(&opened, None).await.is_ok_and(|values| values.len() == opened.len()) {
            return Err(conflict);
        }
        (admission.first_reply, admission.meter, record.cost) = (Some(kept.into()), None, None);
        let reason = "it repeats a call that has run, so it is not sent and gets that call's reply";
        lift(record, Code::Repeated, reason.into(), Details { first_record, ..Details::default() });
        Ok(())
    }

    /// The approval that lets the call through.
    fn approval(
        &self,
        call: &Call,
        sent: &Sent<'_>,
        record: &DecisionRecord,
        wanted: Option<ApprovalId>,
    ) -> Result<Arc<Approval>, Halt> {
        if sent.body.is_none() {
            let reason = format!(
                "{}, and no approval can be tied to a body that is not read, or is not to be stored",
                record.verdict.reason
            );
            return Err(Refusal {
                policy_ids: record.verdict.policy_ids.clone(),
                ..Refusal::new(Code::CannotHold, reason)
            }
            .into());
        }
        let (digest, verdict, now) = (self.digest(call, sent), &record.verdict, record.time);
        let named = wanted.map(|id| {
            let reason = "the approval has expired, or is not for this call";
            (self.approvals.get(id).filter(|approval| approval.digest == digest))
                .ok_or_else(|| Refusal::new(Code::ApprovalExpired, reason))
        });
        let is_open = |it: &Approval| {
            matches!(self.approvals.status(it, now), Status::Pending | Status::Approved)
        };
        let named =
            named.transpose()?.filter(|approval| approval.covers(verdict) || !is_open(approval));
        let approval =
            named.or_else(|| self.approvals.find(&digest, verdict, now)).ok_or(Halt::Unapproved)?;
        Err(Halt::Refused(match (approval.status(false, now), approval.denial()) {
            (_, Some(denial)) => {
                let comment = denial.by.comment.as_ref().map(|comment| format!(": {comment}"));
                let reason = format!(
                    "a person has denied this call, so do not retry it{}",
                    comment.unwrap_or_default()
                );
                approval.refusal(Code::ApprovalDenied, reason)
            }
            _ if let Some(first) = self.approvals.user_of(&approval, now) => {
                self.conflict(ClaimSort::Approval, first, Some(&approval), record)
            }
            (Status::Approved, _) => return Ok(approval),
            (Status::Pending, _) => return Err(Halt::Unapproved),
            _ => approval.refusal(
                Code::ApprovalExpired,
                "the approval has expired; send the call again to ask for another".into(),
            ),
        }))
    }

    fn conflict(
        &self,
        sort: ClaimSort,
        first: First,
        approval: Option<&Approval>,
        record: &DecisionRecord,
    ) -> Refusal {
        let mut refusal = limits::conflict(sort, first, &self.trace, record.time);
        refusal.details.get_or_insert_default().approval_id = approval.map(|approval| approval.id);
        refusal
    }

    /// Equal exactly for the same action, by the same agent for the same user, with the same
    /// arguments as the agent sent them.
    pub(super) fn digest(&self, call: &Call, sent: &Sent<'_>) -> String {
        let (subject, caller) = (&call.subject, &call.subject.caller);
        let arguments: Vec<_> =
            call.items.iter().flat_map(|item| item.canonical(Numbers::AsSpelt)).collect();
        let (user, resource) = (caller.user.as_deref().unwrap_or_default(), subject.resource.uid());
        let names = [&*caller.agent, user, subject.action.name(), &resource, &subject.tool.judged];
        let names =
            names.into_iter().chain(sent.settings.iter().flat_map(|(name, value)| [*name, value]));
        self.keys.hash("call", names.map(str::as_bytes).chain(arguments.iter().map(Vec::as_slice)))
    }
}

/// Has the record say what stopped the call, or in shadow mode what would have stopped it first.
pub(super) fn overrule(record: &mut DecisionRecord, refusal: &Refusal) {
    if record.enforced || record.verdict.decision < Decision::ApprovalNeeded {
        let Verdict { decision, code, reason, .. } = Verdict::refusing(refusal);
        let verdict = &mut record.verdict;
        (verdict.decision, verdict.code, verdict.reason) = (decision, code, reason);
        (verdict.policy_ids, record.details) =
            (refusal.policy_ids.clone(), refusal.details.clone());
    }
}

/// Sanitizing still applies to a call that needs no further approval.
fn lift(record: &mut DecisionRecord, code: Code, reason: String, details: Details) {
    let verdict = &mut record.verdict;
    verdict.decision =
        if verdict.sanitized.is_empty() { Decision::Allow } else { Decision::Sanitize };
    (verdict.code, verdict.reason, record.details) = (code, reason, Some(details.into()));
}
