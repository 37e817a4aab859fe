//! The logs that a node can read: its own, and at a hub the copies of all the others.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::number::{LOG, base_of, number_in};
use super::read::{Fault, Stored};

#[derive(Debug)]
pub struct Logs {
    /// The node's own first.
    all: Vec<Held>,
    /// Sentences on the copies that could not be opened.
    pub unread: Vec<String>,
}

#[derive(Debug)]
pub struct Held {
    pub stored: Stored,
    /// The number of its record 0.
    pub base: u64,
    /// How far its gateway's clock is ahead of the database's, in microseconds.
    pub skew: i64,
}

impl Held {
    pub fn new(stored: Stored, skew: i64) -> Self {
        Self { base: base_of(stored.origin()), stored, skew }
    }

    /// The segment that has the records from about a minute before a time.
    pub fn segment_near(&self, time: crate::clock::Time) -> Result<u64, Fault> {
        let slack = Duration::from_micros(self.skew.unsigned_abs()) + Duration::from_secs(60);
        self.stored.first_to_keep(Some(time.before(slack)), None)
    }
}

impl Logs {
    pub fn new(own: Held, others: Vec<Held>, unread: Vec<String>) -> Self {
        Self { all: [own].into_iter().chain(others).collect(), unread }
    }

    pub fn all(&self) -> &[Held] {
        &self.all
    }

    pub fn holding(&self, number: u64) -> Option<&Held> {
        self.all.iter().find(|it| it.base == number - number % LOG)
    }

    /// Reads `ORIGIN:SEQ` or a record's number. A bare `SEQ` is of this node, unless there is a log 0.
    pub fn number_of(&self, id: &str) -> Result<u64, String> {
        let number = number_in(id.trim()).ok_or("a record is named by SEQ or ORIGIN:SEQ")?;
        let own = self.all.first().filter(|_| self.all.len() == 1 || number < LOG);
        let held = self.holding(number).or(own).ok_or_else(|| {
            format!("that record is of the log {}, of which the hub has nothing", number / LOG)
        })?;
        Ok(held.base + held.stored.seq_of(id)?)
    }

    /// The bytes of those of these records that are there.
    pub fn fetch(&self, wanted: &BTreeSet<u64>) -> Result<BTreeMap<u64, Vec<u8>>, Fault> {
        let mut found = BTreeMap::new();
        for Held { stored, base, .. } in &self.all {
            let own = wanted.range(*base..base + LOG).map(|it| it - base).collect();
            found.extend(stored.fetch(&own)?.into_iter().map(|(seq, bytes)| (base + seq, bytes)));
        }
        Ok(found)
    }

    /// Whether a record may still be there.
    pub fn keeps(&self, number: u64) -> bool {
        self.holding(number).is_some_and(|it| number - it.base >= it.stored.first())
    }

    /// The oldest record of a log that has been pruned.
    pub fn pruned_before(&self) -> Option<u64> {
        self.all.iter().find(|it| it.stored.first() > 0).map(|it| it.base + it.stored.first())
    }
}
