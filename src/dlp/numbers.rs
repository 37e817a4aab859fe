//! Values that are runs of digits: cards, social security numbers, IPv4 addresses and phones.
//!
//! A bare run of digits is far more often an id or a timestamp. It counts only with a checksum and
//! a known issuer, a telling layout, or a word nearby that says what it is.

use std::net::Ipv4Addr;

use super::context::{Haystack, is_one_of, is_word_byte, words};
use super::{Found, Hit, iban};
use crate::call::Kind;

const CARD_CUES: &[&str] = &[
    "card",
    "cards",
    "credit",
    "debit",
    "cc",
    "ccn",
    "pan",
    "visa",
    "mastercard",
    "amex",
    "maestro",
];
const SSN_CUES: &[&str] = &["ssn", "ssns", "social", "taxpayer"];
const VERSION_CUES: &[&str] = &["version", "ver", "v", "release", "build", "section", "firmware"];
const PHONE_CUES: &[&str] = &[
    "phone",
    "phones",
    "telephone",
    "tel",
    "mobile",
    "cell",
    "cellphone",
    "fax",
    "call",
    "calling",
    "called",
    "dial",
    "sms",
    "whatsapp",
    "msisdn",
    "hotline",
    "landline",
];

pub(super) fn find(haystack: Haystack<'_>, found: &mut Found) {
    let (bytes, mut at) = (haystack.text.as_bytes(), 0);
    while let Some(skipped) =
        bytes.get(at..).and_then(|rest| rest.iter().position(u8::is_ascii_digit))
    {
        at += skipped;
        let hit = match haystack.starts_word(at) {
            true => Run::read(haystack, at).and_then(|run| run.classify()),
            false => iban::at(haystack, at),
        };
        at = hit.as_ref().map_or_else(|| at + digits_at(haystack, at), |(_, span)| span.end);
        found.extend(hit);
    }
}

fn digits_at(haystack: Haystack<'_>, at: usize) -> usize {
    (at..).take_while(|&at| haystack.byte(at).is_ascii_digit()).count()
}

/// Groups of digits with short separators between them.
struct Run<'a> {
    haystack: Haystack<'a>,
    start: usize,
    groups: [Group; 8],
    count: usize,
    /// It hangs on a word, as in `INV-2024-0042`.
    attached: bool,
}

#[derive(Clone, Copy, Default)]
struct Group {
    digits: usize,
    end: usize,
    /// The first byte between the group before and this one.
    separator: u8,
}

impl<'a> Run<'a> {
    fn read(haystack: Haystack<'a>, start: usize) -> Option<Self> {
        let (joined, before) =
            (b"-.".contains(&haystack.byte_before(start, 1)), haystack.byte_before(start, 2));
        if joined && before.is_ascii_digit() {
            return None;
        }
        // Most numbers in prose are short and stand alone.
        let first = digits_at(haystack, start);
        if first < 4 && !(1..=2).any(|gap| haystack.byte(start + first + gap).is_ascii_digit()) {
            return None;
        }
        let attached = joined && before.is_ascii_alphabetic();
        let mut run = Self { haystack, start, groups: Default::default(), count: 0, attached };
        let (mut at, mut separator, mut total) = (start, 0, 0);
        for group in &mut run.groups {
            let digits = digits_at(haystack, at);
            if digits == 0 || total + digits > 19 {
                break;
            }
            (total, at, run.count) = (total + digits, at + digits, run.count + 1);
            *group = Group { digits, end: at, separator };
            separator = haystack.byte(at);
            at += match (separator, haystack.byte(at + 1)) {
                (b')', b' ' | b'-') | (b' ', b'(') => 2,
                (b' ' | b'-' | b'.' | b'(' | b')', _) => 1,
                _ => 0,
            };
        }
        (total >= 4).then_some(run)
    }

    fn classify(&self) -> Option<Hit> {
        let prefixes = || (1..=self.count).rev().filter_map(|count| self.groups.get(..count));
        let whole = || prefixes().filter(|groups| self.ends_cleanly(end_of(groups)));
        (whole().find_map(|groups| self.card(groups).or_else(|| self.ssn(groups))))
            .or_else(|| self.ipv4(self.groups.get(..4).filter(|_| self.count >= 4)?))
            .or_else(|| prefixes().find_map(|groups| self.phone(groups)))
    }

    /// Whether the value is not the start of a longer word, number or hex id.
    fn ends_cleanly(&self, end: usize) -> bool {
        let next = self.haystack.byte(end);
        if !b"-.".contains(&next) {
            return !is_word_byte(next);
        }
        let word =
            self.haystack.after(end + 1, 4).split(|c: char| !c.is_ascii_alphanumeric()).next();
        word.is_none_or(|word| {
            word.is_empty()
                || !(word.starts_with(char::is_numeric)
                    || word.chars().all(|c| c.is_ascii_hexdigit()))
        })
    }

    fn text(&self, groups: &[Group]) -> &'a str {
        self.haystack.text.get(self.start..end_of(groups)).unwrap_or_default()
    }

    fn digits(&self, groups: &[Group]) -> impl DoubleEndedIterator<Item = u32> + Clone + use<'a> {
        self.text(groups).chars().filter_map(|c| c.to_digit(10))
    }

    /// The number that `count` digits make, after `skip` of them.
    fn value(&self, groups: &[Group], skip: usize, count: usize) -> u32 {
        self.digits(groups).skip(skip).take(count).fold(0, |sum, digit| sum * 10 + digit)
    }

    fn card(&self, groups: &[Group]) -> Option<Hit> {
        let length = total(groups);
        let printed = match groups {
            [_] => true,
            [first, middle @ .., last] => {
                first.digits == 4
                    && middle.iter().all(|group| group.digits == 4 || group.digits == 6)
                    && separated_by(groups, b" -")
                    && last.digits <= 7
            }
            [] => false,
        };
        if length < 12 || !printed || self.haystack.byte_before(self.start, 1) == b'+' {
            return None;
        }
        let doubled =
            |(place, digit)| if place % 2 == 0 { digit } else { digit * 2 % 10 + digit / 5 };
        let luhn = self.digits(groups).rev().enumerate().map(doubled).sum::<u32>();
        let issued = match self.value(groups, 0, 4) {
            3400..=3499 | 3700..=3799 => length == 15,
            3000..=3059 | 3600..=3699 | 3800..=3999 => length == 14 || length == 16,
            2200..=2204 | 2221..=2720 | 3528..=3589 | 5000..=5899 => length == 16,
            4000..=4999 | 6000..=6799 => {
                length == 16 || (matches!(length, 13 | 19) && groups.len() > 1)
            }
            _ => false,
        };
        let fits = luhn > 0
            && luhn % 10 == 0
            && ((issued && !self.attached) || self.haystack.hints(self.start, CARD_CUES));
        fits.then(|| (Kind::CARD, self.start..end_of(groups)))
    }

    fn ssn(&self, groups: &[Group]) -> Option<Hit> {
        let printed = has_layout(groups, &[3, 2, 4]);
        if !printed && !has_layout(groups, &[9]) {
            return None;
        }
        let assignable = matches!(self.value(groups, 0, 3), 1..=665 | 667..=899)
            && self.value(groups, 3, 2) > 0
            && self.value(groups, 5, 4) > 0;
        let telling = printed && separated_by(groups, b"-") && !self.attached;
        let fits = assignable && (telling || self.haystack.hints(self.start, SSN_CUES));
        fits.then(|| (Kind::SSN, self.start..end_of(groups)))
    }

    fn ipv4(&self, groups: &[Group]) -> Option<Hit> {
        let (haystack, end) = (self.haystack, end_of(groups));
        let address: Ipv4Addr = self.text(groups).parse().ok()?;
        let longer = is_word_byte(haystack.byte(end))
            || (haystack.byte(end) == b'.' && haystack.byte(end + 1).is_ascii_digit());
        let label = words(haystack.before(self.start, 16))
            .last()
            .or(haystack.name.and_then(|n| words(n).last()));
        // `Chrome/120.0.0.0` and `pkg==1.2.3.4` are versions; `/hosts/10.1.2.3` is not.
        let product = haystack.byte_before(self.start, 1) == b'/'
            && label.is_some_and(|word| word.starts_with(char::is_uppercase));
        let version = product
            || haystack.before(self.start, 2) == "=="
            || label.is_some_and(|word| is_one_of(word, VERSION_CUES));
        let nobodys = matches!(address.octets(), [0 | 127 | 255, ..]);
        (!longer && !version && !nobodys).then_some((Kind::IP, self.start..end))
    }

    fn phone(&self, groups: &[Group]) -> Option<Hit> {
        let (haystack, length, mut end) = (self.haystack, total(groups), end_of(groups));
        if haystack.byte(end) == b'x' && digits_at(haystack, end + 1) > 0 {
            end += 1 + digits_at(haystack, end + 1);
        }
        if !(7..=15).contains(&length) || !self.ends_cleanly(end) || self.is_date_or_decimal(groups)
        {
            return None;
        }
        let before = haystack.before(self.start, 2);
        let bracketed = before.ends_with('(') && self.text(groups).contains(')');
        let plus = before.ends_with('+') && haystack.starts_word(self.start - 1);
        let international = plus && length >= 9 && self.value(groups, 0, 1) > 0;
        let national =
            if groups.len() == 4 && self.value(groups, 0, total(groups) - 10.min(length)) == 1 {
                groups.get(1..)?
            } else {
                groups
            };
        let north_american = has_layout(national, &[3, 3, 4])
            && self.value(groups, length - 10, 1) >= 2
            && (bracketed || national.len() < groups.len() || separated_by(groups, b"-."));
        let telling =
            (international || north_american || (bracketed && length >= 8)) && !self.attached;
        let start = self.start - usize::from(plus || bracketed);
        (telling || haystack.hints(start, PHONE_CUES)).then_some((Kind::PHONE, start..end))
    }

    fn is_date_or_decimal(&self, groups: &[Group]) -> bool {
        let year = |skip| (1900..2100).contains(&self.value(groups, skip, 4));
        let date = groups.get(..3).is_some_and(|three| {
            separated_by(three, b"-.")
                && ((has_layout(three, &[4, 2, 2]) && year(0))
                    || (has_layout(three, &[2, 2, 4]) && year(4)))
        });
        let seconds_since_1970 = has_layout(groups, &[10]) || has_layout(groups, &[13]);
        date || (groups.len() == 2 && separated_by(groups, b"."))
            || (seconds_since_1970
                && self.value(groups, 0, 1) == 1
                && self.haystack.byte_before(self.start, 1) != b'+')
    }
}

fn end_of(groups: &[Group]) -> usize {
    groups.last().map_or(0, |group| group.end)
}

fn total(groups: &[Group]) -> usize {
    groups.iter().map(|group| group.digits).sum()
}

fn has_layout(groups: &[Group], layout: &[usize]) -> bool {
    groups.iter().map(|group| &group.digits).eq(layout)
}

/// Whether one and the same of `allowed` stands between all the groups.
fn separated_by(groups: &[Group], allowed: &[u8]) -> bool {
    allowed.iter().any(|separator| groups.iter().skip(1).all(|group| group.separator == *separator))
}
