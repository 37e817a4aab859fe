//! What is kept of a call for an incident: the values that find it, and its arguments.

use std::collections::BTreeSet;

use super::Gateway;
use super::inspect::Inspection;
use super::judge::{Judge, Judged};
use crate::call::{Action, Call, Item, Kind, Subject};
use crate::config::Tier;
use crate::dlp::Spelling;
use crate::evidence::{Captured, CapturedItem, Traces, recipients};

impl Gateway {
    pub(super) fn traces(
        &self,
        call: &Call,
        judge: &Judge<'_>,
        inspection: &mut Inspection,
        judged: &Judged,
    ) -> Traces {
        let is_scratch = |it: &Subject| {
            self.config
                .namespace(&it.resource)
                .is_some_and(|it| matches!(it.tier, Tier::Scratch { .. }))
        };
        let Subject { action, resource, caller, .. } = &call.subject;
        if call.flaw.is_some()
            || !action.needs_permit()
            || *action == Action::Reveal
            || call.subjects().any(|it| is_scratch(&it))
        {
            return Traces::default();
        }
        let (mut terms, passed) =
            (std::mem::take(&mut inspection.terms), judged.changed.as_ref().unwrap_or(&call.items));
        for sealed in inspection.values.values() {
            terms.add_found(
                self.scanner.kinds().find(|kind| kind.0 == sealed.kind),
                &sealed.value,
                &self.scanner,
            );
        }
        inspection
            .handles
            .iter()
            .take(100)
            .for_each(|handle| terms.add_handle(&self.vault.mint.recorded(handle)));
        let tool = judge.policies.tool(action, resource);
        let reached = passed.first().filter(|_| matches!(action, Action::Tool(_))).map(|item| {
            recipients(
                item,
                tool.and_then(|it| it.recipients.as_deref()),
                tool.map_or(&[], |it| it.input.fields()),
            )
        });
        let reached = reached.unwrap_or_default();
        reached.iter().for_each(|recipient| terms.add(recipient));
        for item in call.items.iter().chain(judged.changed.iter().flatten()) {
            if matches!(judge.subject_of(item).action, Action::Write | Action::Delete) {
                terms.add_stored(item);
            }
        }
        let captured = self.config.incidents.capture.map(|_| {
            let each = call.items.iter().zip(&inspection.dlp).map(|(item, dlp)| {
                let clean = self.scrubbed(item, dlp, judge)?;
                Some(CapturedItem::of(
                    &judge.subject_of(item),
                    (item, &clean),
                    dlp,
                    inspection.values.keys(),
                    |name| self.redact(name),
                ))
            });
            let items = Captured::fits(&call.items).then(|| each.collect()).flatten();
            Box::new(Captured { seq: 0, user: caller.user.clone(), recipients: reached, items })
        });
        Traces { clues: terms.clues(&self.keys), captured }
    }

    /// With every kind replaced, whatever the rules say. The values of its handles are not kept.
    fn scrubbed(&self, item: &Item, dlp: &BTreeSet<Kind>, judge: &Judge<'_>) -> Option<Item> {
        if dlp.is_empty() {
            return Some(item.clone());
        }
        let kinds = self.scanner.kinds().filter(|kind| *kind != Kind::INJECTION).collect();
        let scrub = |spelling| {
            self.vault.mint.sanitize(
                item,
                &kinds,
                &judge.lens_of(item),
                &judge.subject.caller,
                spelling,
            )
        };
        scrub(Spelling::Bracketed).or_else(|_| scrub(Spelling::Bare)).ok().map(|clean| clean.item)
    }
}
