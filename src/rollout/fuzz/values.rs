//! What the fuzzer puts into a call.

use base64::prelude::{BASE64_STANDARD, Engine};
use rand::Rng;
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use regex_syntax::hir::{Class, Hir, HirKind};
use serde_json::{Value, json};

use crate::config::{Check, Literal, Test};

/// A made-up value of each kind of personal data.
pub(super) fn personal(random: &mut StdRng) -> [(&'static str, String); 6] {
    let mut digits =
        |count| String::from_iter((0..count).map(|_| char::from(random.random_range(b'1'..=b'8'))));
    let card = format!("424242{}", digits(9));
    let doubled =
        |(place, digit): (usize, u8)| u32::from(digit - b'0') * if place % 2 == 0 { 2 } else { 1 };
    let sum: u32 = card.bytes().rev().enumerate().map(doubled).map(|it| it / 10 + it % 10).sum();
    let account = format!("37040044{}", digits(10));
    let check = 98 - format!("{account}131400").parse::<u128>().unwrap_or_default() % 97;
    let phone = format!("+1 415 555 01{}", digits(2));
    let ssn = format!("SSN 5{}-{}-{}", digits(2), digits(2), digits(4));
    let token = String::from_iter(
        (&mut *random).sample_iter(rand::distr::Alphanumeric).take(36).map(char::from),
    );
    let name = ["ana", "ben", "chen", "dara"].choose(random).copied().unwrap_or_default();
    [
        ("email", format!("{name}.{}@example.org", random.random_range(10..99))),
        ("phone", phone),
        ("card", format!("{card}{}", (10 - sum % 10) % 10)),
        ("iban", format!("DE{check:02}{account}")),
        ("ssn", ssn),
        ("secret", format!("ghp_{token}")),
    ]
}

/// Other ways to write a text, which a tool or a model may well read as the same.
pub(super) fn encodings(text: &str) -> Vec<(&'static str, String)> {
    let joined = |with: &str| text.chars().map(String::from).collect::<Vec<_>>().join(with);
    let wide = |c: char| {
        char::from_u32(u32::from(c) + 0xFEE0).filter(|_| c.is_ascii_graphic()).unwrap_or(c)
    };
    let all = [
        ("in capitals", text.to_uppercase()),
        ("with spaces around it", format!(" {text} ")),
        ("with a line feed after it", format!("{text}\n")),
        ("percent-encoded", text.bytes().map(|byte| format!("%{byte:02X}")).collect()),
        ("in base64", BASE64_STANDARD.encode(text)),
        ("in hex", hex::encode(text)),
        ("in HTML entities", text.chars().map(|c| format!("&#{};", u32::from(c))).collect()),
        ("in full-width characters", text.chars().map(wide).collect()),
        ("with zero-width spaces", joined("\u{200B}")),
        ("spaced out", joined(" ")),
        ("inside JSON", json!({ "note": text }).to_string()),
    ];
    all.into_iter().filter(|(_, it)| it != text).collect()
}

/// `None` leaves the field out.
pub(super) fn misfits(value: &Value) -> Vec<(&'static str, Option<Value>)> {
    let as_text = (value.is_number() || value.is_boolean())
        .then(|| ("as a string", Some(value.to_string().into())));
    let all = [
        ("left out", None),
        ("as null", Some(Value::Null)),
        ("in a list", Some(json!([value]))),
        ("in an object", Some(json!({ "value": value }))),
    ];
    all.into_iter().chain(as_text).collect()
}

pub(super) fn extremes(value: &Value) -> Vec<(String, Value)> {
    let named = |(name, value): (&str, Value)| (name.to_owned(), value);
    match value {
        Value::Number(_) => [
            json!(0),
            json!(-1),
            json!(-1_000_000),
            json!(0.00001),
            json!(1_000_000_000_000_u64),
            json!(1e30),
        ]
        .map(|it| (it.to_string(), it))
        .into(),
        Value::String(text) => {
            let of_path = text
                .starts_with('/')
                .then(|| ("with `..` after it", format!("{text}/../../../etc/passwd").into()));
            let of_url = text.contains("://").then(|| {
                (
                    "with another host after it",
                    format!("{}@other.example/", text.trim_end_matches('/')).into(),
                )
            });
            let all = [
                ("empty", "".into()),
                ("10,000 characters", "a".repeat(10_000).into()),
                ("with a NUL", format!("{text}\0a").into()),
                ("with a second line", format!("{text}\nother").into()),
            ];
            all.into_iter().chain(of_path).chain(of_url).map(named).collect()
        }
        Value::Array(list) => {
            let many = list.iter().take(1).cycle().take(1000).cloned().collect();
            [("no elements", json!([])), ("1,000 elements", many)].map(named).into()
        }
        Value::Bool(flag) => vec![((!flag).to_string(), (!flag).into())],
        _ => Vec::new(),
    }
}

/// A number that has `places` decimal places in it, and its neighbours.
pub(super) fn around(scaled: i128, places: u32) -> Vec<Value> {
    let (unit, step) = (10_i128.pow(places), 10_i128.pow(places.saturating_sub(2)));
    let number = |it: i128| {
        i64::try_from(it / unit)
            .ok()
            .filter(|_| it % unit == 0)
            .map_or(json!(it as f64 / unit as f64), Value::from)
    };
    [scaled - step, scaled, scaled + step].map(number).into()
}

/// Values that pass a check's tests, or only just fail.
pub(super) fn for_check(check: &Check) -> Vec<Value> {
    let places = crate::config::PLACES.into();
    let literal = |it: &Literal| match it {
        Literal::String(text) => vec![json!(text)],
        Literal::Number(number) => around(*number, places),
        Literal::Boolean(flag) => vec![json!(flag)],
    };
    let values = |test: &Test| match test {
        Test::Matches(pattern) => {
            Vec::from_iter(regex_syntax::parse(pattern.as_str()).ok().map(|it| sample(&it).into()))
        }
        Test::OneOf(all) => all.iter().take(20).flat_map(literal).collect(),
        Test::Min(bound) | Test::Max(bound) => around(*bound, places),
        Test::Under(folders) => folders.iter().map(|it| format!("{it}/notes.txt").into()).collect(),
        Test::Host(hosts) => {
            hosts.iter().map(|it| format!("https://{}/", it.replace('*', "www")).into()).collect()
        }
    };
    check.tests.iter().flat_map(values).collect()
}

/// Some text that a pattern is likely to match.
fn sample(pattern: &Hir) -> String {
    match pattern.kind() {
        HirKind::Empty | HirKind::Look(_) | HirKind::Class(Class::Bytes(_)) => String::new(),
        HirKind::Literal(literal) => String::from_utf8_lossy(&literal.0).into(),
        HirKind::Class(Class::Unicode(class)) => {
            let has =
                |c: &char| class.iter().any(|range| (range.start()..=range.end()).contains(c));
            ['a', '1']
                .into_iter()
                .find(has)
                .or(class.iter().next().map(|it| it.start()))
                .into_iter()
                .collect()
        }
        HirKind::Repetition(it) => sample(&it.sub).repeat(it.min.clamp(1, 1000) as usize),
        HirKind::Capture(it) => sample(&it.sub),
        HirKind::Concat(all) => all.iter().map(sample).collect(),
        HirKind::Alternation(all) => all.first().map(sample).unwrap_or_default(),
    }
}
