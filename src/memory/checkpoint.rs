//! A session's scratch items on disk, for another session to start from.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{Memory, Version};
use crate::call::{Label, Name};
use crate::clock::Time;
use crate::state::{Change, Error};
use crate::sync::lock;
use crate::trace::{self, Receipt};

const RETENTION: Duration = Duration::from_secs(7 * 24 * 3600);

/// What one namespace held of a session.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Checkpoint {
    pub namespace: Name,
    pub agent: Name,
    /// Keyed hashes.
    pub session: String,
    pub user: Option<String>,
    pub labels: BTreeSet<Label>,
    items: Vec<Saved>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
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

    pub fn versions(&self) -> impl Iterator<Item = trace::Version> {
        self.items.iter().map(|saved| saved.version.recorded())
    }
}

impl Memory {
    /// It cannot be guessed, so only a session's own harness can hand it on.
    pub fn checkpoint_id(&self, session: &str) -> String {
        self.keys.hash("checkpoint", [session.as_bytes()]).replacen("h1:", "ckpt1_", 1)
    }

    /// The scratch namespaces in order, each with whether the session has items in it.
    pub fn scratch_of(&self, session: &str) -> Vec<(Name, bool)> {
        let each =
            self.config.memory.keys().filter_map(|name| Some((name, self.scratch.get(name)?)));
        each.map(|(name, scratch)| (name.clone(), lock(scratch).has(session))).collect()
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
        let _turn = self.turns.take([&*id].into()).await;
        let key = |namespace: &str| format!("checkpoint/{id}/{namespace}");
        let mut changes: Vec<_> =
            self.scratch.keys().filter(|_| whole).map(|it| Change::delete(key(it))).collect();
        for part in &mut parts {
            let contents =
                self.scratch.get(&part.namespace).map(|it| lock(it).contents(&session, now));
            for (version, ttl) in contents.unwrap_or_default() {
                part.labels.extend(version.provenance.labels.iter().cloned());
                part.items.push(Saved {
                    value: String::from_utf8_lossy(&version.value).into(),
                    version,
                    ttl,
                });
            }
            let retention = self.config.memory.get(&part.namespace).and_then(|it| it.retention);
            changes.push(Change::put(
                key(&part.namespace),
                part,
                Some(now.after(retention.unwrap_or(RETENTION))),
            )?);
        }
        self.store.commit(changes, receipt, now).await.inspect_err(|_| {
            for part in &parts {
                self.scratch
                    .get(&part.namespace)
                    .inspect(|it| lock(it).note_change(&session, &part.agent));
            }
        })?;
        Ok(parts.iter().map(|part| part.items.len()).sum())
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

    /// Copies a checkpoint's items into a session, and gives how many there were.
    pub fn hydrate(
        &self,
        Checkpoint { namespace, user, items, .. }: Checkpoint,
        session: &str,
        _: &Receipt,
    ) -> usize {
        let (Some(scratch), count) = (self.scratch.get(&namespace), items.len()) else { return 0 };
        for Saved { mut version, value, ttl } in items {
            let address = self.locate(&namespace, version.key.clone(), Some(session.to_owned()));
            Arc::make_mut(&mut version.provenance).owner = address.owner;
            (version.hash, version.value) = (address.hash, value.into());
            lock(scratch).restore(version, ttl, user.as_deref(), Time::now());
        }
        count
    }

    /// Drops a session's scratch items, and gives how many there were.
    pub fn end_session(&self, session: &str, _: &Receipt) -> usize {
        self.scratch.values().map(|scratch| lock(scratch).end(session)).sum()
    }
}
