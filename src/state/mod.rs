//! The one narrow interface to durable state, and the store that is built in.
//!
//! Keys are ASCII paths made of fixed words and keyed hashes, so they hold no content. Values are
//! encrypted by the store.

mod embedded;

use async_trait::async_trait;
use bytes::Bytes;
use serde::Serialize;
use serde::de::DeserializeOwned;

pub use embedded::Embedded;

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

    /// Applies all of the changes or none. They are durable when this returns.
    async fn commit(&self, changes: Vec<Change>, receipt: &Receipt, now: Time)
    -> Result<(), Error>;

    /// Forgets the entries whose time has passed, and counts them.
    async fn purge(&self, now: Time) -> Result<usize, Error>;
}

/// Entries whose values are JSON.
impl dyn Store + '_ {
    pub async fn read<T: DeserializeOwned>(&self, key: String) -> Result<Option<T>, Error> {
        let entry = self.get_many(vec![key], Time::now()).await?.pop().flatten();
        entry.as_ref().map(Entry::parse).transpose()
    }

    pub async fn read_all<T: DeserializeOwned>(&self, prefix: &str) -> Result<Vec<T>, Error> {
        let (mut all, mut after) = (Vec::new(), String::new());
        loop {
            let page = self.scan(prefix.to_owned(), after, 1000, Time::now()).await?;
            let Some((last, _)) = page.last() else { return Ok(all) };
            after = last.clone();
            page.iter().try_for_each(|(_, entry)| entry.parse().map(|value| all.push(value)))?;
        }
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
mod contract;
