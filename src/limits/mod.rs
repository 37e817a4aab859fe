//! Limits, budgets, and claims that only one call may have.
//!
//! All of it lives in one [`Ledger`] in memory. A call's record says what it took and its outcome
//! what it gave back, so the ledger is rebuilt from the trace and needs no sync of its own. In a fleet
//! the store has the ledger, and the one in memory is only a view of it.

mod claims;
mod counter;
mod fleet;
mod ledger;
mod page;
mod price;
mod rebuild;
mod replies;
mod standing;

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Write;
use std::sync::{Arc, Mutex};

use tokio::sync::mpsc;
use tokio_util::task::TaskTracker;

pub use claims::{claims_of, conflict};
pub use ledger::{Booking, Closing, First, Lane, Obstacle};
pub use price::{Meter, estimate};
pub use rebuild::Rebuild;
pub use replies::{KeptReply, Replies};

use crate::call::{Call, Name, Spent, Subject};
use crate::clock::Time;
use crate::config::{By, Config, Limit};
use crate::keys::Keys;
use crate::state::{Error, Store};
use crate::sync::{Turns, lock};
use crate::trace::{Charge, ClaimSort};
use fleet::Step;
use ledger::{Booked, Ledger};
use page::{Page, Slot};

#[derive(Debug)]
pub struct Limits {
    config: Arc<Config>,
    keys: Arc<Keys>,
    ledger: Mutex<Ledger>,
    store: Arc<dyn Store>,
    /// In a fleet, a gateway's own calls take turns at a counter, and each has a task that closes it.
    turns: Turns,
    followers: TaskTracker,
}

/// What a call holds in the ledger. Dropped unsettled, as when its record could not be written,
/// it gives all of that back.
#[derive(Debug)]
pub struct Ticket {
    limits: Arc<Limits>,
    booked: Option<Booked>,
    steps: Option<mpsc::UnboundedSender<Step>>,
}

impl Limits {
    pub fn new(config: Arc<Config>, keys: Arc<Keys>, store: Arc<dyn Store>) -> Self {
        let (ledger, (turns, followers)) = (Ledger::new(&config.limits).into(), Default::default());
        Self { ledger, config, keys, store, turns, followers }
    }

    pub fn restore(&self, rebuild: &Rebuild<'_>) -> Result<(), crate::source::Problem> {
        *lock(&self.ledger) = rebuild.ledger()?;
        Ok(())
    }

    /// The counters that a call is charged to.
    pub fn charges(&self, call: &Call) -> Vec<Charge> {
        let mut charges = Vec::new();
        for subject in call.subjects().filter(|subject| subject.action.needs_permit()) {
            let is_for = |limit: &&Limit| {
                limit.actions.is_empty() || limit.actions.iter().any(|name| subject.is(name))
            };
            for limit in self.config.limits.iter().filter(is_for) {
                for counter in self.counters(limit, &subject) {
                    let charge = Charge { id: limit.id.clone(), counter };
                    charges.extend((!charges.contains(&charge)).then_some(charge));
                }
            }
        }
        charges
    }

    /// What the caller has used of these limits, whichever actions they are for.
    pub async fn spent(
        &self,
        ids: &[Name],
        subject: &Subject,
        now: Time,
    ) -> Result<BTreeMap<Name, Spent>, Error> {
        let (lane, own) = (Lane::of(subject.mode), self.counters_in(ids, subject));
        let slots =
            Vec::from_iter(own.iter().flat_map(|(limit, names)| {
                names.iter().map(move |it| Slot::Counter(limit, lane, it))
            }));
        let Some(shared) = self.store.shared().filter(|_| !slots.is_empty()) else {
            return Ok(sum(&own, lane, &mut lock(&self.ledger), now));
        };
        let mut page = Page::read(shared, slots, &self.config.limits).await?;
        page.copy_to(&mut lock(&self.ledger));
        Ok(sum(&own, lane, &mut page.ledger, page.now))
    }

    /// The same, in a fleet as of when this gateway last looked.
    pub fn spent_as_known(
        &self,
        ids: &[Name],
        subject: &Subject,
        now: Time,
    ) -> BTreeMap<Name, Spent> {
        sum(&self.counters_in(ids, subject), Lane::of(subject.mode), &mut lock(&self.ledger), now)
    }

    fn counters_in(&self, ids: &[Name], subject: &Subject) -> Vec<(&Limit, Vec<String>)> {
        let limits = self.config.limits.iter().filter(|limit| ids.contains(&limit.id));
        limits.map(|limit| (limit, self.counters(limit, subject))).collect()
    }

    /// Takes all that the booking asks for, or nothing. `seen` is what its rules were shown.
    pub async fn reserve(
        self: &Arc<Self>,
        booking: Booking,
        seen: &BTreeMap<Name, Spent>,
    ) -> Result<Ticket, Obstacle> {
        if booking.limits.is_empty() && booking.claims.is_empty() {
            return Ok(Ticket { limits: self.clone(), booked: None, steps: None });
        } else if let Some(shared) = self.store.shared() {
            return Box::pin(self.reserve_shared(shared, booking, seen)).await;
        }
        let mut ledger = lock(&self.ledger);
        if booking.lane != Lane::Excess {
            ledger.check(&booking, seen, &self.config.limits)?;
        }
        Ok(Ticket { limits: self.clone(), booked: Some(ledger.book(booking)), steps: None })
    }

    /// The call that has this claim.
    pub async fn holder(
        &self,
        sort: ClaimSort,
        key: &str,
        lane: Lane,
        now: Time,
    ) -> Result<Option<First>, Error> {
        match self.store.shared() {
            Some(shared) => Box::pin(self.holder_shared(shared, (sort, key), lane)).await,
            None => Ok(lock(&self.ledger).holder(sort, key, lane, now)),
        }
    }

    /// The call that has used an approval. In a fleet that may lag, and only `reserve` is sure.
    pub fn user_of(&self, approval: &str, now: Time) -> Option<First> {
        lock(&self.ledger).holder(ClaimSort::Approval, approval, Lane::Enforced, now)
    }

    pub fn forget_expired(&self, now: Time) {
        lock(&self.ledger).forget_expired(now);
    }

    /// The names of the caller's counters. It has none of a limit that is for others, and one for
    /// each of its groups where a limit goes by group.
    fn counters(&self, limit: &Limit, subject: &Subject) -> Vec<String> {
        let caller = &subject.caller;
        let groups = || {
            let own = self.config.agents.get(&caller.agent).into_iter().flat_map(|it| &it.groups);
            own.chain(&caller.groups)
                .filter(|group| limit.groups.is_empty() || limit.groups.contains(*group))
        };
        let for_all = limit.agents.is_empty() && limit.groups.is_empty();
        let by_group = !limit.groups.is_empty() && groups().next().is_some();
        if !(for_all || by_group || limit.agents.contains(&caller.agent)) {
            return Vec::new();
        }
        let name = |group: &str| {
            let mut name = String::new();
            for by in &limit.by {
                name += if name.is_empty() { "" } else { " " };
                let _ = match by {
                    By::Agent => write!(name, "agent={}", caller.agent),
                    By::Group => write!(name, "group={group}"),
                    By::Action => write!(name, "action={}", subject.action.name()),
                    By::User => match &caller.user {
                        Some(user) => write!(name, "user={}", self.keys.user(user)),
                        None => write!(name, "user=-"),
                    },
                    By::Session => {
                        write!(
                            name,
                            "session={}",
                            self.keys.session(&caller.agent, caller.session.as_deref())
                        )
                    }
                };
            }
            if name.is_empty() { "all".into() } else { name }
        };
        match limit.by.contains(&By::Group) && groups().next().is_some() {
            true => {
                groups().collect::<BTreeSet<_>>().into_iter().map(|group| name(group)).collect()
            }
            false => vec![name("-")],
        }
    }
}

fn sum(
    own: &[(&Limit, Vec<String>)],
    lane: Lane,
    ledger: &mut Ledger,
    now: Time,
) -> BTreeMap<Name, Spent> {
    let each = own.iter().map(|(limit, names)| {
        (limit.id.clone(), ledger.spent(&limit.id, lane, names.iter().map(String::as_str), now))
    });
    each.collect()
}

impl Ticket {
    pub fn booking(&self) -> Option<&Booking> {
        self.booked.as_ref().map(|booked| &booked.booking)
    }

    /// Lets a repeat be told which record was the first.
    pub fn recorded(&mut self, seq: u64) {
        if let Some(booked) = self.booked.as_mut().filter(|it| !it.booking.claims.is_empty()) {
            match &self.steps {
                Some(steps) => drop(steps.send(Step::Recorded(seq))),
                None => lock(&self.limits.ledger).recorded(booked, seq),
            }
        }
    }

    pub fn settle(&mut self, closing: &Closing) {
        match (self.booked.take(), self.steps.take()) {
            (Some(_), Some(steps)) => drop(steps.send(Step::Closed(*closing))),
            (Some(booked), None) => lock(&self.limits.ledger).close(&booked, closing),
            (None, _) => {}
        }
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        if self.booked.is_some() {
            self.settle(&Closing::without_reply(crate::call::Executed::No, Time::now()));
        }
    }
}
