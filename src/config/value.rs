//! Single values of the config. Each checks itself as it is read, so its error has a line.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::time::Duration;

use serde::de::value::{SeqAccessDeserializer, StrDeserializer};
use serde::de::{Error, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};

use crate::call::{Cost, Name, is_name};
use crate::clock;

/// A name that is safe in a URL, a Cedar literal, a header and a metric's label.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(try_from = "String")]
pub(super) struct Identifier(pub Name);

impl TryFrom<String> for Identifier {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let name = text.trim();
        is_name(name).then(|| Self(name.into())).ok_or(
            "a name is 1 to 128 ASCII letters, digits and `_-.:`, and starts with none of `-.:`",
        )
    }
}

#[derive(Deserialize)]
#[serde(try_from = "String")]
pub(super) struct Address(pub SocketAddr);

impl TryFrom<String> for Address {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let address = text.trim().replace("localhost:", "127.0.0.1:").parse();
        address
            .map(Self)
            .map_err(|_| "expected an IP address and a port, such as \"127.0.0.1:7070\"")
    }
}

/// An `http` or `https` URL.
#[derive(Deserialize)]
#[serde(try_from = "String")]
pub(super) struct WebUrl(pub url::Url);

impl TryFrom<String> for WebUrl {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let url = url::Url::parse(text.trim()).ok();
        let url = (url.filter(|url| matches!(url.scheme(), "http" | "https")))
            .ok_or("expected a URL that starts with http:// or https://")?;
        if !url.username().is_empty() || url.password().is_some() {
            return Err("a URL may not hold credentials; they come from a file or a variable");
        }
        if url.fragment().is_some() {
            return Err("this URL may not have a fragment");
        }
        Ok(Self(url))
    }
}

#[derive(Deserialize)]
#[serde(transparent)]
pub(super) struct Period(#[serde(deserialize_with = "duration")] pub Duration);

pub(super) fn duration<'de, D: Deserializer<'de>>(from: D) -> Result<Duration, D::Error> {
    let text = from.deserialize_any(Spelling("a duration such as \"30s\""))?;
    clock::parse_duration(&text).map_err(D::Error::custom)
}

/// Reads a number of bytes, or a size such as `"8MiB"` or `"500 kB"`.
pub(super) fn size<'de, D: Deserializer<'de>>(from: D) -> Result<usize, D::Error> {
    bytes(from, 1 << 31, "a size from 1 byte to 2 GiB, such as \"8MiB\"").map(|it| it as usize)
}

/// The same for what is on a disk.
pub(super) fn capacity<'de, D: Deserializer<'de>>(from: D) -> Result<Option<u64>, D::Error> {
    bytes(from, 1 << 60, "a size such as \"20GiB\"").map(Some)
}

fn bytes<'de, D: Deserializer<'de>>(
    from: D,
    most: u64,
    expected: &'static str,
) -> Result<u64, D::Error> {
    let text = from.deserialize_any(Spelling(expected))?.trim().to_ascii_lowercase();
    let number = text.trim_end_matches(|c: char| c.is_ascii_alphabetic());
    let unit = match text.strip_prefix(number).unwrap_or_default().trim_end_matches('b') {
        "" => 1,
        "k" => 1_000,
        "m" => 1_000_000,
        "g" => 1_000_000_000,
        "ki" => 1 << 10,
        "mi" => 1 << 20,
        "gi" => 1 << 30,
        "t" => 1_000_000_000_000,
        "ti" => 1 << 40,
        _ => 0,
    };
    let thousandths = crate::json::Scaled::parse(number.trim(), 3).map_or(0, |n| n.floor);
    let bytes = u64::try_from(thousandths.saturating_mul(unit) / 1000).ok();
    (bytes.filter(|bytes| (1..=most).contains(bytes)))
        .ok_or_else(|| D::Error::custom(format!("expected {expected}")))
}

#[derive(Deserialize)]
#[serde(transparent)]
pub(super) struct Size(#[serde(deserialize_with = "size")] pub usize);

pub(super) fn names<'de, D: Deserializer<'de>>(from: D) -> Result<BTreeSet<Name>, D::Error> {
    List::<Identifier>::deserialize(from).map(List::names)
}

/// A duration that may be zero.
pub(super) fn pause<'de, D: Deserializer<'de>>(from: D) -> Result<Duration, D::Error> {
    let text = from.deserialize_any(Spelling("a duration such as \"30s\""))?;
    match text.trim().strip_prefix('0').map(str::trim) {
        Some("" | "s" | "ms" | "m" | "h") => Ok(Duration::ZERO),
        _ => clock::parse_duration(&text).map_err(D::Error::custom),
    }
}

#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(try_from = "Number")]
pub(super) struct Amount(pub Cost);

impl TryFrom<Number> for Amount {
    type Error = &'static str;

    fn try_from(number: Number) -> Result<Self, Self::Error> {
        (Cost::parse(&number.0).filter(|cost| cost.billionths() <= 18 * 10_u128.pow(18)).map(Self))
            .ok_or("a cost is a number from 0 to 18,000,000,000 with at most nine places")
    }
}

/// A JSON Pointer into a call's arguments or its reply.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(try_from = "String")]
pub struct Pointer {
    pub text: String,
    pub steps: Vec<String>,
}

impl TryFrom<String> for Pointer {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        Ok(Self { steps: super::check::steps(text.trim())?, text: text.trim().to_owned() })
    }
}

/// A list, or a lone string that stands for a list of one.
pub(super) struct List<T>(pub Vec<T>);

impl<T> Default for List<T> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<'de, T: Deserialize<'de>> Deserialize<'de> for List<T> {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        from.deserialize_any(Self::default())
    }
}

impl<'de, T: Deserialize<'de>> Visitor<'de> for List<T> {
    type Value = Self;

    fn expecting(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("a string or a list of strings")
    }

    fn visit_str<E: Error>(self, text: &str) -> Result<Self, E> {
        T::deserialize(StrDeserializer::new(text)).map(|one| Self(vec![one]))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, list: A) -> Result<Self, A::Error> {
        Vec::deserialize(SeqAccessDeserializer::new(list)).map(Self)
    }
}

impl List<Identifier> {
    pub fn names(self) -> BTreeSet<Name> {
        self.0.into_iter().map(|name| name.0).collect()
    }
}

/// A TOML number as decimal text. A float is given in the shortest form that reads back the same,
/// which is the form it was written in when that has at most 15 digits.
pub(super) struct Number(pub String);

impl<'de> Deserialize<'de> for Number {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        from.deserialize_any(Spelling("a number")).map(|text| Self(text.trim().to_owned()))
    }
}

/// Takes a string or a number as text.
struct Spelling(&'static str);

impl Visitor<'_> for Spelling {
    type Value = String;

    fn expecting(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(self.0)
    }

    fn visit_str<E>(self, text: &str) -> Result<String, E> {
        Ok(text.to_owned())
    }

    fn visit_i64<E>(self, number: i64) -> Result<String, E> {
        Ok(number.to_string())
    }

    fn visit_f64<E>(self, number: f64) -> Result<String, E> {
        Ok(number.to_string())
    }
}
