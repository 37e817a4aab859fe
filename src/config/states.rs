//! A namespace's state machine.

use std::collections::{BTreeMap, BTreeSet};

use serde::Deserialize;

use super::value::{Identifier, List, Pointer};
use crate::call::Name;
use crate::json::{Document, Rules};

#[derive(Clone, Debug, Deserialize)]
#[serde(try_from = "StatesFile")]
pub struct States {
    pub at: Pointer,
    start: BTreeSet<Name>,
    /// It has every state.
    next: BTreeMap<Name, BTreeSet<Name>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct StatesFile {
    at: Option<Pointer>,
    start: List<Identifier>,
    next: BTreeMap<Identifier, List<Identifier>>,
}

impl TryFrom<StatesFile> for States {
    type Error = String;

    fn try_from(file: StatesFile) -> Result<Self, String> {
        let mut next: BTreeMap<_, _> =
            file.next.into_iter().map(|(from, to)| (from.0, to.names())).collect();
        let start = file.start.names();
        let reached: BTreeSet<_> = next.values().flatten().chain(&start).cloned().collect();
        if let Some(state) = next.keys().find(|state| !reached.contains(*state)) {
            return Err(format!("nothing leads to the state `{state}`"));
        } else if start.is_empty() {
            return Err("`start` needs a state".into());
        }
        for state in reached {
            next.entry(state).or_default();
        }
        let at = file.at.map_or_else(|| Pointer::try_from("/state".to_owned()), Ok)?;
        Ok(Self { at, start, next })
    }
}

impl States {
    /// The state that a value is in, if it is one of ours.
    pub fn of(&self, json: &[u8]) -> Option<&Name> {
        let document = Document::parse(str::from_utf8(json).ok()?, Rules::lenient(512)).ok()?;
        let found = self.at.steps.iter().try_fold(document.root(), |value, step| {
            value.get(step).or_else(|| value.elements().nth(step.parse().ok()?))
        });
        self.next.get_key_value(&*found?.as_str()?).map(|(name, _)| name)
    }

    /// `None` is an item that is absent, or in no known state.
    pub fn after(&self, from: Option<&Name>) -> &BTreeSet<Name> {
        from.and_then(|from| self.next.get(from)).unwrap_or(&self.start)
    }

    pub fn all(&self) -> impl Iterator<Item = &str> {
        self.next.keys().map(|name| &**name)
    }
}
