//! IPv6 addresses, found from their first colon.

use std::net::Ipv6Addr;

use super::Hit;
use super::context::{Haystack, is_word_byte};
use crate::call::Kind;

pub(super) fn at(haystack: Haystack<'_>, colon: usize) -> Option<Hit> {
    let lead = haystack.before(colon, 4).bytes().rev().take_while(u8::is_ascii_hexdigit).count();
    let start = colon - lead;
    // Only a label, as in "peer:2001:db8::1", may end with the colon before an address.
    let before = haystack.before(start, 6);
    let continues = before.strip_suffix(':').is_some_and(|group| {
        group.bytes().rev().take_while(|b| is_word_byte(*b)).all(|b| b.is_ascii_hexdigit())
    });
    if haystack.byte(colon) != b':' || continues || !haystack.starts_word(start) {
        return None;
    }
    let run = haystack
        .after(start, 48)
        .split(|c: char| !c.is_ascii_hexdigit() && c != ':' && c != '.')
        .next()?;
    let text = run.trim_end_matches('.');
    let text = if text.ends_with("::") { text } else { text.trim_end_matches(':') };
    // Code is full of `a::b` and `x[::2]`. Real addresses start with a whole group, or are mapped.
    let plausible = (lead == 4 || text.starts_with("::ffff:"))
        && text.bytes().any(|byte| byte.is_ascii_digit())
        && !is_word_byte(haystack.byte(start + run.len()));
    (plausible && text.parse::<Ipv6Addr>().is_ok()).then(|| (Kind::IP, start..start + text.len()))
}
