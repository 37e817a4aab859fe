//! Keeps an upstream that hangs from taking all the places of calls.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use rustc_hash::FxHashMap;

use crate::call::{Code, Mode, Name, Refusal, Subject};
use crate::config::Config;

/// An upstream may have as many calls waiting as there are places free. So one gets half of them,
/// two a third each, and some are always left.
#[derive(Debug)]
pub struct Shares {
    waiting: FxHashMap<Name, AtomicUsize>,
    free: AtomicUsize,
}

pub(super) struct Place<'a>(&'a AtomicUsize, &'a AtomicUsize);

impl Shares {
    pub fn new(config: &Config) -> Self {
        let waiting = config.upstreams.keys().map(|name| (name.clone(), 0.into())).collect();
        Self { waiting, free: config.http.max_connections.into() }
    }

    /// The native memory needs none, and shadow mode may refuse nothing.
    pub(super) fn take(&self, subject: &Subject) -> Result<Option<Place<'_>>, Refusal> {
        let upstream = subject
            .resource
            .upstream()
            .filter(|_| subject.mode == Mode::Enforce)
            .and_then(|name| self.waiting.get_key_value(name));
        let Some((name, waiting)) = upstream else { return Ok(None) };
        let count = waiting.load(Relaxed);
        if self
            .free
            .fetch_update(Relaxed, Relaxed, |free| (count < free).then(|| free - 1))
            .is_err()
        {
            let reason = format!(
                "{count} calls are waiting for the upstream `{name}`, which is its share of `http.max_connections`; try again"
            );
            return Err(Refusal::new(Code::Overloaded, reason));
        }
        waiting.fetch_add(1, Relaxed);
        Ok(Some(Place(waiting, &self.free)))
    }
}

impl Drop for Place<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Relaxed);
        self.1.fetch_add(1, Relaxed);
    }
}
