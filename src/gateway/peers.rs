//! Keeping up with what other gateways of a fleet have changed, of all that each keeps in memory.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use tokio::sync::Notify;

use super::Gateway;
use crate::approval::Turn;
use crate::identity::Issued;
use crate::state::{Editions, Error, Store, Topic};
use crate::sync::lock;

/// No call is decided on suspensions, revocations or containments that are older.
const MAX_AGE: Duration = Duration::from_secs(1);

#[derive(Debug)]
pub struct Peers {
    store: Arc<dyn Store>,
    issued: Arc<Issued>,
    /// All changes from before this have been taken in.
    as_of: Mutex<Option<Instant>>,
    seen: tokio::sync::Mutex<Option<Editions>>,
    /// The hub waits for this gateway's trace.
    pub is_awaited: Notify,
}

impl Peers {
    pub fn new(store: Arc<dyn Store>, issued: Arc<Issued>) -> Self {
        Self { store, issued, as_of: None.into(), seen: None.into(), is_awaited: Notify::new() }
    }

    pub fn exist(&self) -> bool {
        self.store.shared().is_some()
    }
}

impl Gateway {
    /// Takes in all that has been changed until now.
    pub async fn catch_up(&self) -> Result<(), Error> {
        self.catch_up_within(Duration::ZERO).await
    }

    pub(super) async fn keep_up(&self) -> Result<(), Error> {
        self.catch_up_within(MAX_AGE).await
    }

    async fn catch_up_within(&self, age: Duration) -> Result<(), Error> {
        let Some(shared) = self.peers.store.shared() else { return Ok(()) };
        let now = Instant::now();
        let is_current = || lock(&self.peers.as_of).is_some_and(|as_of| as_of + age >= now);
        match (shared.is_down(), is_current()) {
            (true, _) => Err(Error::Unavailable),
            (_, true) => Ok(()),
            _ => {
                Box::pin(self.look(&|| match shared.is_down() {
                    true => Err(Error::Unavailable),
                    false => Ok(!is_current()),
                }))
                .await
            }
        }
    }

    /// Also tries a store that is down, and so finds out when it is up again.
    pub async fn look_for_changes(&self) -> Result<(), Error> {
        self.look(&|| Ok(true)).await
    }

    /// `is_due` is asked once those who were looking already have finished.
    async fn look(&self, is_due: &(dyn Fn() -> Result<bool, Error> + Sync)) -> Result<(), Error> {
        let Peers { store, issued, as_of, seen, is_awaited } = &self.peers;
        let mut seen = seen.lock().await;
        let (Some(shared), true) = (store.shared(), is_due()?) else { return Ok(()) };
        let (began, editions) = (Instant::now(), shared.editions().await?);
        for topic in Topic::ALL
            .into_iter()
            .filter(|it| seen.is_none_or(|seen| seen.of(*it) != editions.of(*it)))
        {
            match topic {
                Topic::Suspensions => self.suspensions.reload().await?,
                Topic::Containments => self.containments.reload().await?,
                Topic::Tokens => issued.load(&**store).await?,
                Topic::Approvals => self.approvals.reload().await?,
                Topic::UsedApprovals => self.limits.reload_approvals().await?,
                Topic::Shipping => is_awaited.notify_one(),
            }
        }
        (*seen, *lock(as_of)) = (Some(editions), Some(began));
        Ok(())
    }

    /// The right to add or change an approval, with all of them as they now stand.
    pub async fn approval_turn(&self) -> Result<Turn<'_>, Error> {
        let turn = self.approvals.turn().await?;
        self.catch_up().await.map(|()| turn)
    }
}
