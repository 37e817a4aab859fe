//! Locks, and work that blocks.

use std::collections::{BTreeSet, HashMap};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use tokio::sync::OwnedMutexGuard;

/// Only for data that a panic under the lock cannot leave half-changed.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Runs `work` while other tasks move to another thread.
pub async fn blocking<T>(work: impl FnOnce() -> T) -> T {
    let done = tokio::task::block_in_place(work);
    // The runtime may have stopped meanwhile. This drops the task, where a timer would panic.
    tokio::task::yield_now().await;
    done
}

type Queues = Arc<Mutex<HashMap<String, Weak<tokio::sync::Mutex<()>>>>>;

/// A lock for each name that is in use.
#[derive(Debug, Default)]
pub struct Turns(Queues);

#[derive(Debug)]
pub struct Turn {
    queues: Queues,
    name: String,
    queue: Arc<tokio::sync::Mutex<()>>,
    held: Option<OwnedMutexGuard<()>>,
}

impl Turns {
    /// They are taken in order, so that two takers never wait for each other.
    pub async fn take(&self, names: BTreeSet<&str>) -> Vec<Turn> {
        let mut turns = Vec::new();
        for name in names {
            let queue = {
                let mut queues = lock(&self.0);
                let known = queues.entry(name.to_owned()).or_default();
                let queue = known.upgrade().unwrap_or_default();
                *known = Arc::downgrade(&queue);
                queue
            };
            let mut turn = Turn { queues: self.0.clone(), name: name.into(), queue, held: None };
            turn.held = Some(turn.queue.clone().lock_owned().await);
            turns.push(turn);
        }
        turns
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        let mut queues = lock(&self.queues);
        self.held = None;
        if Arc::into_inner(std::mem::take(&mut self.queue)).is_some() {
            queues.remove(&self.name);
        }
    }
}
