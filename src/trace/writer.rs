//! The thread that commits batches and hands out receipts.

use std::io;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use super::log::Log;
use super::queue::{Effect, Entry};
use super::{Outcome, OutcomeRecord, Shared, Trace};
use crate::call::{Code, Executed};
use crate::sync::lock;

/// Proof that a record is on disk under a signed checkpoint. Whatever sends a call on or
/// changes state takes one, and nothing outside the trace can make one.
#[derive(Clone, Debug)]
pub struct Receipt {
    seq: u64,
    id: String,
}

impl Receipt {
    /// The `seq` of a waiver.
    pub(super) const WAIVED: u64 = u64::MAX;

    /// It stands for no record. See [`Trace::commit_in_shadow`].
    pub(super) fn waiver(_: &Trace) -> Self {
        Self { seq: Self::WAIVED, id: String::new() }
    }

    pub fn is_waiver(&self) -> bool {
        self.seq == Self::WAIVED
    }

    /// The id, unless it is a waiver.
    pub fn record(&self) -> Option<&str> {
        (!self.is_waiver()).then_some(&self.id)
    }

    pub fn seq(&self) -> u64 {
        self.seq
    }

    /// Among all the records of a fleet.
    pub fn number(&self) -> u64 {
        super::number_in(&self.id).unwrap_or(self.seq)
    }

    /// `ORIGIN:SEQ`.
    pub fn id(&self) -> &str {
        &self.id
    }

    #[cfg(test)]
    pub fn for_test(seq: u64) -> Self {
        Self { seq, id: format!("test:{seq}") }
    }
}

pub(super) fn run(mut log: Log, shared: &Shared) {
    loop {
        let (mut entries, last) = shared.queue.take();
        // A call that has given up was refused, and needs no record of being let through.
        entries.retain(|entry| !entry.waiter.as_ref().is_some_and(|waiter| waiter.is_closed()));
        let result = commit(&mut log, &mut entries, shared);
        // Calls that are still here learn of the failure. Other records wait for the disk.
        let (refused, unwritten): (Vec<_>, _) =
            entries.into_iter().partition(|e| e.waiter.is_some());
        match (shared.queue.finish(result.is_err(), unwritten), &result) {
            (false, Err(error)) => tracing::error!(%error, "cannot write the trace; calls get 503"),
            (true, Ok(())) => tracing::info!("the trace is writable again"),
            _ => {}
        }
        shared.counters.failures.fetch_add(u64::from(result.is_err()), Relaxed);
        drop(refused);
        if last {
            break;
        }
    }
    if let Err(error) = log.close() {
        tracing::error!(%error, "cannot close the trace");
    }
    shared.queue.stop();
}

/// Takes the entries that it signs. A signed batch is never dropped, even if it could not be
/// written: signing other records in its place would fork the log.
fn commit(log: &mut Log, entries: &mut Vec<Entry>, shared: &Shared) -> io::Result<()> {
    let started = Instant::now();
    log.flush()?;
    log.must_roll |= shared.must_roll.swap(false, Relaxed);
    // A disk that has failed must show some real room, or its health would flicker.
    let least = if shared.queue.is_healthy() { 0 } else { 1 << 16 };
    log.reserve(entries.iter().map(|entry| entry.record.len()).sum::<usize>().max(least))?;
    let seqs = log.seal(entries);
    let written = log.flush();
    if written.is_ok() {
        *lock(&shared.latest) = (log.checkpoint().clone(), log.end());
        shared.counters.records.store(log.checkpoint().size, Relaxed);
        shared.counters.commits.fetch_add(1, Relaxed);
        shared.counters.commit_micros.fetch_add(started.elapsed().as_micros() as u64, Relaxed);
    }
    for (Entry { effect, waiter, .. }, seq) in entries.drain(..).zip(seqs) {
        let Some(waiter) = waiter else { continue };
        let receipt = || Receipt { seq, id: shared.id(seq) };
        let delivered = written.is_ok() && waiter.send(receipt()).is_ok();
        if !delivered && effect != Effect::None {
            let (outcome, executed, what) = match effect {
                Effect::Opens => (Outcome::Failed, Executed::No, "so the call was not sent"),
                _ => (Outcome::Unknown, Executed::Unknown, "and the call is also counted in a gap"),
            };
            let outcome = OutcomeRecord {
                code: Some(Code::TraceUnavailable),
                reason: Some(format!("the record was not synced in time, {what}")),
                ..OutcomeRecord::new(seq, outcome, executed)
            };
            shared.enqueue("outcome", &outcome, Effect::Closes(seq));
        }
    }
    written
}
