//! Knowing what is to be erased from its keyed hashes alone, so that no job and no ledger holds it.

use std::collections::BTreeSet;

use bytes::Bytes;

use crate::call::{Part, Provenance};
use crate::evidence::{Terms, fold, own_name};
use crate::gateway::Gateway;
use crate::json::Rules;
use crate::memory::Version;
use crate::state::{Erased, Needle};
use crate::trace::number_in;

/// Of JSON within strings.
const LAYERS: usize = 4;

pub(super) struct Matcher<'a> {
    pub erased: &'a Erased,
    pub gateway: &'a Gateway,
    /// The calls that were made for the end user.
    pub calls: BTreeSet<u64>,
}

/// How much of an item goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Extent {
    Value,
    /// Its key and its owner too.
    Whole,
}

pub(super) fn needle(value: &str, gateway: &Gateway) -> Needle {
    // Of an address with its owner's name, the address is what counts.
    let value = value
        .strip_suffix('>')
        .and_then(|it| it.rsplit_once('<'))
        .filter(|(_, it)| it.contains('@'))
        .map_or(value, |it| it.1);
    let (plain, clues) =
        (fold(value), Terms::of_typed(value, &gateway.scanner).all_clues(&gateway.keys));
    let hash = gateway.keys.hash("erased value", [plain.as_bytes()]);
    Needle::new(hash, (plain.len(), sum(plain.as_bytes())), clues, &gateway.keys)
}

pub(super) fn key_hash(key: &str, gateway: &Gateway) -> String {
    gateway
        .keys
        .hash("erased key", key.split('/').filter(|step| !step.is_empty()).map(str::as_bytes))
}

/// With JSON's escapes undone. The text may be any piece of JSON, or prose that quotes some.
fn unescaped(text: &str) -> String {
    let (mut units, mut rest) = (Vec::with_capacity(text.len()), text);
    while let Some((plain, escape)) = rest.split_once('\\') {
        units.extend(plain.encode_utf16());
        let code = || u16::from_str_radix(escape.strip_prefix('u')?.get(..4)?, 16).ok();
        let (unit, length) = match escape.bytes().next() {
            Some(b'n' | b'r' | b't' | b'b' | b'f') => (b' '.into(), 1),
            Some(own @ (b'"' | b'/' | b'\\')) => (own.into(), 1),
            _ => code().map_or((b'\\'.into(), 0), |code| (code, 5)),
        };
        units.push(unit);
        rest = escape.get(length..).unwrap_or_default();
    }
    units.extend(rest.encode_utf16());
    String::from_utf16_lossy(&units)
}

fn sum(bytes: &[u8]) -> u8 {
    bytes.iter().fold(0, |sum, byte| sum.wrapping_add(*byte))
}

impl Matcher<'_> {
    pub fn version(&self, version: &Version) -> Option<Extent> {
        let by = Some(&*version.provenance);
        self.item((&version.namespace, &version.hash, &version.key), by, &version.value)
    }

    /// `value` is JSON.
    pub fn item(
        &self,
        (namespace, hash, key): (&str, &str, &str),
        by: Option<&Provenance>,
        value: &[u8],
    ) -> Option<Extent> {
        let is_named = match self.erased {
            Erased::Item { hash: wanted, .. } => wanted == hash,
            Erased::Key { namespace: within, hash, .. } => {
                within.as_deref().is_none_or(|it| it == namespace)
                    && [key, &own_name(key)].iter().any(|it| key_hash(it, self.gateway) == *hash)
            }
            _ => self.text(key.as_bytes()),
        };
        if is_named || by.is_some_and(|by| self.owns(by)) {
            return Some(Extent::Whole);
        }
        (by.is_some_and(|by| self.was_for_user(by)) || self.text(value)).then_some(Extent::Value)
    }

    pub fn owns(&self, by: &Provenance) -> bool {
        // An agent or a session that owns something is named from the config, or by a hash.
        by.owner
            .as_deref()
            .is_some_and(|it| !it.starts_with("h1:") && *it != *by.writer && self.user(it))
    }

    fn was_for_user(&self, by: &Provenance) -> bool {
        [Some(&by.record), by.copy_of.as_ref()]
            .into_iter()
            .flatten()
            .filter_map(|id| number_in(id))
            .any(|seq| self.calls.contains(&seq))
    }

    pub fn user(&self, name: &str) -> bool {
        match self.erased {
            Erased::User { hash, .. } => self.gateway.keys.user(name) == *hash,
            _ => self.text(name.as_bytes()),
        }
    }

    /// Whether a value that DLP knows as of this kind is the one.
    pub fn found(&self, kind: &str, value: &str) -> bool {
        let (Erased::Value(needle), gateway) = (self.erased, self.gateway) else { return false };
        Terms::of_found(kind, value, &gateway.scanner)
            .all_clues(&gateway.keys)
            .iter()
            .any(|it| needle.clues.contains(it))
    }

    /// Whether the value is in some JSON or text, in any spelling that can be told.
    pub fn text(&self, bytes: &[u8]) -> bool {
        let (Erased::Value(needle), false) = (self.erased, bytes.is_empty()) else { return false };
        let raw = Bytes::copy_from_slice(bytes);
        let (part, mut is_sighted) = (
            Part::json(raw.clone(), Rules::lenient(512)).unwrap_or_else(|_| Part::text(raw)),
            false,
        );
        self.gateway.scanner.lens(None).scan(&part, &mut |seen| {
            is_sighted |=
                !seen.is_handle && seen.kinds.iter().any(|kind| self.found(kind.0, seen.text));
            None
        });
        is_sighted || self.within(needle, &String::from_utf8_lossy(bytes), LAYERS)
    }

    fn within(&self, needle: &Needle, text: &str, layers: usize) -> bool {
        let mut is_found = self.among_words(needle, &fold(text));
        if !is_found && layers > 0 && text.contains('\\') {
            is_found = self.within(needle, &unescaped(text), layers - 1);
        }
        if !is_found && text.contains(['%', '+']) {
            let spaced = text.replace('+', " ");
            is_found = [text, &spaced].iter().any(|it| {
                self.among_words(
                    needle,
                    &fold(&percent_encoding::percent_decode_str(it).decode_utf8_lossy()),
                )
            });
        }
        is_found
    }

    /// `ana` is not in `banana`, nor `ana@example.com` in `li.ana@example.com`.
    fn among_words(&self, needle: &Needle, text: &str) -> bool {
        let (bytes, (length, total)) = (text.as_bytes(), needle.outline(&self.gateway.keys));
        let mut rolling = sum(bytes.get(..length.saturating_sub(1)).unwrap_or_default());
        bytes.windows(length.max(1)).enumerate().any(|(start, window)| {
            let (Some(first), Some(last)) = (window.first(), window.last()) else { return false };
            let own = rolling.wrapping_add(*last);
            rolling = own.wrapping_sub(*first);
            let is_word = |at: Option<usize>| {
                at.and_then(|at| bytes.get(at)).is_some_and(u8::is_ascii_alphanumeric)
            };
            let runs_on = |edge: &u8, next: Option<usize>, beyond, joiners: &[u8]| {
                let is_joined = window.contains(&b'@')
                    && next.and_then(|at| bytes.get(at)).is_some_and(|it| joiners.contains(it));
                edge.is_ascii_alphanumeric() && (is_word(next) || (is_joined && is_word(beyond)))
            };
            let end = start + window.len();
            own == total
                && !runs_on(first, start.checked_sub(1), start.checked_sub(2), b"._+-")
                && !runs_on(last, Some(end), Some(end + 1), b".-")
                && self.gateway.keys.hash("erased value", [window]) == needle.hash
        })
    }
}
