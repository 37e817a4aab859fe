//! Letting the oldest segments go. Each segment's header has the tree so far, so later records keep
//! their proofs. A record says how far the trace was pruned, so that a loss cannot pass for it.

use serde::Deserialize;

use super::read::{Fault, Stored};
use super::{Receipt, Summary, tiles};
use crate::clock::Time;

#[derive(Deserialize)]
struct Pruned {
    event: String,
    before: u64,
}

/// What a `pruned` event says.
pub(super) fn pruned_before(record: &[u8]) -> Option<u64> {
    memchr::memmem::find(record.get(..64)?, br#","kind":"event","#)?;
    serde_json::from_slice(record)
        .ok()
        .filter(|it: &Pruned| it.event == "pruned")
        .map(|it| it.before)
}

impl Stored {
    /// The time of a segment's first record.
    pub fn started(&self, segment: u64) -> Result<Option<Time>, Fault> {
        let mut walk = self.walk_from(segment)?;
        let first = walk.advance()?.then(|| walk.records().next()).flatten();
        Ok(first.and_then(|record| serde_json::from_slice::<Summary>(record.bytes).ok()?.time))
    }

    /// Where the trace would start with no segment that ended before `since`, and within
    /// `max_bytes`. The newest segment always stays.
    pub fn first_to_keep(&self, since: Option<Time>, max_bytes: Option<u64>) -> Result<u64, Fault> {
        let sizes = self.folder.sizes().map_err(|error| self.failure(&error))?;
        let (mut first, mut total) =
            (self.first(), sizes.iter().map(|(_, size)| size).sum::<u64>());
        for ((_, size), (next, _)) in sizes.iter().zip(sizes.iter().skip(1)) {
            let is_old = match since {
                Some(since) => self.started(*next)?.is_some_and(|time| time < since),
                None => false,
            };
            if !is_old && max_bytes.is_none_or(|most| total <= most) {
                break;
            }
            (first, total) = (*next, total - size);
        }
        Ok(first)
    }

    /// `receipt` is that of the `pruned` event.
    pub fn prune(&self, before: u64, _: &Receipt) -> Result<(), Fault> {
        tiles::save_edge(self, before)?;
        self.folder.remove_before(before).map_err(|error| self.failure(&error))
    }

    pub(super) fn failure(&self, error: &std::io::Error) -> Fault {
        Fault::Other(format!("cannot use {}: {error}", self.folder.path.display()))
    }
}
