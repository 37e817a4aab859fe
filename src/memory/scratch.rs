//! One scratch namespace: the items of all sessions, in memory, under one cap.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ops::Bound;
use std::time::Duration;

use bytes::Bytes;

use super::{End, Version};
use crate::call::Name;
use crate::clock::Time;

/// What an item takes beside its key and its value.
const OVERHEAD: usize = 1024;
/// Of the sessions whose changes wait for a Redis that is down.
const MAX_TOUCHED: usize = 100_000;

#[derive(Debug)]
pub(super) struct Scratch {
    sliding: bool,
    max_bytes: usize,
    bytes: usize,
    /// Numbers versions and uses. It starts at the time, so that no ETag outlives a restart.
    clock: u64,
    items: HashMap<String, Kept>,
    by_use: BTreeMap<u64, String>,
    /// By their keyed hashes.
    sessions: HashMap<String, Session>,
    /// By session, the items that Redis has yet to be told of. `None` without Redis.
    touched: Option<HashMap<String, BTreeSet<String>>>,
}

#[derive(Debug)]
struct Kept {
    version: Version,
    ttl: Option<Duration>,
    used: u64,
}

#[derive(Debug, Default)]
struct Session {
    items: BTreeSet<String>,
    /// The keyed hash of the end user of its last write.
    user: Option<String>,
    /// Its agent, if it has changed since its last checkpoint.
    changed_by: Option<Name>,
    /// That of Redis's copy, when this was last the same.
    edition: Option<u64>,
}

/// An item with its `ttl`, and the keyed hash of its session's end user.
pub type Roaming = (Version, Option<Duration>, Option<String>);

/// A session's items, each with its `ttl`.
pub type Contents = Vec<(Version, Option<Duration>)>;

impl Scratch {
    pub fn new(sliding: bool, max_bytes: usize, roams: bool) -> Self {
        let (items, by_use, sessions) = Default::default();
        let clock = Time::now().micros().unsigned_abs();
        Self {
            sliding,
            max_bytes,
            bytes: 0,
            clock,
            items,
            by_use,
            sessions,
            touched: roams.then(HashMap::new),
        }
    }

    pub fn next_number(&mut self) -> u64 {
        self.clock += 1;
        self.clock
    }

    pub fn get(&mut self, hash: &str, now: Time) -> Option<Version> {
        let used = self.next_number();
        let kept = self.items.get_mut(hash).filter(|kept| kept.is_live(now))?;
        let hash = self.by_use.remove(&std::mem::replace(&mut kept.used, used))?;
        self.by_use.insert(used, hash);
        if let Some(ttl) = kept.ttl.filter(|_| self.sliding) {
            kept.version.expires_at = Some(now.after(ttl));
            touch(&mut self.touched, &kept.version);
        }
        Some(kept.version.clone())
    }

    /// Gives how many items made way for it.
    pub fn put(&mut self, version: Version, user: Option<&str>) -> u64 {
        let ttl = version.expires_at.map(|time| time.since(version.provenance.written_at));
        let kept = self.items.len() + usize::from(!self.items.contains_key(&version.hash));
        touch(&mut self.touched, &version);
        self.insert(version, ttl, user);
        kept.saturating_sub(self.items.len()) as u64
    }

    /// Puts in an item of a checkpoint, unless its time has run out.
    pub fn restore(
        &mut self,
        mut version: Version,
        ttl: Option<Duration>,
        user: Option<&str>,
        now: Time,
    ) {
        if let Some(ttl) = ttl.filter(|_| self.sliding) {
            version.expires_at = Some(now.after(ttl));
        }
        if version.expires_at.is_none_or(|time| now < time) {
            version.number = self.next_number();
            touch(&mut self.touched, &version);
            self.insert(version, ttl, user);
        }
    }

    fn insert(&mut self, mut version: Version, ttl: Option<Duration>, user: Option<&str>) {
        let edition = self.edition(version.session());
        self.remove(&version.hash);
        let own = version.session().to_owned();
        let (hash, used) = (version.hash.clone(), self.next_number());
        let session = self.sessions.entry(own.clone()).or_default();
        (session.user, session.edition) = (user.map(str::to_owned), edition);
        session.changed_by = Some(version.provenance.writer.clone());
        // A slice would keep all of the request that it came in.
        version.value = Bytes::copy_from_slice(&version.value);
        session.items.insert(hash.clone());
        self.bytes += version.weight();
        self.by_use.insert(used, hash.clone());
        self.items.insert(hash, Kept { version, ttl, used });
        while self.bytes > self.max_bytes && self.items.len() > 1 {
            let Some((_, oldest)) = self.by_use.pop_first() else { break };
            match self.items.get(&oldest).map(|it| &it.version) {
                Some(version) if version.session() == own => touch(&mut self.touched, version),
                // Redis still has it, for when that session comes here again.
                other => other
                    .and_then(|it| self.sessions.get_mut(it.session()))
                    .into_iter()
                    .for_each(|it| it.edition = None),
            }
            self.remove(&oldest);
        }
    }

    fn remove(&mut self, hash: &str) {
        let Some(Kept { version, used, .. }) = self.items.remove(hash) else { return };
        self.by_use.remove(&used);
        self.bytes -= version.weight();
        let Some(session) = self.sessions.get_mut(version.session()) else { return };
        session.items.remove(hash);
        if session.items.is_empty() {
            self.sessions.remove(version.session());
        }
    }

    pub fn listed(&self, session: &str, prefix: &str, after: &str, limit: usize) -> Vec<String> {
        let later = (Bound::Excluded(after), Bound::Unbounded);
        let hashes =
            self.sessions.get(session).into_iter().flat_map(|it| it.items.range::<str, _>(later));
        let fits = |hash: &&String| {
            self.items.get(*hash).is_some_and(|it| it.version.key.starts_with(prefix))
        };
        hashes.filter(fits).take(limit).cloned().collect()
    }

    pub fn bytes_of(&self, session: &str) -> usize {
        let hashes = self.sessions.get(session).into_iter().flat_map(|it| &it.items);
        hashes.filter_map(|hash| self.items.get(hash)).map(|kept| kept.version.weight()).sum()
    }

    /// For a checkpoint, with whether they have changed since the last.
    pub fn contents(&mut self, session: &str, now: Time) -> (bool, Contents) {
        let Some(session) = self.sessions.get_mut(session) else { return (true, Vec::new()) };
        let has_changed = session.changed_by.take().is_some();
        let kept = session.items.iter().filter_map(|hash| self.items.get(hash));
        let kept = kept.filter(|it| it.is_live(now) && it.version.ended != Some(End::Deleted));
        (has_changed, kept.map(|it| (it.version.clone(), it.ttl)).collect())
    }

    /// The sessions that have changed since their last checkpoint, with their agents and end users.
    pub fn changed(&self) -> Vec<(String, Name, Option<String>)> {
        let each = self.sessions.iter().filter_map(|(hash, session)| {
            Some((hash.clone(), session.changed_by.clone()?, session.user.clone()))
        });
        each.collect()
    }

    /// Has the next periodic checkpoint try again.
    pub fn note_change(&mut self, session: &str, agent: &Name) {
        self.sessions
            .get_mut(session)
            .into_iter()
            .for_each(|it| it.changed_by = Some(agent.clone()));
    }

    /// Gives how many items it had.
    pub fn end(&mut self, session: &str) -> usize {
        let hashes = self.sessions.remove(session).unwrap_or_default().items;
        let had =
            |hash: &&String| self.items.get(*hash).is_some_and(|it| it.version.ended.is_none());
        let count = hashes.iter().filter(had).count();
        if let Some(touched) = &mut self.touched {
            touched.entry(session.into()).or_default().extend(hashes.iter().cloned());
        }
        hashes.iter().for_each(|hash| self.remove(hash));
        count
    }

    /// Gives how many are `unwanted`.
    pub fn drop_where(&mut self, unwanted: &dyn Fn(&Version) -> bool, apply: bool) -> usize {
        let found = self.items.iter().filter(|(_, kept)| unwanted(&kept.version));
        let hashes: Vec<_> = found.map(|(hash, _)| hash.clone()).collect();
        hashes.iter().filter(|_| apply).for_each(|hash| self.remove(hash));
        hashes.len()
    }

    pub fn forget_expired(&mut self, now: Time) {
        let expired = self.items.iter().filter(|(_, kept)| !kept.is_live(now));
        for hash in expired.map(|(hash, _)| hash.clone()).collect::<Vec<_>>() {
            self.remove(&hash);
        }
    }
}

/// This as the working copy of what Redis has.
impl Scratch {
    pub fn edition(&self, session: &str) -> Option<u64> {
        self.sessions.get(session)?.edition
    }

    pub fn set_edition(&mut self, session: &str, edition: Option<u64>) {
        self.sessions.get_mut(session).into_iter().for_each(|it| it.edition = edition);
    }

    pub fn is_touched(&self, session: &str) -> bool {
        self.touched.as_ref().is_some_and(|all| all.contains_key(session))
    }

    /// What has changed here, each item with what it now holds; and until when the session has any.
    pub fn take_touched(&mut self, session: &str) -> (Vec<(String, Option<Roaming>)>, i64) {
        let hashes = self.touched.as_mut().and_then(|all| all.remove(session)).unwrap_or_default();
        let own = self.sessions.get(session);
        let each = hashes.into_iter().map(|hash| {
            let item = self
                .items
                .get(&hash)
                .map(|it| (it.version.clone(), it.ttl, own.and_then(|it| it.user.clone())));
            (hash, item)
        });
        let items =
            own.into_iter().flat_map(|it| &it.items).filter_map(|hash| self.items.get(hash));
        (
            each.collect(),
            items.map(|it| it.version.expires_at.map_or(i64::MAX, Time::micros)).max().unwrap_or(0),
        )
    }

    /// For what Redis could not be told after all.
    pub fn touch_again(&mut self, session: &str, hashes: impl Iterator<Item = String>) {
        if let Some(touched) = self.touched.as_mut().filter(|it| it.len() < MAX_TOUCHED) {
            touched.entry(session.into()).or_default().extend(hashes);
        }
    }

    /// Takes Redis's items in place of a session's own, but for those that have changed here.
    pub fn replace(&mut self, session: &str, items: Vec<Roaming>, edition: Option<u64>) {
        let touched =
            self.touched.as_ref().and_then(|all| all.get(session)).cloned().unwrap_or_default();
        let own = self.sessions.get(session).map(|it| it.items.clone()).unwrap_or_default();
        own.difference(&touched).for_each(|hash| self.remove(hash));
        for (version, ttl, user) in items.into_iter().filter(|it| !touched.contains(&it.0.hash)) {
            self.clock = self.clock.max(version.number);
            self.insert(version, ttl, user.as_deref());
        }
        self.set_edition(session, edition);
    }
}

fn touch(touched: &mut Option<HashMap<String, BTreeSet<String>>>, version: &Version) {
    if let Some(all) = touched {
        all.entry(version.session().into()).or_default().insert(version.hash.clone());
    }
}

impl Kept {
    fn is_live(&self, now: Time) -> bool {
        self.version.expires_at.is_none_or(|time| now < time)
    }
}

impl Version {
    fn session(&self) -> &str {
        self.provenance.owner.as_deref().unwrap_or_default()
    }

    fn weight(&self) -> usize {
        OVERHEAD + self.key.len() + self.value.len()
    }
}
