//! The signed, append-only record of every decision and outcome.
//!
//! [`Trace`] is the handle that calls write through. One thread commits whatever is waiting, with
//! one signature and one sync a batch, and only that thread can make a [`Receipt`].

mod encode;
mod event;
#[cfg(any(test, feature = "unstable"))]
pub mod fuzz;
mod gap;
mod handover;
mod log;
mod logs;
mod merkle;
mod mirror;
mod note;
mod number;
mod outbox;
mod proof;
mod prune;
mod queue;
mod read;
mod record;
mod tiles;
mod writer;

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;
use std::time::Duration;

use serde::Serialize;
use tokio::sync::oneshot;

pub use event::Event;
pub use handover::{Handover, signers};
pub use log::{Checked, new_origin};
pub use logs::{Held, Logs};
pub use mirror::{Mirror, Mismatch};
pub use note::{Checkpoint, Verifier};
pub use number::{LOG, base_of, number_in, origin_beside};
pub use outbox::{Outbox, Shipment};
pub use proof::Proof;
pub use read::{Bookmark, Fault, Stored, Walk};
pub use record::{
    Approver, Charge, Claim, ClaimSort, DecisionRecord, DeliveryRecord, HandleCounts,
    OperatorRecord, Opinion, Outcome, OutcomeRecord, RestoreRecord, Reveal, Summary, SummaryRecord,
    Version, Versions,
};
pub use tiles::{export, verify_export, verify_tiles};
pub use writer::Receipt;

use crate::call::{Code, Executed, Refusal};
use crate::clock::Time;
use crate::config;
use crate::segment::Position;
use crate::source::Problem;
use crate::sync::lock;
use encode::Encoded;
use queue::{Effect, Entry, Queue};

#[derive(Debug)]
pub struct Trace {
    shared: Arc<Shared>,
    timeout: Duration,
    may_be_waived: bool,
    gap: Mutex<Option<gap::Gap>>,
    writer: Mutex<Option<JoinHandle<()>>>,
}

/// What the handle and the writer both see.
#[derive(Debug)]
struct Shared {
    verifier: Verifier,
    handovers: Vec<Handover>,
    queue: Queue,
    /// The newest checkpoint that is on disk, and where it ends.
    latest: Mutex<(Checkpoint, Position)>,
    must_roll: AtomicBool,
    /// What room there is on the disk is not for agents' calls.
    is_rationed: AtomicBool,
    /// Too much of it has been waiting to be shipped.
    is_overdue: AtomicBool,
    counters: Counters,
}

#[derive(Debug, Default)]
pub struct Counters {
    pub records: AtomicU64,
    pub commits: AtomicU64,
    pub commit_micros: AtomicU64,
    pub failures: AtomicU64,
    pub refused: AtomicU64,
    /// Calls that went on without a record.
    pub unrecorded: AtomicU64,
    /// Records that no call waited for, and that did not fit the queue.
    pub dropped: AtomicU64,
}

#[derive(Serialize)]
struct Timed {
    time: Time,
    #[serde(flatten)]
    event: Event,
}

impl Trace {
    /// Recovers a trace and starts its writer.
    pub fn open(checked: Checked, settings: config::Trace) -> Result<Self, Problem> {
        let handover = checked.handover.clone();
        let (log, torn) = log::Log::resume(checked, settings.segment_size as u64)?;
        let shared = Arc::new(Shared {
            verifier: log.verifier().clone(),
            queue: Queue::default(),
            handovers: log.handovers().to_vec(),
            latest: Mutex::new((log.checkpoint().clone(), log.end())),
            must_roll: false.into(),
            is_rationed: false.into(),
            is_overdue: false.into(),
            counters: Counters::default(),
        });
        shared.counters.records.store(log.checkpoint().size, Ordering::Relaxed);
        let trace = Self {
            shared: shared.clone(),
            timeout: settings.timeout,
            may_be_waived: settings.may_be_waived,
            gap: None.into(),
            writer: None.into(),
        };
        if let Some(Handover { from, to, checkpoint, .. }) = handover {
            trace.event(Event::HandedOver { from, to, checkpoint });
        }
        if torn > 0 {
            trace.torn_tail_cut("trace", torn);
        }
        for call in log.open_calls() {
            trace.outcome(&OutcomeRecord::new(call, Outcome::Unknown, Executed::Unknown));
        }
        let thread = std::thread::Builder::new().name("trace".into());
        let writer = (thread.spawn(move || writer::run(log, &shared)))
            .map_err(|error| Problem::error(format!("cannot start the trace writer: {error}")))?;
        Ok(Self { writer: Some(writer).into(), ..trace })
    }

    /// Returns once the record is on disk under a signed checkpoint.
    pub async fn commit(&self, record: &DecisionRecord) -> Result<Receipt, Refusal> {
        if self.shared.is_overdue.load(Ordering::Relaxed) {
            self.shared.counters.refused.fetch_add(1, Ordering::Relaxed);
            let reason =
                "the trace has not been shipped for longer than `max_lag`, so nothing was done";
            return Err(Refusal::new(Code::TraceUnavailable, reason));
        }
        self.commit_decision(record).await
    }

    async fn commit_decision(&self, record: &DecisionRecord) -> Result<Receipt, Refusal> {
        let effect = if record.admitted { Effect::Opens } else { Effect::None };
        self.commit_as("decision", record, effect).await
    }

    pub async fn commit_operation(&self, record: &OperatorRecord) -> Result<Receipt, Refusal> {
        self.commit_as("operator", record, Effect::None).await
    }

    pub async fn commit_delivery(&self, record: &DeliveryRecord) -> Result<Receipt, Refusal> {
        self.commit_as("delivery", record, Effect::None).await
    }

    pub async fn commit_restore(&self, record: &RestoreRecord) -> Result<Receipt, Refusal> {
        self.commit_as("restore", record, Effect::None).await
    }

    pub async fn commit_event(&self, event: Event) -> Result<Receipt, Refusal> {
        self.commit_as("event", &Timed { time: Time::now(), event }, Effect::None).await
    }

    async fn commit_as(
        &self,
        kind: &'static str,
        record: &impl Serialize,
        effect: Effect,
    ) -> Result<Receipt, Refusal> {
        let refused = &self.shared.counters.refused;
        self.write(kind, record, effect)
            .await
            .inspect_err(|_| _ = refused.fetch_add(1, Ordering::Relaxed))
    }

    async fn write(
        &self,
        kind: &'static str,
        record: &impl Serialize,
        effect: Effect,
    ) -> Result<Receipt, Refusal> {
        let unavailable = || {
            Refusal::new(Code::TraceUnavailable, "the trace cannot be written, so nothing was done")
        };
        let (waiter, mut receipt) = oneshot::channel();
        let record = Encoded::new(kind, record).map_err(|_| unavailable())?;
        let queue = &self.shared.queue;
        if queue.is_stuck(self.timeout) || (kind == "decision" && self.is_rationed()) {
            return Err(unavailable());
        } else if kind == "decision" && self.is_full() {
            let reason =
                "the trace is full, so nothing was done; the gateway needs a new data folder";
            return Err(Refusal::new(Code::TraceUnavailable, reason));
        }
        if queue.push(Entry { record, effect, waiter: Some(waiter) }).ok_or_else(unavailable)? {
            // Let the calls that are ready, and then those that were about to be, queue their
            // records first and share the sync. On an idle gateway this takes microseconds.
            for _ in 0..3 {
                tokio::task::yield_now().await;
            }
            queue.hurry();
        }
        match tokio::time::timeout(self.timeout, &mut receipt).await {
            Ok(answer) => answer.map_err(|_| unavailable()),
            Err(_) => {
                // Once this is closed, the writer knows that the call was not sent.
                receipt.close();
                receipt.try_recv().map_err(|_| unavailable())
            }
        }
    }

    /// Records a decision that nothing waits for.
    pub fn append(&self, record: &DecisionRecord) {
        if record.call != Some(Receipt::WAIVED) {
            self.shared.enqueue("decision", record, Effect::None);
        }
    }

    pub fn outcome(&self, record: &OutcomeRecord) {
        if record.call != Receipt::WAIVED {
            self.shared.enqueue("outcome", record, Effect::Closes(record.call));
        }
    }

    pub fn summary(&self, record: &SummaryRecord) {
        self.shared.enqueue("summary", record, Effect::None);
    }

    pub fn event(&self, event: Event) {
        self.shared.enqueue("event", &Timed { time: Time::now(), event }, Effect::None);
    }

    pub fn torn_tail_cut(&self, log: &'static str, bytes: usize) {
        tracing::warn!(log, bytes, "cut an unfinished write that was never acknowledged");
        self.event(Event::TornTailCut { log, bytes });
    }

    pub fn verifier(&self) -> &Verifier {
        &self.shared.verifier
    }

    /// The number that its first record has in the fleet.
    pub fn base(&self) -> u64 {
        base_of(&self.shared.verifier.origin)
    }

    /// `ORIGIN:SEQ`.
    pub fn id(&self, seq: u64) -> String {
        self.shared.id(seq)
    }

    /// The same for a record of any log of the fleet.
    pub fn id_of(&self, number: u64) -> String {
        let (origin, seq) = (&self.shared.verifier.origin, number % LOG);
        match number - seq == self.base() {
            true => self.id(seq),
            false => format!("{}:{seq}", origin_beside(origin, number / LOG)),
        }
    }

    /// The newest checkpoint that is on disk, as a signed note.
    pub fn checkpoint(&self) -> String {
        self.shared.verifier.note(&lock(&self.shared.latest).0)
    }

    /// How many records that checkpoint covers.
    pub fn size(&self) -> u64 {
        lock(&self.shared.latest).0.size
    }

    /// Where that checkpoint ends.
    pub fn end(&self) -> Position {
        lock(&self.shared.latest).1
    }

    /// Has the next record start a segment.
    pub fn roll(&self) {
        self.shared.must_roll.store(true, Ordering::Relaxed);
    }

    /// While it is rationed, calls are refused as if the disk were full.
    pub fn ration(&self, is_rationed: bool) {
        self.shared.is_rationed.store(is_rationed, Ordering::Relaxed);
    }

    pub fn is_rationed(&self) -> bool {
        self.shared.is_rationed.load(Ordering::Relaxed)
    }

    /// Gives whether it was so already.
    pub fn set_overdue(&self, is_overdue: bool) -> bool {
        self.shared.is_overdue.swap(is_overdue, Ordering::Relaxed)
    }

    /// Whether it refuses enforced calls, although it could be written.
    pub fn holds_back(&self) -> bool {
        self.shared.is_overdue.load(Ordering::Relaxed) || self.is_full()
    }

    /// The rest of its numbers are for outcomes and operators.
    fn is_full(&self) -> bool {
        self.shared.counters.records.load(Ordering::Relaxed) > LOG - LOG / 1000
    }

    pub fn counters(&self) -> &Counters {
        &self.shared.counters
    }

    /// Of the records that wait for the disk.
    pub fn queued_bytes(&self) -> usize {
        self.shared.queue.bytes()
    }

    pub fn is_writable(&self) -> bool {
        self.shared.queue.is_healthy()
            && !self.shared.queue.is_stuck(self.timeout)
            && !self.is_rationed()
    }

    /// Writes what is waiting and stops the writer. On a disk that hangs it gives up.
    pub fn close(&self) {
        self.record_gap(true);
        self.shared.queue.close();
        if self.shared.queue.wait_until_stopped(self.timeout)
            && let Some(writer) = lock(&self.writer).take()
        {
            let _ = writer.join();
        }
    }
}

impl Shared {
    fn id(&self, seq: u64) -> String {
        [handover::origin_of(seq, &self.handovers, &self.verifier.origin), ":", &seq.to_string()]
            .concat()
    }

    fn enqueue(&self, kind: &'static str, record: &impl Serialize, effect: Effect) {
        let entry = Encoded::new(kind, record).map(|record| Entry { record, effect, waiter: None });
        if !entry.is_ok_and(|entry| self.queue.push(entry).is_some()) {
            self.counters.dropped.fetch_add(1, Ordering::Relaxed);
        }
    }
}
