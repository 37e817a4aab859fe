//! Scanning and splicing each syntax, and finding the handles again.

#![allow(
    clippy::unwrap_used,
    clippy::indexing_slicing,
    clippy::string_slice,
    reason = "a panic is a finding"
)]

use std::sync::LazyLock;

use bytes::Bytes;

use super::Mint;
use crate::call::{Caller, Item, Part, Place, Role};
use crate::config::Scope;
use crate::dlp::{Flow, Scanner, Spelling};
use crate::json::Rules;
use crate::keys::Keys;

static MINT: LazyLock<Mint> =
    LazyLock::new(|| Mint::new(Keys::throwaway().unwrap().into(), Scope::Gateway));
static SCANNER: LazyLock<Scanner> = LazyLock::new(|| Scanner::new(&Default::default()).unwrap());

/// Puts other text into the middle of each value. Nothing else may change.
pub fn splice(input: &[u8]) {
    const NEW: &str = "\"\\é\n&=%";
    let Some((part, at)) = part(input) else { return };
    let (mut expected, mut edits) = (Vec::new(), Vec::new());
    part.each_text(&mut |text| {
        let (mut decoded, mut locate) = (text.decoded.to_owned(), text.locator());
        if text.role == Role::Value && !decoded.is_empty() {
            let [start, end] = [at % 5, at].map(|at| decoded.floor_char_boundary(at));
            edits.push((locate(start)..locate(end), text.escaping.apply(NEW.into()).into()));
            decoded.replace_range(start..end, NEW);
        }
        expected.push(decoded);
    });
    if part.arguments().is_some() {
        let mut found = Vec::new();
        part.splice(edits).unwrap().each_text(&mut |text| found.push(text.decoded.to_owned()));
        assert_eq!(found, expected);
    }
}

pub fn handles(input: &[u8]) {
    let (Some((part, cut)), lens) = (part(input), SCANNER.lens(None)) else { return };
    let found = lens.scan(&part, &mut |_| None);
    assert!(found.iter().all(|it| it.span.start < it.span.end && it.span.end <= part.raw().len()));

    let (mut flow, mut passed) = (Flow::default(), Vec::new());
    passed.extend(part.raw().chunks(cut + 8).filter_map(|chunk| flow.push(chunk, &lens)));
    passed.extend(flow.finish());
    assert_eq!(Vec::from_iter(passed.iter().flat_map(Part::fresh)), *part.raw());

    let (kinds, caller, raw) = (SCANNER.kinds().collect(), Caller::default(), part.raw().clone());
    let done = MINT.sanitize(&Item::of(part), &kinds, &lens, &caller, Spelling::Bracketed);
    let Ok(done) = done else { return };
    assert_eq!(found.is_empty(), *done.item.parts[0].raw() == raw);
    assert!(lens.scan(&done.item.parts[0], &mut |_| None).is_empty(), "a value is left");
    for handle in done.issued.keys() {
        let mut seen = Vec::new();
        lens.scan(&Part::text(handle.clone().into()), &mut |it| {
            seen.push((it.is_handle, it.text.to_owned()));
            None
        });
        assert_eq!(seen, [(true, handle.clone())]);
    }
}

/// The first byte chooses the syntax and a number.
fn part(input: &[u8]) -> Option<(Part, usize)> {
    let (first, rest) = input.split_first()?;
    let raw = Bytes::copy_from_slice(rest);
    let part = match first % 5 {
        0 => Part::json(raw, Rules::strict(64)).ok()?,
        1 => Part::form(Place::Body, raw, 64).ok()?,
        2 => Part::path(raw, Some("id".into())).ok()?,
        3 => Part::multipart(raw, "b")?,
        _ => Part::text(raw),
    };
    Some((part, usize::from(first / 5)))
}
