//! What an upstream has issued to an agent, such as an MCP session or a task. It is that agent's
//! alone, across restarts.

use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::call::Tool;
use crate::clock::Time;
use crate::keys::Keys;
use crate::recent::Recent;
use crate::state::{Change, Error, Store};
use crate::sync::lock;
use crate::trace::Receipt;

const KEPT: Duration = Duration::from_secs(30 * 24 * 3600);
const CACHED: usize = 4096;

#[derive(Debug)]
pub struct Claims {
    store: Arc<dyn Store>,
    keys: Arc<Keys>,
    cache: Mutex<Recent<String, (Origin, Time)>>,
}

#[derive(Clone, Copy, Debug)]
pub struct Claim<'a> {
    /// Such as `session` or `task`.
    pub sort: &'static str,
    pub upstream: &'a str,
    pub agent: &'a str,
    pub id: &'a str,
}

/// The call that something came from.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Origin {
    #[serde(flatten)]
    pub tool: Tool,
    /// The handles that were opened for it, whose values its results may echo.
    #[serde(default)]
    pub opened: Arc<[String]>,
}

impl From<Tool> for Origin {
    fn from(tool: Tool) -> Self {
        Self { tool, opened: Arc::default() }
    }
}

impl Claims {
    pub fn new(store: Arc<dyn Store>, keys: Arc<Keys>) -> Self {
        Self { store, keys, cache: Mutex::new(Recent::new(CACHED)) }
    }

    pub async fn grant(
        &self,
        claim: Claim<'_>,
        origin: Origin,
        receipt: &Receipt,
    ) -> Result<(), Error> {
        let (key, expires) = (self.key(claim), Time::now().after(KEPT));
        let change = Change::put(key.clone(), &origin, Some(expires))?;
        // Without a record or a store, it is known only for as long as it is cached.
        self.cache().insert(key, (origin, expires));
        if receipt.is_waiver() { Ok(()) } else { self.store.write(change, receipt).await }
    }

    pub async fn release(&self, claim: Claim<'_>, receipt: &Receipt) -> Result<(), Error> {
        if !receipt.is_waiver() {
            self.store.write(Change::delete(self.key(claim)), receipt).await?;
        }
        self.cache().remove(&self.key(claim));
        Ok(())
    }

    /// The call that it came from, if it is this agent's.
    pub async fn find(&self, claim: Claim<'_>) -> Result<Option<Origin>, Error> {
        let (key, now) = (self.key(claim), Time::now());
        if let Some((origin, _)) = self.cache().get(&key).filter(|(_, expires)| now < *expires) {
            return Ok(Some(origin.clone()));
        }
        let Some(entry) = self.store.get_many(vec![key.clone()], now).await?.pop().flatten() else {
            return Ok(None);
        };
        let origin: Origin = entry.parse()?;
        self.cache().insert(key, (origin.clone(), entry.expires.unwrap_or(now)));
        Ok(Some(origin))
    }

    fn key(&self, Claim { sort, upstream, agent, id }: Claim<'_>) -> String {
        ["claim/", &self.keys.hash("claim", [sort, upstream, agent, id].map(str::as_bytes))]
            .concat()
    }

    fn cache(&self) -> MutexGuard<'_, Recent<String, (Origin, Time)>> {
        lock(&self.cache)
    }
}
