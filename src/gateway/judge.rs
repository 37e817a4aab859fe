//! Open, decide, sanitize, and decide again. Like `decide`, this is pure.

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet};

use super::inspect::Inspection;
use crate::call::{
    Action, Call, Code, Decision, Item, Kind, Mode, Refusal, Shape, Subject, Verdict,
};
use crate::clock::Time;
use crate::dlp::{Lens, Sighting, Spelling, Swap};
use crate::handles::{Mint, Values};
use crate::json::Scaled;
use crate::policy::{Opening, PolicySet, Question, decide, decide_request};

/// Of values put in place of handles in one item. One handle can be repeated many times.
const MAX_OPENED: usize = 8 << 20;

pub(super) struct Judge<'a> {
    pub subject: &'a Subject,
    pub lens: Lens<'a>,
    pub mint: &'a Mint,
    pub policies: &'a PolicySet,
    pub now: Time,
}

#[derive(Debug)]
pub(super) struct Judged {
    pub verdict: Verdict,
    /// The kinds in the call as it came.
    pub dlp: BTreeSet<Kind>,
    /// All of the call's items as they go on, if opening or sanitizing changed any.
    pub changed: Option<Vec<Item>>,
    /// The values of the handles that sanitizing made.
    pub issued: Values,
    /// The indices of the items that need an approval themselves.
    pub unapproved: BTreeSet<usize>,
}

impl Judge<'_> {
    /// In shadow mode handles are opened, and nothing else is changed.
    pub fn judge(&self, call: &Call, inspection: &Inspection) -> Judged {
        let enforced = self.subject.mode == Mode::Enforce;
        let (mut issued, mut changed, mut unapproved) =
            (Values::new(), BTreeMap::new(), BTreeSet::new());
        let verdicts =
            call.items.iter().zip(&inspection.dlp).enumerate().map(|(index, (item, dlp))| {
                let opened = self.open(index, Cow::Borrowed(item), inspection)?;
                let verdict = self.judge_opened(&opened, dlp, inspection);
                let (verdict, sanitized) = match verdict.sanitized.is_empty() {
                    true => (verdict, None),
                    false => self.sanitize(index, item, &opened, verdict, inspection),
                };
                match (sanitized.filter(|_| enforced), opened) {
                    (Some((item, mut values)), _) => {
                        issued.append(&mut values);
                        changed.insert(index, item);
                    }
                    (None, Cow::Owned(opened)) => drop(changed.insert(index, opened)),
                    (None, Cow::Borrowed(_)) => {}
                }
                unapproved.extend((verdict.decision == Decision::ApprovalNeeded).then_some(index));
                Ok(verdict)
            });
        let verdicts =
            verdicts.map(|verdict| verdict.unwrap_or_else(|flaw| Verdict::refusing(&flaw)));
        let verdict = match (verdicts.reduce(Verdict::and), &inspection.flaw) {
            (_, Some(flaw)) => Verdict::refusing(flaw),
            (Some(verdict), None) => verdict,
            (None, None) => self.decide(&Item::default(), &BTreeSet::new()),
        };
        let stopped = enforced && verdict.decision == Decision::Deny;
        let changed = (!changed.is_empty() && !stopped).then(|| {
            let pick = |(index, item): (usize, &Item)| {
                changed.remove(&index).unwrap_or_else(|| item.clone())
            };
            call.items.iter().enumerate().map(pick).collect()
        });
        let issued = if stopped { Values::new() } else { issued };
        Judged {
            verdict,
            dlp: inspection.dlp.iter().flatten().copied().collect(),
            changed,
            issued,
            unapproved,
        }
    }

    fn judge_opened(
        &self,
        opened: &Item,
        dlp: &BTreeSet<Kind>,
        inspection: &Inspection,
    ) -> Verdict {
        if self.subject.action == Action::Reveal {
            return self.judge_revealing(opened, dlp, inspection);
        }
        match self.fit_pin(opened) {
            Ok(()) => self.decide(opened, dlp),
            Err(cause) => Verdict::refusing(&Refusal::new(
                Code::InvalidArguments,
                format!("the arguments do not fit the tool's pinned schema: {cause}"),
            )),
        }
    }

    /// A call to `/v1/reveal` is denied if it has handles and the rules open none of them.
    fn judge_revealing(
        &self,
        item: &Item,
        dlp: &BTreeSet<Kind>,
        inspection: &Inspection,
    ) -> Verdict {
        match inspection.permitted().chain(inspection.openings.values()).next() {
            Some(opening) => opening.verdict.clone(),
            None if self.could_open(self.subject) => Verdict::new(
                Decision::Allow,
                Code::Permitted,
                "there is nothing to open".into(),
                Vec::new(),
            ),
            None => {
                let opening = Some(Opening { kind: "", path: "", checks: &BTreeMap::new() });
                decide(
                    &Question { subject: self.subject, item, dlp, opening },
                    self.policies,
                    self.now,
                )
            }
        }
    }

    /// Puts its value in place of each handle that may be opened.
    pub fn open<'i>(
        &self,
        index: usize,
        item: Cow<'i, Item>,
        inspection: &Inspection,
    ) -> Result<Cow<'i, Item>, Refusal> {
        if inspection.values.is_empty() {
            return Ok(item);
        }
        let (input, mut bytes) = (self.input(&self.subject_of(&item)), 0);
        let visit = &mut |seen: &Sighting<'_>| {
            let (field, handle) =
                (seen.field.filter(|_| seen.is_handle)?, seen.text.to_ascii_lowercase());
            let opening = inspection.openings.get(&self.place(index, seen, field))?;
            let permitted = opening.is_permitted() && opening.handles.contains(&handle);
            let value = &inspection.values.get(&handle).filter(|_| permitted)?.value;
            bytes += value.len();
            (bytes <= MAX_OPENED).then_some(())?;
            let shape =
                input.and_then(|input| field.steps().into_iter().try_fold(input, Shape::below));
            let digits = if opening.kind.is_number() {
                value.replace([' ', '-', '+', '(', ')', '.'], "")
            } else {
                value.clone()
            };
            let is_number = matches!(shape, Some(Shape::Integer | Shape::Decimal))
                && Scaled::parse(&digits, 0).is_some();
            Some(if is_number { Swap::Number(digits) } else { Swap::Text(value.clone()) })
        };
        let opened = self.lens_of(&item).rewrite_item(&item, visit).map_err(|_| {
            Refusal::new(
                Code::Malformed,
                "the content would not be well formed with its handles opened",
            )
        })?;
        if bytes > MAX_OPENED {
            return Err(Refusal::new(Code::TooLarge, "the values of its handles are over 8 MiB"));
        }
        Ok(opened.map_or(item, Cow::Owned))
    }

    /// Sanitizes what the agent sent and then opens its handles, so that opened values stay.
    fn sanitize(
        &self,
        index: usize,
        sent: &Item,
        opened: &Item,
        verdict: Verdict,
        inspection: &Inspection,
    ) -> (Verdict, Option<(Item, Values)>) {
        let attempt = |spelling| {
            let caller = &self.subject.caller;
            let clean = self.mint.sanitize(
                sent,
                &verdict.sanitized,
                &self.lens_of(sent),
                caller,
                spelling,
            )?;
            let item = self.open(index, Cow::Owned(clean.item), inspection)?.into_owned();
            self.keeps_schema(opened, &item)?;
            Ok::<_, Refusal>((item, clean.issued, clean.dlp))
        };
        let (item, issued, dlp) =
            match attempt(Spelling::Bracketed).or_else(|_| attempt(Spelling::Bare)) {
                Ok(sanitized) => sanitized,
                Err(refusal) => {
                    return (
                        Verdict { policy_ids: verdict.policy_ids, ..Verdict::refusing(&refusal) },
                        None,
                    );
                }
            };
        // The tool will get the changed values, so the rules must hold for those too.
        let again = self.decide(&item, &dlp);
        // A replacement can bring a value of another kind to light.
        if again.decision != Decision::Deny && !again.sanitized.is_subset(&verdict.sanitized) {
            return self.sanitize(index, sent, opened, verdict.and(again), inspection);
        }
        let verdict = match again.decision {
            Decision::Allow | Decision::Sanitize => verdict,
            _ => verdict
                .and(Verdict { reason: format!("once sanitized: {}", again.reason), ..again }),
        };
        (verdict, Some((item, issued)))
    }

    /// Refuses a change that breaks the schema of the tool's arguments, or of its result.
    pub fn keeps_schema(&self, before: &Item, after: &Item) -> Result<(), Refusal> {
        let subject = self.subject_of(before);
        let schema = match subject.action {
            Action::Receive => (self.policies.server(subject.resource.name()))
                .and_then(|server| {
                    server.tools.get(&subject.tool.judged)?.pin.as_ref()?.output.as_ref()
                })
                .map(|(shape, constraints)| (shape, constraints)),
            _ => (self.policies.tool(&subject.action, &subject.resource))
                .map(|tool| (&tool.input, &*tool.constraints)),
        };
        let mut pairs = before.arguments().zip(after.arguments());
        let broken = schema.and_then(|(shape, constraints)| {
            pairs.find_map(|(before, after)| constraints.broken(shape, before, after.root))
        });
        broken.map_or_else(|| self.fit_pin(after), Err).map_err(|cause| {
            let reason = format!("once sanitized, it would not fit the tool's schema: {cause}");
            Refusal::new(Code::CannotSanitize, reason)
        })
    }

    fn fit_pin(&self, item: &Item) -> Result<(), String> {
        let tool = self.policies.tool(&self.subject.action, &self.subject.resource);
        let Some(pin) =
            tool.filter(|_| item.judged_as.is_none()).and_then(|tool| tool.pin.as_ref())
        else {
            return Ok(());
        };
        let arguments = item.arguments().next().map(|arguments| arguments.root.raw());
        pin.validate(arguments.filter(|raw| *raw != "null").unwrap_or("{}"))
    }

    fn decide(&self, item: &Item, dlp: &BTreeSet<Kind>) -> Verdict {
        let question = Question { subject: &self.subject_of(item), item, dlp, opening: None };
        decide_request(&question, self.policies, self.now)
    }

    pub fn input(&self, subject: &Subject) -> Option<&Shape> {
        self.policies.tool(&subject.action, &subject.resource).map(|tool| &tool.input)
    }

    pub fn subject_of(&self, item: &Item) -> Cow<'_, Subject> {
        self.subject.of_item(item)
    }

    /// An item in another namespace has that one's field rules.
    pub fn lens_of(&self, item: &Item) -> Cow<'_, Lens<'_>> {
        match item.resource.as_ref().filter(|resource| **resource != self.subject.resource) {
            Some(resource) => Cow::Owned(self.lens.scanner.lens(Some((resource, "")))),
            None => Cow::Borrowed(&self.lens),
        }
    }
}
