//! The tokens of `aegis token issue`. Each is random, and `token/ID` holds its digest and its grant.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use serde::{Deserialize, Serialize};

use super::tokens::Digest;
use crate::call::Grant;
use crate::clock::Time;
use crate::segment::sha256;
use crate::state::{Change, Error, Store};
use crate::sync::lock;
use crate::trace::Receipt;

const PREFIX: &str = "token/";

#[derive(Debug, Default)]
pub struct Issued(Mutex<HashMap<Digest, Arc<Grant>>>);

#[derive(Serialize, Deserialize)]
struct Stored {
    digest: Digest,
    grant: Arc<Grant>,
}

impl Issued {
    /// Starts each such token, so that one that is no longer known can be told from a wrong one.
    pub const MARK: &str = "aegis_tmp_";

    pub async fn load(&self, store: &dyn Store) -> Result<(), Error> {
        let all: Vec<Stored> = store.read_all(PREFIX).await?;
        lock(&self.0).extend(all.into_iter().map(|stored| (stored.digest, stored.grant)));
        Ok(())
    }

    pub(super) fn grant(&self, digest: &Digest, now: Time) -> Option<Arc<Grant>> {
        lock(&self.0).get(digest).filter(|grant| !grant.lifetime.has_expired(now)).cloned()
    }

    pub fn count(&self) -> usize {
        lock(&self.0).len()
    }

    pub fn list(&self, now: Time) -> Vec<Arc<Grant>> {
        self.forget_expired(now);
        let mut all: Vec<_> = lock(&self.0).values().cloned().collect();
        all.sort_by_key(|grant| grant.lifetime.expires);
        all
    }

    pub async fn add(
        &self,
        token: &str,
        grant: Arc<Grant>,
        store: &dyn Store,
        receipt: &Receipt,
    ) -> Result<(), Error> {
        let stored = Stored { digest: sha256(&[token.as_bytes()]), grant };
        store
            .write(
                Change::put(key(&stored.grant), &stored, stored.grant.lifetime.expires)?,
                receipt,
            )
            .await?;
        lock(&self.0).insert(stored.digest, stored.grant);
        Ok(())
    }

    /// It stops working first, and stays listed if that cannot be stored.
    pub async fn revoke(
        &self,
        grant: &Grant,
        store: &dyn Store,
        receipt: &Receipt,
    ) -> Result<(), Error> {
        grant.lifetime.end();
        store.write(Change::delete(key(grant)), receipt).await?;
        lock(&self.0).retain(|_, other| other.id != grant.id);
        Ok(())
    }

    pub fn forget_expired(&self, now: Time) {
        lock(&self.0).retain(|_, grant| !grant.lifetime.has_expired(now));
    }
}

fn key(grant: &Grant) -> String {
    [PREFIX, &grant.id].concat()
}
