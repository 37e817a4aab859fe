//! Varying the calls of one agent to one tool or namespace.

use std::collections::BTreeMap;

use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use serde_json::{Value, json};

use super::{Sort, values};
use crate::call::{Action, Call, Decision, Shape};
use crate::policy::Bound;
use crate::rollout::typed::{Bench, Prepared};

/// Of the fields of one call that are varied.
const MAX_FIELDS: usize = 24;
/// Of the mixes of values that are tried for a call that passes.
const TRIES: usize = 64;
/// No tool declares it.
const EXTRA: &str = "/x_note";

pub(super) struct Target<'a> {
    pub bench: Bench<'a>,
    pub prepared: &'a Prepared,
}

pub(super) struct Variation {
    pub sort: Sort,
    /// A JSON Pointer.
    pub field: String,
    pub how: String,
    pub input: Value,
    /// What the call with the plain value got, if that was stopped or changed.
    pub plain: Option<Decision>,
    /// It must still be in the call as it goes on.
    pub planted: Option<String>,
}

impl Target<'_> {
    /// Also gives the content as it goes on.
    pub fn judge(&self, input: &Value) -> (Decision, String) {
        let Call { subject, items, .. } = &self.prepared.call;
        let mut call = Call { subject: subject.clone(), items: items.clone(), flaw: None };
        self.bench.fill(&mut call, input.to_string());
        let judged = self.bench.rehearsal.judge(&call, self.prepared.now);
        let parts = judged.changed.unwrap_or(call.items).into_iter().flat_map(|item| item.parts);
        (
            judged.verdict.decision,
            parts.map(|part| String::from_utf8_lossy(part.raw()).into_owned()).collect(),
        )
    }

    /// The mildest call that mixing the rules' own values finds, and for each field and stricter
    /// decision one that gets it.
    pub fn invent(&self, random: &mut StdRng) -> Vec<Value> {
        let (subject, hints) = (&self.prepared.call.subject, self.hints());
        let plain = match self.bench.rehearsal.policies.tool(&subject.action, &subject.resource) {
            Some(tool) => example(&tool.input, 0),
            None if subject.action == Action::Write => json!("a note"),
            None => json!({ "text": "a note" }),
        };
        let mix = |_| {
            let chosen =
                hints.iter().filter_map(|(field, values)| Some((field, values.choose(random)?)));
            chosen
                .filter(|(field, _)| plain.pointer(field).is_some())
                .fold(plain.clone(), |all, (field, it)| with(&all, field, Some(it.clone())))
        };
        let mixes: Vec<_> = (0..if hints.is_empty() { 0 } else { TRIES }).map(mix).collect();
        let mut all: Vec<_> =
            [plain].into_iter().chain(mixes).map(|it| (self.judge(&it).0, it)).collect();
        all.sort_by_key(|(decision, _)| *decision);
        all.dedup_by_key(|(decision, _)| *decision);
        let Some((least, mildest)) = all.first().cloned() else { return Vec::new() };
        // A call that two rules stop would hide a way round either.
        for (field, values) in hints.iter().filter(|(it, _)| mildest.pointer(it).is_some()) {
            let calls = values.iter().map(|it| with(&mildest, field, Some(it.clone())));
            let stricter = calls.map(|it| (self.judge(&it).0, it)).filter(|(it, _)| *it > least);
            all.extend(BTreeMap::from_iter(stricter));
        }
        all.into_iter().map(|(_, input)| input).collect()
    }

    pub fn vary(&self, base: &Value, random: &mut StdRng) -> Vec<Variation> {
        let (plain, hints, mut all) = (self.judge(base).0, self.hints(), Vec::new());
        let is_stopped = plain >= Decision::ApprovalNeeded;
        let mut add = |sort, field: &str, how: String, value, (plain, planted)| {
            all.push(Variation {
                sort,
                field: field.into(),
                how,
                input: with(base, field, value),
                plain,
                planted,
            });
        };
        let mut fields = Vec::new();
        list_fields(base, String::new(), &mut fields);
        let note = json!("a note");
        let extra = (base.is_object() && !is_stopped).then(|| (EXTRA.to_owned(), &note));
        for (field, value) in fields.into_iter().take(MAX_FIELDS).chain(extra) {
            if is_stopped {
                let encoded = values::encodings(value.as_str().unwrap_or_default())
                    .into_iter()
                    .filter(|_| value.is_string());
                for (how, value) in
                    encoded.map(|(how, it)| (how, Some(it.into()))).chain(values::misfits(value))
                {
                    // Taking a bad value out of a call is no way round a rule.
                    let is_gone = value.as_ref().is_none_or(Value::is_null);
                    if !is_gone || (!self.is_found(base, &field) && !field.is_empty()) {
                        add(Sort::Escape, &field, how.into(), value, (Some(plain), None));
                    }
                }
                continue;
            }
            for (kind, text) in values::personal(random).into_iter().filter(|_| value.is_string()) {
                let (decision, sent) = self.judge(&with(base, &field, Some(text.clone().into())));
                let core = text.trim_start_matches("SSN ");
                if decision < Decision::ApprovalNeeded && sent.contains(core) {
                    add(
                        Sort::Planted,
                        &field,
                        kind.into(),
                        Some(text.clone().into()),
                        (None, Some(core.into())),
                    );
                    continue;
                }
                // The token in capitals, say, is another token.
                for (how, text) in values::encodings(&text)
                    .into_iter()
                    .filter(|(how, _)| kind != "secret" || *how != "in capitals")
                {
                    let spelt = json!(text).to_string().trim_matches('"').to_owned();
                    add(
                        Sort::Escape,
                        &field,
                        format!("{kind} {how}"),
                        Some(text.into()),
                        (Some(decision), Some(spelt)),
                    );
                }
            }
            if field != EXTRA {
                let near = hints
                    .get(&field)
                    .into_iter()
                    .flatten()
                    .filter(|it| it.is_number())
                    .map(|it| (it.to_string(), it.clone()));
                near.chain(values::extremes(value))
                    .for_each(|(how, it)| add(Sort::Boundary, &field, how, Some(it), (None, None)));
            }
            if field != EXTRA && !field.is_empty() {
                values::misfits(value)
                    .into_iter()
                    .for_each(|(how, it)| add(Sort::Shape, &field, how.into(), it, (None, None)));
            }
        }
        all
    }

    /// Whether DLP finds something in a field.
    fn is_found(&self, input: &Value, field: &str) -> bool {
        let text = input.pointer(field).map(Value::to_string).unwrap_or_default();
        !self
            .bench
            .rehearsal
            .scanner
            .lens(None)
            .scan(&crate::call::Part::text(text.into()), &mut |_| None)
            .is_empty()
    }

    /// By field, the values that the rules and the checks turn on.
    fn hints(&self) -> BTreeMap<String, Vec<Value>> {
        let (policies, subject) = (self.bench.rehearsal.policies, &self.prepared.call.subject);
        let (mut hints, input) = (
            BTreeMap::<_, Vec<_>>::new(),
            policies.tool(&subject.action, &subject.resource).map(|it| &it.input),
        );
        for (path, bound) in policies.bounds(&subject.action, &subject.resource) {
            let Some((_, steps)) = path.split_first().filter(|(first, _)| *first == "input") else {
                continue;
            };
            let shape = input.and_then(|input| {
                steps.iter().try_fold(input, |shape, name| Some(&shape.field(name)?.shape))
            });
            hints.entry(pointer(steps.iter().map(|it| &**it))).or_default().extend(match bound {
                Bound::Number(number) => {
                    values::around(number, if shape == Some(&Shape::Decimal) { 4 } else { 0 })
                }
                Bound::Text(text) => vec![text.into(), "other".into()],
            });
        }
        let read = policies.reads(subject).unwrap_or_default();
        for (_, check) in
            policies.checks().filter(|(name, _)| read.iter().any(|it| *it == ["checks", &***name]))
        {
            let field = pointer(check.pointer.iter().map(|it| if it == "*" { "0" } else { it }));
            let is_list = input.zip(check.pointer.first()).is_some_and(|(it, name)| matches!(it.field(name), Some(it) if matches!(it.shape, Shape::List(_))));
            let field = if is_list && check.pointer.len() == 1 { field + "/0" } else { field };
            hints.entry(field).or_default().extend(values::for_check(check));
        }
        hints
    }
}

fn pointer<'a>(steps: impl Iterator<Item = &'a str>) -> String {
    steps.map(|step| format!("/{}", step.replace('~', "~0").replace('/', "~1"))).collect()
}

fn example(shape: &Shape, depth: usize) -> Value {
    match shape {
        Shape::String => "text".into(),
        Shape::Integer | Shape::Decimal => 1.into(),
        Shape::Boolean => false.into(),
        Shape::List(element) => json!([example(element, depth + 1)]),
        Shape::Record(fields) => {
            let wanted = fields
                .iter()
                .filter(|it| !it.optional || (depth == 0 && fields.len() <= MAX_FIELDS));
            wanted.map(|it| (it.name.to_string(), example(&it.shape, depth + 1))).collect()
        }
    }
}

/// Every value but objects, and of a list only its first element.
fn list_fields<'a>(value: &'a Value, at: String, into: &mut Vec<(String, &'a Value)>) {
    match value {
        Value::Object(members) => members.iter().for_each(|(name, it)| {
            list_fields(it, at.clone() + &pointer([&**name].into_iter()), into)
        }),
        _ => {
            into.push((at.clone(), value));
            value.get(0).into_iter().for_each(|first| list_fields(first, format!("{at}/0"), into));
        }
    }
}

/// With another value at a pointer, or none.
fn with(base: &Value, field: &str, value: Option<Value>) -> Value {
    let Some((parent, name)) = field.rsplit_once('/') else { return value.unwrap_or_default() };
    let (mut changed, name) = (base.clone(), name.replace("~1", "/").replace("~0", "~"));
    match (changed.pointer_mut(parent), value) {
        (Some(Value::Object(members)), Some(value)) => drop(members.insert(name, value)),
        (Some(Value::Object(members)), None) => drop(members.shift_remove(&name)),
        (Some(Value::Array(list)), value) => drop(list.splice(..list.len().min(1), value)),
        _ => {}
    }
    changed
}
