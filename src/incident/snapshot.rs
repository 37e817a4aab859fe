//! Snapshots. One holds no content: only the version that each item of a namespace was at.
//!
//! `snapshot/NAME` describes it, and `manifest/NAME/N` has its items.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::revert::Change as Moved;
use super::{Error, Scene};
use crate::call::Name;
use crate::clock::Time;
use crate::segment::sha256;
use crate::state::Change;
use crate::stores::{Known, Register};
use crate::trace::Receipt;

const PREFIX: &str = "snapshot/";
const AT_ONCE: usize = 10_000;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Snapshot {
    pub snapshot: String,
    /// A native namespace, or a store's upstream.
    pub namespace: Name,
    pub taken: Time,
    pub items: usize,
    /// Of the lines `MEMORY_KEY VERSION`, in order. A deleted item of a store has `-VERSION`.
    pub sha256: String,
    pub scheduled: bool,
    /// The size of the trace before it was taken. All writes since have a later record.
    pub since: u64,
    /// The id of the record that has its hash.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub record: String,
}

/// By item. Its number is negative if it is deleted.
pub(super) type Manifest = BTreeMap<String, i64>;

/// A snapshot that is yet to be recorded and stored.
pub struct Taken(pub Snapshot, Manifest);

#[derive(Debug, Serialize)]
pub struct Difference {
    #[serde(rename = "ref")]
    item: String,
    /// `added`, `changed` or `removed`.
    change: &'static str,
    from: Option<i64>,
    to: Option<i64>,
}

impl Scene {
    /// The oldest first.
    pub async fn snapshots(&self) -> Result<Vec<Snapshot>, Error> {
        let mut all: Vec<Snapshot> = self.store.read_all(PREFIX).await?;
        all.sort_by_key(|it| it.taken);
        Ok(all)
    }

    pub async fn snapshot(&self, name: &str) -> Result<Snapshot, Error> {
        let absent =
            || Error::Absent("there is no such snapshot; `aegis snapshot list` shows them".into());
        self.store.read(format!("{PREFIX}{}", name.trim())).await?.ok_or_else(absent)
    }

    /// Without a name it is named for its namespace and its time.
    pub async fn take_snapshot(
        &self,
        namespace: Name,
        name: Option<String>,
        scheduled: bool,
    ) -> Result<Taken, Error> {
        let trace = &self.gateway.trace;
        let (taken, since) = (Time::now(), trace.base() + trace.size());
        let snapshot = name.unwrap_or_else(|| {
            format!("{namespace:.100}-{}", taken.to_millis_string().replace(['-', ':'], ""))
        });
        if self.snapshot(&snapshot).await.is_ok() {
            return Err(Error::Bad("there is a snapshot of that name already".into()));
        }
        let manifest = self.manifest_now(&namespace).await?;
        let (items, sha256) = (manifest.values().filter(|it| **it > 0).count(), digest(&manifest));
        Ok(Taken(
            Snapshot {
                snapshot,
                namespace,
                taken,
                items,
                sha256,
                scheduled,
                since,
                record: String::new(),
            },
            manifest,
        ))
    }

    pub async fn keep_snapshot(
        &self,
        Taken(about, manifest): Taken,
        receipt: &Receipt,
    ) -> Result<Snapshot, Error> {
        let (about, all) =
            (Snapshot { record: receipt.id().to_owned(), ..about }, Vec::from_iter(manifest));
        let parts = (0..).zip(all.chunks(AT_ONCE)).map(|(number, part)| {
            Change::put(format!("manifest/{}/{number:06}", about.snapshot), &part, None)
        });
        let own = Change::put(format!("{PREFIX}{}", about.snapshot), &about, None)
            .map(|it| it.when(None));
        self.store.apply(parts.chain([own]).collect::<Result<_, _>>()?, receipt).await?;
        Ok(about)
    }

    pub async fn delete_snapshot(&self, about: &Snapshot, receipt: &Receipt) -> Result<(), Error> {
        let (mut changes, mut pages) = (
            vec![Change::delete(format!("{PREFIX}{}", about.snapshot))],
            self.store.pages(&format!("manifest/{}/", about.snapshot), Time::now()),
        );
        while let Some(page) = pages.next().await? {
            changes.extend(page.into_iter().map(|(key, _)| Change::delete(key)));
        }
        Ok(self.store.apply(changes, receipt).await?)
    }

    /// From one snapshot to a later one, or to the present.
    pub async fn difference(
        &self,
        from: &Snapshot,
        to: Option<&Snapshot>,
        receipt: &Receipt,
    ) -> Result<Vec<Difference>, Error> {
        let (before, mut same) = (self.manifest(from).await?, BTreeSet::new());
        let after = match to {
            Some(to) if to.namespace != from.namespace => {
                return Err(Error::Bad("these snapshots are of different namespaces".into()));
            }
            Some(to) => {
                let after = self.manifest(to).await?;
                for (hash, (old, new)) in before.iter().filter_map(|(hash, old)| {
                    Some((hash, (old, after.get(hash).filter(|new| *new != old)?)))
                }) {
                    let version = async |number: &i64| {
                        let number = number.unsigned_abs();
                        self.gateway
                            .memory
                            .versions(hash, number..=number, Time::now())
                            .await
                            .map(|mut all| all.pop())
                    };
                    let both = version(old).await?.zip(version(new).await?);
                    let is_copy = both.is_some_and(|(old, new)| {
                        new.provenance.copy_of.as_ref() == Some(&old.provenance.record)
                    });
                    same.extend(is_copy.then(|| hash.clone()));
                }
                after
            }
            None => {
                // What has been restored has another number, and the same content.
                let plan = self.restore(from, &super::job::Run::preview(receipt)).await?;
                same.extend(
                    plan.items
                        .into_iter()
                        .filter(|it| it.change == Moved::Unchanged)
                        .map(|it| it.hash),
                );
                self.manifest_now(&from.namespace).await?
            }
        };
        let each = before
            .keys()
            .chain(after.keys())
            .collect::<BTreeSet<_>>()
            .into_iter()
            .filter(|hash| !same.contains(*hash));
        let each = each.filter_map(|hash| {
            let [old, new] =
                [&before, &after].map(|it| it.get(hash).copied().filter(|number| *number > 0));
            let change = match (old, new) {
                _ if old == new => return None,
                (None, _) => "added",
                (_, None) => "removed",
                _ => "changed",
            };
            Some(Difference {
                item: format!("{}/{hash}", from.namespace),
                change,
                from: old,
                to: new,
            })
        });
        Ok(each.collect())
    }

    /// The versions that snapshots need.
    pub async fn pinned(&self) -> Result<BTreeSet<(String, u64)>, Error> {
        let mut pinned = BTreeSet::new();
        for snapshot in self.snapshots().await? {
            pinned.extend(
                self.manifest(&snapshot)
                    .await?
                    .into_iter()
                    .map(|(hash, number)| (hash, number.unsigned_abs())),
            );
        }
        Ok(pinned)
    }

    pub(super) async fn manifest(&self, about: &Snapshot) -> Result<Manifest, Error> {
        let parts: Vec<Vec<(String, i64)>> =
            self.store.read_all(&format!("manifest/{}/", about.snapshot)).await?;
        let manifest = parts.into_iter().flatten().collect();
        let damaged = || Error::Failed("the snapshot does not match its hash".into());
        (digest(&manifest) == about.sha256).then_some(manifest).ok_or_else(damaged)
    }

    pub(super) async fn manifest_now(&self, namespace: &Name) -> Result<Manifest, Error> {
        if self.gateway.config.memory.contains_key(namespace) {
            let numbers = self.gateway.memory.manifest(namespace).await?;
            return Ok(numbers
                .into_iter()
                .map(|(hash, number)| (hash, number.cast_signed()))
                .collect());
        }
        let (mut manifest, _gate) =
            (Manifest::new(), self.gateway.register.enter(namespace, None).await?);
        self.each_known(Some(namespace), &mut |hash, known| {
            let sign =
                if known.possible().next().is_some_and(|it| it.print.is_some()) { 1 } else { -1 };
            manifest.insert(hash.to_owned(), sign * known.newest.cast_signed());
        })
        .await?;
        Ok(manifest)
    }

    /// Visits the items of one store, or of all, that the gateway has seen written.
    pub(super) async fn each_known(
        &self,
        upstream: Option<&str>,
        visit: &mut (dyn FnMut(&str, &Known) + Send),
    ) -> Result<(), Error> {
        let mut pages = self.store.pages(Register::ITEMS, Time::now());
        while let Some(page) = pages.next().await? {
            for (key, entry) in page {
                let known: Known = entry.parse()?;
                if upstream.is_none_or(|it| it == known.upstream()) {
                    visit(key.trim_start_matches(Register::ITEMS), &known);
                }
            }
        }
        Ok(())
    }
}

fn digest(manifest: &Manifest) -> String {
    let lines: String =
        manifest.iter().map(|(hash, number)| format!("{hash} {number}\n")).collect();
    hex::encode(sha256(&[lines.as_bytes()]))
}
