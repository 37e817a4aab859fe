//! The tokens of `aegis token issue`. Each is random, and `token/ID` holds its digest and its grant.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use serde::{Deserialize, Serialize};

use super::tokens::Digest;
use crate::call::Grant;
use crate::clock::Time;
use crate::segment::sha256;
use crate::state::{Change, Error, Store, Topic};
use crate::sync::lock;
use crate::trace::Receipt;

const PREFIX: &str = Topic::Tokens.prefix();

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
        let (mut known, mut now) = (lock(&self.0), HashMap::new());
        for Stored { digest, grant } in all {
            now.insert(digest, known.remove(&digest).unwrap_or(grant));
        }
        // What is left has been revoked at another gateway.
        std::mem::replace(&mut *known, now).values().for_each(|grant| grant.lifetime.end());
        Ok(())
    }

    /// Whether a request has such a token that is not known, which another gateway may just have issued.
    pub fn lacks(&self, headers: &http::HeaderMap) -> bool {
        let is_new = |token: &Vec<u8>| {
            token.starts_with(Self::MARK.as_bytes())
                && !lock(&self.0).contains_key(&sha256(&[token]))
        };
        super::request::presented_tokens(headers).iter().any(is_new)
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
        lock(&self.0).retain(|_, grant| grant.lifetime.expires.is_none_or(|it| now < it));
    }
}

fn key(grant: &Grant) -> String {
    [PREFIX, &grant.id].concat()
}
