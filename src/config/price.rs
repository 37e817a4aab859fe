//! A tool's `cost`: a number, or a table of prices.

use std::collections::BTreeMap;
use std::fmt;

use serde::de::value::MapAccessDeserializer;
use serde::de::{Error, IntoDeserializer, MapAccess, Visitor};
use serde::{Deserialize, Deserializer};

use super::value::{Amount, Pointer};
use crate::call::Cost;

#[derive(Clone, Debug, Default)]
pub struct Price {
    pub fixed: Cost,
    /// For each unit of the number at a pointer.
    pub arguments: Vec<(Pointer, Cost)>,
    pub reply: Vec<(Pointer, Cost)>,
    /// Of one of an LLM's input tokens, and of one of its output tokens.
    pub tokens: Option<[Cost; 2]>,
    /// What is set aside for the part that only the reply tells.
    pub reserve: Option<Cost>,
}

impl Price {
    pub fn reads_reply(&self) -> bool {
        self.tokens.is_some() || !self.reply.is_empty()
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct PriceFile {
    fixed: Option<Amount>,
    #[serde(default)]
    arguments: BTreeMap<Pointer, Amount>,
    #[serde(default)]
    reply: BTreeMap<Pointer, Amount>,
    input_token: Option<Amount>,
    output_token: Option<Amount>,
    reserve: Option<Amount>,
}

impl<'de> Deserialize<'de> for Price {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        from.deserialize_any(Self::default())
    }
}

impl<'de> Visitor<'de> for Price {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a number, or a table of prices")
    }

    fn visit_str<E: Error>(self, text: &str) -> Result<Self, E> {
        Amount::deserialize(text.into_deserializer()).map(|Amount(fixed)| Self { fixed, ..self })
    }

    fn visit_i64<E: Error>(self, number: i64) -> Result<Self, E> {
        self.visit_str(&number.to_string())
    }

    fn visit_f64<E: Error>(self, number: f64) -> Result<Self, E> {
        self.visit_str(&number.to_string())
    }

    fn visit_map<A: MapAccess<'de>>(self, table: A) -> Result<Self, A::Error> {
        let file = PriceFile::deserialize(MapAccessDeserializer::new(table))?;
        let each = |prices: BTreeMap<Pointer, Amount>| {
            prices.into_iter().map(|(pointer, price)| (pointer, price.0)).collect()
        };
        let price = Self {
            fixed: file.fixed.map(|fixed| fixed.0).unwrap_or_default(),
            arguments: each(file.arguments),
            reply: each(file.reply),
            tokens: file.input_token.zip(file.output_token).map(|(a, b)| [a.0, b.0]),
            reserve: file.reserve.map(|reserve| reserve.0),
        };
        Err(A::Error::custom(if file.input_token.is_some() != file.output_token.is_some() {
            "give both `input_token` and `output_token`; either may be 0"
        } else if !price.reply.is_empty() && price.reserve.is_none() {
            "`reply` needs `reserve`, the cost to set aside until the reply has come"
        } else if price.reserve.is_some() && !price.reads_reply() {
            "`reserve` is for a cost with `reply` or with prices of tokens"
        } else {
            return Ok(price);
        }))
    }
}
