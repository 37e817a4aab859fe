//! Which of an item's versions count.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::Version;
use crate::config::{Namespace, Tier};

/// Numbers are 0 where there is no such version. Times are in microseconds.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Head {
    pub newest: u64,
    /// The newest that was not held back by a quarantine.
    pub released: u64,
    /// Until when the item is listed.
    pub listed: i64,
    /// The oldest entry that a log still has.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub first: u64,
    /// A log's newest entry that no model wrote, and until when it may have any such.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub guarded: Option<(u64, i64)>,
    /// A log's entries in quarantine. They push no other out.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub held: BTreeSet<u64>,
}

fn is_zero(number: &u64) -> bool {
    *number == 0
}

impl Head {
    pub const MAX_HELD: usize = 1000;

    pub fn store_key(hash: &str) -> String {
        ["head/", hash].concat()
    }

    /// Takes in a version that has been written, or has left quarantine.
    pub fn advance(&mut self, version: &Version, namespace: &Namespace) {
        let (number, until) = (version.number, version.listed_until());
        let is_held = namespace.quarantines(&version.provenance);
        match namespace.tier {
            Tier::Log { .. } if version.ended.is_some() => {
                *self =
                    Self { newest: number, released: number, first: number + 1, ..Self::default() };
            }
            Tier::Log { max_entries } => {
                (self.released, self.listed) = (number, self.listed.max(until));
                self.held.extend((is_held && self.held.len() < Self::MAX_HELD).then_some(number));
                if !version.provenance.author.is_model() {
                    self.guarded =
                        Some((number, self.guarded.map_or(until, |(_, so_far)| so_far.max(until))));
                }
                self.first = self.first.max(1);
                while (number + 1).saturating_sub(self.first + self.held.len() as u64) > max_entries
                {
                    self.held.remove(&self.first);
                    self.first += 1;
                }
                self.guarded = self.guarded.filter(|(guarded, _)| *guarded >= self.first);
            }
            _ if is_held => self.listed = self.listed.max(until),
            _ if number < self.newest => {
                (self.released, self.listed) = (number, self.listed.max(until))
            }
            _ => (self.released, self.listed) = (number, until),
        }
    }
}
