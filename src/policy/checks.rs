//! Evaluates a named check on an item.

use crate::call::{Arguments, Field, Item};
use crate::config::{Check, Literal, PLACES, Quantifier, Test, normal_path};

/// `None` when a value does not fit the check, which a `forbid` that reads it takes as a denial.
pub(super) fn evaluate(check: &Check, item: &Item, declared: &[Field]) -> Option<bool> {
    let (mut count, mut passed) = (0, 0);
    item.select(&check.pointer, declared, &mut |value| {
        let mut results = check.tests.iter().map(|test| passes(test, value));
        count += 1;
        passed += usize::from(results.try_fold(true, |all, result| Some(all & result?))?);
        Some(())
    })?;
    let holds = match check.quantifier {
        Quantifier::All => passed == count,
        Quantifier::Any => passed > 0,
    };
    Some(holds && check.max_items.is_none_or(|most| count <= most))
}

fn passes(test: &Test, value: Arguments<'_>) -> Option<bool> {
    let text = value.root.as_str();
    Some(match test {
        Test::Matches(pattern) => pattern.is_match(&text?),
        Test::Min(least) => value.number(PLACES)?.floor >= *least,
        Test::Max(most) => value.number(PLACES)?.ceil <= *most,
        Test::OneOf(literals) => {
            let equals = |literal: &Literal| match literal {
                Literal::String(listed) => Some(text.as_deref()? == listed),
                Literal::Number(listed) => Some(value.number(PLACES)?.exact() == Some(*listed)),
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

pub(super) fn boolean(value: Arguments<'_>) -> Option<bool> {
    match (value.root.raw(), value.untyped) {
        ("true", _) | (r#""true""# | r#""True""# | r#""1""#, true) => Some(true),
        ("false", _) | (r#""false""# | r#""False""# | r#""0""#, true) => Some(false),
        _ => None,
    }
}
