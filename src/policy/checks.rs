//! Evaluates a named check on an item.

use crate::call::{Arguments, Field, Item, Part, Place, Shape, same_but_for_case};
use crate::config::{Check, Literal, PLACES, Quantifier, Test, normal_path};
use crate::json::{Scaled, Type, Value};

/// `None` when a value does not fit the check, which a `forbid` that reads it takes as a denial.
pub(super) fn evaluate(check: &Check, item: &Item, declared: &[Field]) -> Option<bool> {
    let (mut count, mut passed, mut places) = (0, 0, 0);
    let first = check.pointer.first();
    // The upstream may well find fields in a body in which we could not.
    let unread = |part: &Part| {
        part.place == Place::Body && !part.raw().is_empty() && part.arguments().is_none()
    };
    let is_list = |field: &Field| {
        item.arguments()
            .any(|given| given.root.get(&field.name).is_some_and(|value| value.ty() == Type::Array))
    };
    let mut single = declared.iter().filter(|field| {
        first.is_some_and(|step| **step == *field.name) && !matches!(field.shape, Shape::List(_))
    });
    if item.parts.iter().any(unread) || single.any(is_list) {
        return None;
    }
    for arguments in item.arguments() {
        let (root, before) = (arguments.root, count);
        let scalar = !matches!(root.ty(), Type::Object | Type::Array);
        if scalar && first.is_some_and(|step| step != "*") {
            continue;
        }
        select(root, &check.pointer, &mut |value| {
            let mut results =
                check.tests.iter().map(|test| passes(test, Arguments { root: value, ..arguments }));
            count += 1;
            passed += usize::from(results.try_fold(true, |all, result| Some(all & result?))?);
            Some(())
        })?;
        places += usize::from(count > before);
    }
    // With the field in both the query and the body, nobody knows which the upstream will take.
    if places > 1 || (count == 0 && item.unscanned) {
        return None;
    }
    let holds = match check.quantifier {
        Quantifier::All => passed == count,
        Quantifier::Any => passed > 0,
    };
    Some(holds && check.max_items.is_none_or(|most| count <= most))
}

/// Visits what the pointer selects. A list at its end stands for its elements.
fn select(
    value: Value<'_>,
    steps: &[String],
    visit: &mut dyn FnMut(Value<'_>) -> Option<()>,
) -> Option<()> {
    let Some((step, rest)) = steps.split_first() else {
        return match value.ty() {
            Type::Null => Some(()),
            Type::Array => {
                value.elements().filter(|element| element.ty() != Type::Null).try_for_each(visit)
            }
            _ => visit(value),
        };
    };
    match (value.ty(), step.parse::<usize>()) {
        (Type::Null, _) => Some(()),
        (Type::Array, _) if step == "*" => {
            value.elements().try_for_each(|element| select(element, rest, visit))
        }
        (_, _) if step == "*" => select(value, rest, visit),
        (Type::Array, Ok(index)) => {
            value.elements().nth(index).map_or(Some(()), |element| select(element, rest, visit))
        }
        (Type::Object, _) => value.members().try_for_each(|(key, member)| match key.as_str()? {
            key if key == **step => select(member, rest, visit),
            key => (!same_but_for_case(&key, step)).then_some(()),
        }),
        (_, Ok(0)) => select(value, rest, visit),
        _ => None,
    }
}

fn passes(test: &Test, value: Arguments<'_>) -> Option<bool> {
    let text = value.root.as_str();
    Some(match test {
        Test::Matches(pattern) => pattern.is_match(&text?),
        Test::Min(least) => number(value, PLACES)?.floor >= *least,
        Test::Max(most) => number(value, PLACES)?.ceil <= *most,
        Test::OneOf(literals) => {
            let equals = |literal: &Literal| match literal {
                Literal::String(listed) => Some(text.as_deref()? == listed),
                Literal::Number(listed) => Some(number(value, PLACES)?.exact() == Some(*listed)),
                Literal::Boolean(listed) => Some(boolean(value)? == *listed),
            };
            literals.iter().filter_map(equals).reduce(|a, b| a || b)?
        }
        Test::Under(folders) => {
            let path = normal_path(&text?)?;
            let inside = |rest: &str| rest.is_empty() || rest.starts_with('/');
            folders.iter().any(|folder| path.strip_prefix(folder).is_some_and(inside))
        }
        Test::Host(hosts) => {
            let host = host_of(&text?)?;
            hosts.iter().any(|listed| {
                listed.strip_prefix('*').map_or(*listed == host, |ending| host.ends_with(ending))
            })
        }
    })
}

/// URL parsers disagree about backslashes, white space and missing slashes, so those don't fit.
fn host_of(text: &str) -> Option<String> {
    let (_, rest) = text.split_once(':')?;
    let authority = rest.strip_prefix("//")?.split(['/', '?', '#']).next()?;
    if authority.is_empty()
        || authority.contains(|c: char| c == '\\' || c.is_whitespace() || c.is_control())
    {
        return None;
    }
    let url = url::Url::parse(text).ok()?;
    let host = url::Host::parse(url.host_str()?.trim_end_matches('.')).ok()?;
    Some(host.to_string())
}

/// A JSON number, or the text of a path, query or form that spells one.
pub(super) fn number(value: Arguments<'_>, places: u8) -> Option<Scaled> {
    match value.root.as_str() {
        Some(text) => Scaled::parse(&text, places).filter(|_| value.untyped),
        None => Scaled::parse(value.root.raw(), places),
    }
}

pub(super) fn boolean(value: Arguments<'_>) -> Option<bool> {
    match (value.root.raw(), value.untyped) {
        ("true", _) | (r#""true""# | r#""True""# | r#""1""#, true) => Some(true),
        ("false", _) | (r#""false""# | r#""False""# | r#""0""#, true) => Some(false),
        _ => None,
    }
}
