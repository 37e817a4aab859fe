//! Email addresses, found outward from their `@`.

use super::Hit;
use super::context::{Haystack, is_one_of};
use crate::call::Kind;

/// `logo@2x.png` is a file. None of these is a top-level domain.
const FILE_ENDINGS: &[&str] =
    &["png", "jpg", "jpeg", "gif", "svg", "webp", "css", "js", "json", "ts", "tgz", "service"];

pub(super) fn at(haystack: Haystack<'_>, at: usize) -> Option<Hit> {
    let before = haystack.before(at, 64);
    let outside = before.trim_end_matches(|c| is_letter(c) || "._%+-'".contains(c));
    let local = before.strip_prefix(outside)?;
    let escape = outside.ends_with('\\') && local.starts_with(['n', 'r', 't']);
    let local = local.get(usize::from(escape)..)?.rsplit("..").next()?;
    let local = local.trim_start_matches(['.', '\'', '-']);

    let after = haystack.after(at + 1, 255);
    let domain = after.split(|c| !(is_letter(c) || c == '.' || c == '-')).next()?;
    let domain = domain.split("..").next()?.trim_end_matches(['.', '-']);
    let (name, top) = domain.rsplit_once('.')?;
    // A word may follow a dash, as in "ana@example.com-she is away".
    let top = if top.starts_with("xn--") {
        top
    } else {
        top.split(|c: char| !c.is_alphabetic()).next()?
    };
    let fits = !local.is_empty()
        && !outside.ends_with("://")
        && name.starts_with(is_letter)
        && top.chars().count() >= 2
        && !is_one_of(top, FILE_ENDINGS);
    fits.then(|| (Kind::EMAIL, at - local.len()..at + name.len() + top.len() + 2))
}

/// Scripts that put no space between words are left out, or the address would take the sentence.
fn is_letter(c: char) -> bool {
    c.is_alphanumeric() && (c < '\u{E00}' || ('\u{1E00}'..'\u{2000}').contains(&c))
}
