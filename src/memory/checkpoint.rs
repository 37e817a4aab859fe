//! A session's scratch items on disk, for another session to start from.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::scratch::Contents;
use super::{Memory, Version};
use crate::call::{Label, Name};
use crate::clock::Time;
use crate::state::{Change, Error};
use crate::sync::lock;
use crate::trace::Receipt;

/// Of a value, as it is encoded, sealed and written.
const COPIES: usize = 6;
const RETENTION: Duration = Duration::from_secs(7 * 24 * 3600);

/// What is known of one namespace's part of a checkpoint without reading its items.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Checkpoint {
    pub namespace: Name,
    pub agent: Name,
    /// Keyed hashes.
    pub session: String,
    pub user: Option<String>,
    pub labels: BTreeSet<Label>,
    pub items: usize,
    /// About how much memory it takes to store or to read them.
    pub bytes: usize,
    written: Time,
}

#[derive(Debug, Serialize, Deserialize)]
struct Saved {
    version: Version,
    value: String,
    ttl: Option<Duration>,
}

impl Checkpoint {
    /// It is yet to be given its items.
    pub fn new(namespace: Name, agent: Name, session: String, user: Option<String>) -> Self {
        Self { namespace, agent, session, user, ..Self::default() }
    }

    /// `sort` is `checkpoint` for this, and `saved` for its items.
    fn key(sort: &str, id: &str, namespace: &str) -> String {
        format!("{sort}/{id}/{namespace}")
    }
}

impl Memory {
    /// It cannot be guessed, so only a session's own harness can hand it on.
    pub fn checkpoint_id(&self, session: &str) -> String {
        self.keys.hash("checkpoint", [session.as_bytes()]).replacen("h1:", "ckpt1_", 1)
    }

    /// The scratch namespaces in order, each with the memory that it takes to store the session's items.
    pub fn scratch_of(&self, session: &str) -> Vec<(Name, usize)> {
        let each =
            self.config.memory.keys().filter_map(|name| Some((name, self.scratch.get(name)?)));
        each.map(|(name, scratch)| (name.clone(), lock(scratch).bytes_of(session) * COPIES))
            .collect()
    }

    /// The checkpoints that are due in a namespace.
    pub fn changed_sessions(&self, namespace: &Name) -> Vec<Checkpoint> {
        let changed = self.scratch.get(namespace).map(|it| lock(it).changed()).unwrap_or_default();
        let due = |(session, agent, user)| Checkpoint::new(namespace.clone(), agent, session, user);
        changed.into_iter().map(due).collect()
    }

    /// Stores parts of one session's checkpoint, and gives how many items they have. If they are
    /// the `whole` of it, any others go.
    pub async fn checkpoint(
        &self,
        mut parts: Vec<Checkpoint>,
        whole: bool,
        receipt: &Receipt,
    ) -> Result<usize, Error> {
        let Some(session) = parts.first().map(|part| part.session.clone()) else { return Ok(0) };
        let (id, now) = (self.checkpoint_id(&session), Time::now());
        let _turn = self.turns.take([&*id].into()).await?;
        let (earlier, mut changes) = (self.saved(&id).await?, Vec::new());
        for gone in earlier
            .iter()
            .filter(|it| whole && parts.iter().all(|part| part.namespace != it.namespace))
        {
            changes.extend(
                ["checkpoint", "saved"]
                    .map(|sort| Change::delete(Checkpoint::key(sort, &id, &gone.namespace))),
            );
        }
        for part in &mut parts {
            let Some(scratch) = self.scratch.get(&part.namespace) else { continue };
            let retention = self
                .config
                .memory
                .get(&part.namespace)
                .and_then(|it| it.retention)
                .unwrap_or(RETENTION);
            let (has_changed, contents) = lock(scratch).contents(&session, now);
            part.labels.extend(
                contents.iter().flat_map(|(version, _)| &version.provenance.labels).cloned(),
            );
            (part.items, part.bytes) = (contents.len(), lock(scratch).bytes_of(&session) * COPIES);
            // Items that are stored already, and will be for long, are not written again.
            let is_same = |it: &&Checkpoint| {
                it.namespace == part.namespace && !has_changed && it.items == part.items
            };
            let kept = earlier
                .iter()
                .find(is_same)
                .map(|it| it.written)
                .filter(|time| now < time.after(retention / 10));
            part.written = kept.unwrap_or(now);
            let expires = Some(part.written.after(retention));
            if kept.is_none() {
                let saved = contents.into_iter().map(|(version, ttl)| Saved {
                    value: String::from_utf8_lossy(&version.value).into(),
                    version,
                    ttl,
                });
                changes.push(Change::put(
                    Checkpoint::key("saved", &id, &part.namespace),
                    &saved.collect::<Vec<_>>(),
                    expires,
                )?);
            }
            changes.push(Change::put(
                Checkpoint::key("checkpoint", &id, &part.namespace),
                part,
                expires,
            )?);
        }
        self.store.commit(changes, receipt, now).await.inspect_err(|_| {
            for part in &parts {
                self.scratch
                    .get(&part.namespace)
                    .inspect(|it| lock(it).note_change(&session, &part.agent));
            }
        })?;
        Ok(parts.iter().map(|part| part.items).sum())
    }

    /// The parts of a checkpoint, as far as their namespaces are still scratch.
    pub async fn saved(&self, id: &str) -> Result<Vec<Checkpoint>, Error> {
        if id.strip_prefix("ckpt1_").is_none_or(|digits| hex::decode(digits).is_err()) {
            return Ok(Vec::new());
        }
        let mut parts: Vec<Checkpoint> = self.store.read_all(&format!("checkpoint/{id}/")).await?;
        parts.retain(|part| self.scratch.contains_key(&part.namespace));
        Ok(parts)
    }

    /// The items of one part of a checkpoint.
    pub async fn saved_items(&self, part: &Checkpoint) -> Result<Contents, Error> {
        let key = Checkpoint::key("saved", &self.checkpoint_id(&part.session), &part.namespace);
        let saved: Vec<Saved> = self.store.read(key).await?.unwrap_or_default();
        Ok(saved
            .into_iter()
            .map(|it| (Version { value: it.value.into(), ..it.version }, it.ttl))
            .collect())
    }

    /// Takes what is `unwanted` out of every checkpoint, if there is a receipt, and counts it.
    pub(super) async fn drop_saved(
        &self,
        unwanted: &(dyn Fn(&Version) -> bool + Sync),
        receipt: Option<&Receipt>,
    ) -> Result<usize, Error> {
        let (mut pages, mut count) = (self.store.pages("saved/", Time::default()), 0);
        while let Some(page) = pages.next().await? {
            for (key, _) in page {
                let _turn = self.turns.take(key.split('/').nth(1).into_iter().collect()).await?;
                let Some(entry) =
                    self.store.get_many(vec![key.clone()], Time::default()).await?.pop().flatten()
                else {
                    continue;
                };
                let is_unwanted = |it: &Saved| {
                    unwanted(&Version { value: it.value.clone().into(), ..it.version.clone() })
                };
                let (gone, kept): (Vec<_>, Vec<_>) =
                    entry.parse::<Vec<Saved>>()?.into_iter().partition(is_unwanted);
                count += gone.len();
                if let Some(receipt) = receipt.filter(|_| !gone.is_empty()) {
                    self.store.write(Change::put(key, &kept, entry.expires)?, receipt).await?;
                }
            }
        }
        Ok(count)
    }

    /// Copies such items into a session. `user` is the keyed hash of its end user.
    pub fn hydrate(&self, items: Contents, session: &str, user: Option<&str>, _: &Receipt) {
        for (mut version, ttl) in items {
            let address =
                self.locate(&version.namespace, version.key.clone(), Some(session.to_owned()));
            (Arc::make_mut(&mut version.provenance).owner, version.hash) =
                (address.owner, address.hash);
            self.scratch
                .get(&address.namespace)
                .inspect(|it| lock(it).restore(version, ttl, user, Time::now()));
        }
    }

    /// Drops a session's scratch items, and gives how many there were.
    pub fn end_session(&self, session: &str, _: &Receipt) -> usize {
        self.scratch.values().map(|scratch| lock(scratch).end(session)).sum()
    }
}
