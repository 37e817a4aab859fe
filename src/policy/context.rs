//! Builds Cedar's context from typed values. Cedar never sees an agent's JSON, in which it would
//! take `{"__entity": ...}` for an entity.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, LazyLock};

use cedar_policy_core::ast::{self, PartialValue, Value};
use cedar_policy_core::extensions::Extensions;
use smol_str::SmolStr;

use super::decide::Question;
use super::reads::Needs;
use super::{Slice, checks, schema};
use crate::call::{Action, Arguments, Field, Item, Name, Provenance, Shape, Spent};
use crate::clock::Time;
use crate::config::Check;
use crate::json::Type;

/// A Cedar set costs about a hundred times what its JSON does.
const MAX_ELEMENTS: usize = 10_000;

pub(super) type Record = BTreeMap<SmolStr, Value>;

/// A part of the context that is missing or does not fit, and so is left out of it.
#[derive(Debug)]
pub(super) struct Fault {
    pub path: Vec<SmolStr>,
    pub message: String,
}

/// Builds one reading of a call. Numbers with more than four places can be read in two ways.
#[derive(Debug, Default)]
pub(super) struct Builder {
    /// Bit N says that the Nth such number is rounded up.
    round_up: u64,
    /// How many such numbers there were.
    pub inexact: u32,
    pub faults: Vec<Fault>,
    pub checks: BTreeMap<Name, Option<bool>>,
}

impl Builder {
    pub fn rounding(round_up: u64) -> Self {
        Self { round_up, ..Self::default() }
    }

    pub fn build(
        &mut self,
        question: &Question<'_>,
        slice: &Slice,
        all_checks: &BTreeMap<Name, Check>,
        now: Time,
    ) -> Record {
        let Question { subject, item, dlp, opening } = question;
        let caller = &subject.caller;
        let on_memory = matches!(
            subject.action,
            Action::Write | Action::Read | Action::Delete | Action::Override
        );
        let declared = slice.situation.input().map(Shape::fields).unwrap_or_default();
        let mut context = Record::new();
        let mut put = |name: &'static str, value: &mut dyn FnMut(&Needs) -> Option<Value>| {
            context.extend(
                slice
                    .needs
                    .of(name)
                    .and_then(value)
                    .map(|value| (SmolStr::new_static(name), value)),
            );
        };
        put("dlp", &mut |_| Some(Value::set_of_lits(dlp.iter().map(|kind| kind.0.into()), None)));
        put("unscanned", &mut |_| Some(item.unscanned.into()));
        put("labels", &mut |_| Some(strings(&caller.labels)));
        put("chain", &mut |_| {
            Some(Value::set(caller.chain.iter().filter_map(|name| agent(name)), None))
        });
        put("spent", &mut |_| {
            let each =
                caller.spent.iter().filter_map(|(id, used)| Some(((**id).into(), spent(used)?)));
            Some(record(each.collect()))
        });
        put("user", &mut |_| caller.user.as_deref().map(Value::from));
        put("now", &mut |_| datetime(now));
        put("author", &mut |_| on_memory.then(|| caller.author.name().into()));
        put("tool", &mut |_| (!on_memory).then(|| (*subject.tool.judged).into()));
        put("kind", &mut |_| opening.map(|opening| opening.kind.into()));
        put("path", &mut |_| opening.map(|opening| opening.path.into()));
        put("item", &mut |_| item.provenance.as_deref().and_then(stored_item).map(record));
        put("memory", &mut |needs| {
            let facts = slice.situation.tool.iter().flat_map(|tool| &tool.facts);
            let each = facts.filter_map(|(name, fact)| {
                let known = self.fact(name, &fact.shape, caller.facts.get(name), needs.of(name)?);
                Some(((**name).into(), known?))
            });
            Some(record(each.collect()))
        });
        put("checks", &mut |needs| {
            let needed = all_checks.iter().filter(|(name, _)| needs.of(name).is_some());
            let results = needed.filter_map(|(name, check)| {
                let known = opening.map(|opening| opening.checks).or(item.checks.as_deref());
                let known = known.and_then(|known| known.get(name).copied());
                self.check(name, known.unwrap_or_else(|| checks::evaluate(check, item, declared)))
            });
            Some(record(results.collect()))
        });
        put("input", &mut |needs| {
            let find = |name: &str| item.arguments().find_map(|arguments| member(arguments, name));
            let path = &mut vec![SmolStr::new_static("input")];
            Some(self.fields(slice.situation.input()?.fields(), &find, needs, path))
        });
        context
    }

    fn check(&mut self, name: &Name, result: Option<bool>) -> Option<(SmolStr, Value)> {
        self.checks.insert(name.clone(), result);
        if result.is_none() {
            let message = format!("the check `{name}` met a value that does not fit it");
            self.faults.push(Fault { path: vec!["checks".into(), (**name).into()], message });
        }
        Some(((**name).into(), result?.into()))
    }

    fn fact(
        &mut self,
        name: &str,
        shape: &Shape,
        item: Option<&Item>,
        needs: &Needs,
    ) -> Option<Value> {
        let mut fields = stored_item(item?.provenance.as_deref()?)?;
        let Some(needs) = needs.of("value") else { return Some(record(fields)) };
        let mut path = vec!["memory".into(), name.into(), "value".into()];
        match item?.arguments().next().and_then(|given| self.value(shape, given, needs, &mut path))
        {
            Some(value) => drop(fields.insert("value".into(), value)),
            None => {
                let message = format!("the memory value `{name}` is not {}", shape.describe());
                self.faults.push(Fault { path, message });
            }
        }
        Some(record(fields))
    }

    fn fields<'a>(
        &mut self,
        fields: &[Field],
        find: &dyn Fn(&str) -> Option<Arguments<'a>>,
        needs: &Needs,
        path: &mut Vec<SmolStr>,
    ) -> Value {
        let mut values = Record::new();
        for field in fields {
            let Some(needs) = needs.of(&field.name) else { continue };
            path.push((*field.name).into());
            let fault =
                match find(&field.name).map(|given| self.value(&field.shape, given, needs, path)) {
                    Some(Some(value)) => values.insert((*field.name).into(), value).and(None),
                    Some(None) => Some(format!("is not {}", field.shape.describe())),
                    None => (!field.optional).then(|| "is missing".to_owned()),
                };
            self.faults.extend(fault.map(|fault| Fault {
                message: format!(
                    "the field `{}` {fault}",
                    path.get(1..).unwrap_or_default().join(".")
                ),
                path: path.clone(),
            }));
            path.pop();
        }
        record(values)
    }

    /// `None` when the value does not fit its declared type.
    fn value(
        &mut self,
        shape: &Shape,
        given: Arguments<'_>,
        needs: &Needs,
        path: &mut Vec<SmolStr>,
    ) -> Option<Value> {
        match (shape, given.root.ty()) {
            (Shape::String, _) => Some((*given.root.as_str()?).into()),
            (Shape::Boolean, _) => checks::boolean(given).map(Value::from),
            (Shape::Integer, _) => Some(i64::try_from(given.number(0)?.exact()?).ok()?.into()),
            (Shape::Decimal, _) => self.decimal(given),
            (Shape::Record(fields), Type::Object) => {
                Some(self.fields(fields, &|name| member(given, name), needs, path))
            }
            (Shape::List(_), Type::Array) if given.root.elements().nth(MAX_ELEMENTS).is_some() => {
                None
            }
            (Shape::List(shape), Type::Array) => {
                let known = self.faults.len();
                let present = given.root.elements().filter(|element| element.ty() != Type::Null);
                let mut values = Vec::new();
                for root in present {
                    values.push(self.value(shape, Arguments { root, ..given }, needs, path)?);
                    if self.faults.len() > known {
                        break;
                    }
                }
                Some(Value::set(values, None))
            }
            (Shape::List(shape), _) if given.untyped => {
                Some(Value::set([self.value(shape, given, needs, path)?], None))
            }
            (Shape::List(_) | Shape::Record(_), _) => None,
        }
    }

    fn decimal(&mut self, given: Arguments<'_>) -> Option<Value> {
        let number = given.number(4)?;
        let (floor, ceil) = (i64::try_from(number.floor).ok()?, i64::try_from(number.ceil).ok()?);
        let up = self.round_up >> self.inexact.min(63) & 1 == 1;
        self.inexact = self.inexact.saturating_add(u32::from(floor != ceil));
        decimal(if up { ceil } else { floor })
    }
}

/// From ten-thousandths.
fn decimal(scaled: i64) -> Option<Value> {
    static NAME: LazyLock<Option<ast::Name>> = LazyLock::new(|| "decimal".parse().ok());
    let (sign, magnitude) = (if scaled < 0 { "-" } else { "" }, scaled.unsigned_abs());
    construct(NAME.as_ref()?, format!("{sign}{}.{:04}", magnitude / 10_000, magnitude % 10_000))
}

/// The cost is rounded up to Cedar's four places.
fn spent(Spent { calls, cost }: &Spent) -> Option<Value> {
    let cost = decimal(cost.billionths().div_ceil(100_000).try_into().ok()?)?;
    Some(Value::record([("calls", i64::try_from(*calls).ok()?.into()), ("cost", cost)], None))
}

/// A field of an object. A null counts as absent.
fn member<'a>(of: Arguments<'a>, name: &str) -> Option<Arguments<'a>> {
    of.root.get(name).filter(|root| root.ty() != Type::Null).map(|root| Arguments { root, ..of })
}

fn stored_item(provenance: &Provenance) -> Option<Record> {
    let fields = [
        ("author", provenance.author.name().into()),
        ("labels", strings(&provenance.labels)),
        ("writer", agent(&provenance.writer)?),
        ("written_at", datetime(provenance.written_at)?),
    ];
    let owner = provenance.owner.as_deref().map(|owner| ("owner", owner.into()));
    Some(fields.into_iter().chain(owner).map(|(name, value)| (name.into(), value)).collect())
}

fn record(fields: Record) -> Value {
    Value::record_arc(Arc::new(fields), None)
}

fn strings(names: &BTreeSet<Name>) -> Value {
    Value::set_of_lits(names.iter().map(|name| (**name).into()), None)
}

fn agent(name: &str) -> Option<Value> {
    schema::uid("Agent", name).map(Value::from)
}

fn datetime(time: Time) -> Option<Value> {
    static NAME: LazyLock<Option<ast::Name>> = LazyLock::new(|| "datetime".parse().ok());
    construct(NAME.as_ref()?, time.to_millis_string())
}

/// Calls the constructor of one of Cedar's extension types.
fn construct(name: &ast::Name, text: String) -> Option<Value> {
    match Extensions::all_available().func(name).ok()?.call(&[text.into()]) {
        Ok(PartialValue::Value(value)) => Some(value),
        _ => None,
    }
}
