//! The native tiers. Each is made of items whose versions have provenance.
//!
//! | Key in the store | Holds |
//! |---|---|
//! | `head/HASH` | An item's version numbers. It stays, so that they never repeat |
//! | `version/HASH/N` | One version, with its key. A log's entries are the versions of one item |
//! | `listed/NAMESPACE/OWNER/FOLDERS/HASH` | Nothing; it is there while the item is |
//! | `quarantine/REF` | What waits for a person |
//! | `checkpoint/ID/NAMESPACE` | Whose a checkpoint is, and its labels |
//! | `saved/ID/NAMESPACE` | Its items |

mod address;
mod blobs;
mod cache;
mod checkpoint;
mod erase;
mod head;
mod manifest;
mod read;
mod review;
mod rework;
mod roaming;
mod scratch;
mod transition;
mod trim;
mod vector_rows;
mod vectors;
mod version;
mod write;

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

pub use address::{Address, MAX_KEY, Reference, owner_of};
pub use blobs::{Blob, Content, Descriptor};
pub use checkpoint::Checkpoint;
pub use read::{Absence, Found, Sight, Wanted};
pub use review::Waiting;
pub use rework::Rework;
pub use vectors::{Filter, Vector};
pub use version::{End, Version};
pub use write::{Batch, Condition, Operation, Step, Verb};

use crate::call::{Code, Name, Refusal};
use crate::clock::Time;
use crate::config::{Config, Namespace, Tier};
use crate::keys::Keys;
use crate::services::{Objects, Redis};
use crate::state::{Ledger, Sort, Store, Turns};
use crate::sync::lock;
use crate::telemetry::Metrics;
use blobs::Blobs;
use scratch::Scratch;
use vectors::Vectors;

#[derive(Debug)]
pub struct Memory {
    config: Arc<Config>,
    keys: Arc<Keys>,
    store: Arc<dyn Store>,
    /// Writes to one key take turns, so that a record can name the version that it will write.
    turns: Turns,
    scratch: HashMap<Name, Mutex<Scratch>>,
    vectors: HashMap<Name, Arc<Vectors>>,
    blobs: Blobs,
    cache: Option<cache::Cache>,
    ledger: Arc<Ledger>,
    watch: manifest::Watch,
    metrics: Arc<Metrics>,
}

/// Where memory is kept, beside the store.
pub struct Places {
    pub blobs: PathBuf,
    /// With these, that folder holds only drafts.
    pub objects: Option<Arc<Objects>>,
    pub redis: Option<Arc<Redis>>,
}

impl Memory {
    pub fn new(
        config: Arc<Config>,
        keys: Arc<Keys>,
        store: Arc<dyn Store>,
        Places { blobs, objects, redis }: Places,
        ledger: Arc<Ledger>,
        metrics: Arc<Metrics>,
    ) -> Self {
        let (mut scratch, mut vectors) = (HashMap::new(), HashMap::new());
        for (name, namespace) in &config.memory {
            match namespace.tier {
                Tier::Scratch { sliding, max_bytes, .. } => {
                    scratch.insert(
                        name.clone(),
                        Scratch::new(sliding, max_bytes, redis.is_some()).into(),
                    );
                }
                Tier::Vector { dimensions, .. } => {
                    vectors.insert(name.clone(), Vectors::new(dimensions).into());
                }
                _ => {}
            }
        }
        let blobs = Blobs::new(blobs, objects, keys.clone());
        Self {
            cache: redis.map(|redis| cache::Cache::new(redis, keys.clone())),
            turns: Turns::new(store.clone(), Sort::Memory),
            config,
            keys,
            store,
            scratch,
            vectors,
            blobs,
            ledger,
            watch: Default::default(),
            metrics,
        }
    }

    pub fn namespace(&self, name: &str) -> Result<(&Name, &Namespace), Refusal> {
        (self.config.memory.get_key_value(name)).ok_or_else(|| {
            Refusal::new(Code::UnknownRoute, "the config has no such memory namespace")
        })
    }

    pub fn is_scratch(&self, namespace: &str) -> bool {
        self.scratch.contains_key(namespace)
    }

    /// Frees the memory of what has expired.
    pub fn forget_expired(&self, now: Time) {
        self.scratch.values().for_each(|scratch| lock(scratch).forget_expired(now));
        self.vectors.values().for_each(|vectors| vectors.forget_expired(now));
    }
}
