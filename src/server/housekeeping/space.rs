//! Room on the disk. A file holds some of it back, so that pruning, erasing and suspending still
//! work when the rest is gone. While that room is in use, agents' calls are refused.

use std::collections::VecDeque;
use std::fs::{self, File};
use std::path::PathBuf;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use crate::config;
use crate::keys::Layout;
use crate::sync::lock;
use crate::telemetry::Disk;
use crate::trace::Trace;

/// Beside a segment that compaction copies: the padding of both logs, and a batch.
const SPARE: u64 = 8 << 20;
const WINDOW: Duration = Duration::from_secs(600);

#[derive(Debug)]
pub(in crate::server) struct Space {
    folder: PathBuf,
    /// It is empty while its room is lent, so that a restart knows.
    file: PathBuf,
    size: u64,
    /// How much was free, the oldest first.
    samples: Mutex<VecDeque<(Instant, u64)>>,
}

impl Space {
    pub fn open(layout: &Layout, settings: config::Trace) -> Self {
        let (folder, file, size) =
            (layout.0.clone(), layout.reserve(), settings.segment_size as u64 + SPARE);
        let space = Self { folder, file, size, samples: Mutex::default() };
        // A start has to write too.
        if space.free() < SPARE / 4 {
            space.lend();
        }
        space
    }

    /// Holds the room back, if some is then left for calls. On a small volume none ever is.
    pub fn make_reserve(&self, trace: &Trace) {
        let _turn = lock(&self.samples);
        let has_room = self.free() > self.size + SPARE / 2;
        if has_room && self.held() != Some(self.size) {
            let fill = |file| {
                Ok(rustix::fs::fallocate(file, rustix::fs::FallocateFlags::empty(), 0, self.size)?)
            };
            if let Err(error) = File::create(&self.file).and_then(fill) {
                let _ = fs::remove_file(&self.file);
                tracing::debug!(%error, "cannot reserve space");
            }
        }
        // Where it has been given up, calls must not use up what is left of it.
        let is_rationed = !has_room && self.held() == Some(0);
        if trace.is_rationed() && !is_rationed {
            tracing::info!("the disk has room again");
        }
        trace.ration(is_rationed);
    }

    /// For an operator's action or for deleting, which may need as much room as was held back.
    pub fn borrow_if_full(&self, trace: &Trace) {
        let _turn = lock(&self.samples);
        if self.free() < self.size && self.held() > Some(0) {
            // With a little room of its own, the gateway goes on serving.
            trace.ration(self.free() < SPARE / 2);
            self.lend();
            tracing::warn!(free = self.free(), "the disk is nearly full, so the reserve is in use");
        }
    }

    pub fn measure(&self, metrics: &Disk) {
        let (mut samples, now) = (lock(&self.samples), Instant::now());
        let free = self.free();
        samples.push_back((now, free));
        samples.retain(|(at, _)| now - *at <= WINDOW);
        let (then, earlier) = samples.front().copied().unwrap_or((now, free));
        let rate = earlier.saturating_sub(free) as f64 / (now - then).as_secs_f64();
        metrics.free_bytes.set(free.try_into().unwrap_or(i64::MAX));
        metrics.full_in_seconds.set(if rate > 0.0 {
            (free as f64 / rate).round()
        } else if free == 0 {
            0.0
        } else {
            f64::INFINITY
        });
    }

    fn held(&self) -> Option<u64> {
        self.file.metadata().ok().map(|it| it.len())
    }

    fn lend(&self) {
        let _ = File::options().write(true).truncate(true).open(&self.file);
    }

    fn free(&self) -> u64 {
        rustix::fs::statvfs(&self.folder)
            .map_or(u64::MAX, |it| it.f_bavail.saturating_mul(it.f_frsize))
    }
}
