//! Limits, budgets, and claims that only one call may have.
//!
//! All of it lives in one [`Ledger`] in memory. A call's record says what it took and its outcome
//! what it gave back, so the ledger is rebuilt from the trace and needs no sync of its own.

mod claims;
mod counter;
mod ledger;
mod price;
mod rebuild;
mod replies;
mod standing;

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Write;
use std::sync::{Arc, Mutex};

pub use claims::{claims_of, conflict};
pub use ledger::{Booking, Closing, First, Lane, Obstacle};
pub use price::{Meter, estimate};
pub use rebuild::Rebuild;
pub use replies::{KeptReply, Replies};

use crate::call::{Call, Name, Spent, Subject};
use crate::clock::Time;
use crate::config::{By, Config, Limit};
use crate::keys::Keys;
use crate::sync::lock;
use crate::trace::{Charge, ClaimSort};
use ledger::{Booked, Ledger};

#[derive(Debug)]
pub struct Limits {
    config: Arc<Config>,
    keys: Arc<Keys>,
    ledger: Mutex<Ledger>,
}

/// What a call holds in the ledger. Dropped unsettled, as when its record could not be written,
/// it gives all of that back.
#[derive(Debug)]
pub struct Ticket {
    limits: Arc<Limits>,
    booked: Option<Booked>,
}

impl Limits {
    pub fn new(config: Arc<Config>, keys: Arc<Keys>) -> Self {
        Self { ledger: Ledger::new(&config.limits).into(), config, keys }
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
    pub fn spent(&self, ids: &[Name], subject: &Subject, now: Time) -> BTreeMap<Name, Spent> {
        let spent = |limit: &Limit| {
            let (counters, lane) = (self.counters(limit, subject), Lane::of(subject.mode));
            let counters = counters.iter().map(String::as_str);
            (limit.id.clone(), lock(&self.ledger).spent(&limit.id, lane, counters, now))
        };
        self.config.limits.iter().filter(|limit| ids.contains(&limit.id)).map(spent).collect()
    }

    /// Takes all that the booking asks for, or nothing. `seen` is what its rules were shown.
    pub fn reserve(
        self: &Arc<Self>,
        booking: Booking,
        seen: &BTreeMap<Name, Spent>,
    ) -> Result<Ticket, Obstacle> {
        if booking.limits.is_empty() && booking.claims.is_empty() {
            return Ok(Ticket { limits: self.clone(), booked: None });
        }
        let mut ledger = lock(&self.ledger);
        if booking.lane != Lane::Excess {
            ledger.check(&booking, seen, &self.config.limits)?;
        }
        Ok(Ticket { limits: self.clone(), booked: Some(ledger.book(booking)) })
    }

    /// The call that has this claim.
    pub fn holder(&self, sort: ClaimSort, key: &str, lane: Lane, now: Time) -> Option<First> {
        lock(&self.ledger).holder(sort, key, lane, now)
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

impl Ticket {
    pub fn booking(&self) -> Option<&Booking> {
        self.booked.as_ref().map(|booked| &booked.booking)
    }

    /// Lets a repeat be told which record was the first.
    pub fn recorded(&mut self, seq: u64) {
        if let Some(booked) = self.booked.as_mut().filter(|it| !it.booking.claims.is_empty()) {
            lock(&self.limits.ledger).recorded(booked, seq);
        }
    }

    pub fn settle(&mut self, closing: &Closing) {
        if let Some(booked) = self.booked.take() {
            lock(&self.limits.ledger).close(&booked, closing);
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
