//! Calls that wait for a person.
//!
//! `approval/ID` holds the request and the decisions on it, and memory has them all.
//! `approval-call/ID` holds the call itself until the approval expires. That one has been used is
//! a claim in the ledger, so the record that lets the call through is also what uses it up.

mod preview;
mod request;

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use serde::{Deserialize, Serialize};
use tokio::sync::watch;

pub use preview::{escape, excerpt, preview, printable, visible};
pub use request::{Approval, Status, Vote};

use crate::call::{ApprovalId, Verdict};
use crate::clock::Time;
use crate::limits::{Booking, First, Lane, Limits, Obstacle, Ticket};
use crate::state::{self, Change, Error, Sort, Store, Topic, Turns};
use crate::sync::lock;
use crate::trace::Receipt;

const PREFIX: &str = Topic::Approvals.prefix();

#[derive(Debug)]
pub struct Approvals {
    store: Arc<dyn Store>,
    limits: Arc<Limits>,
    all: Mutex<BTreeMap<ApprovalId, Arc<Approval>>>,
    turns: Turns,
    changes: watch::Sender<()>,
}

/// The right to add or change an approval, from looking at what there is until it is stored.
pub struct Turn<'a> {
    approvals: &'a Approvals,
    _guard: state::Turn,
}

/// A call as the agent sent it, without its credentials.
#[derive(Serialize, Deserialize)]
pub struct HeldCall {
    pub method: String,
    pub target: String,
    /// Values are percent-encoded.
    pub headers: Vec<(String, String)>,
    /// Decompressed, in base64.
    pub body: String,
    pub session: Option<String>,
    pub user: Option<String>,
    /// What approvers are shown, as JSON that is yet to be made [`visible`].
    pub arguments: String,
    /// The same as it was sent, if sanitizing hid what no handle stands for.
    pub unsanitized: Option<String>,
    /// Those in `arguments`.
    pub handles: Vec<String>,
}

impl Approvals {
    pub async fn open(store: Arc<dyn Store>, limits: Arc<Limits>) -> Result<Self, Error> {
        let (turns, changes) = (Turns::new(store.clone(), Sort::Approvals), watch::Sender::new(()));
        let approvals = Self { store, limits, all: Mutex::default(), turns, changes };
        approvals.reload().await.map(|()| approvals)
    }

    pub async fn reload(&self) -> Result<(), Error> {
        let all: Vec<Arc<Approval>> = self.store.read_all(PREFIX).await?;
        *lock(&self.all) = all.into_iter().map(|it| (it.id, it)).collect();
        self.changes.send_replace(());
        Ok(())
    }

    pub fn get(&self, id: ApprovalId) -> Option<Arc<Approval>> {
        lock(&self.all).get(&id).cloned()
    }

    /// Oldest first.
    pub fn list(&self) -> Vec<Arc<Approval>> {
        let mut all: Vec<_> = lock(&self.all).values().cloned().collect();
        all.sort_by_key(|approval| approval.created);
        all
    }

    pub fn status(&self, approval: &Approval, now: Time) -> Status {
        let used = approval.is_approved() && self.user_of(approval, now).is_some();
        approval.status(used, now)
    }

    /// The call that has used it.
    pub fn user_of(&self, approval: &Approval, now: Time) -> Option<First> {
        self.limits.user_of(&approval.id.to_string(), now)
    }

    /// No call can use the approval while this is held. `None` if one has.
    pub async fn keep_from_use(&self, approval: &Approval) -> Result<Option<Ticket>, Error> {
        let (cost, limits, claims) = (Default::default(), Vec::new(), vec![approval.claim()]);
        let booking = Booking { time: Time::now(), lane: Lane::Enforced, cost, limits, claims };
        match self.limits.reserve(booking, &BTreeMap::new()).await {
            Err(Obstacle::Refused(_)) => Err(Error::Unavailable),
            ticket => Ok(ticket.ok()),
        }
    }

    /// Those for the same call, each with its status.
    pub fn of_call(&self, digest: &str, now: Time) -> Vec<(Status, Arc<Approval>)> {
        let same: Vec<_> =
            lock(&self.all).values().filter(|it| it.digest == digest).cloned().collect();
        same.into_iter().map(|approval| (self.status(&approval, now), approval)).collect()
    }

    /// The one that a retry shares. A denial stands until it expires, whatever the rules now ask.
    pub fn find(&self, digest: &str, verdict: &Verdict, now: Time) -> Option<Arc<Approval>> {
        let live =
            self.of_call(digest, now).into_iter().filter(|(status, approval)| match status {
                Status::Denied => now < approval.expires,
                Status::Approved | Status::Pending => approval.covers(verdict),
                Status::Used | Status::Expired => false,
            });
        live.min_by_key(|(status, _)| *status).map(|(_, approval)| approval)
    }

    pub fn pending(&self, now: Time) -> Vec<Arc<Approval>> {
        let all = lock(&self.all);
        all.values().filter(|it| it.status(false, now) == Status::Pending).cloned().collect()
    }

    /// `None` once the approval has expired.
    pub async fn call(&self, id: ApprovalId) -> Result<Option<HeldCall>, Error> {
        self.store.read(call_key(id)).await
    }

    /// See `Gateway::approval_turn`, which also catches up with other gateways.
    pub async fn turn(&self) -> Result<Turn<'_>, Error> {
        Ok(Turn { approvals: self, _guard: self.turns.take([""].into()).await? })
    }

    /// Changes whenever one is added or decided.
    pub fn changes(&self) -> watch::Receiver<()> {
        self.changes.subscribe()
    }

    /// Returns once it is no longer pending.
    pub async fn decided(&self, id: ApprovalId) {
        let mut changes = self.changes();
        let pending = || self.get(id).filter(|it| it.status(false, Time::now()) == Status::Pending);
        while let Some(approval) = pending() {
            let _ =
                tokio::time::timeout(approval.expires.since(Time::now()), changes.changed()).await;
        }
    }

    pub fn forget_expired(&self, now: Time) {
        lock(&self.all).retain(|_, approval| now < approval.kept_until());
    }
}

impl Turn<'_> {
    /// Leaves nothing of these approvals, so that none of them can be used.
    pub async fn withdraw(&self, ids: &[ApprovalId], receipt: &Receipt) -> Result<(), Error> {
        let Approvals { store, all, changes, .. } = self.approvals;
        let keys = ids.iter().flat_map(|id| [format!("{PREFIX}{id}"), call_key(*id)]);
        store.apply(keys.map(Change::delete).collect(), receipt).await?;
        lock(all).retain(|id, _| !ids.contains(id));
        changes.send_replace(());
        Ok(())
    }

    /// Stores a new approval with its call, or a changed one.
    pub async fn put(
        &self,
        approval: Approval,
        call: Option<&HeldCall>,
        receipt: &Receipt,
    ) -> Result<Arc<Approval>, Error> {
        let (Approvals { store, all, changes, .. }, id) = (self.approvals, approval.id);
        let own = Change::put(format!("{PREFIX}{id}"), &approval, Some(approval.kept_until()));
        let call = call.map(|call| Change::put(call_key(id), call, Some(approval.expires)));
        store
            .commit(call.into_iter().chain([own]).collect::<Result<_, _>>()?, receipt, Time::now())
            .await?;
        let approval = Arc::new(approval);
        lock(all).insert(id, approval.clone());
        changes.send_replace(());
        Ok(approval)
    }
}

fn call_key(id: ApprovalId) -> String {
    format!("approval-call/{id}")
}
