//! The one narrow interface to durable state, and the store that is built in.
//!
//! Keys are ASCII paths made of fixed words and keyed hashes, so they hold no content. Values are
//! encrypted by the store.

mod embedded;
mod ledger;
mod shared;

use async_trait::async_trait;
use bytes::Bytes;
use serde::Serialize;
use serde::de::DeserializeOwned;

pub use embedded::Embedded;
#[cfg(any(test, feature = "unstable"))]
pub use embedded::fuzz;
pub use ledger::{Erased, Ledger, Line, Needle, Withdrawn};
pub use shared::{Editions, Hold, Shared, Sort, Topic, Turn, Turns, VectorRow};

use crate::call::{Code, Executed, Refusal};
use crate::clock::Time;
use crate::trace::Receipt;

/// An entry whose time has passed is absent to every method.
#[async_trait]
pub trait Store: Send + Sync + std::fmt::Debug {
    /// Reads the keys as they all stood at one moment.
    async fn get_many(&self, keys: Vec<String>, now: Time) -> Result<Vec<Option<Entry>>, Error> {
        self.get_within(keys, usize::MAX, now).await
    }

    /// The same, but it stops after the entry with which it has read about `bytes`.
    async fn get_within(
        &self,
        keys: Vec<String>,
        bytes: usize,
        now: Time,
    ) -> Result<Vec<Option<Entry>>, Error>;

    /// At most `limit` entries that start with `prefix` and sort after `after`, in order.
    async fn scan(
        &self,
        prefix: String,
        after: String,
        limit: usize,
        now: Time,
    ) -> Result<Vec<(String, Entry)>, Error>;

    /// Applies all of the changes or none. They are durable when this returns. A waiver is refused.
    async fn commit(&self, changes: Vec<Change>, receipt: &Receipt, now: Time)
    -> Result<(), Error>;

    /// Forgets the entries whose time has passed.
    async fn purge(&self, now: Time) -> Result<Purged, Error>;

    /// Leaves nothing of the values that have been replaced, deleted or purged.
    async fn compact(&self) -> Result<(), Error>;

    /// `None` if this gateway alone uses it.
    fn shared(&self) -> Option<&dyn Shared> {
        None
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Purged {
    pub entries: usize,
    /// What the other entries take as they are stored.
    pub bytes_left: u64,
}

/// A walk over the entries that have some prefix, a few megabytes at a time.
#[derive(Debug)]
pub struct Pages<'a> {
    store: &'a dyn Store,
    prefix: String,
    after: String,
    size: usize,
    now: Time,
}

impl Pages<'_> {
    pub fn after(self, after: String) -> Self {
        Self { after, ..self }
    }

    pub async fn next(&mut self) -> Result<Option<Vec<(String, Entry)>>, Error> {
        let page =
            self.store.scan(self.prefix.clone(), self.after.clone(), self.size, self.now).await?;
        let Some((last, _)) = page.last() else { return Ok(None) };
        let largest = page.iter().map(|(_, entry)| entry.value.len()).max().unwrap_or_default();
        (self.after, self.size) =
            (last.clone(), ((4 << 20) / (largest + 1)).clamp(1, (self.size * 4).min(1000)));
        Ok(Some(page))
    }
}

/// Entries whose values are JSON.
impl dyn Store + '_ {
    pub async fn read<T: DeserializeOwned>(&self, key: String) -> Result<Option<T>, Error> {
        let entry = self.get_many(vec![key], Time::now()).await?.pop().flatten();
        entry.as_ref().map(Entry::parse).transpose()
    }

    pub async fn read_all<T: DeserializeOwned>(&self, prefix: &str) -> Result<Vec<T>, Error> {
        let (mut all, mut pages) = (Vec::new(), self.pages(prefix, Time::now()));
        while let Some(page) = pages.next().await? {
            page.iter().try_for_each(|(_, entry)| entry.parse().map(|value| all.push(value)))?;
        }
        Ok(all)
    }

    pub fn pages(&self, prefix: &str, now: Time) -> Pages<'_> {
        Pages { store: self, prefix: prefix.to_owned(), after: String::new(), size: 16, now }
    }

    /// The same as `commit`, where there may be nothing to change.
    pub async fn apply(&self, changes: Vec<Change>, receipt: &Receipt) -> Result<(), Error> {
        if changes.is_empty() { Ok(()) } else { self.commit(changes, receipt, Time::now()).await }
    }

    pub async fn write(&self, change: Change, receipt: &Receipt) -> Result<(), Error> {
        self.commit(vec![change], receipt, Time::now()).await
    }
}

impl Entry {
    pub fn parse<T: DeserializeOwned>(&self) -> Result<T, Error> {
        serde_json::from_slice(&self.value).or(Err(Error::Unavailable))
    }
}

impl Change {
    pub fn put(key: String, value: &impl Serialize, expires: Option<Time>) -> Result<Self, Error> {
        let value = serde_json::to_vec(value).or(Err(Error::Unavailable))?.into();
        Ok(Self { key, condition: Condition::None, operation: Operation::Put { value, expires } })
    }

    pub fn when(self, revision: Option<Revision>) -> Self {
        Self { condition: Condition::Is(revision), ..self }
    }

    pub fn delete(key: String) -> Self {
        Self { key, condition: Condition::None, operation: Operation::Delete }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Entry {
    pub value: Bytes,
    pub revision: Revision,
    pub expires: Option<Time>,
}

/// Differs after every change to an entry. It has no order.
pub type Revision = u64;

#[derive(Debug)]
pub struct Change {
    pub key: String,
    pub condition: Condition,
    pub operation: Operation,
}

#[derive(Clone, Copy, Debug)]
pub enum Condition {
    None,
    /// The entry has this revision, or is absent.
    Is(Option<Revision>),
}

#[derive(Debug)]
#[cfg_attr(not(test), expect(dead_code, reason = "only the contract suite adds"))]
pub enum Operation {
    Put {
        value: Bytes,
        expires: Option<Time>,
    },
    Delete,
    /// Adds to a counter, kept as decimal text, unless that takes it above `limit` or below zero.
    /// `expires` applies when this starts the counter.
    Add {
        amount: i64,
        limit: u64,
        expires: Option<Time>,
    },
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    #[error("the entry was changed by another call")]
    Conflict,
    #[error("a counter would pass its limit")]
    Limit,
    #[error("the store is unavailable, so nothing was changed")]
    Unavailable,
    #[error("the store failed while writing, so the change may or may not have been made")]
    Unsure,
}

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        let executed = if error == Error::Unsure { Executed::Unknown } else { Executed::No };
        Self::new(Code::StoreUnavailable, error.to_string()).executed(executed)
    }
}

#[cfg(test)]
pub mod contract;
