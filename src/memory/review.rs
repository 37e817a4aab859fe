//! What operators do to items: look at them, confirm them, and clear their labels.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::transition::allow;
use super::{Address, Memory, Reference, Version};
use crate::call::{Code, Name, Provenance, Refusal};
use crate::clock::Time;
use crate::config::Tier;
use crate::state::{Change, Error};
use crate::trace::Receipt;

/// A version in quarantine, in the native API or in a store.
#[derive(Debug, Serialize, Deserialize)]
pub struct Waiting {
    #[serde(rename = "ref")]
    pub reference: Reference,
    pub deletes: bool,
    /// In a store, as records name it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub collection: Option<Name>,
    #[serde(flatten)]
    pub provenance: Provenance,
}

impl Waiting {
    pub const PREFIX: &str = "quarantine/";

    pub fn new(reference: Reference, deletes: bool, provenance: &Provenance) -> Self {
        Self {
            reference,
            deletes,
            collection: None,
            provenance: Provenance { owner: None, ..provenance.clone() },
        }
    }

    pub(super) fn of(version: &Version) -> Self {
        Self::new(version.reference(), version.ended.is_some(), &version.provenance)
    }

    pub fn key(reference: &Reference) -> String {
        format!("{}{reference}", Self::PREFIX)
    }

    pub fn change(&self, expires: Option<Time>) -> Result<Change, Error> {
        Change::put(Self::key(&self.reference), self, expires)
    }
}

impl Memory {
    /// The version that is named, or the newest `count`, whatever a reader would be told of them.
    pub async fn inspect(
        &self,
        reference: &Reference,
        count: usize,
    ) -> Result<Vec<Version>, Error> {
        let (hash, now) = (&reference.hash, Time::now());
        let numbers = match reference.version {
            Some(number) => number..=number,
            None => self.numbers(hash, now).await?,
        };
        let keys =
            numbers.rev().take(count).map(|number| Version::store_key(hash, number)).collect();
        let entries = self.store.get_within(keys, self.config.http.max_body, now).await?;
        let mut versions: Vec<_> = entries
            .iter()
            .flatten()
            .map(|it| Version::decode(&it.value))
            .collect::<Result<_, _>>()?;
        versions.retain(|version| version.namespace == reference.namespace);
        Ok(versions)
    }

    /// Changes a version's provenance. If that ends its quarantine it becomes the current one,
    /// unless a later one is by now. Gives whether that is so.
    pub async fn amend(
        &self,
        reference: &Reference,
        change: impl FnOnce(&mut Provenance),
        receipt: &Receipt,
    ) -> Result<bool, Refusal> {
        let ((name, namespace), now) = (self.namespace(&reference.namespace)?, Time::now());
        let _turn = self.turns.take([&*reference.hash].into()).await?;
        let found = self.inspect(reference, 1).await?.pop();
        let mut version =
            found.ok_or_else(|| Refusal::new(Code::NotFound, "there is no such version"))?;
        change(Arc::make_mut(&mut version.provenance));
        let heads = self.heads([&*version.hash].into(), now).await?;
        let mut head = heads.get(&version.hash).map(|(head, _)| head.clone()).unwrap_or_default();
        let (mut changes, is_free) =
            (vec![version.change()?], !namespace.quarantines(&version.provenance));
        changes.push(match is_free || version.provenance.discarded.is_some() {
            true => Change::delete(Waiting::key(&version.reference())),
            false => Waiting::of(&version).change(version.expires_at)?,
        });
        let is_released = is_free && version.number > head.released;
        if is_released {
            if let Some(states) = namespace.states() {
                let current = Reference { version: Some(head.released), ..reference.clone() };
                let current =
                    self.inspect(&current, 1).await?.pop().filter(|it| it.ended.is_none());
                let (from, to) =
                    (current.and_then(|it| states.of(&it.value)), states.of(&version.value));
                if from != to {
                    allow(states, from, version.ended.is_none().then_some(to))?;
                }
            }
            head.advance(&version, namespace);
        }
        if is_released || (is_free && head.held.remove(&version.number)) {
            let address = self.locate(name, version.key.clone(), version.provenance.owner.clone());
            changes.extend(self.move_head(
                &Address { hash: version.hash.clone(), ..address },
                &heads,
                &head,
            )?);
        }
        self.store_versions(changes, &[&version], receipt).await?;
        if is_released {
            self.index(&version, Some(&head));
        }
        Ok(version.number < head.released && !matches!(namespace.tier, Tier::Log { .. }))
    }
}
