//! Versions that were just written or read, sealed, in Redis.
//!
//! Which version is current always comes from the store. So all that can be stale is a version that
//! was revoked, erased or relabelled while Redis could not be told, and only for `cache_ttl`.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use bytes::Bytes;

use super::{Memory, Version};
use crate::clock::Time;
use crate::keys::Keys;
use crate::services::Redis;
use crate::state::{Change, Error, Operation};
use crate::sync::{Turns, lock};

/// A larger version is always read from the store.
const LARGEST: usize = 64 << 10;

#[derive(Debug)]
pub(super) struct Cache {
    pub redis: Arc<Redis>,
    keys: Arc<Keys>,
    /// Starts every key, so that fleets can share a server.
    pub prefix: String,
    /// For each session's scratch items.
    pub turns: Turns,
    /// When Redis last could not be told of a change.
    missed: Mutex<Option<Instant>>,
}

/// Keys in the store, each with what it is about to hold.
pub(super) type Written = Vec<(String, Option<Bytes>)>;

impl Cache {
    pub fn new(redis: Arc<Redis>, keys: Arc<Keys>) -> Self {
        let prefix = format!("aegis:{:.8}:", keys.hash("redis", []).trim_start_matches("h1:"));
        Self { redis, keys, prefix, turns: Turns::default(), missed: None.into() }
    }

    pub fn versions_in(changes: &[Change]) -> Written {
        let value = |it: &Operation| {
            if let Operation::Put { value, .. } = it { Some(value.clone()) } else { None }
        };
        let versions = changes.iter().filter(|it| it.key.starts_with(Version::PREFIX));
        versions.map(|it| (it.key.clone(), value(&it.operation))).collect()
    }

    /// After a commit that failed, nobody knows what the store holds.
    pub async fn write(&self, written: Written, is_stored: bool) {
        let all =
            Vec::from_iter(written.into_iter().map(|(key, it)| (key, it.filter(|_| is_stored))));
        if self.set(all, false).await.is_err() {
            *lock(&self.missed) = Some(Instant::now());
        }
    }

    /// What is not to be cached leaves an empty mark, which a slow reader's older copy cannot replace.
    async fn set(&self, all: Written, if_absent: bool) -> Result<(), String> {
        let (mut commands, ttl) =
            (redis::pipe(), self.redis.settings.cache_ttl.as_millis().max(1) as u64);
        for (key, value) in all {
            let sealed =
                value.filter(|it| it.len() <= LARGEST).and_then(|it| self.keys.seal(&key, &it));
            commands.cmd("SET").arg([&*self.prefix, &key].concat()).arg(sealed.unwrap_or_default());
            commands.arg("PX").arg(ttl).arg(if_absent.then_some("NX")).ignore();
        }
        if commands.is_empty() { Ok(()) } else { self.redis.ask(&commands).await }
    }

    /// The first of these, as far as they are all there.
    async fn get(&self, keys: &[String], now: Time) -> Vec<Option<Version>> {
        let names = Vec::from_iter(keys.iter().map(|key| [&*self.prefix, key].concat()));
        let found =
            self.redis.ask::<(Vec<Option<Vec<u8>>>,)>(redis::pipe().cmd("MGET").arg(names)).await;
        let each = keys.iter().zip(found.unwrap_or_default().0).map_while(|(key, sealed)| {
            let version = Version::decode(&self.keys.unseal(key, &sealed?)?.into()).ok()?;
            Some(version.expires_at.is_none_or(|time| now < time).then_some(version))
        });
        each.collect()
    }
}

impl Memory {
    /// Some of the first of these versions, and at least one. Only a plain read `is_cached`.
    pub(super) async fn read_versions(
        &self,
        keys: Vec<String>,
        (bytes, is_cached): (usize, bool),
        now: Time,
    ) -> Result<Vec<Option<Version>>, Error> {
        let cache = self.cache.as_ref().filter(|_| is_cached);
        let cached = match cache {
            Some(cache) => cache.get(&keys, now).await,
            None => Vec::new(),
        };
        if !cached.is_empty() {
            return Ok(cached);
        }
        let names = cache.map(|_| keys.clone());
        let entries = self.store.get_within(keys, bytes, now).await?;
        if let Some((cache, names)) = cache.zip(names) {
            let found = names
                .into_iter()
                .zip(&entries)
                .filter_map(|(key, it)| Some((key, Some(it.as_ref()?.value.clone()))))
                .collect();
            let _ = cache.set(found, true).await;
        }
        entries
            .into_iter()
            .map(|entry| entry.map(|it| Version::decode(&it.value)).transpose())
            .collect()
    }

    /// For how much longer Redis may give versions as they were before a change.
    pub fn cache_is_stale_for(&self) -> Option<Duration> {
        let cache = self.cache.as_ref()?;
        cache.redis.settings.cache_ttl.checked_sub(lock(&cache.missed).as_ref()?.elapsed())
    }
}
