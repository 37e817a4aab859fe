//! What a target can see and ask between a call's admission and its record.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::admit::overrule;
use super::case::Case;
use super::{Gateway, record};
use crate::call::{Action, Author, Call, Code, Item, Mode, Provenance, Refusal, Resource, Subject};
use crate::clock::Time;
use crate::policy::{PolicySet, Question, decide};
use crate::trace::DecisionRecord;

pub struct Preparation<'a> {
    pub subject: &'a Subject,
    /// As they go on, opened and sanitized.
    pub items: &'a [Item],
    pub record: &'a mut DecisionRecord,
    gateway: &'a Gateway,
    policies: &'a PolicySet,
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
        }
    }

    /// That of an item once it is written, but for its `record`, which has no id yet.
    pub fn provenance(&self, item: &Item) -> Provenance {
        record::provenance(self.record, item, &self.gateway.keys)
    }

    /// Stops the call. In shadow mode the record only says that it would have.
    pub fn object(&mut self, refusal: Refusal) -> Result<(), Refusal> {
        if self.subject.mode == Mode::Enforce {
            return Err(refusal);
        }
        overrule(self.record, &refusal);
        Ok(())
    }

    pub fn may_replace(
        &mut self,
        resource: &Resource,
        old: &Arc<Provenance>,
    ) -> Result<(), Refusal> {
        let (author, now) = (self.record.author, self.record.time);
        may_replace(self.subject, author, resource, old, self.policies, now)
            .or_else(|refusal| self.object(refusal))
    }
}

/// The source of record wins, unless a rule permits `override`.
pub(super) fn may_replace(
    subject: &Subject,
    author: Author,
    resource: &Resource,
    old: &Arc<Provenance>,
    policies: &PolicySet,
    now: Time,
) -> Result<(), Refusal> {
    if !author.is_model() || old.author.is_model() {
        return Ok(());
    }
    let subject =
        &Subject { action: Action::Override, resource: resource.clone(), ..subject.clone() };
    let item = &Item { provenance: Some(old.clone()), ..Item::default() };
    let verdict =
        decide(&Question { subject, item, dlp: &BTreeSet::new(), opening: None }, policies, now);
    Refusal::of(&verdict).map_or(Ok(()), |refusal| {
        let reason =
            format!("a model may not change what a {} wrote: {refusal}", old.author.name());
        Err(Refusal { code: Code::Protected, reason, ..refusal })
    })
}
