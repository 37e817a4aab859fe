//! What calls have taken and given back. It does no I/O and reads no clock, so live calls and the
//! records of past ones go through the same two steps, [`Ledger::book`] and [`Ledger::close`].

use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::counter::{Counter, Use};
use crate::call::{Code, Cost, Details, Executed, Mode, Name, Refusal, Spent};
use crate::clock::{Time, spell, whole_seconds};
use crate::config::Limit;
use crate::segment::sha256;
use crate::trace::{Charge, Claim, ClaimSort};

/// For each limit. An agent that names its own sessions or users can ask for any number.
const MAX_COUNTERS: usize = 100_000;
const MAX_CLAIMS: usize = 1_000_000;

/// Shadow mode is counted apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Lane {
    Enforced,
    /// In shadow mode, the calls that would have been let through.
    Shadow,
    /// And those that would not. They are shown, and take no room from the others.
    Excess,
}

impl Lane {
    pub(super) const ALL: [Self; 3] = [Self::Enforced, Self::Shadow, Self::Excess];

    pub fn of(mode: Mode) -> Self {
        if mode == Mode::Enforce { Self::Enforced } else { Self::Shadow }
    }
}

/// What a call takes.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Booking {
    pub time: Time,
    pub lane: Lane,
    pub cost: Cost,
    pub limits: Vec<Charge>,
    pub claims: Vec<Claim>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Booked {
    pub booking: Booking,
    /// `None` until its record is written.
    seq: Option<u64>,
    /// For each charge, where it was put.
    buckets: Vec<Option<Time>>,
}

/// How a call ended, under the names of its outcome record.
#[derive(Clone, Copy, Debug, Deserialize)]
pub struct Closing {
    pub time: Time,
    pub executed: Executed,
    pub status: Option<u16>,
    /// In place of what was reserved.
    pub cost: Option<Cost>,
    #[serde(default)]
    pub needs_input: bool,
    #[serde(default)]
    pub cut_short: bool,
}

impl Closing {
    pub(super) fn without_reply(executed: Executed, time: Time) -> Self {
        Self { time, executed, status: None, cost: None, needs_input: false, cut_short: false }
    }
}

/// The call that has a claim.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct First {
    /// `None` until its record is written.
    pub seq: Option<u64>,
    /// `None` while it is under way, for which time the claim does not expire.
    pub executed: Option<Executed>,
    pub status: Option<u16>,
    pub expires: Time,
}

/// Why a booking cannot be made.
#[derive(Debug)]
pub enum Obstacle {
    /// Another call has been charged since the rules were shown what was spent.
    Stale,
    Claimed(ClaimSort, First),
    Refused(Refusal),
}

#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Ledger {
    limits: BTreeMap<Name, Counters>,
    claims: BTreeMap<Lane, HashMap<u128, First>>,
}

#[derive(Debug, Serialize, Deserialize)]
struct Counters {
    per: Option<Duration>,
    lanes: BTreeMap<Lane, HashMap<String, Counter>>,
}

impl Ledger {
    pub fn new(limits: &[Limit]) -> Self {
        let empty = |it: &Limit| (it.id.clone(), Counters { per: it.per, lanes: BTreeMap::new() });
        Self { limits: limits.iter().map(empty).collect(), claims: BTreeMap::new() }
    }

    /// Whether it counts over the same windows.
    pub fn is_for(&self, limits: &[Limit]) -> bool {
        let has = |limit: &Limit| self.limits.get(&limit.id).is_some_and(|it| it.per == limit.per);
        self.limits.len() == limits.len() && limits.iter().all(has)
    }

    /// With its claims, and the counts of those limits whose window is the same.
    pub fn adapted(self, limits: &[Limit]) -> Self {
        let mut fresh = Self { claims: self.claims, ..Self::new(limits) };
        for (id, counters) in self.limits {
            if let Some(own) = fresh.limits.get_mut(&id).filter(|own| own.per == counters.per) {
                *own = counters;
            }
        }
        fresh
    }

    pub fn check(
        &mut self,
        booking: &Booking,
        seen: &BTreeMap<Name, Spent>,
        limits: &[Limit],
    ) -> Result<(), Obstacle> {
        let Booking { time: now, lane, .. } = *booking;
        for Claim { sort, key, .. } in &booking.claims {
            self.holder(*sort, key, lane, now)
                .map_or(Ok(()), |first| Err(Obstacle::Claimed(*sort, first)))?;
        }
        // An agent must not be able to keep another's approved call out.
        let is_full = self.claims.get(&lane).is_some_and(|claims| claims.len() >= MAX_CLAIMS);
        if is_full && booking.claims.iter().any(|claim| claim.sort != ClaimSort::Approval) {
            let reason = format!(
                "the gateway remembers {MAX_CLAIMS} calls that may not be repeated, and has no room for more"
            );
            return Err(Obstacle::Refused(Refusal::new(Code::Overloaded, reason)));
        }
        for (id, seen) in seen {
            let charged = booking.limits.iter().filter(|charge| charge.id == *id);
            let mut counters = charged.map(|charge| &*charge.counter).peekable();
            if counters.peek().is_some() && self.spent(id, lane, counters, now) != *seen {
                return Err(Obstacle::Stale);
            }
        }
        let exceeded = booking.limits.iter().filter_map(|charge| {
            let limit = limits.iter().find(|limit| limit.id == charge.id)?;
            let (wait, why) = self.limits.get_mut(&charge.id)?.exceeded(limit, charge, booking)?;
            Some((whole_seconds(wait).max(1), &limit.id, why))
        });
        // A retry has to wait for the slowest of them.
        let Some((seconds, id, why)) = exceeded.max_by_key(|(seconds, ..)| *seconds) else {
            return Ok(());
        };
        let details =
            Details { limit: Some(id.clone()), retry_after: Some(seconds), ..Details::default() };
        Err(Obstacle::Refused(
            Refusal::new(Code::LimitExceeded, format!("the limit `{id}` {why}")).with(details),
        ))
    }

    pub fn book(&mut self, booking: Booking) -> Booked {
        let Booking { time, lane, cost, .. } = booking;
        for Claim { sort, key, expires } in &booking.claims {
            let first = First { seq: None, executed: None, status: None, expires: *expires };
            self.claims.entry(lane).or_default().insert(claim_key(*sort, key), first);
        }
        let charge = |Charge { id, counter: name }: &Charge| {
            let Counters { per, lanes } = self.limits.get_mut(id)?;
            let counters = lanes.entry(lane).or_default();
            if !counters.contains_key(name)
                && (lane != Lane::Excess || counters.len() < MAX_COUNTERS)
            {
                counters.insert(name.clone(), Counter::default());
            }
            let counter = counters.get_mut(name)?;
            counter.running += 1;
            Some(per.map_or(time, |per| {
                counter.slide(per, time);
                counter.add(Use { calls: 1, cost: cost.billionths() }, per, time)
            }))
        };
        Booked { buckets: booking.limits.iter().map(charge).collect(), booking, seq: None }
    }

    pub fn recorded(&mut self, Booked { booking, seq: own, .. }: &mut Booked, seq: u64) {
        *own = Some(seq);
        for Claim { sort, key, .. } in &booking.claims {
            self.claims
                .entry(booking.lane)
                .or_default()
                .entry(claim_key(*sort, key))
                .and_modify(|it| it.seq = Some(seq));
        }
    }

    /// Only a call that was surely not sent gets back what it took.
    pub fn close(&mut self, Booked { booking, buckets, seq }: &Booked, closing: &Closing) {
        let Closing { time, executed, status, cost, needs_input, cut_short } = *closing;
        let reserved = Use { calls: 1, cost: booking.cost.billionths() };
        let settled = match executed {
            Executed::No => Use::default(),
            _ => Use { cost: cost.unwrap_or(booking.cost).billionths(), ..reserved },
        };
        for (Charge { id, counter }, bucket) in booking.limits.iter().zip(buckets) {
            let Some((Counters { per, lanes }, bucket)) = self.limits.get_mut(id).zip(*bucket)
            else {
                continue;
            };
            let Some(counter) = lanes.get_mut(&booking.lane).and_then(|lane| lane.get_mut(counter))
            else {
                continue;
            };
            counter.running = counter.running.saturating_sub(1);
            if let Some(per) = per.filter(|_| settled != reserved) {
                counter.correct(bucket, [reserved, settled], per, time);
            }
        }
        for Claim { sort, key, expires } in &booking.claims {
            let (claims, key) =
                (self.claims.entry(booking.lane).or_default(), claim_key(*sort, key));
            let expires = match (sort, executed) {
                (_, Executed::No) => None,
                (ClaimSort::OneAtATime, Executed::Yes) if !cut_short => None,
                (ClaimSort::Once, _) if needs_input => None,
                // The tool may still be at work.
                (ClaimSort::OneAtATime, _) => Some(time.after(expires.since(booking.time))),
                _ => Some(*expires),
            };
            // An outcome can be recorded after the decision of the call that took the claim over.
            match (claims.get_mut(&key).filter(|first| first.seq == *seq), expires) {
                (Some(first), Some(expires)) => {
                    *first = First { executed: Some(executed), status, expires, ..*first }
                }
                (Some(_), None) => drop(claims.remove(&key)),
                (None, _) => {}
            }
        }
    }

    pub fn holder(&self, sort: ClaimSort, key: &str, lane: Lane, now: Time) -> Option<First> {
        self.claims
            .get(&lane)?
            .get(&claim_key(sort, key))
            .copied()
            .filter(|first| first.is_live(now))
    }

    /// The most that any of these counters has.
    pub fn spent<'a>(
        &mut self,
        id: &str,
        lane: Lane,
        names: impl Iterator<Item = &'a str>,
        now: Time,
    ) -> Spent {
        let Some(counters) = self.limits.get_mut(id) else { return Spent::default() };
        let used = names.filter_map(|name| Some(counters.current(lane, name, now)?.used));
        used.fold(Spent::default(), |most, used| Spent {
            calls: most.calls.max(used.calls),
            cost: most.cost.max(Cost::from_billionths(used.cost)),
        })
    }

    /// The counters of one limit that are in use, with the calls that are under way.
    pub fn counters(&mut self, id: &str, now: Time) -> Vec<(Lane, String, Use, u64)> {
        let Some(counters) = self.limits.get_mut(id) else { return Vec::new() };
        counters.forget_expired(now);
        let lanes = counters.lanes.iter();
        lanes
            .flat_map(|(lane, all)| {
                all.iter().map(|(name, it)| (*lane, name.clone(), it.used, it.running))
            })
            .collect()
    }

    pub fn forget_expired(&mut self, now: Time) {
        self.limits.values_mut().for_each(|counters| counters.forget_expired(now));
        self.claims.values_mut().for_each(|claims| claims.retain(|_, first| first.is_live(now)));
    }
}

/// For a ledger that holds a copy of some of a fleet's.
impl Ledger {
    pub fn counters_of(&mut self, id: &str, lane: Lane) -> Option<&mut HashMap<String, Counter>> {
        Some(self.limits.get_mut(id)?.lanes.entry(lane).or_default())
    }

    pub fn claims_of(&mut self, lane: Lane) -> &mut HashMap<u128, First> {
        self.claims.entry(lane).or_default()
    }
}

impl First {
    fn is_live(&self, now: Time) -> bool {
        self.executed.is_none() || now < self.expires
    }
}

impl Counters {
    fn current(&mut self, lane: Lane, name: &str, now: Time) -> Option<&Counter> {
        let counter = self.lanes.get_mut(&lane)?.get_mut(name)?;
        counter.slide(self.per.unwrap_or_default(), now);
        Some(counter)
    }

    /// How long a call that does not fit should wait, and the end of a sentence that says why.
    fn exceeded(
        &mut self,
        limit: &Limit,
        charge: &Charge,
        booking: &Booking,
    ) -> Option<(Duration, String)> {
        let (&Booking { time: now, lane, cost, .. }, per) = (booking, self.per.unwrap_or_default());
        let is_full = self.lanes.get(&lane).is_some_and(|counters| counters.len() >= MAX_COUNTERS);
        let unused = Counter::default();
        let counter = match self.current(lane, &charge.counter, now) {
            None if is_full => {
                let why = format!("has {MAX_COUNTERS} counters in use, and no room for another");
                return Some((Duration::from_secs(60), why));
            }
            counter => counter.unwrap_or(&unused),
        };
        let calls_fit = |used: Use| limit.calls.is_none_or(|most| used.calls < most);
        // A call that costs nothing is not stopped by a budget.
        let cost_fits = |used: Use| {
            let total = used.cost + cost.billionths();
            cost == Cost::default() || limit.cost.is_none_or(|most| total <= most.billionths())
        };
        if calls_fit(counter.used) && cost_fits(counter.used) {
            let most = limit.concurrent.filter(|most| counter.running >= *most)?;
            return Some((
                Duration::ZERO,
                format!("of {most} at a time is reached; retry when a call has ended"),
            ));
        }
        let most = match limit.calls.filter(|_| !calls_fit(counter.used)) {
            Some(1) => "1 call".to_owned(),
            Some(calls) => format!("{calls} calls"),
            None => format!("a cost of {}", limit.cost?),
        };
        let (wait, window) =
            (counter.wait(|used| calls_fit(used) && cost_fits(used), per, now), spell(per));
        Some(match wait {
            Some(wait) => (
                wait,
                format!(
                    "of {most} per {window} has no room for this call; retry in {}",
                    spell(wait)
                ),
            ),
            None => {
                let needs = if cost_fits(Use::default()) {
                    String::new()
                } else {
                    format!("; it would reserve {cost}")
                };
                (
                    per,
                    format!(
                        "of {most} per {window} is too low for this call, however long it waits{needs}"
                    ),
                )
            }
        })
    }

    fn forget_expired(&mut self, now: Time) {
        for counters in self.lanes.values_mut() {
            counters.retain(|_, counter| {
                counter.slide(self.per.unwrap_or_default(), now);
                !counter.is_idle()
            });
        }
    }
}

pub(super) fn claim_key(sort: ClaimSort, key: &str) -> u128 {
    let digest = sha256(&[&[sort as u8], key.as_bytes()]);
    u128::from_be_bytes(digest.first_chunk().copied().unwrap_or_default())
}
