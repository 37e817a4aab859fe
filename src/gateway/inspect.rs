//! Scans a call as it came, and asks the `reveal` rules about each handle in it. This is pure.

use std::collections::{BTreeMap, BTreeSet};

use super::judge::Judge;
use crate::call::{
    Action, Call, Code, Decision, Item, Kind, Name, Pointer, Refusal, Shape, Step, Subject,
    Verdict, vocabulary,
};
use crate::dlp::Sighting;
use crate::evidence::Terms;
use crate::handles::Values;
use crate::policy::{self, Question, could_allow, decide};

/// Of distinct handles in a call to a tool that a `reveal` rule covers, counted for each field.
const MAX_HANDLES: usize = 1000;
/// Of the handles in one call or reply, so many are counted and renewed.
const MAX_RENEWED: usize = 10_000;

#[derive(Debug, Default)]
pub(super) struct Inspection {
    /// The kinds in each item.
    pub dlp: Vec<BTreeSet<Kind>>,
    /// Every handle that is in the call.
    pub handles: BTreeSet<String>,
    pub openings: BTreeMap<Place, Opening>,
    /// Those of the handles that may be opened, once they have been looked up.
    pub values: Values,
    pub flaw: Option<Refusal>,
    /// The values in what the agent sends.
    pub terms: Terms,
}

/// An item, a JSON Pointer into it, and the kind that the handles there show.
pub(super) type Place = (usize, String, Option<Kind>);

/// What the rules say of the handles at one place.
#[derive(Debug)]
pub(super) struct Opening {
    pub kind: Kind,
    /// The pointer in the form that is fit to record.
    pub template: String,
    pub handles: BTreeSet<String>,
    pub verdict: Verdict,
}

impl Opening {
    pub fn is_permitted(&self) -> bool {
        self.verdict.decision == Decision::Allow
    }
}

impl Inspection {
    pub fn permitted(&self) -> impl Iterator<Item = &Opening> {
        self.openings.values().filter(|opening| opening.is_permitted())
    }
}

impl Judge<'_> {
    /// Only what goes from the agent to its tool is `outbound`, and can have handles opened.
    pub fn inspect(&self, call: &Call, outbound: bool) -> Inspection {
        let mut inspection = Inspection { flaw: call.flaw.clone(), ..Inspection::default() };
        for (index, item) in call.items.iter().enumerate().filter(|_| call.flaw.is_none()) {
            let subject = self.subject_of(item);
            let (mut dlp, mut placed, mut opens) = (BTreeSet::new(), BTreeMap::new(), None);
            let mut count = 0;
            let mut visit = |seen: &Sighting<'_>| {
                if !seen.is_handle {
                    if outbound {
                        inspection.terms.add_found(
                            seen.kinds.first().copied(),
                            seen.text,
                            self.lens.scanner,
                        );
                    }
                    dlp.extend(seen.kinds);
                    return None;
                }
                let handle = seen.text.to_ascii_lowercase();
                if inspection.handles.len() < MAX_RENEWED {
                    inspection.handles.insert(handle.clone());
                }
                let opens = *opens.get_or_insert_with(|| outbound && self.could_open(&subject));
                let field = seen.field.filter(|_| opens && count <= MAX_HANDLES)?;
                let (_, handles) = (placed.entry(self.place(index, seen, field)))
                    .or_insert_with(|| (self.template(&subject, field), BTreeSet::new()));
                count += usize::from(handles.insert(handle));
                None
            };
            let lens = self.lens_of(item);
            item.parts.iter().for_each(|part| drop(lens.scan(part, &mut visit)));
            if count > MAX_HANDLES {
                let reason = format!("the call has more than {MAX_HANDLES} handles");
                inspection.flaw = Some(Refusal::new(Code::TooLarge, reason));
            }
            let mut checks = BTreeMap::new();
            for (place, (template, handles)) in placed {
                let (kind, verdict) = self.ask(&subject, item, &dlp, &place, &mut checks);
                inspection.openings.insert(place, Opening { kind, template, handles, verdict });
            }
            inspection.dlp.push(dlp);
        }
        inspection
    }

    /// At `/v1/reveal` the caller chooses the fields, so they must not pass for a tool's.
    pub fn place(&self, item: usize, seen: &Sighting<'_>, field: Pointer<'_>) -> Place {
        let path =
            if self.subject.action == Action::Reveal { String::new() } else { field.to_string() };
        (item, path, seen.kinds.first().copied())
    }

    pub fn could_open(&self, subject: &Subject) -> bool {
        matches!(subject.action, Action::Tool(_) | Action::Write | Action::Reveal)
            && could_allow(&Subject { action: Action::Reveal, ..subject.clone() }, self.policies)
    }

    /// A handle that shows no kind is refused wherever one of any kind would be opened.
    fn ask(
        &self,
        subject: &Subject,
        item: &Item,
        dlp: &BTreeSet<Kind>,
        (_, path, shown): &Place,
        checks: &mut BTreeMap<Name, Option<bool>>,
    ) -> (Kind, Verdict) {
        let subject = &Subject { action: Action::Reveal, ..subject.clone() };
        let mut ask = |kind: Kind| {
            let opening = Some(policy::Opening { kind: kind.0, path, checks });
            let verdict =
                decide(&Question { subject, item, dlp, opening }, self.policies, self.now);
            checks.clone_from(&verdict.checks);
            (kind, verdict)
        };
        let mut any = self.lens.scanner.kinds().filter(|_| shown.is_none()).map(&mut ask);
        let permitted = any.find(|(_, verdict)| verdict.decision == Decision::Allow);
        drop(any);
        permitted.unwrap_or_else(|| ask(shown.unwrap_or(Kind::SECRET)))
    }

    /// A key that is neither declared nor a common word may be content.
    fn template(&self, subject: &Subject, field: Pointer<'_>) -> String {
        let (mut shape, mut template) = (self.input(subject), String::new());
        for step in field.steps().into_iter().take(16).filter(|_| subject.action != Action::Reveal)
        {
            let declared = shape.and_then(|shape: &Shape| shape.below(step));
            template += "/";
            template += match (step, shape) {
                (Step::Index(_), _) | (_, Some(Shape::List(_))) => "*",
                (Step::Key(key), _) if declared.is_some() || vocabulary::is_common(key) => key,
                (Step::Key(_), _) => "{}",
            };
            shape = declared;
        }
        template
    }
}
