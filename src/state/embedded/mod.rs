//! The built-in store. An encrypted journal is the truth, and an index says where in it each
//! entry is.

mod compact;
#[cfg(any(test, feature = "unstable"))]
pub mod fuzz;
mod index;
mod journal;
mod writer;

use std::io;
use std::sync::{Arc, PoisonError, RwLock, mpsc};
use std::time::Duration;

use async_trait::async_trait;
use tokio::sync::{Semaphore, oneshot};

use super::{Change, Entry, Error, Purged, Store};
use crate::clock::Time;
use crate::config;
use crate::keys::DataFolder;
use crate::segment::Position;
use crate::source::Problem;
use crate::trace::Receipt;
use index::{Index, Pointer};
use journal::Journal;
use writer::{Commit, Job, Writer};

const QUEUE: usize = 4096;
/// Each read takes a thread, and each thread its own memory.
const READERS: usize = 8;

#[derive(Debug)]
pub struct Embedded {
    view: Arc<View>,
    jobs: mpsc::SyncSender<Job>,
    readers: Arc<Semaphore>,
    timeout: Duration,
}

/// What readers and the writer share.
#[derive(Debug)]
struct View {
    journal: Journal,
    /// `None` after it has failed, until the writer has rebuilt it.
    index: RwLock<Option<Index>>,
    /// Held from finding an entry until it has been read, so that its segment stays.
    reading: RwLock<()>,
}

impl Embedded {
    /// Also gives the length of the torn tail that was cut.
    ///
    /// Each log vouches for the other: the journal must hold the trace's `last_write`, and may cite
    /// only records below the trace's `size`.
    pub fn open(
        data: &DataFolder,
        settings: config::Trace,
        last_write: Option<u64>,
        size: u64,
    ) -> Result<(Self, usize), Problem> {
        let failed = |error: io::Error| {
            Problem::error(format!("cannot open the journal: {error}"))
                .help("nothing was changed; if the data folder is damaged, restore it")
        };
        let journal = Journal::new(data.layout.journal(), data.keys.clone());
        let view = Arc::new(View { journal, index: RwLock::new(None), reading: RwLock::default() });
        let found = view.journal.check(data.is_new).map_err(failed)?;
        let lost = match last_write {
            Some(seq) if found.cited < last_write => {
                Some(format!("it lacks the write of record {seq}, which was acknowledged"))
            }
            _ => (found.cited >= Some(size))
                .then(|| format!("it cites records from {size} on, which the trace lacks")),
        };
        lost.map_or(Ok(()), |cause| Err(failed(io::Error::other(cause))))?;
        let writer =
            Writer::open(view.clone(), data.layout.index(), &found, settings).map_err(failed)?;
        let (jobs, queue) = mpsc::sync_channel(QUEUE);
        let thread = std::thread::Builder::new().name("journal".into());
        thread.spawn(move || writer.run(&queue)).map_err(failed)?;
        Ok((
            Self { view, jobs, readers: Semaphore::new(READERS).into(), timeout: settings.timeout },
            found.torn,
        ))
    }

    /// Writes what is waiting and stops the writer. On a disk that hangs it gives up.
    pub fn close(&self) {
        let (done, closed) = mpsc::channel();
        if self.jobs.try_send(Job::Close(done)).is_ok() {
            let _ = closed.recv_timeout(self.timeout);
        }
    }

    /// Where the journal ends, and what `also` gives while nothing is written.
    pub async fn end_with<T: Send + 'static>(
        &self,
        also: impl FnOnce() -> T + Send + 'static,
    ) -> Result<(Position, T), Error> {
        self.chore(|writer| Ok((writer.appender.end(), also()))).await
    }

    /// It may take long on a large store, and no call waits for it.
    async fn chore<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut Writer) -> io::Result<T> + Send + 'static,
    ) -> Result<T, Error> {
        let (answer, answered) = oneshot::channel();
        let job = Job::Chore(Box::new(|writer| drop(answer.send(work(writer)))));
        self.jobs.try_send(job).map_err(|_| Error::Unavailable)?;
        answered.await.or(Err(Error::Unavailable))?.map_err(|error| {
            tracing::error!(%error, "cannot work on the journal");
            Error::Unavailable
        })
    }

    /// Runs a read off the async threads. If it fails, it is tried once more on a rebuilt index.
    async fn read<T: Send + 'static>(
        &self,
        read: impl Fn(&View) -> io::Result<T> + Send + Sync + 'static,
    ) -> Result<T, Error> {
        let read = Arc::new(read);
        let attempt = async || {
            let (view, read) = (self.view.clone(), read.clone());
            let task = async {
                let place = self.readers.clone().acquire_owned().await;
                let read = move || {
                    let _held =
                        (place, view.reading.read().unwrap_or_else(PoisonError::into_inner));
                    read(&view)
                };
                tokio::task::spawn_blocking(read).await
            };
            tokio::time::timeout(self.timeout, task)
                .await
                .ok()
                .and_then(Result::ok)
                .ok_or(Error::Unavailable)
        };
        if let Ok(value) = attempt().await? {
            return Ok(value);
        }
        tokio::time::timeout(self.timeout, self.chore(Writer::repair))
            .await
            .or(Err(Error::Unavailable))??;
        attempt().await?.map_err(|error| {
            tracing::error!(%error, "cannot read from the store");
            Error::Unavailable
        })
    }
}

impl View {
    /// Runs `look` while no commit can change the index. An error marks the index as failed.
    fn with_index<T>(&self, look: impl FnOnce(&Index) -> io::Result<T>) -> io::Result<T> {
        let index = self.index.read().unwrap_or_else(PoisonError::into_inner);
        let result = look(index.as_ref().ok_or_else(|| io::Error::other("the index has failed"))?);
        drop(index);
        result.inspect_err(|error| self.discard_index(error))
    }

    fn discard_index(&self, error: &io::Error) {
        tracing::warn!(%error, "the index failed and will be rebuilt");
        self.index.write().unwrap_or_else(PoisonError::into_inner).take();
    }

    fn entry(&self, key: &str, pointer: Pointer) -> io::Result<Entry> {
        let value = self.journal.value(key, pointer)?;
        Ok(Entry { value, revision: pointer.revision, expires: pointer.expires })
    }
}

#[async_trait]
impl Store for Embedded {
    async fn get_within(
        &self,
        keys: Vec<String>,
        bytes: usize,
        now: Time,
    ) -> Result<Vec<Option<Entry>>, Error> {
        self.read(move |view| {
            let mut room = Some(bytes as u64);
            let pointers: Vec<_> = view.with_index(|index| {
                let next = |key: &String| {
                    let (left, found) = (room?, index.get(key, now));
                    room = left.checked_sub(found.iter().flatten().map(|at| at.length).sum());
                    Some(found)
                };
                keys.iter().map_while(next).collect()
            })?;
            keys.iter()
                .zip(pointers)
                .map(|(key, found)| found.map(|at| view.entry(key, at)).transpose())
                .collect()
        })
        .await
    }

    async fn scan(
        &self,
        prefix: String,
        after: String,
        limit: usize,
        now: Time,
    ) -> Result<Vec<(String, Entry)>, Error> {
        self.read(move |view| {
            let pointers = view.with_index(|index| index.scan(&prefix, &after, limit, now))?;
            pointers
                .into_iter()
                .map(|(key, at)| view.entry(&key, at).map(|entry| (key, entry)))
                .collect()
        })
        .await
    }

    async fn commit(
        &self,
        changes: Vec<Change>,
        receipt: &Receipt,
        now: Time,
    ) -> Result<(), Error> {
        let (seq, record) = (receipt.seq(), receipt.record().ok_or(Error::Unavailable)?.to_owned());
        let (answer, answered) = oneshot::channel();
        let job = Job::Commit(Commit { changes, seq, record, now }, answer);
        self.jobs.try_send(job).map_err(|_| Error::Unavailable)?;
        let answered = tokio::time::timeout(self.timeout, answered).await;
        answered.ok().and_then(Result::ok).unwrap_or(Err(Error::Unsure))
    }

    async fn purge(&self, now: Time) -> Result<Purged, Error> {
        self.chore(move |writer| writer.view.with_index(|index| index.purge(now))).await
    }

    async fn compact(&self) -> Result<(), Error> {
        let end = self.chore(Writer::seal).await?;
        while self.chore(move |writer| writer.compact_some(end)).await? {}
        Ok(())
    }
}
