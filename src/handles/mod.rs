//! Handles: making them, and keeping the values behind them.
//!
//! A handle is a keyed hash of its scope, its kind and its value, so making one needs no look-up.
//! `handle/HASH` holds the value, and the scope in which it may be opened.

#[cfg(any(test, feature = "unstable"))]
pub mod fuzz;
mod mint;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

pub use mint::Mint;

use crate::call::Caller;
use crate::clock::Time;
use crate::config::Handles;
use crate::keys::Keys;
use crate::state::{Change, Condition, Entry, Error, Operation, Store};
use crate::trace::Receipt;

const AT_ONCE: usize = 500;
/// A conflict means that another call has just done the same work.
const ATTEMPTS: usize = 4;

#[derive(Debug)]
pub struct Vault {
    pub mint: Mint,
    store: Arc<dyn Store>,
    retention: Duration,
}

/// What a handle stands for.
#[derive(Clone, Serialize, Deserialize)]
pub struct Sealed {
    pub kind: String,
    pub value: String,
}

/// By their handles.
pub type Values = BTreeMap<String, Sealed>;

#[derive(Serialize, Deserialize)]
pub struct Stored {
    pub scope: String,
    #[serde(flatten)]
    pub sealed: Sealed,
}

impl Vault {
    pub const PREFIX: &str = "handle/";

    pub fn new(store: Arc<dyn Store>, keys: Arc<Keys>, settings: Handles) -> Self {
        Self { mint: Mint::new(keys, settings.scope), store, retention: settings.retention }
    }

    /// The values of those handles that are known. With a caller, only of those in its scope.
    pub async fn open(&self, handles: &[&str], caller: Option<&Caller>) -> Result<Values, Error> {
        let scope = caller.map(|caller| self.mint.scope_hash(caller));
        let mut values = Values::new();
        for (handle, entry) in handles.iter().zip(self.get(handles).await?) {
            let stored = entry.as_ref().map(read).transpose()?;
            let own = stored.filter(|stored| scope.as_ref().is_none_or(|own| *own == stored.scope));
            values.extend(own.map(|stored| ((*handle).to_owned(), stored.sealed)));
        }
        Ok(values)
    }

    /// Stores the values of handles that are about to leave, and renews those and `used`.
    pub async fn keep(
        &self,
        issued: &Values,
        used: &BTreeSet<String>,
        caller: &Caller,
        receipt: &Receipt,
    ) -> Result<(), Error> {
        let scope = self.mint.scope_hash(caller);
        let others = used.iter().filter(|handle| !issued.contains_key(*handle));
        let handles: Vec<_> = issued.keys().chain(others).map(String::as_str).collect();
        for handles in handles.chunks(AT_ONCE) {
            let mut result = Err(Error::Conflict);
            for _ in 0..ATTEMPTS {
                if result == Err(Error::Conflict) {
                    result = self.keep_some(handles, issued, &scope, receipt).await;
                }
            }
            // A renewal that fails loses nothing yet.
            if handles.iter().any(|handle| issued.contains_key(*handle)) {
                result?;
            }
        }
        Ok(())
    }

    async fn keep_some(
        &self,
        handles: &[&str],
        issued: &Values,
        scope: &str,
        receipt: &Receipt,
    ) -> Result<(), Error> {
        // With some slack, a handle in constant use is written only now and then.
        let (now, mut changes) = (Time::now(), Vec::new());
        let (due, expires) = (now.after(self.retention), now.after(self.retention * 11 / 10));
        for (handle, entry) in handles.iter().zip(self.get(handles).await?) {
            let value = match (&entry, issued.get(*handle)) {
                (Some(entry), _) if entry.expires >= Some(due) => continue,
                (Some(entry), _) if read(entry)?.scope == scope => entry.value.clone(),
                (None, Some(sealed)) => {
                    let stored = Stored { scope: scope.to_owned(), sealed: sealed.clone() };
                    serde_json::to_vec(&stored).or(Err(Error::Unavailable))?.into()
                }
                _ => continue,
            };
            changes.push(Change {
                key: self.key(handle),
                condition: Condition::Is(entry.map(|entry| entry.revision)),
                operation: Operation::Put { value, expires: Some(expires) },
            });
        }
        if changes.is_empty() { Ok(()) } else { self.store.commit(changes, receipt, now).await }
    }

    async fn get(&self, handles: &[&str]) -> Result<Vec<Option<Entry>>, Error> {
        let keys = handles.iter().map(|handle| self.key(handle)).collect();
        self.store.get_many(keys, Time::now()).await
    }

    fn key(&self, handle: &str) -> String {
        [Self::PREFIX, &self.mint.recorded(handle)].concat()
    }
}

fn read(entry: &Entry) -> Result<Stored, Error> {
    serde_json::from_slice(&entry.value).or(Err(Error::Unavailable))
}

impl std::fmt::Debug for Sealed {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Sealed").field("kind", &self.kind).finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests;
