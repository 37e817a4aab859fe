//! An item's content as fields, and the keyed hashes by which it is known again.
//!
//! Each field has its own hash. So a write that merges needs no read first, and a read that asks
//! for some fields can have those checked.

use std::collections::BTreeMap;
use std::fmt::Write;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value as Json};

use super::plan::Piece;
use crate::keys::Keys;

/// In place of the hash of a field that a read may have or not.
const EMPTY: &str = "-";
/// What a field takes in memory beside its text.
const OVERHEAD: usize = 64;

/// By `PIECE/MEMBER`, or by `PIECE` for one that is no object.
#[derive(Clone, Debug, Default)]
pub struct Fields(BTreeMap<String, Json>);

/// The same, with keyed hashes in place of members' names and of values.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Print(BTreeMap<String, String>);

impl Fields {
    pub(super) fn of(pieces: &[Piece<'_>]) -> Option<Self> {
        Self::of_texts(pieces.iter().map(|(name, value)| (*name, value.raw())))
    }

    /// Of a value as [`super::Row::json`] gives it.
    pub fn of_json(json: &str, has_pieces: bool) -> Option<Self> {
        match has_pieces {
            true => {
                Self::of_texts(super::members_of(json).iter().map(|(name, it)| (&**name, it.get())))
            }
            false => Self::of_texts([("", json)].into_iter()),
        }
    }

    fn of_texts<'a>(pieces: impl Iterator<Item = (&'a str, &'a str)>) -> Option<Self> {
        let mut fields = BTreeMap::new();
        for (piece, json) in pieces {
            match serde_json::from_str(json).ok()? {
                Json::Object(members) => {
                    fields.extend(
                        members.into_iter().map(|(name, value)| (format!("{piece}/{name}"), value)),
                    );
                }
                Json::Null => {}
                value => drop(fields.insert(piece.to_owned(), value)),
            }
        }
        Some(Self(fields))
    }

    /// What takes these members of a value away.
    pub(super) fn removing(names: Vec<String>) -> Self {
        Self(names.into_iter().map(|name| (format!("/{name}"), Json::Null)).collect())
    }

    pub fn merge(&mut self, more: &Self) {
        for (name, value) in &more.0 {
            match value {
                Json::Null => self.0.remove(name),
                value => self.0.insert(name.clone(), value.clone()),
            };
        }
    }

    /// The value that a schema sees.
    pub fn to_json(&self) -> Vec<u8> {
        let mut root = Map::new();
        for (name, value) in &self.0 {
            let (holder, name) = match name.split_once('/') {
                None => (Some(&mut root), &**name),
                Some(("", member)) => (Some(&mut root), member),
                Some((piece, member)) => {
                    (root.entry(piece).or_insert(Map::new().into()).as_object_mut(), member)
                }
            };
            holder.map(|holder| holder.insert(name.to_owned(), value.clone()));
        }
        Json::Object(root).to_string().into()
    }

    /// With every name and string as `respell` has it.
    pub(super) fn respelt(self, respell: fn(&str) -> String) -> Self {
        fn within(value: Json, respell: fn(&str) -> String) -> Json {
            match value {
                Json::String(text) => respell(&text).into(),
                Json::Array(elements) => {
                    elements.into_iter().map(|it| within(it, respell)).collect()
                }
                Json::Object(members) => members
                    .into_iter()
                    .map(|(name, it)| (respell(&name), within(it, respell)))
                    .collect(),
                other => other,
            }
        }
        Self(self.0.into_iter().map(|(name, it)| (respell(&name), within(it, respell))).collect())
    }

    pub fn bytes(&self) -> usize {
        self.0.iter().map(|(name, value)| OVERHEAD + name.len() + value.to_string().len()).sum()
    }

    /// Chroma drops a null and an empty list. The stores whose values are one piece may keep them.
    fn hashed<'a>(
        &'a self,
        item: &'a str,
        keys: &'a Keys,
    ) -> impl Iterator<Item = (String, Option<String>)> + 'a {
        let hash = move |pieces: &[&str]| {
            let all = [item].into_iter().chain(pieces.iter().copied());
            keys.hash("field", all.map(str::as_bytes)).split_off(3)
        };
        self.0.iter().map(move |(name, value)| {
            let mut spelt = String::new();
            spell(value, &mut spelt);
            let hidden =
                name.split_once('/').map(|(piece, _)| format!("{piece}/{:.16}", hash(&[name])));
            let value = match &*spelt {
                "null," | "[]," => name.starts_with('/').then(|| EMPTY.to_owned()),
                _ => Some(hash(&[name, &spelt])),
            };
            (hidden.unwrap_or(name.clone()), value)
        })
    }
}

impl Print {
    /// `item` is the item's own keyed hash, so that equal values do not show as equal.
    pub fn of(fields: &Fields, item: &str, keys: &Keys) -> Self {
        let mut print = Self::default();
        print.merge(fields, item, keys);
        print
    }

    /// Gives whether some earlier field is still there.
    pub fn merge(&mut self, fields: &Fields, item: &str, keys: &Keys) -> bool {
        let mut untouched = self.0.len();
        for (name, value) in fields.hashed(item, keys) {
            let old = match value {
                Some(value) => self.0.insert(name, value),
                None => self.0.remove(&name),
            };
            untouched = untouched.saturating_sub(old.iter().count());
        }
        untouched > 0
    }

    /// Whether a read of a whole item that gave `seen` read this content.
    pub fn is(&self, seen: &Self) -> bool {
        self.agrees(seen, |_| true)
    }

    /// The same for a read of some of it. `is_whole` says of a piece whether all of it was asked for.
    pub(super) fn agrees(&self, seen: &Self, is_whole: impl Fn(&str) -> bool) -> bool {
        let is_due = |(name, value): &(&String, &String)| {
            *value != EMPTY && name.split('/').next().is_some_and(&is_whole)
        };
        seen.0.iter().all(|(name, value)| self.0.get(name) == Some(value))
            && self.0.iter().filter(is_due).all(|(name, _)| seen.0.contains_key(name))
    }
}

/// One spelling for all that a store may give back for a value.
fn spell(value: &Json, out: &mut String) {
    match value {
        Json::Object(members) => {
            out.push('{');
            for (name, member) in members.iter().collect::<BTreeMap<_, _>>() {
                let _ = write!(out, "{name:?}");
                spell(member, out);
            }
            out.push('}');
        }
        Json::Array(elements) => {
            out.push('[');
            elements.iter().for_each(|element| spell(element, out));
            out.push(']');
        }
        Json::Number(number) if !number.is_i64() => {
            spell_float(number.as_f64().unwrap_or_default(), out)
        }
        other => drop(write!(out, "{other}")),
    }
    out.push(',');
}

/// Chroma's parser, which is ours too, can be wrong in the last bit, and writes 1.0 for 1 in a
/// list. So a float is read until it stands still, and then loses its last twelve bits.
fn spell_float(mut number: f64, out: &mut String) {
    for _ in 0..3 {
        number = serde_json::from_str(&Json::from(number).to_string()).unwrap_or(number);
    }
    let _ = match number.fract() == 0.0 && number.abs() < 9e15 {
        true => write!(out, "{}", number as i64),
        false => write!(out, "~{:x}", number.to_bits().wrapping_add(0x555) >> 12),
    };
}
