//! Shipping the trace to object storage, below its origin. No call waits for this.

use std::sync::Mutex;
use std::time::Duration;

use futures_util::{StreamExt, TryStreamExt};

use crate::clock::Time;
use crate::config;
use crate::segment::Folder;
use crate::services::{Objects, Put};
use crate::source::Problem;
use crate::sync::{blocking, lock};
use crate::trace::{Outbox, Shipment, Stored, Trace, Verifier};

const AT_ONCE: usize = 8;

pub struct Shipper {
    pub objects: Objects,
    folder: Folder,
    verifier: Verifier,
    max_lag: Duration,
    work: tokio::sync::Mutex<Work>,
    /// How many records have arrived, and since when some other has been waiting.
    progress: Mutex<(u64, Option<Time>)>,
}

#[derive(Default)]
struct Work {
    outbox: Option<Outbox>,
    /// It is sent again, unchanged, until it has arrived.
    pending: Option<Shipment>,
    /// What is shipped is not this disk's log, and never will be.
    is_foreign: bool,
    /// Why the last try failed.
    failure: Option<String>,
}

impl Shipper {
    pub fn new(
        settings: &config::ObjectStore,
        folder: Folder,
        trace: &Trace,
    ) -> Result<Option<Self>, Problem> {
        let Some(place) = &settings.trace else { return Ok(None) };
        let (objects, verifier) = (Objects::new(place, settings)?, trace.verifier().clone());
        let progress = Outbox::progress(&folder, &verifier).into();
        Ok(Some(Self {
            objects,
            folder,
            verifier,
            max_lag: settings.max_lag,
            work: Default::default(),
            progress,
        }))
    }

    pub fn shipped(&self) -> u64 {
        lock(&self.progress).0
    }

    /// No record from this one on may be pruned.
    pub fn needs_from(&self) -> u64 {
        Outbox::needs_from(self.shipped())
    }

    /// How long the oldest record that is not shipped has been waiting.
    pub fn lag(&self, trace: &Trace) -> Duration {
        let ((shipped, since), now) = (&mut *lock(&self.progress), Time::now());
        if *shipped < trace.size() { now.since(*since.get_or_insert(now)) } else { Duration::ZERO }
    }

    /// Has calls refused for as long as the lag is too great.
    pub fn watch(&self, trace: &Trace) {
        let is_overdue = self.lag(trace) > self.max_lag;
        match (trace.set_overdue(is_overdue), is_overdue) {
            (false, true) => {
                tracing::error!(
                    "the trace has not been shipped for `max_lag`; enforced calls get 503"
                )
            }
            (true, false) => tracing::info!("shipping has caught up"),
            _ => {}
        }
    }

    /// Ships all that the trace now has, and gives whether it could.
    pub async fn ship(&self, trace: &Trace) -> bool {
        let (mut work, began) = (self.work.lock().await, Time::now());
        let (size, was_failing) = (trace.size(), work.failure.is_some());
        work.failure = self.ship_to(size, &mut work).await.err();
        match &work.failure {
            Some(cause) if !was_failing => {
                tracing::error!(cause, "cannot ship the trace; will try again")
            }
            Some(_) => {}
            None => lock(&self.progress).1 = (size < trace.size()).then_some(began),
        }
        self.watch(trace);
        work.failure.is_none()
    }

    async fn ship_to(
        &self,
        size: u64,
        Work { outbox, pending, is_foreign, .. }: &mut Work,
    ) -> Result<(), String> {
        let name = |file: &str| format!("{}/{file}", self.verifier.origin);
        if outbox.is_none() {
            // A disk that was put back to an earlier day must not write over what it shipped since.
            let there = self.objects.get(&name("checkpoint")).await?;
            let is_empty = there.is_none();
            let there = there.and_then(|note| self.verifier.open(str::from_utf8(&note).ok()?).ok());
            let is_own = |there| {
                Stored::open(self.folder.clone()).is_ok_and(|it| it.extends(&there) != Some(false))
            };
            let lacks_some = is_empty || there.as_ref().is_some_and(|it| it.size < self.shipped());
            *is_foreign |= blocking(|| there.is_some_and(|it| !is_own(it))).await;
            if *is_foreign {
                return Err("other records of this log are shipped already; give the gateway a new data folder".into());
            }
            let opened = blocking(|| {
                // It may be another place than the last time.
                if lacks_some {
                    lock(&self.progress).0 = 0;
                }
                Outbox::open(self.folder.clone(), self.verifier.clone(), lacks_some)
            });
            *outbox = Some(opened.await.map_err(|it| it.to_string())?);
        }
        while let Some(open) = outbox {
            if pending.is_none() {
                match blocking(|| open.pack(size)).await {
                    Ok(next) => *pending = next,
                    Err(fault) => {
                        *outbox = None;
                        return Err(fault.to_string());
                    }
                }
            }
            let Some(Shipment { files, checkpoint, size }) = pending.clone() else { break };
            let files =
                Vec::from_iter(files.into_iter().map(|(file, content)| (name(&file), content)));
            let each = futures_util::stream::iter(files).map(|(name, content)| async move {
                self.objects.put(&name, content, Put::Once).await
            });
            each.buffer_unordered(AT_ONCE).try_collect::<()>().await?;
            if let Some(note) = checkpoint {
                self.objects.put(&name("checkpoint"), note.into(), Put::Over).await?;
                blocking(|| {
                    open.confirm();
                    lock(&self.progress).0 = size;
                    *pending = None;
                })
                .await;
            }
            *pending = None;
        }
        Ok(())
    }
}
