//! The `persistent` tier: versioned items with provenance.
//!
//! `memory/HASH` holds an item's newest version number, and `memory/HASH/VERSION` that version. A
//! delete is a version too, so numbers never repeat.

use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use tokio::sync::{Mutex, OwnedMutexGuard};

use crate::call::{Name, Provenance};
use crate::clock::Time;
use crate::state::{Change, Condition, Entry, Error, Operation, Revision, Store};
use crate::trace::Receipt;

const LOCKS: usize = 1024;

#[derive(Debug)]
pub struct Memory {
    store: Arc<dyn Store>,
    /// Writes to one key take turns, so that a record can name the version that it will write.
    locks: Vec<Arc<Mutex<()>>>,
    hasher: RandomState,
}

/// An item as it stands, and for a writer its turn to change it.
#[derive(Debug)]
pub struct Slot {
    /// The newest version's number, or 0 for an item that was never written.
    pub newest: u64,
    hashed_key: String,
    revision: Option<Revision>,
    _turn: Option<OwnedMutexGuard<()>>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct ItemVersion {
    pub namespace: Name,
    pub key: String,
    pub version: u64,
    pub provenance: Provenance,
    pub expires_at: Option<Time>,
    /// The JSON as it was written. It is empty in a version that deletes.
    #[serde(skip)]
    pub value: Bytes,
}

impl Memory {
    pub fn new(store: Arc<dyn Store>) -> Self {
        let locks = std::iter::repeat_with(Arc::default).take(LOCKS).collect();
        Self { store, locks, hasher: RandomState::new() }
    }

    pub async fn slot(
        &self,
        hashed_key: &str,
        for_writing: bool,
        now: Time,
    ) -> Result<Slot, Error> {
        let turn = match self.locks.get(self.hasher.hash_one(hashed_key) as usize % LOCKS) {
            Some(lock) if for_writing => Some(lock.clone().lock_owned().await),
            _ => None,
        };
        let head = self.get(format!("memory/{hashed_key}"), now).await?;
        let newest = head.as_ref().map_or(Ok(0), |head| serde_json::from_slice(&head.value));
        Ok(Slot {
            newest: newest.or(Err(Error::Unavailable))?,
            hashed_key: hashed_key.to_owned(),
            revision: head.map(|head| head.revision),
            _turn: turn,
        })
    }

    /// The newest version, unless it deletes the item or has expired.
    pub async fn read(&self, slot: &Slot, now: Time) -> Result<Option<ItemVersion>, Error> {
        let Some(Entry { value: stored, .. }) =
            self.get(slot.version_key(slot.newest), now).await?
        else {
            return Ok(None);
        };
        let end = memchr::memchr(b'\n', &stored).ok_or(Error::Unavailable)?;
        let version = serde_json::from_slice(&stored.slice(..end)).or(Err(Error::Unavailable))?;
        let version = ItemVersion { value: stored.slice(end + 1..), ..version };
        Ok(Some(version).filter(|version| !version.value.is_empty()))
    }

    pub async fn write(
        &self,
        slot: Slot,
        version: &ItemVersion,
        receipt: &Receipt,
    ) -> Result<(), Error> {
        let described = serde_json::to_vec(version).or(Err(Error::Unavailable))?;
        let stored = [&described, &b"\n"[..], &version.value].concat();
        let changes = vec![
            Change {
                key: format!("memory/{}", slot.hashed_key),
                condition: Condition::Is(slot.revision),
                operation: Operation::Put {
                    value: version.version.to_string().into(),
                    expires: None,
                },
            },
            Change {
                key: slot.version_key(version.version),
                condition: Condition::None,
                operation: Operation::Put { value: stored.into(), expires: version.expires_at },
            },
        ];
        self.store.commit(changes, receipt, version.provenance.written_at).await
    }

    async fn get(&self, key: String, now: Time) -> Result<Option<Entry>, Error> {
        Ok(self.store.get_many(vec![key], now).await?.pop().flatten())
    }
}

impl Slot {
    fn version_key(&self, version: u64) -> String {
        format!("memory/{}/{version:020}", self.hashed_key)
    }
}
