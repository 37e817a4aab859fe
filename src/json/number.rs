//! Numbers, read exactly. Nothing here goes through a float.

/// A number multiplied by a power of ten, as the whole numbers on either side of it.
///
/// The two are equal when the number has no further places. Magnitudes saturate at 10^36.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Scaled {
    pub floor: i128,
    pub ceil: i128,
}

const SATURATED: i128 = 10_i128.pow(36);

impl Scaled {
    /// Reads a number in JSON's grammar and moves its point `places` to the right.
    pub fn parse(text: &str, places: u8) -> Option<Self> {
        if length(text.as_bytes()) != Some(text.len()) {
            return None;
        }
        let unsigned = text.trim_start_matches('-');
        let (mantissa, exponent) = unsigned.split_once(['e', 'E']).unwrap_or((unsigned, "0"));
        let (whole, fraction) = mantissa.split_once('.').unwrap_or((mantissa, ""));
        let overflow = if exponent.starts_with('-') { i32::MIN } else { i32::MAX };
        let exponent = i64::from(exponent.parse().unwrap_or(overflow));

        let mut before_point = whole.len() as i64 + exponent + i64::from(places);
        let (mut magnitude, mut remainder) = (0_i128, false);
        for digit in whole.bytes().chain(fraction.bytes()) {
            if before_point > 0 {
                magnitude = (magnitude * 10 + i128::from(digit - b'0')).min(SATURATED);
            } else {
                remainder |= digit != b'0';
            }
            before_point -= 1;
        }
        for _ in 0..before_point.min(40) {
            magnitude = (magnitude * 10).min(SATURATED);
        }
        let beyond = magnitude + i128::from(remainder);
        Some(if text.starts_with('-') {
            Self { floor: -beyond, ceil: -magnitude }
        } else {
            Self { floor: magnitude, ceil: beyond }
        })
    }

    pub fn exact(self) -> Option<i128> {
        (self.floor == self.ceil).then_some(self.floor)
    }
}

/// The length of the number that `bytes` starts with.
pub(super) fn length(bytes: &[u8]) -> Option<usize> {
    let digits = |from: usize| {
        let count = bytes.get(from..)?.iter().take_while(|b| b.is_ascii_digit()).count();
        (count > 0).then_some(from + count)
    };
    let sign = usize::from(bytes.first() == Some(&b'-'));
    let mut end = if bytes.get(sign) == Some(&b'0') { sign + 1 } else { digits(sign)? };
    if bytes.get(end) == Some(&b'.') {
        end = digits(end + 1)?;
    }
    if let Some(b'e' | b'E') = bytes.get(end) {
        end = digits(end + 1 + usize::from(matches!(bytes.get(end + 1), Some(b'+' | b'-'))))?;
    }
    Some(end)
}
