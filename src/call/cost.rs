//! Amounts of money, kept exact.

use std::fmt;

use serde::{Deserialize, Deserializer, Serialize, Serializer, de, ser::Error};
use serde_json::value::RawValue;

use crate::json::Scaled;

/// An amount in billionths of the operator's currency.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Cost(u64);

const UNIT: u64 = 1_000_000_000;

impl Cost {
    pub const MAX: Self = Self(u64::MAX);

    /// Reads a number from 0 to about 18 billion that has at most nine places.
    pub fn parse(text: &str) -> Option<Self> {
        u64::try_from(Scaled::parse(text, 9)?.exact()?).ok().map(Self)
    }

    pub fn billionths(self) -> u128 {
        self.0.into()
    }

    /// A sum stops at the largest cost, which no budget is above.
    pub fn from_billionths(billionths: u128) -> Self {
        u64::try_from(billionths).map_or(Self::MAX, Self)
    }

    pub fn plus(self, other: Self) -> Self {
        Self(self.0.saturating_add(other.0))
    }

    /// The price of a quantity that is given in billionths too, rounded up.
    pub fn times(self, quantity: u128) -> Self {
        Self::from_billionths(self.billionths().saturating_mul(quantity).div_ceil(UNIT.into()))
    }

    /// For telemetry, which has no decimal type.
    pub fn approximate(self) -> f64 {
        self.0 as f64 / UNIT as f64
    }
}

impl fmt::Display for Cost {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (whole, mut fraction, mut places) = (self.0 / UNIT, self.0 % UNIT, 9);
        while places > 1 && fraction % 10 == 0 {
            (fraction, places) = (fraction / 10, places - 1);
        }
        write!(f, "{whole}.{fraction:0places$}")
    }
}

impl Serialize for Cost {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        RawValue::from_string(self.to_string()).map_err(S::Error::custom)?.serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Cost {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        Self::parse(Box::<RawValue>::deserialize(from)?.get())
            .ok_or_else(|| de::Error::custom("expected a cost"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn costs_are_exact_and_never_negative() {
        let written = |text| Cost::parse(text).map(|cost| serde_json::to_string(&cost).unwrap());
        assert_eq!(written("0.01").unwrap(), "0.01");
        assert_eq!(written("25").unwrap(), "25.0");
        assert_eq!(written("1e-9").unwrap(), "0.000000001");
        for text in ["-1", "NaN", "1e-10", "1e30"] {
            assert_eq!(written(text), None, "{text}");
        }
    }
}
