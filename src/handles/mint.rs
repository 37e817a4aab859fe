//! Replaces the values in an item. It does no I/O: whoever lets the result out stores the values.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use super::{Sealed, Values};
use crate::call::{Caller, Code, Item, Kind, Refusal};
use crate::config::{Replacement, Scope};
use crate::dlp::{Lens, Mark, Sighting, Spelling, Swap};
use crate::keys::Keys;

/// Of distinct values in one item. Each is a write to the store.
const MAX_ISSUED: usize = 100_000;
/// A replacement can bring a word within reach of another value, so the result is scanned again.
const ROUNDS: usize = 4;

#[derive(Debug)]
pub struct Mint {
    keys: Arc<Keys>,
    scope: Scope,
}

/// An item once it has been sanitized.
#[derive(Debug)]
pub struct Sanitized {
    pub item: Item,
    pub issued: Values,
    /// The kinds that are still in it.
    pub dlp: BTreeSet<Kind>,
}

impl Mint {
    pub fn new(keys: Arc<Keys>, scope: Scope) -> Self {
        Self { keys, scope }
    }

    pub fn sanitize(
        &self,
        item: &Item,
        kinds: &BTreeSet<Kind>,
        lens: &Lens<'_>,
        caller: &Caller,
        spelling: Spelling,
    ) -> Result<Sanitized, Refusal> {
        let unfit = |reason: String| Refusal::new(Code::CannotSanitize, reason);
        let (mut item, mut issued, mut dlp) = (item.clone(), Values::new(), BTreeSet::new());
        for part in &mut item.parts {
            let (is_form, mut in_keys) = (part.is_form(), HashMap::new());
            for _ in 0..ROUNDS {
                let mut left = BTreeSet::new();
                let changed = lens.rewrite(part, &mut |seen| {
                    let found = if seen.is_handle { &[] } else { seen.kinds };
                    // A secret inside another value is not to be stored with it.
                    let wanted = found.iter().filter(|kind| kinds.contains(kind));
                    let Some(kind) = wanted.min_by_key(|kind| **kind != Kind::SECRET) else {
                        left.extend(found);
                        return None;
                    };
                    // In a form field's name, brackets would nest.
                    let spelling = if seen.in_key && is_form { Spelling::Bare } else { spelling };
                    let mark = self.mark(*kind, seen, lens, caller, &mut in_keys);
                    let text = mark.write(*kind, spelling);
                    if matches!(mark, Mark::Handle(..)) && issued.len() <= MAX_ISSUED {
                        let sealed = || Sealed { kind: kind.0.into(), value: seen.text.into() };
                        issued.entry(text.clone()).or_insert_with(sealed);
                    }
                    Some(Swap::Text(text))
                });
                let malformed =
                    |_| unfit("the content would not be well formed once sanitized".into());
                let Some(changed) = changed.map_err(malformed)? else {
                    dlp.append(&mut left);
                    break;
                };
                *part = changed;
            }
        }
        if issued.len() > MAX_ISSUED {
            return Err(unfit(format!("it has more than {MAX_ISSUED} values to make handles of")));
        }
        Ok(Sanitized { item, issued, dlp })
    }

    fn mark<'a>(
        &self,
        kind: Kind,
        seen: &Sighting<'a>,
        lens: &Lens<'_>,
        caller: &Caller,
        in_keys: &mut HashMap<String, usize>,
    ) -> Mark<'a> {
        let pseudonym = |purpose| {
            let canonical = lens.scanner.canonical(kind, seen.text);
            let pieces = [kind.0, &canonical].into_iter().chain(self.scope(caller));
            self.keys.pseudonym(purpose, pieces.map(str::as_bytes))
        };
        match lens.scanner.replacement(kind) {
            Replacement::Handle => Mark::Handle(self.keys.handle_digit(), pseudonym("handle")),
            Replacement::Hash => Mark::Hash(self.keys.handle_digit(), pseudonym("hash")),
            // Two keys of one object must not become the same key.
            _ if seen.in_key => {
                let next = in_keys.len() + 1;
                Mark::Redaction(*in_keys.entry(seen.text.to_owned()).or_insert(next))
            }
            Replacement::Mask => Mark::Mask(seen.text),
            Replacement::Redact => Mark::Redaction(1),
        }
    }

    /// A handle in the form that is fit to record.
    pub fn recorded(&self, handle: &str) -> String {
        self.keys.hash("handle", [handle.as_bytes()])
    }

    /// That of an end user's own handles, where there are such.
    pub fn scope_of_user(&self, user: &str) -> String {
        self.keys.hash("scope", ["user", user].map(str::as_bytes))
    }

    pub(super) fn scope_hash(&self, caller: &Caller) -> String {
        self.keys.hash("scope", self.scope(caller).map(str::as_bytes))
    }

    /// A call that names no user shares no handle with one that does, or with another session.
    fn scope<'a>(&self, caller: &'a Caller) -> impl Iterator<Item = &'a str> + use<'a> {
        let pieces = match (self.scope, caller.user.as_deref()) {
            (Scope::Gateway, _) => [Some("gateway"), None, None],
            (Scope::Agent, _) => [Some("agent"), Some(&*caller.agent), None],
            (Scope::User, Some(user)) => [Some("user"), Some(user), None],
            (Scope::User | Scope::Session, _) => {
                [Some("session"), Some(&*caller.agent), caller.session.as_deref()]
            }
        };
        pieces.into_iter().flatten()
    }
}
