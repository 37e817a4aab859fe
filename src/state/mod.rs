//! The one narrow interface to durable state, and the store that is built in.
//!
//! Keys are ASCII paths made of fixed words and keyed hashes, so they hold no content. Values are
//! encrypted by the store.

mod embedded;

use async_trait::async_trait;
use bytes::Bytes;

pub use embedded::Embedded;

use crate::call::{Code, Executed, Refusal};
use crate::clock::Time;
use crate::trace::Receipt;

/// An entry whose time has passed is absent to every method.
#[async_trait]
pub trait Store: Send + Sync + std::fmt::Debug {
    /// Reads the keys as they all stood at one moment.
    async fn get_many(&self, keys: Vec<String>, now: Time) -> Result<Vec<Option<Entry>>, Error>;

    /// At most `limit` entries that start with `prefix` and sort after `after`, in order.
    #[cfg_attr(not(test), expect(dead_code, reason = "only the contract suite lists entries"))]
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
