//! Scratch items that follow their session from one gateway to another, through Redis.
//!
//! `scratch:NAMESPACE:SESSION` is a hash of sealed items, with an edition that changes with them. A
//! gateway works on its own copy: it takes in Redis's before a call, and hands its changes back
//! before the reply. Without Redis it goes on with what it has.

use std::collections::HashMap;
use std::sync::Mutex;
use std::time::Duration;

use super::cache::Cache;
use super::scratch::{Roaming, Scratch};
use super::{Memory, Version};
use crate::call::Caller;
use crate::clock::Time;
use crate::sync::lock;

const EDITION: &str = "edition";
/// How long Redis keeps a session that is not used, at the least and at the most.
const KEPT: [Duration; 2] = [Duration::from_secs(60), Duration::from_secs(7 * 24 * 3600)];

type Fields = HashMap<String, Vec<u8>>;

impl Memory {
    pub async fn pull_scratch(&self, caller: &Caller) {
        let Some(cache) = &self.cache else { return };
        let session = self.keys.session(&caller.agent, caller.session.as_deref());
        let _turn = cache.turns.take([&*session].into()).await;
        for (namespace, scratch) in &self.scratch {
            let _ =
                Box::pin(self.pull(cache, (&key(cache, namespace, &session), &session), scratch))
                    .await;
        }
    }

    pub async fn push_scratch(&self, caller: &Caller) {
        let Some(cache) = &self.cache else { return };
        let session = self.keys.session(&caller.agent, caller.session.as_deref());
        let _turn = cache.turns.take([&*session].into()).await;
        for (namespace, scratch) in &self.scratch {
            if !lock(scratch).is_touched(&session) {
                continue;
            }
            Box::pin(self.push(cache, (&key(cache, namespace, &session), &session), scratch)).await;
        }
    }

    async fn pull(
        &self,
        cache: &Cache,
        (key, session): (&str, &str),
        scratch: &Mutex<Scratch>,
    ) -> Result<(), String> {
        let (edition,): (Option<u64>,) = cache.redis.ask(redis::pipe().hget(key, EDITION)).await?;
        if edition != lock(scratch).edition(session) {
            let (fields,): (Fields,) = cache.redis.ask(redis::pipe().hgetall(key)).await?;
            let edition = fields.get(EDITION).and_then(|it| str::from_utf8(it).ok()?.parse().ok());
            let items = self.unsealed(key, &fields);
            lock(scratch).replace(session, items, edition);
        }
        Ok(())
    }

    async fn push(&self, cache: &Cache, (key, session): (&str, &str), scratch: &Mutex<Scratch>) {
        let ((changes, until), mut commands) = (lock(scratch).take_touched(session), redis::pipe());
        commands.atomic().hget(key, EDITION);
        for (hash, item) in &changes {
            let sealed = item.as_ref().and_then(|(version, ttl, user)| {
                let json = serde_json::to_vec(&(version, ttl, user)).ok()?;
                self.keys.seal(&[key, hash].concat(), &[&json[..], b"\n", &version.value].concat())
            });
            match sealed {
                Some(sealed) => commands.hset(key, hash, sealed).ignore(),
                None => commands.hdel(key, hash).ignore(),
            };
        }
        let (edition, kept) = (
            rand::random::<u64>(),
            Time::from_micros(until).since(Time::now()).clamp(KEPT[0], KEPT[1]),
        );
        commands
            .hset(key, EDITION, edition)
            .ignore()
            .expire(key, kept.as_secs().cast_signed() + 1)
            .ignore();
        let answer = cache.redis.ask::<(Option<u64>,)>(&commands).await;
        let mut scratch = lock(scratch);
        match answer {
            Ok((before,)) if before == scratch.edition(session) => {
                scratch.set_edition(session, Some(edition))
            }
            // Another gateway has changed it too, so the next call takes it in.
            Ok(_) => {}
            Err(_) => scratch.touch_again(session, changes.into_iter().map(|(hash, _)| hash)),
        }
    }

    /// Drops what is `unwanted` from every session in Redis, if it is to `apply`, and counts it.
    pub(super) async fn drop_roaming(
        &self,
        unwanted: &(dyn Fn(&Version) -> bool + Sync),
        apply: bool,
    ) -> Result<usize, String> {
        let Some(cache) = self.cache.as_ref().filter(|_| !self.scratch.is_empty()) else {
            return Ok(0);
        };
        let (pattern, mut cursor, mut count) = (key(cache, "*", "*"), 0_u64, 0);
        loop {
            let mut scan = redis::pipe();
            scan.cmd("SCAN").arg(cursor).arg("MATCH").arg(&pattern).arg("COUNT").arg(1000);
            let ((next, keys),): ((u64, Vec<String>),) = cache.redis.ask(&scan).await?;
            for key in keys {
                let (fields,): (Fields,) = cache.redis.ask(redis::pipe().hgetall(&key)).await?;
                let hashes = Vec::from_iter(
                    self.unsealed(&key, &fields)
                        .into_iter()
                        .filter(|it| unwanted(&it.0))
                        .map(|it| it.0.hash),
                );
                count += hashes.len();
                if apply && !hashes.is_empty() {
                    let mut commands = redis::pipe();
                    commands
                        .atomic()
                        .hdel(&key, hashes)
                        .ignore()
                        .hset(&key, EDITION, rand::random::<u64>())
                        .ignore();
                    cache.redis.ask::<()>(&commands).await?;
                }
            }
            cursor = next;
            if cursor == 0 {
                return Ok(count);
            }
        }
    }

    fn unsealed(&self, key: &str, fields: &Fields) -> Vec<Roaming> {
        let each = fields.iter().filter_map(|(hash, sealed)| {
            let plain = bytes::Bytes::from(self.keys.unseal(&[key, hash].concat(), sealed)?);
            let end = memchr::memchr(b'\n', &plain)?;
            let (version, ttl, user): Roaming = serde_json::from_slice(&plain.slice(..end)).ok()?;
            Some((Version { value: plain.slice(end + 1..), ..version }, ttl, user))
        });
        each.collect()
    }
}

fn key(cache: &Cache, namespace: &str, session: &str) -> String {
    format!("{}scratch:{namespace}:{session}", cache.prefix)
}
