//! The trace as the writer holds it: the tree, the newest segment and the batch in hand.

use std::collections::BTreeSet;
use std::io::{self, Write};
use std::sync::Arc;

use super::handover::Handover;
use super::merkle::Frontier;
use super::note::{Checkpoint, Verifier};
use super::queue::{Effect, Entry};
use super::read::{Fault, Header, Stored, Walk};
use super::record::Summary;
use crate::call::Executed;
use crate::clock::Time;
use crate::keys::{self, DataFolder, Keys};
use crate::segment::{self, Appender, Folder, Position};
use crate::source::Problem;

/// Room for a commit line.
const COMMIT: usize = 256;

#[derive(Debug)]
pub(super) struct Log {
    keys: Arc<Keys>,
    verifier: Verifier,
    handovers: Vec<Handover>,
    appender: Appender,
    segment_size: u64,
    /// The next batch starts a segment, whatever the size of this one.
    pub must_roll: bool,
    tree: Frontier,
    checkpoint: Checkpoint,
    /// The calls that were let through and have no outcome yet.
    open: BTreeSet<u64>,
    /// A batch that is signed and not known to be on disk.
    sealed: Vec<u8>,
}

/// A trace whose newest segment has been checked, and not yet changed.
#[derive(Debug)]
pub struct Checked {
    folder: Folder,
    keys: Arc<Keys>,
    verifier: Verifier,
    handovers: Vec<Handover>,
    /// The one that is due, since the key was rotated or the folder restored.
    pub(super) handover: Option<Handover>,
    walk: Walk,
    open: BTreeSet<u64>,
    /// The newest decision in that segment whose write to the store was acknowledged.
    pub last_write: Option<u64>,
    /// Of the newest record.
    pub last_time: Option<Time>,
}

impl Checked {
    /// Starts the trace first, in a new data folder.
    pub fn read(data: &DataFolder) -> Result<Self, Problem> {
        let (folder, keys) = (data.layout.trace(), data.keys.clone());
        let failed = |error| failure(&folder, &error);
        let damaged = |fault: Fault| {
            Problem::error(format!("the trace is damaged: {fault}")).help(
                "nothing was changed; restore the data folder, or move it aside to start a new log",
            )
        };
        if data.is_new && folder.segments().map_err(failed)?.is_empty() {
            let origin = data.origin.clone().map_or_else(new_origin, Ok).map_err(failed)?;
            let (tree, open) = (Frontier::default(), BTreeSet::new());
            let checkpoint = Checkpoint::sign(&origin, &tree, keys.signing());
            let first = Header::batch((&origin, &[]), &tree, &open, &checkpoint);
            Appender::create(folder.clone(), 0, &first).map_err(failed)?;
        }
        let stored = Stored::open(folder.clone()).map_err(damaged)?;
        let (verifier, key) = stored.signer(&keys);
        let mut walk = stored.walk_newest().map_err(damaged)?;
        let (mut open, mut writes, mut last_write) = (walk.open_at_start(), BTreeSet::new(), None);
        let mut last_time = None;
        while walk.advance().map_err(damaged)? {
            for summary in
                walk.records().filter_map(|r| serde_json::from_slice::<Summary>(r.bytes).ok())
            {
                last_time = summary.time.or(last_time);
                match summary {
                    Summary { admitted: true, seq, versions_written, volatile, .. } => {
                        open.insert(seq);
                        writes.extend(versions_written.filter(|_| !volatile).map(|_| seq));
                    }
                    Summary { call: Some(call), executed: Some(executed), .. } => {
                        open.remove(&call);
                        let applied = writes.remove(&call) && executed == Executed::Yes;
                        last_write = last_write.max(applied.then_some(call));
                    }
                    _ => {}
                }
            }
        }
        walk.check_signature(&verifier).map_err(damaged)?;
        let origin =
            if data.is_restored { new_origin().map_err(failed)? } else { verifier.origin.clone() };
        let next = Verifier::of(&origin, keys.signing());
        let handover = (next != verifier)
            .then(|| Handover::sign(verifier, next.clone(), walk.checkpoint(), key));
        let handovers = stored.handovers().iter().cloned().chain(handover.clone()).collect();
        Ok(Self {
            folder,
            keys,
            verifier: next,
            handovers,
            handover,
            walk,
            open,
            last_write,
            last_time,
        })
    }

    pub fn size(&self) -> u64 {
        self.walk.tree().size()
    }
}

/// Each log has its own, so a node that has lost or restored its disk never contradicts itself.
pub fn new_origin() -> io::Result<String> {
    Ok(format!("aegis/{}", hex::encode(keys::random::<8>()?)))
}

fn failure(folder: &Folder, error: &io::Error) -> Problem {
    Problem::error(format!("cannot open the trace in {}: {error}", folder.path.display()))
}

impl Log {
    /// Continues the newest segment. Also gives the length of the torn tail that it cut.
    pub fn resume(checked: Checked, segment_size: u64) -> Result<(Self, usize), Problem> {
        let Checked { folder, keys, verifier, handovers, handover, walk, open, .. } = checked;
        let failed = |error| failure(&folder, &error);
        let appender = Appender::resume(folder.clone(), walk.end()).map_err(failed)?;
        let (tree, checkpoint, sealed) =
            (walk.tree().clone(), walk.checkpoint().clone(), Vec::new());
        let mut log = Self {
            keys,
            verifier,
            handovers,
            appender,
            segment_size,
            must_roll: false,
            tree,
            checkpoint,
            open,
            sealed,
        };
        if handover.is_some() {
            log.checkpoint = Checkpoint::sign(&log.verifier.origin, &log.tree, log.keys.signing());
            log.roll().map_err(failed)?;
        }
        Ok((log, walk.torn()))
    }

    pub fn verifier(&self) -> &Verifier {
        &self.verifier
    }

    pub fn handovers(&self) -> &[Handover] {
        &self.handovers
    }

    pub fn end(&self) -> Position {
        self.appender.end()
    }

    pub fn checkpoint(&self) -> &Checkpoint {
        &self.checkpoint
    }

    pub fn open_calls(&self) -> impl Iterator<Item = u64> {
        self.open.iter().copied()
    }

    /// Makes room for a batch before it is signed, so that a full disk signs nothing.
    pub fn reserve(&mut self, bytes: usize) -> io::Result<()> {
        let end = self.appender.end();
        if (end.offset >= self.segment_size || self.must_roll) && self.tree.size() > end.segment {
            self.roll()?;
        }
        self.must_roll = false;
        self.appender.reserve(bytes + COMMIT)
    }

    fn roll(&mut self) -> io::Result<()> {
        let first = Header::batch(
            (&self.verifier.origin, &self.handovers),
            &self.tree,
            &self.open,
            &self.checkpoint,
        );
        self.appender.roll(self.tree.size(), &first)
    }

    /// Numbers, hashes and signs the entries as the next batch, and gives the `seq` of each.
    pub fn seal(&mut self, entries: &[Entry]) -> Vec<u64> {
        let (mut seqs, mut line) = (Vec::with_capacity(entries.len()), Vec::new());
        for Entry { record, effect, .. } in entries {
            let seq = self.tree.size();
            let continuations = record.continuations.iter().map(|body| ("continuation", body));
            for (kind, body) in [(record.kind, &record.body)].into_iter().chain(continuations) {
                line.clear();
                let _ = write!(line, r#"{{"v":1,"seq":{},"kind":"{kind}","#, self.tree.size());
                if self.tree.size() > seq {
                    let _ = write!(line, r#""continues":{seq},"#);
                }
                line.extend_from_slice(body.get(1..).unwrap_or_default());
                self.tree.push(segment::push_line(&mut self.sealed, &line));
            }
            match effect {
                Effect::Opens | Effect::OpensAnyway => self.open.insert(seq),
                Effect::Closes(call) => self.open.remove(call),
                Effect::None => false,
            };
            seqs.push(seq);
        }
        if !entries.is_empty() {
            self.checkpoint =
                Checkpoint::sign(&self.verifier.origin, &self.tree, self.keys.signing());
            segment::push_commit(&mut self.sealed, &self.checkpoint.to_line());
        }
        seqs
    }

    /// Writes and syncs the batch in hand, if there is one.
    pub fn flush(&mut self) -> io::Result<()> {
        if !self.sealed.is_empty() {
            self.appender.append(&self.sealed)?;
            self.sealed.clear();
            self.sealed.shrink_to(1 << 20);
        }
        Ok(())
    }

    pub fn close(&mut self) -> io::Result<()> {
        self.flush()?;
        self.appender.close()
    }
}
