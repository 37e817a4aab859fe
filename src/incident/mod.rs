//! After a poisoning: finding its cause, all that followed, and undoing exactly that.
//!
//! All of it is worked out afresh from the trace and the store, so a command that is run again does
//! only what is left to do.

mod contain;
mod erase;
mod find;
mod job;
mod merge;
mod origin;
mod recipients;
pub mod records;
mod redecide;
mod report;
mod revert;
mod scope;
mod snapshot;
mod summary;
mod versions;

use std::sync::Arc;

pub use erase::Asked as Erasure;
pub use job::Job;
pub use redecide::{Again, Candidate, Recorded, Replayed, Selection};
pub use report::verify as verify_report;
pub use scope::{Query, Scope};
pub use snapshot::Snapshot;
pub use summary::{Summary, counted, grouped};

use crate::call::{Name, Refusal};
use crate::fleet::Hub;
use crate::gateway::Gateway;
use crate::identity::Identity;
use crate::keys::Layout;
use crate::protocol::store::Survey;
use crate::state::{self, Ledger, Store};
use crate::trace::{Fault, Held, Logs, Receipt, Stored};

/// The parts of a node that an incident is worked on.
pub struct Scene {
    pub gateway: Arc<Gateway>,
    pub store: Arc<dyn Store>,
    pub identity: Arc<Identity>,
    pub ledger: Arc<Ledger>,
    pub layout: Layout,
    pub hub: Option<Arc<Hub>>,
    /// Whoever rewrites, deletes or copies what is stored has it. Otherwise a rollback could write
    /// back what an erasure has just passed, or a backup lose a file under its hands.
    pub turn: tokio::sync::Mutex<()>,
    /// Containing must not wait for that.
    containing: tokio::sync::Mutex<()>,
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The request is at fault.
    #[error("{0}")]
    Bad(String),
    #[error("{0}")]
    Absent(String),
    #[error("{0}")]
    Failed(String),
}

impl Scene {
    pub fn new(
        gateway: Arc<Gateway>,
        store: Arc<dyn Store>,
        identity: Arc<Identity>,
        ledger: Arc<Ledger>,
        layout: Layout,
        hub: Option<Arc<Hub>>,
    ) -> Self {
        Self {
            gateway,
            store,
            identity,
            ledger,
            layout,
            hub,
            turn: Default::default(),
            containing: Default::default(),
        }
    }

    /// Whether this node has all the traces: it is alone, or the hub.
    pub fn is_whole(&self) -> bool {
        self.store.shared().is_none() || self.hub.is_some()
    }

    /// Refuses what needs all the traces, at a gateway that has only its own.
    pub fn check_is_whole(&self) -> Result<(), Error> {
        let why = "this gateway is one of a fleet, and has only its own trace; ask the hub, with --server";
        if self.is_whole() { Ok(()) } else { Err(Error::Bad(why.into())) }
    }

    /// The same, and has a hub take in all that the gateways have recorded until now.
    pub async fn gather(&self) -> Result<(), Error> {
        self.check_is_whole()?;
        let Some(hub) = &self.hub else { return Ok(()) };
        hub.gather(&self.gateway.trace).await.map_err(|problem| Error::Failed(problem.brief()))
    }

    fn gaps(&self, since: crate::clock::Time) -> Vec<String> {
        self.hub.as_ref().map(|hub| hub.gaps(since)).unwrap_or_default()
    }

    /// Runs `read` on all the logs that this node has, off the async threads.
    pub async fn with_logs<T: Send + 'static>(
        &self,
        read: impl FnOnce(&Logs, &Gateway) -> Result<T, Error> + Send + 'static,
    ) -> Result<T, Error> {
        let hub = self.hub.clone();
        self.with_trace(move |own, gateway| read(&logs(own.clone(), hub.as_deref()), gateway)).await
    }

    /// Runs `read` on its own trace, off the async threads.
    pub async fn with_trace<T: Send + 'static>(
        &self,
        read: impl FnOnce(&Stored, &Gateway) -> Result<T, Error> + Send + 'static,
    ) -> Result<T, Error> {
        let (folder, gateway) = (self.layout.trace(), self.gateway.clone());
        let task = tokio::task::spawn_blocking(move || read(&Stored::open(folder)?, &gateway));
        task.await.map_err(|error| Error::Failed(error.to_string()))?
    }

    fn survey<'a>(&'a self, upstream: &Name, receipt: &'a Receipt) -> Survey<'a> {
        Survey {
            upstream: upstream.clone(),
            collection: None,
            database: None,
            gateway: &self.gateway,
            state: &self.store,
            receipt,
        }
    }
}

fn logs(own: Stored, hub: Option<&Hub>) -> Logs {
    let (others, skew, unread) = hub.map(Hub::logs).unwrap_or_default();
    Logs::new(Held::new(own, skew), others, unread)
}

impl From<Refusal> for Error {
    fn from(refusal: Refusal) -> Self {
        Self::Failed(refusal.reason)
    }
}

impl From<state::Error> for Error {
    fn from(error: state::Error) -> Self {
        Self::Failed(error.to_string())
    }
}

impl From<Fault> for Error {
    fn from(fault: Fault) -> Self {
        Self::Failed(format!("the trace cannot be read: {fault}"))
    }
}
