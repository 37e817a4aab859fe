//! The ledger of a fleet. Each step reads a [`Page`], does to it what a lone gateway does to its
//! own ledger, and writes it back unless another gateway was quicker.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::sync::mpsc;

use super::ledger::{Booked, Booking, Closing, First, Lane, Ledger, Obstacle, claim_key};
use super::page::{Claimed, Counted, LEASE, Page, Slot};
use super::{Limits, Ticket};
use crate::call::{Executed, Name, Spent};
use crate::clock::Time;
use crate::state::{Change, Error, Shared, Topic};
use crate::sync::lock;
use crate::trace::ClaimSort;

/// For a counter that other gateways keep changing.
const PATIENCE: Duration = Duration::from_secs(10);
/// A call is closed just after its reply has left, so the next one may find it still under way.
const GRACE: [Duration; 3] =
    [Duration::from_millis(5), Duration::from_millis(20), Duration::from_millis(50)];
/// For a store that is down. After that, what was reserved stays charged.
const CLOSE_WITHIN: Duration = Duration::from_secs(300);

/// What becomes of a call that has been booked.
#[derive(Clone, Copy, Debug)]
pub(super) enum Step {
    Recorded(u64),
    Runs,
    Closed(Closing),
}

impl Limits {
    pub(super) async fn reserve_shared(
        self: &Arc<Self>,
        shared: &dyn Shared,
        booking: Booking,
        seen: &BTreeMap<Name, Spent>,
    ) -> Result<Ticket, Obstacle> {
        let (ticket, limits) = (rand::random(), &self.config.limits);
        let is_concurrent =
            |id: &Name| limits.iter().any(|it| it.id == *id && it.concurrent.is_some());
        let book = |page: &mut Page<'_>| {
            let mut timed = Booking { time: page.now, ..booking.clone() };
            for claim in &mut timed.claims {
                claim.expires = page.now.after(claim.expires.since(booking.time));
            }
            if timed.lane != Lane::Excess {
                page.ledger.check(&timed, seen, limits)?;
            }
            Ok(page.ledger.book(timed))
        };
        let mut pauses = GRACE.into_iter();
        let booked = loop {
            let booked = self.revise(shared, &booking, (ticket, true), book).await?;
            let may_pass = match &booked {
                Err(Obstacle::Claimed(_, first)) => first.executed.is_none(),
                Err(Obstacle::Refused(refusal)) => refusal
                    .details
                    .as_ref()
                    .and_then(|it| it.limit.as_ref())
                    .is_some_and(is_concurrent),
                _ => false,
            };
            match pauses.next().filter(|_| may_pass) {
                Some(pause) => tokio::time::sleep(pause).await,
                None => break booked?,
            }
        };
        let has_lease =
            !booking.claims.is_empty() || booking.limits.iter().any(|it| is_concurrent(&it.id));
        let (steps, told) = mpsc::unbounded_channel();
        self.followers.spawn(self.clone().follow(booked.clone(), (ticket, has_lease), told));
        Ok(Ticket { limits: self.clone(), booked: Some(booked), steps: Some(steps) })
    }

    /// Keeps a call's leases for as long as it runs, and then closes it.
    async fn follow(
        self: Arc<Self>,
        mut booked: Booked,
        (ticket, has_lease): (u64, bool),
        mut told: mpsc::UnboundedReceiver<Step>,
    ) {
        let Some(shared) = self.store.shared() else { return };
        let (booking, mut seq) = (booked.booking.clone(), None);
        loop {
            let step = match tokio::time::timeout(LEASE / 3, told.recv()).await {
                Ok(Some(step)) => step,
                Ok(None) => return,
                Err(_) => Step::Runs,
            };
            let closing = if let Step::Closed(closing) = step { Some(closing) } else { None };
            seq = if let Step::Recorded(seq) = step { Some(seq) } else { seq };
            let is_as_reserved = |it: &Closing| {
                it.executed != Executed::No && it.cost.is_none_or(|cost| cost == booking.cost)
            };
            let mut apply = |page: &mut Page<'_>| {
                page.keep_own(ticket);
                if let Some(seq) = seq {
                    page.ledger.recorded(&mut booked, seq);
                }
                match closing {
                    Some(closing) => {
                        page.ledger.close(&booked, &Closing { time: page.now, ..closing })
                    }
                    // A lease that has lapsed meanwhile is taken up again.
                    None => page
                        .ledger
                        .claims_of(booking.lane)
                        .values_mut()
                        .for_each(|it| it.executed = None),
                }
                Ok(())
            };
            let (began, is_due) =
                (Instant::now(), has_lease || closing.is_some_and(|it| !is_as_reserved(&it)));
            // What may have been done is not done again, since it could give back twice.
            while is_due
                && let Err(error) =
                    self.revise(shared, &booking, (ticket, closing.is_none()), &mut apply).await
            {
                if closing.is_none() || error == Error::Unsure || began.elapsed() > CLOSE_WITHIN {
                    break;
                }
                tokio::time::sleep(Duration::from_millis(250)).await;
            }
            if closing.is_some() {
                return;
            }
        }
    }

    async fn revise<T>(
        &self,
        shared: &dyn Shared,
        booking: &Booking,
        ticket: (u64, bool),
        mut work: impl FnMut(&mut Page<'_>) -> Result<T, Obstacle>,
    ) -> Result<Result<T, Obstacle>, Error> {
        let slots = Slot::of(booking, &self.config.limits);
        let keys = Vec::from_iter(slots.iter().map(Slot::key));
        let (_turns, began) =
            (self.turns.take(keys.iter().map(String::as_str).collect()).await, Instant::now());
        loop {
            let mut page = Page::read(shared, slots.clone(), &self.config.limits).await?;
            let result = work(&mut page);
            match if result.is_ok() { page.write(shared, ticket).await } else { Ok(()) } {
                Err(Error::Conflict) if began.elapsed() < PATIENCE => {}
                written => {
                    written?;
                    page.copy_to(&mut lock(&self.ledger));
                    return Ok(result);
                }
            }
        }
    }

    pub(super) async fn holder_shared(
        &self,
        shared: &dyn Shared,
        (sort, key): (ClaimSort, &str),
        lane: Lane,
    ) -> Result<Option<First>, Error> {
        let mut pauses = GRACE.into_iter();
        loop {
            let page = Page::read(shared, vec![Slot::claim(sort, key, lane)], &[]).await?;
            let first = page.ledger.holder(sort, key, lane, page.now);
            match pauses.next().filter(|_| first.is_some_and(|it| it.executed.is_none())) {
                Some(pause) => tokio::time::sleep(pause).await,
                None => return Ok(first),
            }
        }
    }

    /// Reads which approvals have been used.
    pub async fn reload_approvals(&self) -> Result<(), Error> {
        let all: Vec<Claimed> = self.store.read_all(Topic::UsedApprovals.prefix()).await?;
        let each = all
            .into_iter()
            .filter_map(|it| Some((u128::from_str_radix(&it.key, 16).ok()?, it.first)));
        *lock(&self.ledger).claims_of(Lane::Enforced) = each.collect();
        Ok(())
    }

    /// Reads all that the fleet has used of this config's limits.
    pub async fn reload_counters(&self) -> Result<(), Error> {
        for limit in self.config.limits.iter().filter(|_| self.store.shared().is_some()) {
            for lane in Lane::ALL {
                let (prefix, now) = (Slot::Counter(limit, lane, "").key(), Time::now());
                let (mut pages, mut all) = (self.store.pages(&prefix, now), HashMap::new());
                while let Some(page) = pages.next().await? {
                    for (key, entry) in page {
                        all.insert(
                            key.strip_prefix(&prefix).unwrap_or_default().to_owned(),
                            entry.parse::<Counted>()?.at(now),
                        );
                    }
                }
                lock(&self.ledger)
                    .counters_of(&limit.id, lane)
                    .into_iter()
                    .for_each(|own| *own = std::mem::take(&mut all));
            }
        }
        Ok(())
    }

    /// A lone gateway's ledger as a fleet's entries. `approvals` are the ids of all that it keeps.
    pub fn as_entries(&self, approvals: &[String]) -> Result<Vec<Change>, Error> {
        let (ledger, now, mut changes) = (&mut *lock(&self.ledger), Time::now(), Vec::new());
        let used = Vec::from_iter(approvals.iter().map(|id| claim_key(ClaimSort::Approval, id)));
        let mut add = |slot: Slot<'_>, ledger: &mut Ledger| {
            slot.change(ledger, None, (0, false), now).map(|it| changes.push(it))
        };
        for lane in Lane::ALL {
            for limit in &self.config.limits {
                let names = Vec::from_iter(
                    ledger
                        .counters_of(&limit.id, lane)
                        .into_iter()
                        .flat_map(|it| it.keys().cloned()),
                );
                names.iter().try_for_each(|name| add(Slot::Counter(limit, lane, name), ledger))?;
            }
            for key in Vec::from_iter(ledger.claims_of(lane).keys().copied()) {
                add(Slot::Claim { lane, key, is_approval: used.contains(&key) }, ledger)?;
            }
        }
        Ok(changes)
    }

    /// Returns once the calls that have ended are closed in the store.
    pub async fn close(&self) {
        self.followers.close();
        self.followers.wait().await;
    }
}

impl From<Error> for Obstacle {
    fn from(error: Error) -> Self {
        // Whatever became of the reservation, the call was not sent.
        Self::Refused(if error == Error::Unsure { Error::Unavailable } else { error }.into())
    }
}
