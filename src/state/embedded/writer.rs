//! The thread that orders commits, checks their conditions, and syncs them in batches.

use std::collections::{BTreeMap, HashMap};
use std::io;
use std::path::PathBuf;
use std::sync::{Arc, PoisonError, mpsc};

use bytes::Bytes;
use tokio::sync::oneshot;

use super::View;
use super::index::{Index, Pointer, is_live};
use super::journal::{Found, Journal, Label};
use crate::clock::Time;
use crate::config;
use crate::segment::{Appender, Reader};
use crate::state::{Change, Condition, Entry, Error, Operation};

/// A batch takes no further commit once its values are this large.
const BATCH_BYTES: usize = 4 << 20;

/// How many keys a rebuild holds in memory at once.
const SORTED: usize = 100_000;

pub(super) type Answer<T> = oneshot::Sender<Result<T, Error>>;

pub(super) enum Job {
    Commit(Commit, Answer<()>),
    /// It runs by itself, once all that came before it is written.
    Chore(Box<dyn FnOnce(&mut Writer) + Send>),
    Close(mpsc::Sender<()>),
}

#[derive(Debug)]
pub(super) struct Commit {
    pub changes: Vec<Change>,
    pub seq: u64,
    pub record: String,
    pub now: Time,
}

pub(super) struct Writer {
    pub view: Arc<View>,
    index_path: PathBuf,
    pub appender: Appender,
    segment_size: u64,
    /// The next write starts a segment, whatever the size of this one.
    pub must_roll: bool,
    /// How far compaction has come in the oldest segment.
    pub compacted: Option<Reader>,
    cited: Option<u64>,
    /// A write failed, and some of it may be on disk.
    soiled: bool,
    failing: bool,
}

/// The commits that will share a sync.
#[derive(Default)]
pub(super) struct Pending {
    pub changes: Vec<(Label, Bytes)>,
    /// The newest of `changes` for each key.
    newest: HashMap<String, usize>,
    bytes: usize,
    cited: Option<u64>,
    answers: Vec<Answer<()>>,
}

impl Writer {
    pub fn open(
        view: Arc<View>,
        index_path: PathBuf,
        newest: &Found,
        settings: config::Trace,
    ) -> io::Result<Self> {
        let (journal, end) = (&view.journal, newest.end);
        let index = Index::resume(&index_path, end)
            .map_or_else(|| rebuild(journal, &index_path, end.segment), Ok)?;
        *view.index.write().unwrap_or_else(PoisonError::into_inner) = Some(index);
        let appender = Appender::resume(journal.folder.clone(), end)?;
        let (segment_size, cited) = (settings.segment_size as u64, newest.cited);
        journal.remove_before(journal.folder.first()?)?;
        let (must_roll, compacted) = (newest.has_old_key, None);
        Ok(Self {
            view,
            index_path,
            appender,
            segment_size,
            must_roll,
            compacted,
            cited,
            soiled: false,
            failing: false,
        })
    }

    pub fn run(mut self, queue: &mpsc::Receiver<Job>) {
        while let Ok(first) = queue.recv() {
            let mut pending = Pending::default();
            let ready = self.prepare().map_err(|error| self.report(&error, Error::Unavailable));
            for job in std::iter::once(first).chain(queue.try_iter()) {
                match job {
                    Job::Commit(commit, answer) => {
                        match ready.clone().and_then(|()| self.stage(commit, &mut pending)) {
                            Ok(()) => pending.answers.push(answer),
                            Err(error) => drop(answer.send(Err(error))),
                        }
                    }
                    Job::Chore(chore) => {
                        self.finish(std::mem::take(&mut pending));
                        chore(&mut self);
                        break;
                    }
                    Job::Close(done) => {
                        self.finish(pending);
                        if let Err(error) = self.close() {
                            tracing::warn!(%error, "cannot close the store; the next start will rebuild its index");
                        }
                        return done.send(()).unwrap_or(());
                    }
                }
                if pending.bytes > BATCH_BYTES {
                    break;
                }
            }
            self.finish(pending);
        }
    }

    /// Gets over earlier failures, and moves to a new segment when one is due.
    pub fn prepare(&mut self) -> io::Result<()> {
        self.repair()?;
        let end = self.appender.end();
        if end.offset >= self.segment_size || self.must_roll {
            self.appender.roll(
                end.segment + 1,
                &self.view.journal.header(end.segment + 1, end.offset, self.cited)?,
            )?;
            self.must_roll = false;
        }
        Ok(())
    }

    pub fn repair(&mut self) -> io::Result<()> {
        if self.soiled {
            self.appender.trim()?;
            self.soiled = false;
        }
        if self.view.with_index(|_| Ok(())).is_err() {
            let index = rebuild(&self.view.journal, &self.index_path, self.appender.end().segment)?;
            *self.view.index.write().unwrap_or_else(PoisonError::into_inner) = Some(index);
        }
        Ok(())
    }

    /// Adds a commit's changes to the batch, if all of them can be made.
    fn stage(&self, commit: Commit, pending: &mut Pending) -> Result<(), Error> {
        let mut staged: Vec<(Label, Bytes)> = Vec::new();
        for Change { key, condition, operation } in commit.changes {
            let current = |with_value| {
                let earlier = staged.iter().rfind(|(label, _)| label.key == key);
                let earlier = earlier.or_else(|| pending.changes.get(*pending.newest.get(&key)?));
                self.current(&key, earlier, with_value, commit.now).or(Err(Error::Unavailable))
            };
            if let Condition::Is(expected) = condition
                && current(false)?.map(|entry| entry.revision) != expected
            {
                return Err(Error::Conflict);
            }
            let (value, expires) = match operation {
                Operation::Put { value, expires } => (Some(value), expires),
                Operation::Delete => (None, None),
                Operation::Add { amount, limit, expires } => {
                    let (count, expires) = match current(true)? {
                        Some(entry) => (
                            serde_json::from_slice(&entry.value).or(Err(Error::Conflict))?,
                            entry.expires,
                        ),
                        None => (0_u64, expires),
                    };
                    let sum =
                        count.checked_add_signed(amount).filter(|sum| amount < 0 || *sum <= limit);
                    (Some(sum.ok_or(Error::Limit)?.to_string().into()), expires)
                }
            };
            let revision = value.is_some().then(rand::random);
            staged.push((
                Label { key, revision, expires, record: commit.record.clone() },
                value.unwrap_or_default(),
            ));
        }
        for (label, value) in staged {
            pending.bytes += value.len();
            pending.newest.insert(label.key.clone(), pending.changes.len());
            pending.changes.push((label, value));
        }
        pending.cited = pending.cited.max(Some(commit.seq));
        Ok(())
    }

    /// An entry as it will stand once the batch so far is written.
    fn current(
        &self,
        key: &str,
        staged: Option<&(Label, Bytes)>,
        with_value: bool,
        now: Time,
    ) -> io::Result<Option<Entry>> {
        if let Some((Label { revision, expires, .. }, value)) = staged {
            let entry = |revision| Entry { value: value.clone(), revision, expires: *expires };
            return Ok(revision.filter(|_| is_live(*expires, now)).map(entry));
        }
        let entry = |pointer: Pointer| match with_value {
            true => self.view.entry(key, pointer),
            false => Ok(Entry {
                value: Bytes::new(),
                revision: pointer.revision,
                expires: pointer.expires,
            }),
        };
        self.view.with_index(|index| index.get(key, now))?.map(entry).transpose()
    }

    fn finish(&mut self, pending: Pending) {
        let result = if pending.changes.is_empty() { Ok(()) } else { self.write(&pending) };
        for answer in pending.answers {
            let _ = answer.send(result.clone());
        }
    }

    pub fn write(&mut self, pending: &Pending) -> Result<(), Error> {
        let (mut batch, end, cited) =
            (Vec::new(), self.appender.end(), self.cited.max(pending.cited));
        let push =
            |(label, value): &(Label, Bytes)| self.view.journal.push(&mut batch, end, label, value);
        let pointers: io::Result<Vec<_>> = pending.changes.iter().map(push).collect();
        Journal::push_commit(&mut batch, cited);
        let pointers =
            pointers.and_then(|pointers| self.appender.reserve(batch.len()).map(|()| pointers));
        let pointers = pointers.map_err(|error| self.report(&error, Error::Unavailable))?;
        if let Err(error) = self.appender.append(&batch) {
            self.soiled = self.appender.trim().is_err();
            return Err(
                self.report(&error, if self.soiled { Error::Unsure } else { Error::Unavailable })
            );
        }
        (self.cited, self.failing) = (cited, false);

        // The changes are durable now, whatever becomes of the index.
        let mut index = self.view.index.write().unwrap_or_else(PoisonError::into_inner);
        let mut changes = pending.changes.iter().zip(pointers);
        let apply = |index: &Index| {
            changes.try_for_each(|((label, _), pointer)| index.set(&label.key, pointer))
        };
        if let Some(Err(error)) = index.as_ref().map(apply) {
            tracing::warn!(%error, "the index failed and will be rebuilt");
            index.take();
        }
        Ok(())
    }

    fn close(mut self) -> io::Result<()> {
        self.appender.close()?;
        let index = self.view.index.write().unwrap_or_else(PoisonError::into_inner).take();
        index.map_or(Ok(()), |index| index.close(self.appender.end()))
    }

    /// Logs the first of a run of failures.
    fn report(&mut self, error: &io::Error, result: Error) -> Error {
        if !std::mem::replace(&mut self.failing, true) {
            tracing::error!(%error, "cannot write the journal; memory writes get 503");
        }
        result
    }
}

fn rebuild(journal: &Journal, path: &std::path::Path, newest: u64) -> io::Result<Index> {
    let index = Index::empty(path)?;
    // In the order of their keys, each page of the index is read and written once.
    let mut latest = BTreeMap::new();
    let apply =
        |some: BTreeMap<String, _>| some.into_iter().try_for_each(|(key, at)| index.set(&key, at));
    journal.replay(newest, |at, length, label, _| {
        let pointer = label.pointer(at, length);
        latest.insert(label.key, pointer);
        if latest.len() < SORTED { Ok(()) } else { apply(std::mem::take(&mut latest)) }
    })?;
    apply(latest)?;
    Ok(index)
}
