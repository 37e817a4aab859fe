//! International bank account numbers (ISO 13616), by length and check digits.

use super::Hit;
use super::context::{Haystack, is_word_byte};
use crate::call::Kind;

/// The countries of the IBAN registry, by the length of their numbers.
const LENGTHS: &[(usize, &str)] = &[
    (15, "NO"),
    (16, "BE"),
    (18, "DK FI FK FO GL NL SD"),
    (19, "MK SI"),
    (20, "AT BA EE KZ LT LU MN XK"),
    (21, "CH HR LI LV"),
    (22, "BG BH CR DE GB GE IE ME RS VA"),
    (23, "AE GI IL IQ OM SO TL"),
    (24, "AD CZ ES MD PK RO SA SE SK TN VG"),
    (25, "LY PT ST"),
    (26, "IS TR"),
    (27, "BI DJ FR GR IT MC MR SM"),
    (28, "AL AZ BY CY DO GT HN HU LB NI PL SV"),
    (29, "BR EG PS QA UA"),
    (30, "JO KW MU YE"),
    (31, "MT SC"),
    (32, "LC"),
    (33, "RU"),
];

/// `digits` is where the two check digits would start.
pub(super) fn at(haystack: Haystack<'_>, digits: usize) -> Option<Hit> {
    let start = digits.checked_sub(2)?;
    let country = haystack.text.get(start..digits)?;
    if !country.bytes().all(|b| b.is_ascii_alphabetic()) || !haystack.starts_word(start) {
        return None;
    }
    let listed = |codes: &str| codes.split(' ').any(|code| code.eq_ignore_ascii_case(country));
    let (length, _) = LENGTHS.iter().find(|(_, codes)| listed(codes))?;
    let (mut characters, mut end) = (Vec::with_capacity(*length), start);
    while characters.len() < *length {
        end += usize::from(matches!(haystack.byte(end), b' ' | b'-'));
        characters.push(char::from(haystack.byte(end)).to_digit(36)?);
        end += 1;
    }
    characters.rotate_left(4);
    let remainder =
        characters.iter().fold(0, |sum, &n| (sum * if n < 10 { 10 } else { 100 } + n) % 97);
    (remainder == 1 && !is_word_byte(haystack.byte(end))).then_some((Kind::IBAN, start..end))
}
