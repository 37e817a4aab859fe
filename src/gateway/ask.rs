//! Asking a person: the approval that a call shares, or a new one with the call stored beside it.

use std::collections::BTreeSet;
use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine};
use percent_encoding::{CONTROLS, percent_encode};

use super::admit::overrule;
use super::case::Case;
use super::{Arrival, Gateway, Handled, Sent, unblocking};
use crate::approval::{Approval, HeldCall, Status, Turn, excerpt, preview};
use crate::call::{ApprovalId, Call, Code, Decision, Details, Item, Kind, Name, Part, Refusal};
use crate::clock::Time;
use crate::config::Replacement;
use crate::dlp::Spelling;
use crate::handles::Values;
use crate::trace::DecisionRecord;

/// Of one call's body, and of all that is stored for one agent's pending calls. They are stored before anyone
/// has approved them, and no limit counts them.
const MAX_BODY: usize = 1 << 20;
const MAX_PENDING_BYTES: usize = 16 << 20;

/// An approval, and the id of the call's record.
type Asked<R> = Result<(Arc<Approval>, String), Handled<R>>;

enum Found<'a> {
    Shared(Arc<Approval>),
    Room(Box<Draft>, Turn<'a>),
}

/// All of a new approval that takes time to make.
struct Draft {
    held: HeldCall,
    excerpt: (String, bool),
    /// The values of the handles in what approvers see.
    issued: Values,
    hidden: Vec<Name>,
    bytes: usize,
}

impl Gateway {
    pub(super) async fn ask<R>(
        &self,
        arrival: Arrival,
        call: &Call,
        mut case: Case,
        sent: &Sent<'_>,
    ) -> Asked<R> {
        let digest = self.digest(call, sent);
        let found = async {
            if let Some(approval) = self.shared(&digest, &case.record, arrival.time) {
                return Ok(Found::Shared(approval));
            }
            if sent.body.as_ref().is_some_and(|body| body.len() > MAX_BODY) {
                let reason =
                    "the call needs approval, and a body of over 1 MiB cannot wait for one";
                return Err(Refusal::new(Code::CannotHold, reason));
            }
            self.has_room(call, 0)?;
            let (draft, turn) = (self.draft(call, &case, sent)?, self.approval_turn().await?);
            match self.shared(&digest, &case.record, arrival.time) {
                Some(approval) => Ok(Found::Shared(approval)),
                None => self.has_room(call, draft.bytes).map(|()| Found::Room(draft.into(), turn)),
            }
        };
        match found.await {
            Ok(Found::Shared(approval)) => {
                let id = self
                    .record_refusal(arrival, (naming(case.record, approval.id), case.traces))
                    .await;
                Ok((
                    approval,
                    id.map_err(|failure| Handled::refused(Decision::Deny, None, failure))?,
                ))
            }
            Ok(Found::Room(draft, turn)) => {
                self.open(arrival, call, case, digest, *draft, turn).await
            }
            Err(refusal) => {
                overrule(&mut case.record, &refusal);
                Err(self.refuse(arrival, (case.record, case.traces), refusal).await)
            }
        }
    }

    /// One that was approved and used since the call `came` is still the one that it shares.
    fn shared(&self, digest: &str, record: &DecisionRecord, came: Time) -> Option<Arc<Approval>> {
        let just_used =
            || self.last_used(digest).filter(|it| it.votes.iter().any(|vote| vote.time >= came));
        self.approvals.find(digest, &record.verdict, Time::now()).or_else(just_used)
    }

    fn last_used(&self, digest: &str) -> Option<Arc<Approval>> {
        let same = self.approvals.of_call(digest, Time::now()).into_iter();
        same.filter(|(status, _)| *status == Status::Used)
            .map(|(_, it)| it)
            .max_by_key(|it| it.created)
    }

    fn has_room(&self, call: &Call, bytes: usize) -> Result<(), Refusal> {
        let (most, mut pending) =
            (self.config.approvals.max_pending, self.approvals.pending(Time::now()));
        pending.retain(|approval| approval.agent_id == call.subject.caller.agent);
        let reached = if pending.len() >= most {
            format!("its `max_pending` of {most}")
        } else if pending.iter().map(|approval| approval.bytes).sum::<usize>() + bytes
            > MAX_PENDING_BYTES
        {
            "16 MiB of pending calls".to_owned()
        } else {
            return Ok(());
        };
        let reason = format!(
            "the call needs approval, and this agent has reached {reached}; retry when some are decided"
        );
        Err(Refusal::new(Code::TooManyApprovals, reason)
            .with(Details { retry_after: Some(60), ..Details::default() }))
    }

    fn draft(&self, call: &Call, case: &Case, sent: &Sent<'_>) -> Result<Draft, Refusal> {
        let (caller, mut issued) = (&call.subject.caller, Values::new());
        let judge = self.judge_of(&call.subject, &case.policies, case.record.time);
        // An approver has to see an attempt at injection, to judge it.
        let kinds: BTreeSet<_> =
            self.scanner.kinds().filter(|kind| *kind != Kind::INJECTION).collect();
        let keys = call.items.iter().filter_map(|item| Some(("key", item.key.as_deref()?)));
        let (names, texts): (Vec<_>, Vec<_>) =
            sent.settings.iter().map(|(name, text)| (*name, &**text)).chain(keys).unzip();
        let named = Item {
            parts: texts.iter().map(|text| Part::text(text.to_string().into())).collect(),
            ..Item::default()
        };
        let mut found = case.judged.dlp.clone();
        named.parts.iter().for_each(|part| {
            drop(judge.lens.scan(part, &mut |seen| {
                found.extend(seen.kinds.iter().filter(|_| !seen.is_handle));
                None
            }))
        });
        let is_hidden = |kind: &&Kind| self.scanner.replacement(**kind) != Replacement::Handle;
        let hidden: Vec<_> =
            found.intersection(&kinds).filter(is_hidden).map(|kind| kind.0.into()).collect();

        let mut sanitize = |item: &Item| {
            let mut clean = self.vault.mint.sanitize(
                item,
                &kinds,
                &judge.lens_of(item),
                caller,
                Spelling::Bracketed,
            )?;
            issued.append(&mut clean.issued);
            Ok::<_, Refusal>(clean.item)
        };
        let show = |named: &Item, items: &[Item]| {
            let texts =
                named.parts.iter().map(|part| String::from_utf8_lossy(part.raw()).into_owned());
            preview(&names.iter().copied().zip(texts).collect::<Vec<_>>(), items)
        };
        let arguments = unblocking(&call.items, || {
            let items: Result<Vec<_>, _> = call.items.iter().map(&mut sanitize).collect();
            Ok::<_, Refusal>(show(&sanitize(&named)?, &items?))
        })?;
        let headers =
            sent.head.headers.iter().filter(|(name, _)| !name.as_str().starts_with("aegis-"));
        let encode = |bytes| percent_encode(bytes, &const { CONTROLS.add(b'%') }).to_string();
        let body = sent.body.as_deref().unwrap_or_default();
        let held = HeldCall {
            method: sent.head.method.to_string(),
            target: sent.head.uri.path_and_query().map(ToString::to_string).unwrap_or_default(),
            headers: headers
                .map(|(name, value)| (name.to_string(), encode(value.as_bytes())))
                .collect(),
            body: BASE64_STANDARD.encode(body),
            session: caller.session.clone(),
            user: caller.user.clone(),
            arguments,
            unsanitized: (!hidden.is_empty()).then(|| show(&named, &call.items)),
            handles: issued.keys().chain(&case.inspection.handles).cloned().collect(),
        };
        let bytes = held.body.len()
            + held.arguments.len()
            + held.unsanitized.as_ref().map_or(0, String::len);
        Ok(Draft { excerpt: excerpt(&held.arguments), held, issued, hidden, bytes })
    }

    async fn open<R>(
        &self,
        arrival: Arrival,
        call: &Call,
        case: Case,
        digest: String,
        draft: Draft,
        turn: Turn<'_>,
    ) -> Asked<R> {
        let (id, Draft { held, excerpt: (excerpt, excerpt_is_whole), issued, hidden, bytes }) =
            (ApprovalId(rand::random()), draft);
        let committed = self.commit_refusal(arrival, (naming(case.record, id), case.traces)).await;
        let (receipt, record) =
            committed.map_err(|failure| Handled::refused(Decision::Deny, None, failure))?;
        let approval = Approval {
            id,
            repeats: self.last_used(&digest).map(|used| used.id),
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
            hidden,
            bytes,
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
        let (stored, id) = (stored.await, receipt.id().to_owned());
        let unstored = |error| {
            Refusal::new(
                Code::StoreUnavailable,
                format!("the call needs approval, and cannot be stored: {error}"),
            )
        };
        Ok((
            stored.map_err(|error| {
                Handled::refused(Decision::Deny, Some(id.clone()), unstored(error))
            })?,
            id,
        ))
    }
}

fn naming(record: DecisionRecord, id: ApprovalId) -> DecisionRecord {
    DecisionRecord {
        details: Some(Details { approval_id: Some(id), ..Details::default() }.into()),
        ..record
    }
}
