//! A store whose reads and writes are timed.

use std::sync::Arc;
use std::time::Instant;

use async_trait::async_trait;
use prometheus_client::metrics::histogram::Histogram;

use super::Metrics;
use crate::clock::Time;
use crate::state::{Change, Entry, Error, Purged, Shared, Store};
use crate::trace::Receipt;

#[derive(Debug)]
pub struct Timed {
    store: Arc<dyn Store>,
    reads: Histogram,
    writes: Histogram,
}

impl Timed {
    pub fn new(store: Arc<dyn Store>, metrics: &Metrics) -> Self {
        let [reads, writes] = ["read", "write"]
            .map(|it| metrics.storage_seconds.get_or_create(&[("operation", it)]).clone());
        Self { store, reads, writes }
    }
}

async fn timed<T>(histogram: &Histogram, work: impl Future<Output = T>) -> T {
    let (began, result) = (Instant::now(), work.await);
    histogram.observe(began.elapsed().as_secs_f64());
    result
}

#[async_trait]
impl Store for Timed {
    async fn get_within(
        &self,
        keys: Vec<String>,
        bytes: usize,
        now: Time,
    ) -> Result<Vec<Option<Entry>>, Error> {
        timed(&self.reads, self.store.get_within(keys, bytes, now)).await
    }

    async fn scan(
        &self,
        prefix: String,
        after: String,
        limit: usize,
        now: Time,
    ) -> Result<Vec<(String, Entry)>, Error> {
        timed(&self.reads, self.store.scan(prefix, after, limit, now)).await
    }

    async fn commit(
        &self,
        changes: Vec<Change>,
        receipt: &Receipt,
        now: Time,
    ) -> Result<(), Error> {
        timed(&self.writes, self.store.commit(changes, receipt, now)).await
    }

    async fn purge(&self, now: Time) -> Result<Purged, Error> {
        self.store.purge(now).await
    }

    async fn compact(&self) -> Result<(), Error> {
        self.store.compact().await
    }

    fn shared(&self) -> Option<&dyn Shared> {
        self.store.shared()
    }
}
