//! Forgetting the versions that others have taken the place of.

use std::collections::BTreeSet;

use super::{End, Memory, Version};
use crate::clock::Time;
use crate::config::Tier;
use crate::state::{Change, Error};
use crate::trace::Receipt;

/// A version that nothing has been seen to replace yet.
struct Standing {
    hash: String,
    number: u64,
    bytes: usize,
    in_log: bool,
}

impl Memory {
    /// Deletes the versions that another replaced before `horizon`, but for those that are `pinned`.
    /// Without a receipt it only measures: `visit` gets when each was replaced, and its size.
    pub async fn trim_history(
        &self,
        horizon: Time,
        pinned: &BTreeSet<(String, u64)>,
        visit: &mut (dyn FnMut(Time, usize) + Send),
        receipt: Option<&Receipt>,
    ) -> Result<(), Error> {
        let (mut pages, mut standing) =
            (self.store.pages(Version::PREFIX, Time::default()), Vec::<Standing>::new());
        loop {
            let page = pages.next().await?;
            let (is_last, mut replaced, mut newest) = (page.is_none(), Vec::new(), Vec::new());
            for (_, entry) in page.into_iter().flatten() {
                let version = Version::decode(&entry.value)?;
                if standing.last().is_some_and(|it| it.hash != version.hash) {
                    newest.append(&mut standing);
                }
                let settings = self.config.memory.get(&version.namespace);
                let Some(settings) = settings.filter(|it| !it.quarantines(&version.provenance))
                else {
                    continue;
                };
                let in_log = matches!(settings.tier, Tier::Log { .. });
                if !in_log || version.ended == Some(End::Deleted) {
                    let time = version.restored_at.unwrap_or(version.provenance.written_at);
                    replaced.extend(standing.drain(..).map(|old| (old, time)));
                }
                standing.push(Standing {
                    hash: version.hash,
                    number: version.number,
                    bytes: entry.value.len(),
                    in_log,
                });
            }
            newest.extend(standing.drain(..if is_last { standing.len() } else { 0 }));
            newest.retain(|it| !it.in_log);
            // What replaced one may have expired since. That was no earlier than it was written.
            let heads =
                self.heads(newest.iter().map(|it| &*it.hash).collect(), Time::default()).await?;
            replaced.extend(newest.into_iter().filter_map(|old| {
                let (head, _) =
                    heads.get(&old.hash).filter(|(head, _)| old.number < head.released)?;
                Some((old, Time::from_micros(head.listed)))
            }));
            let mut changes = Vec::new();
            for (Standing { hash, number, bytes, in_log }, time) in replaced {
                // A snapshot of a log names its newest entry, and needs all that are before it.
                let needed =
                    (hash.clone(), number)..=(hash.clone(), if in_log { u64::MAX } else { number });
                if time < horizon && pinned.range(needed).next().is_none() {
                    visit(time, bytes);
                    changes.push(Change::delete(Version::store_key(&hash, number)));
                }
            }
            if let Some(receipt) = receipt {
                self.store.apply(changes, receipt).await?;
            }
            if is_last {
                return Ok(());
            }
        }
    }
}
