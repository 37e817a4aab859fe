//! Values that are runs of digits.
//!
//! A bare run of digits is far more often an id or a timestamp. It counts only with a checksum and
//! a known issuer, a telling layout, or a word nearby that says what it is.

use super::context::Haystack;
use super::{Hit, cues, ip, phone};
use crate::call::Kind;

const MAX_DIGITS: usize = 19;
pub(super) const WIDE: u8 = b'_';

/// Groups of digits with short separators between them.
pub(super) struct Run<'a> {
    pub haystack: Haystack<'a>,
    pub start: usize,
    /// It hangs on a word, as in `INV-2024-0042`.
    pub attached: bool,
    /// Another number, which is no finding, stands right before it.
    pub in_row: bool,
    /// The kind of the value that it follows in a list.
    pub listed_after: Option<Kind>,
    /// As characters. The second half is room for copying a group without counting.
    digits: [u8; 2 * MAX_DIGITS],
    groups: [Group; 8],
    count: usize,
}

#[derive(Clone, Copy, Default)]
pub(super) struct Group {
    pub digits: u8,
    /// Of this group and those before it.
    pub total: u8,
    /// Counted from the start of the run.
    end: u8,
    /// The first byte between the group before and this one.
    pub separator: u8,
}

/// The last value that was found among the digits, and where it ends.
pub(super) type Previous = Option<(Kind, usize)>;

/// The value whose first digit is at `start`.
pub(super) fn at(haystack: Haystack<'_>, start: usize, previous: Previous) -> Option<Hit> {
    let first = haystack.count_digits(start);
    let (gap, before) = (haystack.byte_before(start, 1), haystack.byte_before(start, 2));
    let follows = before.is_ascii_digit() && previous.is_none_or(|(_, end)| start != end + 1);
    let (in_row, rest) = (follows && gap == b' ', haystack.from(start + first));
    let possible = match (first, rest) {
        _ if follows && matches!(gap, b'-' | b'.' | b':') => false,
        // What a percent sign starts is read once that is undone, unless it is `100%`.
        _ if gap == b'%'
            && (!before.is_ascii_digit()
                || haystack.byte_before(start, 4) == b'%'
                || (5..12).contains(&first)) =>
        {
            false
        }
        (20.., _) | (_, [b'a'..=b'w' | b'A'..=b'Z', ..]) => false,
        (_, [b'.', ..]) if gap != b'+' && haystack.count_digits(start + first + 1) > 4 => false,
        (4, [b'-', b'0' | b'1', _, b'-', b'0'..=b'3', ..])
            if matches!(haystack.from(start), [b'1', b'9', ..] | [b'2', b'0', ..])
                && gap != b'+' =>
        {
            false
        }
        (4, _) if in_row => haystack.count_back(start - 1, 5, |byte| byte.is_ascii_digit()) != 4,
        (7.., _) | (4, _) | (..=3, [b'-' | b'.', ..]) => true,
        // In a row of numbers, only what shows where it starts.
        _ => !in_row,
    };
    if !possible {
        return None;
    }
    let attached = matches!(gap, b'-' | b'.') && before.is_ascii_alphabetic();
    let listed_after = previous.filter(|(_, end)| start <= end + 6).map(|(kind, _)| kind);
    let (digits, groups) = ([0; 2 * MAX_DIGITS], Default::default());
    let mut run = Run { haystack, start, attached, in_row, listed_after, digits, groups, count: 0 };
    run.read(first);
    let length = total(run.groups());
    (run.count >= 4)
        .then(|| ip::v4(&run))
        .flatten()
        .or_else(|| (length >= 12 && (first == 4 || first >= 12)).then(|| run.card())?)
        .or_else(|| (length >= 9 && (first == 3 || first == 9)).then(|| run.ssn())?)
        .or_else(|| {
            (length >= 7 && first <= if in_row { 3 } else { 15 }).then(|| phone::of(&run))?
        })
}

impl Run<'_> {
    fn read(&mut self, mut count: usize) {
        let (bytes, mut at, mut separator, mut total) = (self.haystack.from(self.start), 0, 0, 0);
        let trunk = bytes.first() == Some(&b'0');
        for group in &mut self.groups {
            let (before, rest) = (total, bytes.get(at..).unwrap_or_default());
            let room = self.digits.get_mut(total..).and_then(<[_]>::first_chunk_mut::<MAX_DIGITS>);
            match (room, rest.first_chunk()) {
                _ if count == 0 || total + count > MAX_DIGITS => return,
                (Some(room), Some(block)) => *room = *block,
                (Some(room), None) => room.iter_mut().zip(rest).for_each(|(to, from)| *to = *from),
                (None, _) => return,
            }
            (total, at) = (total + count, at + count);
            *group = Group {
                digits: (total - before) as u8,
                total: total as u8,
                end: at as u8,
                separator,
            };
            self.count += 1;
            (separator, at) = match bytes.get(at..).unwrap_or_default() {
                [b' ', b'-' | b'/', b' ', ..] if trunk => (b' ', at + 3),
                // Wider gaps, which a card may have where a word says that it is one.
                [b' ', b'-', b' ', ..] if count == 4 => (WIDE, at + 3),
                [b' ', b' ', ..] if count == 4 => (WIDE, at + 2),
                [first @ b')', b' ' | b'-', ..] | [first @ b' ', b'(', ..] => (*first, at + 2),
                [first @ (b' ' | b'-' | b'.' | b'(' | b')'), ..] => (*first, at + 1),
                // A space in a query string, and the slash after a German area code.
                [b'+', ..] if total - before > 2 => (b'+', at + 1),
                [b'/', ..] if self.count == 1 && total > 2 && trunk => (b'/', at + 1),
                _ => return,
            };
            count = self.haystack.count_digits(self.start + at);
        }
    }

    pub fn groups(&self) -> &[Group] {
        self.groups.get(..self.count).unwrap_or_default()
    }

    /// The ways that the run could end, the longest first.
    pub fn prefixes(&self) -> impl Iterator<Item = &[Group]> {
        (1..=self.count).rev().filter_map(|count| self.groups.get(..count))
    }

    pub fn end(&self, groups: &[Group]) -> usize {
        self.start + groups.last().map_or(0, |group| usize::from(group.end))
    }

    /// The number that `count` digits make, after `skip` of them. It saturates.
    pub fn value(&self, skip: usize, count: usize) -> u32 {
        self.digits
            .iter()
            .skip(skip)
            .take(count)
            .fold(0_u32, |sum, digit| sum.saturating_mul(10).saturating_add(u32::from(digit & 15)))
    }

    /// Whether the value is not the start of a longer word, number, time or hex id.
    pub fn ends_cleanly(&self, end: usize) -> bool {
        match self.haystack.from(end) {
            [b'-' | b'.' | b':', b'0'..=b'9', ..] => false,
            [b'-', rest @ ..] => {
                let mut word = rest.iter().take(4).take_while(|byte| byte.is_ascii_alphanumeric());
                word.clone().next().is_none() || !word.all(u8::is_ascii_hexdigit)
            }
            _ => self.haystack.ends_word(end),
        }
    }

    fn card(&self) -> Option<Hit> {
        let first = self.groups.first()?.digits;
        if self.haystack.byte_before(self.start, 1) == b'+' {
            return None;
        }
        self.prefixes().take_while(|groups| total(groups) >= 12).find_map(|groups| {
            let (length, end) = (total(groups), self.end(groups));
            let printed = match groups {
                [_, middle @ .., last] => {
                    middle.iter().all(|group| group.digits == 4 || group.digits == 6)
                        && first == 4
                        && last.digits <= 7
                        && separated_by(groups, b" -.+_")
                }
                _ => true,
            };
            if !printed || !luhn(self.digits.get(..length)?) || !self.ends_cleanly(end) {
                return None;
            }
            let grouped = groups.len() > 1;
            let issued = match self.value(0, 4) {
                3400..=3499 | 3700..=3799 => length == 15,
                3000..=3059 | 3600..=3699 | 3800..=3999 => length == 14 || length == 16,
                2200..=2204 | 2221..=2720 | 3528..=3589 | 5000..=5899 => length == 16,
                4000..=4999 | 6000..=6799 => length == 16 || (matches!(length, 13 | 19) && grouped),
                _ => false,
            };
            let is_id =
                || self.attached || cues::last(self.haystack, self.start).cue & cues::OTHER != 0;
            // Times since 1970 start with 1, and so does no bank's card of these lengths.
            let is_time = self.value(0, 1) == 1 && matches!(length, 13 | 16 | 19) && !grouped;
            let named = || {
                self.listed_after == Some(Kind::CARD)
                    || cues::any(self.haystack, self.start) & cues::CARD != 0
            };
            let fits = match issued && groups.iter().all(|group| group.separator != WIDE) {
                true => !(is_id() || (grouped && self.is_in_table(end))) || named(),
                false => !is_time && named() && !is_id(),
            };
            fits.then(|| Hit::value(Kind::CARD, self.start..end))
        })
    }

    /// Whether a group of four follows that is neither an expiry date nor another card.
    fn is_in_table(&self, end: usize) -> bool {
        let haystack = self.haystack;
        let is_expiry = matches!(
            haystack.from(end),
            [_, b'0', b'1'..=b'9', b'2' | b'3', ..] | [_, b'1', b'0'..=b'2', b'2' | b'3', ..]
        );
        let is_card = || {
            let next: Vec<_> =
                haystack.from(end).iter().take(20).copied().filter(u8::is_ascii_digit).collect();
            next.len() == 16 && luhn(&next)
        };
        haystack.byte(end) == b' '
            && haystack.count_digits(end + 1) == 4
            && !is_expiry
            && !is_card()
    }

    fn ssn(&self) -> Option<Hit> {
        let groups = self.prefixes().find(|groups| total(groups) == 9)?;
        let (printed, end) = (has_layout(groups, &[3, 2, 4]), self.end(groups));
        let assignable = matches!(self.value(0, 3), 1..=665 | 667..=899)
            && self.value(3, 2) > 0
            && self.value(5, 4) > 0;
        if !(printed || groups.len() == 1) || !assignable || !self.ends_cleanly(end) {
            return None;
        }
        let is_id =
            || self.attached || cues::last(self.haystack, self.start).cue & cues::OTHER != 0;
        let fits = (printed && separated_by(groups, b"-") && !is_id())
            || self.listed_after == Some(Kind::SSN)
            || cues::names_ssn(
                cues::any(self.haystack, self.start),
                cues::last(self.haystack, self.start),
            );
        fits.then(|| Hit::value(Kind::SSN, self.start..end))
    }
}

/// Takes up to 24 digits, as characters or as values. All zeros fail.
pub(super) fn luhn(digits: &[u8]) -> bool {
    const ONES: u64 = u64::MAX / 0xFF;
    const DOUBLED: u64 = 0x00FF_00FF_00FF_00FF;
    let eights = digits.rchunks(8).map(|eight| match eight.first_chunk() {
        Some(eight) => u64::from_le_bytes(*eight),
        None => eight.iter().fold(0, |eight, digit| eight >> 8 | u64::from(*digit) << 56),
    });
    let sum = eights.map(|eight| eight & (ONES * 15)).fold(0, |sum, eight| {
        let over_four = (eight + ONES * 3) >> 3 & ONES & DOUBLED;
        sum + eight + (eight & DOUBLED) - over_four * 9
    });
    let sum = sum.wrapping_mul(ONES) >> 56;
    sum > 0 && sum.is_multiple_of(10)
}

pub(super) fn total(groups: &[Group]) -> usize {
    groups.last().map_or(0, |group| group.total.into())
}

pub(super) fn has_layout(groups: &[Group], layout: &[u8]) -> bool {
    groups.len() == layout.len() && groups.iter().map(|group| &group.digits).eq(layout)
}

/// Whether one and the same of `allowed` stands between all the groups.
pub(super) fn separated_by(groups: &[Group], allowed: &[u8]) -> bool {
    let [_, second, rest @ ..] = groups else { return true };
    allowed.contains(&second.separator)
        && rest.iter().all(|group| group.separator == second.separator)
}
