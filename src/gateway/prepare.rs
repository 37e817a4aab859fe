//! What a target can see and ask between a call's admission and its record.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::admit::overrule;
use super::case::Case;
use super::{Gateway, record};
use crate::call::{Action, Author, Call, Code, Item, Mode, Name, Provenance, Refusal, Subject};
use crate::policy::{PolicySet, Question, decide};
use crate::trace::DecisionRecord;

pub struct Preparation<'a> {
    pub subject: &'a Subject,
    /// As they go on, opened and sanitized.
    pub items: &'a [Item],
    pub record: &'a mut DecisionRecord,
    gateway: &'a Gateway,
    policies: &'a PolicySet,
    unapproved: &'a BTreeSet<usize>,
}

impl<'a> Preparation<'a> {
    pub(super) fn new(gateway: &'a Gateway, call: &'a Call, case: &'a mut Case) -> Self {
        let items = case.judged.changed.as_ref().unwrap_or(&call.items);
        Self {
            subject: &call.subject,
            items,
            record: &mut case.record,
            gateway,
            policies: &case.policies,
            unapproved: &case.judged.unapproved,
        }
    }

    /// That of an item once it is written, but for its `record`, which has no id yet. A person is
    /// the author only of what they were asked about.
    pub fn provenance(&mut self, index: usize) -> Provenance {
        let (record, caller) = (&mut *self.record, &self.subject.caller);
        let item = self.items.get(index..=index).unwrap_or_default();
        let is_approved = !record.approvers.is_empty() && self.unapproved.contains(&index);
        if is_approved && item.iter().any(|it| self.subject.of_item(it).action != Action::Read) {
            record.author = Author::Human;
        }
        Provenance {
            writer: caller.agent.clone(),
            author: if is_approved { Author::Human } else { caller.author },
            session: record.session.clone().unwrap_or_default(),
            labels: record.labels.clone(),
            written_at: record.time,
            policy_version: record.policy_version.clone(),
            parent_span: record.parent_span.clone(),
            content_hash: record::content_hash(item, &self.gateway.keys),
            ..Provenance::default()
        }
    }

    /// Stops the call. In shadow mode the record only says that it would have.
    pub fn object(&mut self, refusal: Refusal) -> Result<(), Refusal> {
        if self.subject.mode == Mode::Enforce {
            return Err(refusal);
        }
        overrule(self.record, &refusal);
        Ok(())
    }

    /// Asks whether `author` may put an item of the call in the place of `old`.
    pub fn may_replace(
        &mut self,
        item: &Item,
        author: Author,
        old: &Arc<Provenance>,
    ) -> Result<(), Refusal> {
        match may_replace(self.subject, self.record, self.policies, (item, author), old) {
            Ok(permits) => {
                let known = &mut self.record.verdict.policy_ids;
                known.extend(
                    permits.into_iter().filter(|id| !known.contains(id)).collect::<Vec<_>>(),
                );
                Ok(())
            }
            Err(refusal) => self.object(refusal),
        }
    }
}

/// The source of record wins, unless a rule permits `override`. Gives the rules that do.
pub(super) fn may_replace(
    subject: &Subject,
    record: &DecisionRecord,
    policies: &PolicySet,
    (item, author): (&Item, Author),
    old: &Arc<Provenance>,
) -> Result<Vec<Name>, Refusal> {
    if !author.is_model() || old.author.is_model() {
        return Ok(Vec::new());
    }
    let subject = &Subject { action: Action::Override, ..subject.of_item(item).into_owned() };
    let item = &Item { provenance: Some(old.clone()), ..item.clone() };
    let verdict =
        decide(&Question { subject, item, dlp: &record.dlp, opening: None }, policies, record.time);
    let Some(refusal) = Refusal::of(&verdict) else { return Ok(verdict.policy_ids) };
    let reason = format!("a model may not change what a {} wrote: {refusal}", old.author.name());
    Err(Refusal { code: Code::Protected, reason, ..refusal })
}
