//! The versions that are hidden from reads during an incident. `contained/SEQ` holds those of the
//! incident that starts at that record, and memory has them all.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::in_force::{InForce, Order};
use crate::call::{Code, Item, Provenance, Refusal};
use crate::state::{Error, Store, Topic};
use crate::trace::{Receipt, number_in};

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
pub struct Containments(InForce<Arc<Containment>>);

impl Order for Arc<Containment> {
    type Id = u64;
    const TOPIC: Topic = Topic::Containments;

    fn id(&self) -> u64 {
        self.incident
    }

    fn name(incident: &u64) -> String {
        incident.to_string()
    }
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

impl Containments {
    pub async fn open(store: Arc<dyn Store>) -> Result<Self, Error> {
        InForce::open(store).await.map(Self)
    }

    pub async fn reload(&self) -> Result<(), Error> {
        self.0.reload().await
    }

    pub fn list(&self) -> Vec<Arc<Containment>> {
        self.0.list()
    }

    pub fn get(&self, incident: u64) -> Option<Arc<Containment>> {
        self.0.all.load().get(&incident).cloned()
    }

    /// Whether a version is hidden as the copy of one that is. A copy of that would not be.
    pub fn hides_copy(&self, key: &str, by: &Provenance) -> bool {
        by.copy_of.is_some()
            && self.0.all.load().values().any(|it| it.hidden.covers(key, by.copy_of.as_deref()))
    }

    /// Refuses a stored item that is hidden.
    pub fn check(&self, item: &Item) -> Result<(), Refusal> {
        let stored = item.memory_key.as_deref().zip(item.provenance.as_deref());
        match stored.is_some_and(|(key, by)| {
            self.0.all.load().values().any(|it| it.hidden.has(key, by)) || self.hides_copy(key, by)
        }) {
            true => Err(Refusal::new(
                Code::Contained,
                "an operator has hidden this item during an incident",
            )),
            false => Ok(()),
        }
    }

    pub async fn put(&self, containment: Containment, receipt: &Receipt) -> Result<(), Error> {
        self.0.put(vec![containment.into()], receipt).await
    }

    pub async fn remove(&self, incident: u64, receipt: &Receipt) -> Result<(), Error> {
        self.0.remove(&[incident], receipt).await
    }
}
