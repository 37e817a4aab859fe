//! The versions that are hidden from reads during an incident. `contained/SEQ` holds those of the
//! incident that starts at that record, and memory has them all.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex};

use arc_swap::ArcSwap;
use serde::{Deserialize, Serialize};

use crate::call::{Code, Item, Provenance, Refusal};
use crate::state::{Change, Error, Store, Topic};
use crate::sync::lock;
use crate::trace::{Receipt, number_in};

const PREFIX: &str = Topic::Containments.prefix();

/// Some versions, as their provenance tells them.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Taint {
    /// All that these records wrote.
    pub records: BTreeSet<u64>,
    /// By item: what these records wrote to it, or with `None` what nobody is known to have.
    pub versions: BTreeMap<String, BTreeSet<Option<u64>>>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Containment {
    pub incident: u64,
    pub hidden: Taint,
    /// Their keyed hashes.
    pub sessions: BTreeSet<String>,
}

#[derive(Debug)]
pub struct Containments {
    store: Arc<dyn Store>,
    all: ArcSwap<BTreeMap<u64, Arc<Containment>>>,
    /// Those that could not be stored.
    unstored: Mutex<BTreeMap<u64, Arc<Containment>>>,
}

impl Taint {
    /// `record` is the id of the one that wrote a version of the item `key`.
    pub fn covers(&self, key: &str, record: Option<&str>) -> bool {
        let seq = record.and_then(number_in);
        seq.is_some_and(|seq| self.records.contains(&seq))
            || self.versions.get(key).is_some_and(|it| it.contains(&seq))
    }

    pub fn has(&self, key: &str, provenance: &Provenance) -> bool {
        self.covers(key, Some(&provenance.record))
    }

    pub fn add(&mut self, more: &Self) {
        self.records.extend(&more.records);
        more.versions
            .iter()
            .for_each(|(key, seqs)| self.versions.entry(key.clone()).or_default().extend(seqs));
    }
}

/// Whoever changes them does so alone.
impl Containments {
    pub async fn open(store: Arc<dyn Store>) -> Result<Self, Error> {
        let all = Self { store, all: ArcSwap::default(), unstored: Mutex::default() };
        all.reload().await.map(|()| all)
    }

    pub async fn reload(&self) -> Result<(), Error> {
        let all: Vec<Arc<Containment>> = self.store.read_all(PREFIX).await?;
        let mut all = BTreeMap::from_iter(all.into_iter().map(|it| (it.incident, it)));
        let mut unstored = lock(&self.unstored);
        unstored.retain(|incident, _| !all.contains_key(incident));
        all.extend(unstored.clone());
        self.all.store(all.into());
        Ok(())
    }

    pub fn list(&self) -> Vec<Arc<Containment>> {
        self.all.load().values().cloned().collect()
    }

    pub fn get(&self, incident: u64) -> Option<Arc<Containment>> {
        self.all.load().get(&incident).cloned()
    }

    /// Whether a version is hidden as the copy of one that is. A copy of that would not be.
    pub fn hides_copy(&self, key: &str, by: &Provenance) -> bool {
        by.copy_of.is_some()
            && self.all.load().values().any(|it| it.hidden.covers(key, by.copy_of.as_deref()))
    }

    /// Refuses a stored item that is hidden.
    pub fn check(&self, item: &Item) -> Result<(), Refusal> {
        let stored = item.memory_key.as_deref().zip(item.provenance.as_deref());
        match stored.is_some_and(|(key, by)| {
            self.all.load().values().any(|it| it.hidden.has(key, by)) || self.hides_copy(key, by)
        }) {
            true => Err(Refusal::new(
                Code::Contained,
                "an operator has hidden this item during an incident",
            )),
            false => Ok(()),
        }
    }

    /// It is in force before it is stored, and stays so if storing fails.
    pub async fn put(&self, containment: Containment, receipt: &Receipt) -> Result<(), Error> {
        let (change, mut all) =
            (Change::put(key(containment.incident), &containment, None)?, self.copy());
        let (incident, containment) = (containment.incident, Arc::new(containment));
        all.insert(incident, containment.clone());
        self.all.store(all.into());
        let stored = self.store.write(change, receipt).await;
        stored.inspect_err(|_| drop(lock(&self.unstored).insert(incident, containment)))
    }

    pub async fn remove(&self, incident: u64, receipt: &Receipt) -> Result<(), Error> {
        self.store.write(Change::delete(key(incident)), receipt).await?;
        let mut all = self.copy();
        all.remove(&incident);
        lock(&self.unstored).remove(&incident);
        self.all.store(all.into());
        Ok(())
    }

    fn copy(&self) -> BTreeMap<u64, Arc<Containment>> {
        (**self.all.load()).clone()
    }
}

fn key(incident: u64) -> String {
    format!("{PREFIX}{incident}")
}
