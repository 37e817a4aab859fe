//! A few of a fleet's counters and claims, as a ledger of their own.
//!
//! `counter/LIMIT/WINDOW/LANE/NAME` holds a counter, and `once/LANE/KEY` or `approval-use/LANE/KEY` a
//! claim. What a call has while it runs is a lease, which lapses if its gateway dies.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::counter::Counter;
use super::ledger::{Booking, First, Lane, Ledger, claim_key};
use crate::call::Executed;
use crate::clock::Time;
use crate::config::Limit;
use crate::state::{Change, Entry, Error, Shared, Topic};
use crate::trace::ClaimSort;

pub(super) const LEASE: Duration = Duration::from_secs(30);

/// Where one of them is kept.
#[derive(Clone, Debug)]
pub(super) enum Slot<'a> {
    Counter(&'a Limit, Lane, &'a str),
    Claim { lane: Lane, key: u128, is_approval: bool },
}

#[derive(Default, Serialize, Deserialize)]
pub(super) struct Counted {
    counter: Counter,
    /// By ticket, until when. Only a limit on concurrent calls has them.
    leases: BTreeMap<u64, Time>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Claimed {
    pub key: String,
    pub first: First,
    ticket: u64,
    lease: Time,
}

pub(super) struct Page<'a> {
    pub ledger: Ledger,
    /// By the store's clock.
    pub now: Time,
    slots: Vec<(Slot<'a>, Option<Entry>)>,
}

impl<'a> Slot<'a> {
    pub fn of(booking: &'a Booking, limits: &'a [Limit]) -> Vec<Self> {
        let counters = booking.limits.iter().filter_map(|charge| {
            Some(Self::Counter(
                limits.iter().find(|it| it.id == charge.id)?,
                booking.lane,
                &charge.counter,
            ))
        });
        counters
            .chain(booking.claims.iter().map(|it| Self::claim(it.sort, &it.key, booking.lane)))
            .collect()
    }

    pub fn claim(sort: ClaimSort, key: &str, lane: Lane) -> Self {
        Self::Claim { lane, key: claim_key(sort, key), is_approval: sort == ClaimSort::Approval }
    }

    /// Gateways whose windows differ count apart.
    pub fn key(&self) -> String {
        match self {
            Self::Counter(limit, lane, name) => {
                format!(
                    "counter/{}/{}/{lane:?}/{name}",
                    limit.id,
                    limit.per.unwrap_or_default().as_millis()
                )
            }
            Self::Claim { lane, key, is_approval } => {
                format!(
                    "{}{lane:?}/{key:032x}",
                    if *is_approval { Topic::UsedApprovals.prefix() } else { "once/" }
                )
            }
        }
    }

    /// What `ledger` has for it, in place of `before`. The `ticket`'s lease is renewed if it `runs`.
    pub fn change(
        &self,
        ledger: &mut Ledger,
        before: Option<&Entry>,
        (ticket, runs): (u64, bool),
        now: Time,
    ) -> Result<Change, Error> {
        let (key, lease) = (self.key(), now.after(LEASE));
        let change = match *self {
            Self::Counter(limit, lane, name) => {
                let counter = ledger
                    .counters_of(&limit.id, lane)
                    .and_then(|all| all.get(name))
                    .cloned()
                    .unwrap_or_default();
                let mut leases =
                    before.map(Entry::parse::<Counted>).transpose()?.unwrap_or_default().leases;
                leases.retain(|own, until| *own != ticket && now < *until);
                leases.extend((runs && limit.concurrent.is_some()).then_some((ticket, lease)));
                Change::put(
                    key,
                    &Counted { counter, leases },
                    Some(lease.after(limit.per.unwrap_or_default())),
                )?
            }
            Self::Claim { lane, key: own, .. } => match ledger.claims_of(lane).get(&own) {
                Some(&first) => {
                    let claimed = Claimed { key: format!("{own:x}"), first, ticket, lease };
                    Change::put(key, &claimed, Some(first.expires.max(lease).after(LEASE)))?
                }
                None => Change::delete(key),
            },
        };
        Ok(change.when(before.map(|it| it.revision)))
    }
}

impl Counted {
    pub fn at(self, now: Time) -> Counter {
        let mut counter = self.counter;
        counter.running = self.leases.values().filter(|until| now < **until).count() as u64;
        counter
    }
}

impl<'a> Page<'a> {
    pub async fn read(
        shared: &dyn Shared,
        slots: Vec<Slot<'a>>,
        limits: &[Limit],
    ) -> Result<Self, Error> {
        let (entries, now) = shared.get_timed(slots.iter().map(Slot::key).collect()).await?;
        let (mut ledger, slots) =
            (Ledger::new(limits), Vec::from_iter(slots.into_iter().zip(entries)));
        for (slot, entry) in slots.iter().filter_map(|(slot, entry)| Some((slot, entry.as_ref()?)))
        {
            match *slot {
                Slot::Counter(limit, lane, name) => {
                    let counter = entry.parse::<Counted>()?.at(now);
                    ledger.counters_of(&limit.id, lane).map(|all| all.insert(name.into(), counter));
                }
                Slot::Claim { lane, key, .. } => {
                    let Claimed { mut first, lease, .. } = entry.parse()?;
                    // Its gateway has died, so nobody will know whether it ran.
                    if first.executed.is_none() && lease <= now {
                        (first.executed, first.expires) =
                            (Some(Executed::Unknown), first.expires.max(lease));
                    }
                    ledger.claims_of(lane).insert(key, first);
                }
            }
        }
        Ok(Self { ledger, now, slots })
    }

    /// Leaves out the claims that another call has taken over.
    pub fn keep_own(&mut self, ticket: u64) {
        let is_own = |entry: &Entry| entry.parse::<Claimed>().is_ok_and(|it| it.ticket == ticket);
        self.slots.retain(|(slot, entry)| {
            matches!(slot, Slot::Counter(..)) || entry.as_ref().is_some_and(is_own)
        });
    }

    /// Fails with a conflict if any of them has changed since it was read.
    pub async fn write(&mut self, shared: &dyn Shared, ticket: (u64, bool)) -> Result<(), Error> {
        let each = self
            .slots
            .iter()
            .map(|(slot, before)| slot.change(&mut self.ledger, before.as_ref(), ticket, self.now));
        let changes: Vec<_> = each.collect::<Result<_, _>>()?;
        if changes.is_empty() { Ok(()) } else { shared.commit_ahead(changes, self.now).await }
    }

    /// Brings a gateway's own view up to date: the counters, for its metrics, and the used approvals.
    pub fn copy_to(&mut self, view: &mut Ledger) {
        for (slot, _) in &self.slots {
            match *slot {
                Slot::Counter(limit, lane, name) => {
                    let counter =
                        self.ledger.counters_of(&limit.id, lane).and_then(|all| all.get(name));
                    view.counters_of(&limit.id, lane)
                        .zip(counter)
                        .map(|(all, it)| all.insert(name.into(), it.clone()));
                }
                Slot::Claim { lane, key, is_approval: true } => {
                    view.claims_of(lane).remove(&key);
                    view.claims_of(lane).extend(self.ledger.claims_of(lane).remove_entry(&key));
                }
                Slot::Claim { .. } => {}
            }
        }
    }
}
