//! What is kept beside the trace for an incident. Unlike the trace, it expires and can be erased.
//!
//! `clues/SEQ/N` has the keyed hashes that some records can be found by, and `capture/SEQ/N` some
//! calls' arguments; `SEQ` is the earliest of them. No call waits for these, so a crash loses those
//! of its last moment.

mod capture;
mod terms;

use std::sync::{Arc, Mutex};
use std::time::Duration;

use serde::Serialize;

pub use capture::{Captured, CapturedItem};
pub use terms::{MAX_RECIPIENTS, Terms, fold, own_name, recipients};

use crate::clock::Time;
use crate::config::Incidents;
use crate::state::{Change, Error, Store};
use crate::sync::lock;
use crate::telemetry::Metrics;
use crate::trace::Receipt;

pub const CLUES: &str = "clues/";
pub const CAPTURE: &str = "capture/";
const LINGER: Duration = Duration::from_millis(200);
/// Of what waits to be written.
const MAX_BYTES: usize = 16 << 20;
/// Of one entry, beyond its last call.
const ENTRY_BYTES: usize = 256 << 10;

/// A record's `seq`, and what it can be found by.
pub type Clues = (u64, Vec<u64>);

#[derive(Debug)]
pub struct Evidence {
    store: Arc<dyn Store>,
    settings: Incidents,
    metrics: Arc<Metrics>,
    waiting: Mutex<Waiting>,
    writing: tokio::sync::Mutex<()>,
}

/// What is to be kept of one call, once it has a record.
#[derive(Debug, Default)]
pub struct Traces {
    pub clues: Vec<u64>,
    pub captured: Option<Box<Captured>>,
}

#[derive(Debug, Default)]
struct Waiting {
    clues: Vec<Clues>,
    captured: Vec<Captured>,
    bytes: usize,
    /// The newest.
    receipt: Option<Receipt>,
}

impl Evidence {
    pub fn new(store: Arc<dyn Store>, settings: Incidents, metrics: Arc<Metrics>) -> Self {
        Self { store, settings, metrics, waiting: Mutex::default(), writing: Default::default() }
    }

    pub fn keep(self: &Arc<Self>, Traces { clues, captured }: Traces, receipt: &Receipt) {
        if (clues.is_empty() && captured.is_none()) || receipt.is_waiver() {
            return;
        }
        let mut waiting = lock(&self.waiting);
        if waiting.bytes > MAX_BYTES {
            self.metrics.evidence_dropped.inc();
            return;
        }
        waiting.bytes += clues.len() * 8 + captured.as_ref().map_or(32, |it| it.bytes());
        waiting.clues.extend((!clues.is_empty()).then_some((receipt.number(), clues)));
        waiting.captured.extend(captured.map(|it| Captured { seq: receipt.number(), ..*it }));
        if waiting.receipt.is_none() {
            let evidence = self.clone();
            tokio::spawn(async move {
                tokio::time::sleep(LINGER).await;
                evidence.flush().await;
            });
        }
        if waiting.receipt.as_ref().is_none_or(|newest| newest.seq() < receipt.seq()) {
            waiting.receipt = Some(receipt.clone());
        }
    }

    /// Returns once all that has been given so far is written, or lost.
    pub async fn flush(&self) {
        let _turn = self.writing.lock().await;
        let Waiting { clues, captured, receipt, .. } = std::mem::take(&mut *lock(&self.waiting));
        let Some(receipt) = receipt else { return };
        let (count, Incidents { capture, find_retention, .. }) =
            (clues.len().max(captured.len()), &self.settings);
        let written = async {
            let mut changes =
                entries(CLUES, clues, |(seq, all)| (*seq, all.len() * 21), *find_retention)?;
            changes.extend(entries(
                CAPTURE,
                captured,
                |it| (it.seq, it.bytes()),
                capture.unwrap_or_default(),
            )?);
            self.store.apply(changes, &receipt).await
        };
        if written.await.is_err() {
            self.metrics.evidence_dropped.inc_by(count as u64);
        }
    }
}

/// `measure` gives the `seq` of a thing and about its size.
fn entries<T: Serialize>(
    prefix: &str,
    mut all: Vec<T>,
    measure: fn(&T) -> (u64, usize),
    retention: Duration,
) -> Result<Vec<Change>, Error> {
    all.sort_by_key(|it| measure(it).0);
    let (mut bytes, expires) = (0, Some(Time::now().after(retention)));
    let together = |earlier: &T, _: &T| {
        bytes += measure(earlier).1;
        bytes < ENTRY_BYTES || std::mem::take(&mut bytes) == 0
    };
    let put = |some: &[T]| {
        let first = some.first().map_or(0, |it| measure(it).0);
        Change::put(format!("{prefix}{first:020}/{:x}", rand::random::<u32>()), &some, expires)
    };
    all.chunk_by(together).map(put).collect()
}
