//! Reading versions, a few at a time, as a reader may see them.

use std::collections::{BTreeSet, HashMap, VecDeque};
use std::ops::RangeInclusive;

use super::head::Head;
use super::{Address, End, Memory, Reference, Version};
use crate::call::{Code, Mode, Name, Refusal};
use crate::clock::Time;
use crate::config::Namespace;
use crate::state::{Error, Revision};
use crate::sync::lock;

/// How much one read of the store holds, beyond its last value.
const AT_ONCE: (usize, usize) = (128, 1 << 20);

#[derive(Clone, Debug)]
pub struct Wanted {
    pub namespace: Name,
    pub hash: String,
    /// `None` is the current one.
    pub number: Option<u64>,
}

#[derive(Clone, Copy, Debug)]
pub struct Sight {
    /// Shadow mode sees what is in quarantine.
    pub mode: Mode,
    pub now: Time,
}

pub type Found = Result<Version, Absence>;

#[derive(Clone, Debug)]
pub enum Absence {
    NotFound,
    Expired,
    Quarantined,
    Ended(Box<Version>),
}

/// Gives what was wanted, in order. Which version is current was settled for all at one moment.
#[derive(Debug)]
pub struct Fetch<'a> {
    memory: &'a Memory,
    sight: Sight,
    queue: VecDeque<Next<'a>>,
    is_cached: bool,
}

#[derive(Debug)]
enum Next<'a> {
    Ready(Found),
    /// A key in the store, and whether a later version of its item is in quarantine.
    Stored(String, &'a Namespace, bool),
}

pub(super) type Heads = HashMap<String, (Head, Revision)>;

impl Wanted {
    pub fn current(address: &Address) -> Self {
        Self { namespace: address.namespace.clone(), hash: address.hash.clone(), number: None }
    }

    pub fn at(address: &Address, number: u64) -> Self {
        Self { number: Some(number), ..Self::current(address) }
    }
}

impl From<Reference> for Wanted {
    fn from(Reference { namespace, hash, version }: Reference) -> Self {
        Self { namespace, hash, number: version }
    }
}

impl Memory {
    pub async fn fetch(&self, wanted: Vec<Wanted>, sight: Sight) -> Result<Fetch<'_>, Refusal> {
        let durable = wanted.iter().filter(|it| !self.scratch.contains_key(&it.namespace));
        let hashes = durable.map(|it| &*it.hash).collect();
        let heads = self.heads(hashes, sight.now).await?;
        Ok(Fetch { is_cached: true, ..self.fetch_by(&wanted, &heads, sight)? })
    }

    pub(super) fn fetch_by(
        &self,
        wanted: &[Wanted],
        heads: &Heads,
        sight: Sight,
    ) -> Result<Fetch<'_>, Refusal> {
        let next = |Wanted { namespace: name, hash, number }: &Wanted| {
            let (_, namespace) = self.namespace(name)?;
            if let Some(scratch) = self.scratch.get(name) {
                let found = lock(scratch).get(hash, sight.now);
                let found = found.filter(|it| number.is_none_or(|number| number == it.number));
                return Ok(Next::Ready(
                    found.map_or(Err(Absence::NotFound), |it| see(it, namespace, sight)),
                ));
            }
            let none = Head::default();
            let head = heads.get(hash).map_or(&none, |(head, _)| head);
            let hides = sight.mode == Mode::Enforce && namespace.quarantine.is_some();
            let current = if hides { head.released } else { head.newest };
            Ok(match number.unwrap_or(current) {
                0 if number.is_none() && head.newest > 0 => Next::Ready(Err(Absence::Quarantined)),
                wanted if !(head.first.max(1)..=head.newest).contains(&wanted) => {
                    Next::Ready(Err(Absence::NotFound))
                }
                wanted => Next::Stored(
                    Version::store_key(hash, wanted),
                    namespace,
                    number.is_none() && head.newest > current,
                ),
            })
        };
        Ok(Fetch {
            memory: self,
            sight,
            is_cached: false,
            queue: wanted.iter().map(next).collect::<Result<_, Refusal>>()?,
        })
    }

    pub(super) async fn heads(&self, hashes: BTreeSet<&str>, now: Time) -> Result<Heads, Error> {
        if hashes.is_empty() {
            return Ok(Heads::new());
        }
        let entries =
            self.store.get_many(hashes.iter().map(|it| Head::store_key(it)).collect(), now).await?;
        let found =
            hashes.into_iter().zip(entries).filter_map(|(hash, entry)| Some((hash, entry?)));
        found.map(|(hash, entry)| Ok((hash.to_owned(), (entry.parse()?, entry.revision)))).collect()
    }

    /// The numbers that an item's versions can have.
    pub async fn numbers(&self, hash: &str, now: Time) -> Result<RangeInclusive<u64>, Error> {
        let head = self.heads([hash].into(), now).await?.remove(hash).unwrap_or_default().0;
        Ok(head.first.max(1)..=head.newest)
    }

    /// A log stands in a listing as its newest entry that can be read, of its last hundred.
    pub async fn last_entry(
        &self,
        wanted: Wanted,
        sight: Sight,
    ) -> Result<Option<Version>, Refusal> {
        let numbers = self.numbers(&wanted.hash, sight.now).await?.rev().take(100);
        let mut fetch = self
            .fetch(numbers.map(|it| Wanted { number: Some(it), ..wanted.clone() }).collect(), sight)
            .await?;
        while let Some(found) = fetch.next().await? {
            if let Ok(version) = found {
                return Ok(Some(version));
            }
        }
        Ok(None)
    }

    /// Up to `limit` of an owner's items whose keys may start with `prefix`, each with the cursor
    /// that goes on after it.
    pub async fn listed(
        &self,
        (namespace, owner): (&Name, Option<&str>),
        (prefix, after): (&str, &str),
        limit: usize,
        now: Time,
    ) -> Result<Vec<(String, Wanted)>, Error> {
        let wanted =
            |hash: &str| Wanted { namespace: namespace.clone(), hash: hash.into(), number: None };
        if let Some(scratch) = self.scratch.get(namespace) {
            let hashes = lock(scratch).listed(owner.unwrap_or_default(), prefix, after, limit);
            return Ok(hashes.into_iter().map(|hash| (hash.clone(), wanted(&hash))).collect());
        }
        let start = self.listing(namespace, owner, prefix);
        let page = self.store.scan(start.clone(), [&start, after].concat(), limit, now).await?;
        let each = page.iter().filter_map(|(key, _)| {
            Some((key.strip_prefix(&start)?.to_owned(), wanted(key.rsplit('/').next()?)))
        });
        Ok(each.collect())
    }
}

impl Fetch<'_> {
    pub async fn next(&mut self) -> Result<Option<Found>, Error> {
        let stored = self.queue.iter().map_while(|next| match next {
            Next::Stored(key, ..) => Some(key.clone()),
            Next::Ready(_) => None,
        });
        let keys: Vec<_> = stored.take(AT_ONCE.0).collect();
        if !keys.is_empty() {
            let versions = self
                .memory
                .read_versions(keys, (AT_ONCE.1, self.is_cached), self.sight.now)
                .await?;
            for (next, version) in self.queue.iter_mut().zip(versions) {
                let Next::Stored(_, namespace, is_pending) = *next else { continue };
                let found = version
                    .map_or(Err(Absence::Expired), |version| see(version, namespace, self.sight));
                *next = Next::Ready(
                    found.map_err(|it| if is_pending { Absence::Quarantined } else { it }),
                );
            }
        }
        match self.queue.pop_front() {
            Some(Next::Stored(..)) => Err(Error::Unavailable),
            Some(Next::Ready(found)) => Ok(Some(found)),
            None => Ok(None),
        }
    }

    /// The next, where there must be one.
    pub async fn only(&mut self) -> Result<Found, Error> {
        self.next().await?.ok_or(Error::Unavailable)
    }
}

/// Today's settings hold for what was written under others.
fn see(mut version: Version, namespace: &Namespace, Sight { mode, now }: Sight) -> Found {
    let written_at = version.provenance.written_at;
    let stale_at = version
        .stale_at
        .into_iter()
        .chain(namespace.stale_after.map(|age| written_at.after(age)))
        .min();
    version.is_stale = stale_at.is_some_and(|time| time <= now);
    if namespace.retains_until(&version.provenance).is_some_and(|time| time <= now) {
        Err(Absence::Expired)
    } else if mode == Mode::Enforce && namespace.quarantines(&version.provenance) {
        Err(Absence::Quarantined)
    } else if version.ended.is_some() {
        Err(Absence::Ended(version.into()))
    } else {
        Ok(version)
    }
}

impl From<&Absence> for Refusal {
    fn from(absence: &Absence) -> Self {
        let ended = if let Absence::Ended(version) = absence { version.ended } else { None };
        let (code, reason) = match (absence, ended) {
            (Absence::Expired, _) => (Code::Expired, "there is no such item: it has expired"),
            (Absence::Quarantined, _) => {
                (Code::Quarantined, "the item is in quarantine, and no person has confirmed it")
            }
            (_, Some(End::Invalidated)) => {
                (Code::Invalidated, "the item was invalidated: it no longer holds")
            }
            (_, Some(End::Revoked)) => (Code::Revoked, "that version of the item was revoked"),
            (_, Some(End::Erased)) => (Code::Erased, "that version of the item was erased"),
            _ => (Code::NotFound, "there is no such item"),
        };
        Self::new(code, reason)
    }
}
