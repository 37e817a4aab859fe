//! Changing items beyond what an agent can: for a rollback, a restore, a replay or an erasure.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;
use std::sync::Arc;

use super::head::Head;
use super::read::Heads;
use super::{Address, End, Memory, Version, Waiting};
use crate::call::{Provenance, Refusal};
use crate::clock::Time;
use crate::config::{Namespace, Tier};
use crate::state::Turn;
use crate::state::{Change, Error};
use crate::trace::Receipt;

/// Some items that no other writer has until this is dropped, and what is to become of them.
#[derive(Debug)]
pub struct Rework<'a> {
    memory: &'a Memory,
    heads: Heads,
    /// By item. A version that is there already is replaced.
    written: BTreeMap<String, Vec<Version>>,
    _turns: Turn,
}

/// An item's version numbers. They are 0 where there is no such version.
#[derive(Clone, Copy, Debug, Default)]
pub struct Numbers {
    pub newest: u64,
    /// The newest that no quarantine has held back.
    pub released: u64,
}

impl Memory {
    pub async fn rework(&self, hashes: BTreeSet<&str>) -> Result<Rework<'_>, Error> {
        let turns = self.turns.take(hashes.clone()).await?;
        Ok(Rework {
            memory: self,
            heads: self.heads(hashes, Time::now()).await?,
            written: BTreeMap::new(),
            _turns: turns,
        })
    }

    /// Those of an item's versions that are still there, the oldest first.
    pub async fn versions(
        &self,
        hash: &str,
        numbers: RangeInclusive<u64>,
        now: Time,
    ) -> Result<Vec<Version>, Error> {
        let keys = numbers.map(|number| Version::store_key(hash, number)).collect();
        self.store
            .get_many(keys, now)
            .await?
            .iter()
            .flatten()
            .map(|it| Version::decode(&it.value))
            .collect()
    }

    pub async fn first_version(&self, hash: &str) -> Result<Option<Version>, Error> {
        let found = self
            .store
            .scan(format!("{}{hash}/", Version::PREFIX), String::new(), 1, Time::now())
            .await?;
        found.first().map(|(_, entry)| Version::decode(&entry.value)).transpose()
    }

    /// All that a log has, even what is out of sight since it was emptied.
    pub async fn entries(&self, hash: &str) -> Result<Vec<Version>, Error> {
        self.entries_at(hash, Time::now()).await
    }

    pub(super) async fn entries_at(&self, hash: &str, now: Time) -> Result<Vec<Version>, Error> {
        let (mut all, mut pages) =
            (Vec::new(), self.store.pages(&format!("{}{hash}/", Version::PREFIX), now));
        while let Some(page) = pages.next().await? {
            page.iter()
                .try_for_each(|(_, it)| Version::decode(&it.value).map(|it| all.push(it)))?;
        }
        Ok(all)
    }
}

impl Rework<'_> {
    pub fn numbers(&self, hash: &str) -> Numbers {
        self.heads
            .get(hash)
            .map(|(head, _)| Numbers { newest: head.newest, released: head.released })
            .unwrap_or_default()
    }

    /// Makes a copy of `source` the item's next version. Its `record` is yet to be given.
    pub fn copy(&mut self, source: &Version, restored: &str) {
        let (restored, copy_of) =
            (Some(restored.to_owned()), Some(source.provenance.record.clone()));
        let provenance = Provenance {
            record: String::new(),
            restored,
            copy_of,
            ..Provenance::clone(&source.provenance)
        };
        self.push_next(Version { provenance: provenance.into(), ..source.clone() });
    }

    /// Makes a deletion the next version of the item that `current` is of.
    pub fn delete(
        &mut self,
        current: &Version,
        (restored, copy_of): (&str, Option<String>),
        settings: &Namespace,
    ) {
        let provenance = Provenance {
            writer: Provenance::NOBODY.into(),
            written_at: Time::now(),
            owner: current.provenance.owner.clone(),
            restored: Some(restored.to_owned()),
            copy_of,
            ..Provenance::default()
        };
        self.push_next(Version {
            expires_at: settings.retains_until(&provenance),
            provenance: provenance.into(),
            ended: Some(End::Deleted),
            stale_at: None,
            vector: None,
            value: Default::default(),
            ..current.clone()
        });
    }

    /// Stores a version again as it is given.
    pub fn amend(&mut self, version: Version) {
        self.written.entry(version.hash.clone()).or_default().push(version);
    }

    fn push_next(&mut self, version: Version) {
        let number = self.numbers(&version.hash).newest + 1;
        self.amend(Version {
            number,
            revoked_by: None,
            amended_by: None,
            restored_at: Some(Time::now()),
            ..version
        });
    }

    pub fn bytes_of(&self, hash: &str) -> usize {
        self.written.get(hash).into_iter().flatten().map(|it| it.value.len()).sum()
    }

    pub fn written(&self) -> impl Iterator<Item = &Version> {
        self.written.values().flatten()
    }

    /// Applies all of it or none, and reads it back. An `amended_by` that is empty becomes the
    /// receipt's record. Gives the items that did not come back as they were written.
    pub async fn commit(mut self, receipt: &Receipt) -> Result<BTreeSet<String>, Refusal> {
        let (memory, mut changes, mut heads) = (self.memory, Vec::new(), Vec::new());
        for (hash, versions) in &mut self.written {
            for version in versions.iter_mut() {
                if version.provenance.record.is_empty() {
                    Arc::make_mut(&mut version.provenance).record = receipt.id().to_owned();
                }
                version
                    .amended_by
                    .iter_mut()
                    .filter(|id| id.is_empty())
                    .for_each(|id| *id = receipt.id().to_owned());
                changes.push(version.change()?);
                if version.provenance.discarded.is_some()
                    || matches!(version.ended, Some(End::Erased | End::Revoked))
                {
                    changes.push(Change::delete(Waiting::key(&version.reference())));
                }
            }
            let Some(last) = versions.last() else { continue };
            let (mut head, _) = self.heads.get(hash).cloned().unwrap_or_default();
            match memory.config.memory.get(&last.namespace) {
                Some(settings) if matches!(settings.tier, Tier::Log { .. }) => {
                    let mut all: BTreeMap<_, _> =
                        memory.entries(hash).await?.into_iter().map(|it| (it.number, it)).collect();
                    all.extend(versions.iter().map(|it| (it.number, it.clone())));
                    head.recount(all.values(), settings);
                    // Nothing is evicted, whatever the log now starts with.
                    self.heads
                        .entry(hash.clone())
                        .and_modify(|(before, _)| before.first = head.first);
                }
                Some(settings) if last.number > head.newest => {
                    head.newest = last.number;
                    head.advance(last, settings);
                }
                _ => {}
            }
            if self.heads.get(hash).is_none_or(|(before, _)| *before != head) || memory.is_log(last)
            {
                let address =
                    memory.locate(&last.namespace, last.key.clone(), last.provenance.owner.clone());
                changes.extend(memory.move_head(
                    &Address { hash: hash.clone(), ..address },
                    &self.heads,
                    &head,
                )?);
            }
            heads.push(head);
        }
        let written: Vec<_> = self.written.values().flatten().collect();
        memory.store_versions(changes, &written, receipt).await?;
        for (versions, head) in self.written.values().zip(&heads) {
            let is_current = |it: &&Version| {
                it.ended.is_some() || [head.newest, head.released].contains(&it.number)
            };
            versions
                .iter()
                .filter(is_current)
                .for_each(|version| memory.index(version, Some(head)));
        }
        let keys = written.iter().map(|it| Version::store_key(&it.hash, it.number)).collect();
        let back = memory.store.get_many(keys, Time::default()).await?;
        let is_same = |version: &Version, stored: Option<Version>| {
            stored.is_some_and(|it| (&it.value, it.ended) == (&version.value, version.ended))
        };
        let differing = written.iter().zip(back).filter(|(it, back)| {
            !is_same(it, back.as_ref().and_then(|it| Version::decode(&it.value).ok()))
        });
        Ok(differing.map(|(version, _)| version.hash.clone()).collect())
    }
}

impl Memory {
    fn is_log(&self, version: &Version) -> bool {
        self.config
            .memory
            .get(&version.namespace)
            .is_some_and(|it| matches!(it.tier, Tier::Log { .. }))
    }
}

impl Head {
    /// Takes a log's entries afresh, the oldest first.
    fn recount<'a>(&mut self, entries: impl Iterator<Item = &'a Version>, settings: &Namespace) {
        let (mut fresh, mut first) =
            (Self { newest: self.newest, released: self.released, ..Self::default() }, None);
        for entry in entries {
            if entry.ended == Some(End::Deleted) {
                (fresh.listed, fresh.guarded, fresh.held, first) =
                    (0, None, BTreeSet::new(), Some(entry.number + 1));
                continue;
            }
            let until = entry.listed_until();
            (fresh.listed, first) = (fresh.listed.max(until), first.or(Some(entry.number)));
            fresh.held.extend(
                (until > 0 && settings.quarantines(&entry.provenance)).then_some(entry.number),
            );
            if until > 0 && !entry.provenance.author.is_model() {
                fresh.guarded = Some((
                    entry.number,
                    fresh.guarded.map_or(until, |(_, so_far)| so_far.max(until)),
                ));
            }
        }
        *self = Self { first: first.unwrap_or(self.first), ..fresh };
    }
}
