//! Taking content out of the native tiers for good.

use std::sync::Arc;

use super::head::Head;
use super::{End, Memory, Reference, Version, Waiting};
use crate::call::{Provenance, Refusal};
use crate::clock::Time;
use crate::config::Tier;
use crate::state::{Change, Error};
use crate::trace::Receipt;

impl Memory {
    /// Leaves of these versions only that they were there. Of one that comes with `true`, the key and
    /// the owner go too, and so its item is no longer listed.
    pub async fn erase(
        &self,
        erasures: Vec<(Version, bool)>,
        receipt: &Receipt,
    ) -> Result<(), Refusal> {
        let hashes: std::collections::BTreeSet<_> =
            erasures.iter().map(|(it, _)| &*it.hash).collect();
        let _turns = self.turns.take(hashes.clone()).await?;
        let (mut heads, mut changes, mut stubs) =
            (self.heads(hashes, Time::now()).await?, Vec::new(), Vec::new());
        for (version, nameless) in &erasures {
            let tier = self.config.memory.get(&version.namespace).map(|it| &it.tier);
            // The file goes first, so that nothing but its version has to say that it was there.
            if !matches!(
                tier,
                Some(Tier::Persistent { .. } | Tier::Log { .. } | Tier::Vector { .. })
            ) {
                self.remove_blob(&version.hash).await?;
            }
            let stub = stub(version, *nameless);
            changes.extend([stub.change()?, Change::delete(Waiting::key(&stub.reference()))]);
            let head =
                heads.get_mut(&version.hash).map(|(head, _)| head).filter(|head| head.listed != 0);
            let is_last = |head: &Head| {
                version.number == head.newest
                    && head.released == head.newest
                    && !matches!(tier, Some(Tier::Log { .. }))
            };
            if let Some(head) = head.filter(|head| *nameless || is_last(head)) {
                head.listed = 0;
                let listed = self.listing(
                    &version.namespace,
                    version.provenance.owner.as_deref(),
                    &version.key,
                ) + &version.hash;
                changes.extend([
                    Change::delete(listed),
                    Change::put(Head::store_key(&version.hash), head, None)?,
                ]);
            }
            stubs.push(stub);
        }
        self.store_versions(changes, &stubs.iter().collect::<Vec<_>>(), receipt).await?;
        stubs.iter().for_each(|stub| self.index(stub, None));
        Ok(())
    }

    /// Revokes a version, if it is there, as the call of the record `by` did.
    pub async fn revoke(
        &self,
        reference: &Reference,
        by: &str,
        receipt: &Receipt,
    ) -> Result<(), Refusal> {
        let mut rework = self.rework([&*reference.hash].into()).await?;
        for version in self.inspect(reference, 1).await?.into_iter().filter(|it| it.ended.is_none())
        {
            rework.amend(Version {
                ended: Some(End::Revoked),
                revoked_by: Some(by.to_owned()),
                amended_by: None,
                ..version
            });
        }
        rework.commit(receipt).await.map(drop)
    }

    /// Drops the scratch items that are `unwanted`, from memory and from checkpoints. Gives how many
    /// there are of both, and what it cannot reach. Without a receipt it only counts.
    pub async fn drop_scratch(
        &self,
        unwanted: &(dyn Fn(&Version) -> bool + Sync),
        receipt: Option<&Receipt>,
    ) -> Result<(usize, Option<&'static str>), Error> {
        let live = self
            .scratch
            .values()
            .map(|it| crate::sync::lock(it).drop_where(unwanted, receipt.is_some()))
            .sum::<usize>();
        let roaming = self.drop_roaming(unwanted, receipt.is_some()).await;
        let beyond = match (&self.cache, &roaming) {
            _ if self.scratch.is_empty() || self.store.shared().is_none() => None,
            (Some(_), Ok(_)) => Some(
                "a gateway's own copy of a scratch item, until its session's next call or its expiry",
            ),
            (Some(_), Err(_)) => Some(
                "scratch items, since Redis cannot be reached; they stay until they expire, or this is run again",
            ),
            (None, _) => Some(
                "scratch items, which without Redis only their gateway has; they stay until they expire",
            ),
        };
        Ok((live + roaming.unwrap_or(0) + self.drop_saved(unwanted, receipt).await?, beyond))
    }
}

fn stub(version: &Version, nameless: bool) -> Version {
    let mut stub = Version {
        // That a log was emptied must stay, or its earlier entries could come back into sight.
        ended: version.ended.filter(|it| *it == End::Deleted).or(Some(End::Erased)),
        value: Default::default(),
        vector: None,
        ..version.clone()
    };
    let Provenance { content_hash, owner, .. } = Arc::make_mut(&mut stub.provenance);
    content_hash.clear();
    if nameless {
        (stub.key, *owner) = Default::default();
    }
    stub
}
