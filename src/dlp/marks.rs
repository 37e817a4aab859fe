//! What takes a value's place, and how it is known again.

use std::cmp::Reverse;
use std::ops::Range;

use regex::Regex;

use super::context::{Haystack, is_word_byte, strip_ending};
use super::{Hit, Sort};
use crate::call::Kind;

/// RFC 2606 keeps it from ever being anyone's. Some validators refuse `.invalid`.
const DOMAIN: &str = "@aegis.example";
/// Of five bits each.
const DIGITS: usize = 16;

#[derive(Clone, Copy, Debug)]
pub enum Mark<'a> {
    /// From the digit that names a key, and the first 80 bits of a hash under it.
    Handle(usize, u128),
    Hash(usize, u128),
    Mask(&'a str),
    /// Values in keys are numbered from 1, so that the keys stay apart.
    Redaction(usize),
}

/// How a redaction is written.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Spelling {
    Bracketed,
    /// As one word, for a URL or a form field's name.
    Bare,
}

impl Mark<'_> {
    pub fn write(self, kind: Kind, spelling: Spelling) -> String {
        let (Kind(name), domain) = (kind, if kind == Kind::EMAIL { DOMAIN } else { "" });
        match (self, spelling) {
            (Self::Handle(key, bits), _) => format!("{name}_h{key}_{}{domain}", digits(bits)),
            (Self::Hash(key, bits), _) => format!("{name}_k{key}_{}{domain}", digits(bits)),
            (Self::Mask(value), _) => {
                let shown: Vec<_> = value.chars().filter(|c| c.is_alphanumeric()).collect();
                let hidden = shown.len().saturating_sub(4).max(shown.len().div_ceil(2));
                let kept: String = shown.iter().skip(hidden).collect();
                let domain = if spelling == Spelling::Bare { domain } else { "" };
                format!("{}{kept}{domain}", "*".repeat(hidden.clamp(4, 28)))
            }
            (Self::Redaction(1), Spelling::Bracketed) => format!("[REDACTED:{name}]"),
            (Self::Redaction(number), Spelling::Bracketed) => format!("[REDACTED:{name}:{number}]"),
            (Self::Redaction(1), Spelling::Bare) => format!("REDACTED_{name}{domain}"),
            (Self::Redaction(number), Spelling::Bare) => {
                format!("REDACTED_{name}_{number}{domain}")
            }
        }
    }
}

/// Crockford's base 32, which has no letters that look like digits.
fn digits(bits: u128) -> String {
    let digit =
        |place| b"0123456789abcdefghjkmnpqrstvwxyz".get((bits >> (123 - 5 * place)) as usize % 32);
    (0..DIGITS).filter_map(digit).map(|byte| char::from(*byte)).collect()
}

#[derive(Debug)]
pub(super) struct Finder {
    /// The longest name first.
    kinds: Vec<Kind>,
    lasting: Regex,
}

impl Finder {
    pub fn new<'a>(kinds: impl Iterator<Item = &'a Kind>) -> Result<Self, regex::Error> {
        let mut kinds: Vec<_> = kinds.copied().collect();
        kinds.sort_by_key(|kind| Reverse(kind.0.len()));
        let names = kinds.iter().map(|kind| kind.0).collect::<Vec<_>>().join("|");
        let lasting = Regex::new(&format!(
            r"(?:\[|%5B)REDACTED(?::|%3A)(?:{names})(?:(?::|%3A)[0-9]{{1,6}})?(?:\]|%5D)|(?:REDACTED_(?:{names})(?:_[0-9]{{1,6}})?|(?:{names})_k[1-9]_[0-9a-z]{{16}}|(?:\*|%2A){{4,28}}[[:alnum:][:^ascii:]]{{0,4}})(?:(?:@|%40)aegis\.example)?"
        ))?;
        Ok(Self { kinds, lasting })
    }

    /// Whether a span lies within a redaction, a mask or a hash.
    pub fn covers(&self, haystack: Haystack<'_>, span: &Range<usize>) -> bool {
        const LONGEST: usize = 80;
        let Some(spare) = LONGEST.checked_sub(span.len()) else { return false };
        let start = span.start - haystack.before(span.start, spare).len();
        let mut marks = self.lasting.find_iter(haystack.after(start, span.end + spare - start));
        marks.any(|mark| start + mark.start() <= span.start && start + mark.end() >= span.end)
    }

    /// The handle whose `_h1_` is at `at`. One that has been altered is found too, to be refused.
    pub fn handle(&self, haystack: Haystack<'_>, at: usize) -> Option<Hit> {
        let [_, b'h' | b'H', ..] = haystack.from(at) else { return None };
        let body = haystack.count(at + 4, |byte| byte.is_ascii_alphanumeric());
        let random = haystack.from(at + 4).iter().take(body).any(u8::is_ascii_digit);
        if body < if random { 3 } else { 12 } {
            return None;
        }
        let mut kinds = self.kinds.iter().copied();
        let kind = kinds.find(|kind| strip_ending(haystack.until(at), kind.0).is_some());
        let name =
            kind.map_or_else(|| haystack.count_back(at, 32, is_word_byte), |kind| kind.0.len());
        // Its value's echo would not be known inside a word, so one that is glued on is altered.
        let start = haystack.word_start(at - name);
        let mut end = at + 4 + body;
        if haystack.byte(end) == b'@' && kind.is_none_or(|kind| kind == Kind::EMAIL) {
            end += 1 + haystack.count(end + 1, |byte| byte.is_ascii_alphanumeric() || byte == b'.');
            end -= haystack.count_back(end, 3, |byte| byte == b'.');
        }
        (kind.is_some() || (body == DIGITS && random))
            .then(|| Hit::new(Sort::Handle(kind), start..end))
    }
}

/// An address at the handles' own domain can only be a handle, however it has been altered.
pub(super) fn is_at_own_domain(address: &str) -> bool {
    strip_ending(address.as_bytes(), DOMAIN).is_some()
}
