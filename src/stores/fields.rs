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

/// By `PIECE/MEMBER`, or by `PIECE` for one that is no object.
#[derive(Clone, Debug, Default)]
pub struct Fields(BTreeMap<String, Json>);

/// The same, with keyed hashes in place of members' names and of values.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Print(BTreeMap<String, String>);

impl Fields {
    pub(super) fn of(pieces: &[Piece<'_>]) -> Option<Self> {
        let mut fields = BTreeMap::new();
        for (piece, value) in pieces {
            match serde_json::from_str(value.raw()).ok()? {
                Json::Object(members) => {
                    fields.extend(
                        members.into_iter().map(|(name, value)| (format!("{piece}/{name}"), value)),
                    );
                }
                Json::Null => {}
                value => drop(fields.insert((*piece).to_owned(), value)),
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

    /// A field that stores drop, such as a null, has no value's hash.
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
            let (name, mut spelt) = (plain(name), String::new());
            spell(value, &mut spelt);
            let hidden =
                name.split_once('/').map(|(piece, _)| format!("{piece}/{:.16}", hash(&[&name])));
            let value = (!matches!(&*spelt, "null," | "[],")).then(|| hash(&[&name, &spelt]));
            (hidden.unwrap_or(name), value)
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

    /// Whether a read that gave `seen` for these pieces read this content.
    pub(super) fn agrees<'a>(
        &self,
        seen: &Self,
        mut pieces: impl Iterator<Item = &'a str>,
        is_partial: bool,
    ) -> bool {
        let is_whole = |piece: &str| {
            let of_piece = self.0.keys().filter(|name| name.split('/').next() == Some(piece));
            of_piece.into_iter().all(|name| seen.0.contains_key(name))
        };
        seen.0.iter().all(|(name, value)| self.0.get(name) == Some(value))
            && (is_partial || pieces.all(is_whole))
    }
}

/// One spelling for all that a store may give back for a value.
fn spell(value: &Json, out: &mut String) {
    match value {
        Json::Object(members) => {
            out.push('{');
            for (name, member) in
                members.iter().map(|(name, it)| (plain(name), it)).collect::<BTreeMap<_, _>>()
            {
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
        Json::String(text) => drop(write!(out, "{}", Json::from(plain(text)))),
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

/// LangGraph gives U+FFFD for NUL, even where that is only spelt out.
fn plain(text: &str) -> String {
    text.replace('\0', "\u{FFFD}").replace(r"\u0000", r"\ufffd")
}
