//! What a store offers besides, when other gateways use it too.

use std::collections::BTreeSet;
use std::fmt::Debug;
use std::sync::Arc;

use async_trait::async_trait;

use super::{Change, Entry, Error, Store};
use crate::clock::Time;
use crate::segment::sha256;
use crate::sync;

/// Names share so many locks of each sort, which bounds what the database has to hold.
const STRIPES: u16 = 4096;

#[async_trait]
pub trait Shared: Send + Sync + Debug {
    /// It has failed, and has not given the editions since. All else then fails at once.
    fn is_down(&self) -> bool;

    async fn editions(&self) -> Result<Editions, Error>;

    /// Reads as of the store's own clock, and gives that too.
    async fn get_timed(&self, keys: Vec<String>) -> Result<(Vec<Option<Entry>>, Time), Error>;

    /// A commit that cites no record. It is for what a call reserves before it has one, so a crash
    /// can only leave too much reserved.
    async fn commit_ahead(&self, changes: Vec<Change>, now: Time) -> Result<(), Error>;

    /// Waits until no other gateway has any of the `alone` locks, or has one of `beside` alone.
    async fn exclude(&self, alone: Vec<i64>, beside: Vec<i64>) -> Result<Hold, Error>;

    /// Rows only suggest candidates, so they are written before their versions and dropped after.
    async fn put_vectors(&self, rows: Vec<VectorRow>) -> Result<(), Error>;

    /// Drops an item's rows in a range of versions, but for those to `keep`.
    async fn drop_vectors(&self, hash: &str, range: [u64; 2], keep: &[u64]) -> Result<(), Error>;

    /// The items of `like`'s namespace and owner that have some term of each of `filter`, the nearest first.
    async fn nearest(
        &self,
        like: VectorRow,
        filter: Vec<Vec<i64>>,
        count: usize,
    ) -> Result<Vec<String>, Error>;
}

/// What every gateway keeps all of in memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Topic {
    Suspensions,
    Containments,
    Tokens,
    Approvals,
    UsedApprovals,
    /// It has no entries. The hub changes it to have the traces shipped at once.
    Shipping,
}

/// For each topic, a number that differs after every change to it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Editions(pub [i64; Topic::ALL.len()]);

/// Locks that are given up when this is dropped.
pub type Hold = tokio::sync::oneshot::Sender<()>;

#[derive(Debug)]
pub struct VectorRow {
    pub namespace: String,
    pub hash: String,
    pub number: u64,
    /// This and the terms are keyed hashes. A row without terms fits every filter.
    pub owner: i64,
    pub terms: Option<Vec<i64>>,
    pub expires: i64,
    pub numbers: Vec<f32>,
}

/// A lock for each name, across all the gateways of a store.
#[derive(Debug)]
pub struct Turns {
    store: Arc<dyn Store>,
    sort: Sort,
    own: sync::Turns,
}

/// Whoever has a lock of one sort may wait for one of another. The numbers are the same in every version.
#[derive(Clone, Copy, Debug)]
pub enum Sort {
    Memory = 1,
    Stores = 2,
    Sessions = 3,
    Approvals = 4,
    Messages = 5,
}

#[derive(Debug)]
pub struct Turn {
    _far: Option<Hold>,
    _own: Vec<sync::Turn>,
}

impl Topic {
    /// The places are the same in every version.
    pub const ALL: [Self; 6] = [
        Self::Suspensions,
        Self::Containments,
        Self::Tokens,
        Self::Approvals,
        Self::UsedApprovals,
        Self::Shipping,
    ];

    pub const fn prefix(self) -> &'static str {
        match self {
            Self::Suspensions => "suspension/",
            Self::Containments => "contained/",
            Self::Tokens => "token/",
            Self::Approvals => "approval/",
            Self::UsedApprovals => "approval-use/",
            Self::Shipping => "ship/",
        }
    }
}

impl Editions {
    pub fn of(&self, topic: Topic) -> i64 {
        self.0.get(topic as usize).copied().unwrap_or_default()
    }
}

impl Turns {
    pub fn new(store: Arc<dyn Store>, sort: Sort) -> Self {
        Self { store, sort, own: sync::Turns::default() }
    }

    pub async fn take(&self, names: BTreeSet<&str>) -> Result<Turn, Error> {
        self.take_within(None, names).await
    }

    /// Also keeps other gateways from having all of `whole`.
    pub async fn take_within(
        &self,
        whole: Option<&str>,
        names: BTreeSet<&str>,
    ) -> Result<Turn, Error> {
        let shared = self.store.shared().filter(|_| whole.is_some() || !names.is_empty());
        let alone =
            shared.map(|_| BTreeSet::from_iter(names.iter().map(|it| self.number(it, false))));
        let own = self.own.take(names).await;
        let far = match shared.zip(alone) {
            Some((shared, alone)) => {
                let beside = Vec::from_iter(whole.map(|it| self.number(it, true)));
                Some(shared.exclude(Vec::from_iter(alone), beside).await?)
            }
            None => None,
        };
        Ok(Turn { _far: far, _own: own })
    }

    /// Keeps other gateways from having anything within `whole`.
    pub async fn take_whole(&self, whole: &str) -> Result<Option<Hold>, Error> {
        let Some(shared) = self.store.shared() else { return Ok(None) };
        shared.exclude(vec![self.number(whole, true)], Vec::new()).await.map(Some)
    }

    fn number(&self, name: &str, is_whole: bool) -> i64 {
        let [a, b, ..] = sha256(&[name.as_bytes()]);
        let stripe = u16::from_be_bytes([a, b]) % STRIPES + u16::from(is_whole) * STRIPES;
        0x4165_6769 << 32 | (self.sort as i64) << 16 | i64::from(stripe)
    }
}
