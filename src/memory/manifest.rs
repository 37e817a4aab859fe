//! The versions that a namespace's items were at in one moment, while writes go on.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Mutex;

use tokio::sync::RwLock;

use super::cache::Cache;
use super::{Memory, Version};
use crate::call::Name;
use crate::clock::Time;
use crate::state::{Change, Error};
use crate::sync::lock;
use crate::trace::Receipt;

#[derive(Debug, Default)]
pub(super) struct Watch {
    /// Each commit shares it, so whoever has it alone sees none under way.
    commits: RwLock<()>,
    /// The namespace that is being read, and its items that have been written meanwhile.
    written: Mutex<Option<(Name, BTreeSet<String>)>>,
    turn: tokio::sync::Mutex<()>,
}

impl Memory {
    /// Commits the changes that store these versions.
    pub(super) async fn store_versions(
        &self,
        changes: Vec<Change>,
        versions: &[&Version],
        receipt: &Receipt,
    ) -> Result<(), Error> {
        let _shared = self.watch.commits.read().await;
        self.put_vector_rows(versions).await?;
        let cached = self.cache.as_ref().map(|cache| (cache, Cache::versions_in(&changes)));
        let stored = self.store.apply(changes, receipt).await;
        if let Some((cache, written)) = cached {
            cache.write(written, stored.is_ok()).await;
        }
        if let Some((namespace, written)) = &mut *lock(&self.watch.written) {
            written.extend(
                versions.iter().filter(|it| it.namespace == *namespace).map(|it| it.hash.clone()),
            );
        }
        stored
    }

    /// By each item's keyed hash.
    pub async fn manifest(&self, namespace: &Name) -> Result<BTreeMap<String, u64>, Error> {
        let _turn = self.watch.turn.lock().await;
        *lock(&self.watch.written) = Some((namespace.clone(), BTreeSet::new()));
        let read = async {
            let (mut all, mut pages) =
                (BTreeMap::new(), self.store.pages(&format!("listed/{namespace}/"), Time::now()));
            while let Some(page) = pages.next().await? {
                self.note_current(
                    page.iter().filter_map(|(key, _)| key.rsplit('/').next()).collect(),
                    &mut all,
                )
                .await?;
            }
            Ok(all)
        };
        let (all, _alone): (Result<_, Error>, _) = (read.await, self.watch.commits.write().await);
        let written = lock(&self.watch.written).take().unwrap_or_default().1;
        let mut all = all?;
        self.note_current(written.iter().map(String::as_str).collect(), &mut all)
            .await
            .map(|()| all)
    }

    async fn note_current(
        &self,
        hashes: BTreeSet<&str>,
        all: &mut BTreeMap<String, u64>,
    ) -> Result<(), Error> {
        let now = Time::now();
        for (hash, (head, _)) in self.heads(hashes, now).await? {
            match head.listed > now.micros() && head.released > 0 {
                true => all.insert(hash, head.released),
                false => all.remove(&hash),
            };
        }
        Ok(())
    }
}
