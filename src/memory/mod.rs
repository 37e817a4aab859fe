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
mod checkpoint;
mod erase;
mod head;
mod manifest;
mod read;
mod review;
mod rework;
mod scratch;
mod transition;
mod trim;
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
use crate::state::{Ledger, Store};
use crate::sync::{Turns, lock};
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
    ledger: Arc<Ledger>,
    watch: manifest::Watch,
    metrics: Arc<Metrics>,
}

impl Memory {
    pub fn new(
        config: Arc<Config>,
        keys: Arc<Keys>,
        store: Arc<dyn Store>,
        blobs: PathBuf,
        ledger: Arc<Ledger>,
        metrics: Arc<Metrics>,
    ) -> Self {
        let (mut scratch, mut vectors) = (HashMap::new(), HashMap::new());
        for (name, namespace) in &config.memory {
            match namespace.tier {
                Tier::Scratch { sliding, max_bytes, .. } => {
                    scratch.insert(name.clone(), Scratch::new(sliding, max_bytes).into());
                }
                Tier::Vector { dimensions, .. } => {
                    vectors.insert(name.clone(), Vectors::new(dimensions).into());
                }
                _ => {}
            }
        }
        let blobs = Blobs::new(blobs, keys.clone());
        Self {
            config,
            keys,
            store,
            turns: Turns::default(),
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

    /// Frees the memory of what has expired.
    pub fn forget_expired(&self, now: Time) {
        self.scratch.values().for_each(|scratch| lock(scratch).forget_expired(now));
        self.vectors.values().for_each(|vectors| vectors.forget_expired(now));
    }
}
