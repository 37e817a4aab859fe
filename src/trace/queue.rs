//! The bounded queue between calls and the writer.

use std::sync::{Condvar, Mutex, PoisonError};
use std::time::{Duration, Instant};

use tokio::sync::oneshot;

use super::Receipt;
use super::encode::Encoded;
use crate::sync::lock;

/// Past this, calls are refused. Outcomes get as much again, since their calls have been sent.
const MAX_BYTES: usize = 16 << 20;
/// How long a record that nothing waits for may wait for a batch to ride in.
const LINGER: Duration = Duration::from_millis(6);
/// How often a failing disk is tried again when no call prompts it.
const RETRY: Duration = Duration::from_millis(200);

#[derive(Debug)]
pub(super) struct Entry {
    pub record: Encoded,
    pub effect: Effect,
    pub waiter: Option<oneshot::Sender<Receipt>>,
}

/// What a record does to the set of calls that have no outcome yet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Effect {
    None,
    Opens,
    /// The call goes on even if this is not written in time.
    OpensAnyway,
    Closes(u64),
}

#[derive(Debug, Default)]
pub(super) struct Queue {
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Debug, Default)]
struct State {
    entries: Vec<Entry>,
    bytes: usize,
    /// A call is waiting for one of the entries.
    awaited: bool,
    urgent: bool,
    /// The writer sleeps with no timer, so an entry has to wake it.
    idle: bool,
    busy_since: Option<Instant>,
    failing: bool,
    closed: bool,
    stopped: bool,
}

impl Queue {
    /// `None` if the entry was not taken. Otherwise, whether it is the first that a call waits for.
    pub fn push(&self, entry: Entry) -> Option<bool> {
        let mut state = lock(&self.state);
        let awaited = entry.waiter.is_some();
        if state.stopped || state.bytes > if awaited { MAX_BYTES } else { 2 * MAX_BYTES } {
            return None;
        }
        let first = awaited && !state.awaited;
        state.awaited |= awaited;
        state.bytes += entry.record.len();
        state.entries.push(entry);
        if std::mem::take(&mut state.idle) {
            self.changed.notify_all();
        }
        Some(first)
    }

    /// Has the writer start at once, if a call is still waiting for it.
    pub fn hurry(&self) {
        let mut state = lock(&self.state);
        if state.awaited && !std::mem::replace(&mut state.urgent, true) {
            drop(state);
            self.changed.notify_all();
        }
    }

    pub fn close(&self) {
        lock(&self.state).closed = true;
        self.changed.notify_all();
    }

    pub fn bytes(&self) -> usize {
        lock(&self.state).bytes
    }

    pub fn is_healthy(&self) -> bool {
        let state = lock(&self.state);
        !state.failing && !state.stopped
    }

    pub fn is_stuck(&self, timeout: Duration) -> bool {
        lock(&self.state).busy_since.is_some_and(|since| since.elapsed() > timeout)
    }

    pub fn wait_until_stopped(&self, timeout: Duration) -> bool {
        let waited = self.changed.wait_timeout_while(lock(&self.state), timeout, |s| !s.stopped);
        waited.unwrap_or_else(PoisonError::into_inner).0.stopped
    }

    /// Waits until a batch is due. Gives its entries, and whether it is the last.
    pub fn take(&self) -> (Vec<Entry>, bool) {
        let mut state = lock(&self.state);
        loop {
            let pause = if state.failing { RETRY } else { LINGER };
            let waited = self.changed.wait_timeout_while(state, pause, |s| !s.urgent && !s.closed);
            state = waited.unwrap_or_else(PoisonError::into_inner).0;
            if state.closed || state.failing || !state.entries.is_empty() {
                break;
            }
            (state.idle, state.urgent) = (true, false);
            let waited = self.changed.wait_while(state, |s| s.idle && !s.urgent && !s.closed);
            state = waited.unwrap_or_else(PoisonError::into_inner);
            state.idle = false;
        }
        (state.bytes, state.awaited, state.urgent) = (0, false, false);
        state.busy_since = Some(Instant::now());
        (std::mem::take(&mut state.entries), state.closed)
    }

    /// Ends a batch. `unwritten` goes back to the front. Gives whether the last one had failed.
    pub fn finish(&self, failed: bool, unwritten: Vec<Entry>) -> bool {
        let mut state = lock(&self.state);
        state.busy_since = None;
        state.bytes += unwritten.iter().map(|entry| entry.record.len()).sum::<usize>();
        state.entries.splice(..0, unwritten);
        std::mem::replace(&mut state.failing, failed)
    }

    pub fn stop(&self) {
        let mut state = lock(&self.state);
        state.stopped = true;
        state.entries.clear();
        self.changed.notify_all();
    }
}
