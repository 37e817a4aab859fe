//! Reading a trace folder back. Every reader checks the hashes as it goes.

use std::collections::{BTreeMap, BTreeSet};

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::{Deserialize, Serialize};

use super::handover::{Handover, signers};
use super::merkle::{Frontier, Hash};
use super::note::{self, Checkpoint, Verifier};
use super::prune::pruned_before;
use crate::segment::{self, Batch, Damage, Folder, Position, Reader};

/// Why a trace does not verify.
#[derive(Debug, thiserror::Error)]
pub enum Fault {
    #[error("record {seq} is the first bad record: {cause}")]
    Record { seq: u64, cause: String },
    #[error("the first bad record is one of {first} to {last}: {cause}")]
    Among { first: u64, last: u64, cause: String },
    #[error("{0}")]
    Other(String),
}

impl Fault {
    pub(super) fn at(seq: u64, cause: impl Into<String>) -> Self {
        Self::Record { seq, cause: cause.into() }
    }

    /// A fault in one of the records from `first` up to `end`.
    pub(super) fn among(first: u64, end: u64, cause: impl Into<String>) -> Self {
        match end.saturating_sub(first) {
            0 | 1 => Self::at(first, cause),
            _ => Self::Among { first, last: end - 1, cause: cause.into() },
        }
    }
}

/// The first entry of a segment: what is needed to continue from it alone.
#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Header {
    origin: String,
    frontier: Vec<String>,
    open: BTreeSet<u64>,
    /// All that there have been.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    handovers: Vec<Handover>,
}

impl Header {
    pub fn batch(
        (origin, handovers): (&str, &[Handover]),
        tree: &Frontier,
        open: &BTreeSet<u64>,
        at: &Checkpoint,
    ) -> Vec<u8> {
        let frontier = tree.peaks().iter().map(|peak| BASE64_STANDARD.encode(peak)).collect();
        let header = Self {
            origin: origin.to_owned(),
            frontier,
            open: open.clone(),
            handovers: handovers.to_vec(),
        };
        let mut batch = Vec::new();
        segment::push_line(&mut batch, &serde_json::to_vec(&header).unwrap_or_default());
        segment::push_commit(&mut batch, &at.to_line());
        batch
    }
}

/// A trace folder. It may be read while a gateway writes it.
#[derive(Clone, Debug)]
pub struct Stored {
    pub(super) folder: Folder,
    mark: Position,
    segments: Vec<u64>,
    origin: String,
    handovers: Vec<Handover>,
}

impl Stored {
    pub fn open(folder: Folder) -> Result<Self, Fault> {
        let failed =
            |error| Fault::Other(format!("cannot read {}: {error}", folder.path.display()));
        let (mark, segments) = (folder.mark().map_err(failed)?, folder.segments().map_err(failed)?);
        let mut stored =
            Self { folder, mark, segments, origin: String::new(), handovers: Vec::new() };
        if stored.segments.last().is_none_or(|newest| *newest < mark.segment) {
            let cause = format!("{} is missing", stored.folder.file(mark.segment).display());
            return Err(Fault::Record { seq: mark.segment, cause });
        }
        Header { origin: stored.origin, handovers: stored.handovers, .. } =
            stored.walk_newest()?.header;
        Ok(stored)
    }

    pub fn origin(&self) -> &str {
        &self.origin
    }

    pub fn handovers(&self) -> &[Handover] {
        &self.handovers
    }

    /// The oldest record that has not been pruned.
    pub fn first(&self) -> u64 {
        self.segments.first().copied().unwrap_or_default()
    }

    /// Starts at that record.
    pub fn walk(&self) -> Result<Walk, Fault> {
        Walk::enter(self.clone(), self.first())
    }

    /// Starts at the segment that holds a record, if the trace is that long.
    pub fn walk_to(&self, seq: u64) -> Result<Walk, Fault> {
        let segment = self.segments.iter().rfind(|segment| **segment <= seq).ok_or_else(|| {
            Fault::Other(format!(
                "record {seq} has been pruned; the trace starts at {}",
                self.first()
            ))
        })?;
        Walk::enter(self.clone(), *segment)
    }

    /// Goes on from where an earlier walk was.
    pub fn resume(&self, Bookmark { at, tree, checkpoint }: &Bookmark) -> Result<Walk, Fault> {
        if self.segments.contains(&tree.size()) {
            return self.walk_from(tree.size());
        }
        let mut walk = self.walk_from(at.segment)?;
        walk.reader
            .skip_to(at.offset)
            .map_err(|error| Fault::at(tree.size(), error.to_string()))?;
        Ok(Walk { first: tree.size(), tree: tree.clone(), checkpoint: checkpoint.clone(), ..walk })
    }

    /// The bytes of those of these records that are there.
    pub fn fetch(&self, wanted: &BTreeSet<u64>) -> Result<BTreeMap<u64, Vec<u8>>, Fault> {
        let (mut found, mut next) = (BTreeMap::new(), wanted.range(self.first()..).next());
        while let Some(&seq) = next {
            let mut walk = self.walk_to(seq)?;
            while walk.tree.size() <= seq
                || next.is_some_and(|next| {
                    self.segments.iter().all(|it| *it <= walk.first || it > next)
                })
            {
                if !walk.advance()? {
                    return Ok(found);
                }
                found.extend(
                    walk.records()
                        .filter(|it| wanted.contains(&it.seq))
                        .map(|it| (it.seq, it.bytes.to_vec())),
                );
                next = wanted.range(walk.tree.size()..).next();
            }
        }
        Ok(found)
    }

    /// The `seq` of the first record of each segment, in order.
    pub fn segments(&self) -> &[u64] {
        &self.segments
    }

    pub fn walk_from(&self, segment: u64) -> Result<Walk, Fault> {
        Walk::enter(self.clone(), segment)
    }

    /// Starts at the first record of the newest segment.
    pub fn walk_newest(&self) -> Result<Walk, Fault> {
        Walk::enter(self.clone(), self.segments.last().copied().unwrap_or_default())
    }

    /// Checks every record, and that the log extends `earlier`. A segment's last signature covers all
    /// of it, so the others are checked only to find where a fault is.
    pub fn verify(&self, trusted: &Verifier, earlier: Option<&Checkpoint>) -> Result<Walk, Fault> {
        let signers = signers(&self.handovers, trusted)?;
        self.check(&signers, earlier, false).or_else(|_| self.check(&signers, earlier, true))
    }

    fn check(
        &self,
        signers: &[Verifier],
        earlier: Option<&Checkpoint>,
        each: bool,
    ) -> Result<Walk, Fault> {
        let check = |walk: &Walk| {
            // A handover while this runs is one that the newest header did not have yet.
            let signer = signers.get(walk.header.handovers.len());
            walk.check_signature(
                signer.ok_or_else(|| Fault::at(walk.first, "its key is not known"))?,
            )
        };
        let mut walk = self.walk()?;
        let (mut prefix, mut pruned, wanted) =
            (walk.tree.clone(), 0, earlier.map_or(0, |it| it.size));
        check(&walk)?;
        while walk.advance()? {
            if each || self.segments.binary_search(&walk.tree.size()).is_ok() {
                check(&walk)?;
            }
            walk.records()
                .take_while(|it| it.seq < wanted)
                .for_each(|record| prefix.push(record.hash));
            if self.first() > 0 {
                pruned =
                    walk.records().filter_map(|it| pruned_before(it.bytes)).fold(pruned, u64::max);
            }
        }
        check(&walk)?;
        if pruned < self.first() {
            return Err(Fault::at(
                pruned,
                format!("it is missing; the next that is present is {}", self.first()),
            ));
        }
        earlier.map_or(Ok(()), |earlier| check_prefix(&prefix, earlier))?;
        Ok(walk)
    }
}

/// Compares the tree of a log's first records with a checkpoint that was saved earlier.
pub(super) fn check_prefix(prefix: &Frontier, earlier: &Checkpoint) -> Result<(), Fault> {
    if prefix.size() > earlier.size {
        let cause = format!(
            "the saved checkpoint covers {} records, and the first {} have been pruned; use a later one",
            earlier.size,
            prefix.size()
        );
        return Err(Fault::Other(cause));
    }
    if prefix.size() < earlier.size {
        let cause = format!("it is missing; the saved checkpoint covers {} records", earlier.size);
        return Err(Fault::Record { seq: prefix.size(), cause });
    }
    if prefix.root() != earlier.root {
        return Err(Fault::among(
            0,
            earlier.size,
            "the log was rewritten since the saved checkpoint",
        ));
    }
    Ok(())
}

/// A record as it is stored.
#[derive(Debug)]
pub struct Record<'a> {
    pub seq: u64,
    pub bytes: &'a [u8],
    pub hash: Hash,
}

/// A place between two batches.
#[derive(Clone, Debug)]
pub struct Bookmark {
    at: Position,
    tree: Frontier,
    checkpoint: Checkpoint,
}

impl Bookmark {
    /// Of the next record.
    pub fn seq(&self) -> u64 {
        self.tree.size()
    }
}

/// A pass over a trace, a batch at a time.
#[derive(Debug)]
pub struct Walk {
    stored: Stored,
    reader: Reader,
    header: Header,
    batch: Batch,
    /// The `seq` of the first record of `batch`.
    first: u64,
    tree: Frontier,
    checkpoint: Checkpoint,
}

impl Walk {
    fn enter(stored: Stored, segment: u64) -> Result<Self, Fault> {
        let bad = |cause: String| Fault::Record { seq: segment, cause };
        let mut batch = Batch::default();
        let reader = Reader::open(&stored.folder, segment, stored.mark).and_then(|mut reader| {
            reader.next(&mut batch)?;
            Ok(reader)
        });
        let reader = reader.map_err(|damage| bad(damage.to_string()))?;
        let parse = || {
            let header: Header = serde_json::from_slice(batch.entries().next()?.payload).ok()?;
            let peaks =
                header.frontier.iter().map(|peak| note::hash(peak)).collect::<Option<_>>()?;
            let (tree, at) =
                (Frontier::resume(segment, peaks)?, Checkpoint::from_line(batch.commit())?);
            (at.size == segment && at.root == tree.root()).then_some((header, tree, at))
        };
        let (header, tree, checkpoint) = parse().ok_or_else(|| {
            bad(format!("the header of {} is damaged", stored.folder.file(segment).display()))
        })?;
        Ok(Self {
            stored,
            reader,
            header,
            batch: Batch::default(),
            first: segment,
            tree,
            checkpoint,
        })
    }

    /// Moves to the next batch. At the end it gives false, and may be asked again later.
    pub fn advance(&mut self) -> Result<bool, Fault> {
        let first = self.tree.size();
        let locate = |damage: Damage| Fault::Record {
            seq: first + damage.whole as u64,
            cause: damage.to_string(),
        };
        while !self.reader.next(&mut self.batch).map_err(locate)? {
            if !self.enter_next_segment()? {
                return Ok(false);
            }
        }
        self.first = first;
        self.batch.entries().for_each(|entry| self.tree.push(entry.hash));
        let stated = Checkpoint::from_line(self.batch.commit());
        match stated {
            Some(at) if at.size == self.tree.size() && at.root == self.tree.root() => {
                self.checkpoint = at
            }
            Some(at) if at.size > self.tree.size() => {
                return Err(self
                    .misplaced()
                    .unwrap_or(Fault::at(self.tree.size(), "it is missing")));
            }
            _ => return Err(self.blame("the records do not match their signed checkpoint")),
        }
        Ok(true)
    }

    fn enter_next_segment(&mut self) -> Result<bool, Fault> {
        let (current, size) = (self.reader.end().segment, self.tree.size());
        let follows = size > current && self.stored.folder.file(size).exists();
        if !follows {
            return match self.stored.segments.iter().find(|&&segment| segment > current) {
                None => Ok(false),
                Some(next) => {
                    let cause = format!("it is missing; the next that is present is {next}");
                    Err(Fault::Record { seq: size, cause })
                }
            };
        }
        let next = Self::enter(self.stored.clone(), size)?;
        let is_here = |at: &Checkpoint| at.root == self.checkpoint.root;
        let continues = match next.header.handovers.strip_prefix(&*self.header.handovers) {
            Some([]) => {
                next.checkpoint == self.checkpoint && next.header.origin == self.header.origin
            }
            Some(new) => {
                is_here(&next.checkpoint)
                    && new.iter().all(|it| it.opened().is_some_and(|at| is_here(&at)))
            }
            None => false,
        };
        if !continues {
            return Err(Fault::at(size, "its segment does not continue the one before"));
        }
        *self = next;
        Ok(true)
    }

    /// Names a record that is out of place, or else the whole batch.
    fn blame(&self, cause: &str) -> Fault {
        self.misplaced().unwrap_or_else(|| Fault::among(self.first, self.tree.size(), cause))
    }

    fn misplaced(&self) -> Option<Fault> {
        let numbered = |record: &Record<'_>| {
            record.bytes.starts_with(format!(r#"{{"v":1,"seq":{},"#, record.seq).as_bytes())
        };
        let record = self.records().find(|record| !numbered(record))?;
        Some(Fault::at(record.seq, "it is missing or out of place"))
    }

    pub fn check_signature(&self, verifier: &Verifier) -> Result<(), Fault> {
        if self.header.origin != verifier.origin {
            return Err(Fault::Other(format!("the key is not that of {}", self.header.origin)));
        }
        let valid = verifier.accepts(&self.checkpoint);
        valid.then_some(()).ok_or_else(|| self.blame("the checkpoint is not signed by this key"))
    }

    pub fn records(&self) -> impl Iterator<Item = Record<'_>> {
        (self.first..).zip(self.batch.entries()).map(|(seq, entry)| Record {
            seq,
            bytes: entry.payload,
            hash: entry.hash,
        })
    }

    /// The checkpoint that covers all that has been read.
    pub fn checkpoint(&self) -> &Checkpoint {
        &self.checkpoint
    }

    /// The checkpoint as a note to hand out. It is checked, and synced first: a power cut must not
    /// take back a checkpoint that someone holds.
    pub fn publish(&self, verifier: &Verifier) -> Result<String, Fault> {
        self.check_signature(verifier)?;
        self.reader
            .sync()
            .map_err(|error| Fault::Other(format!("cannot sync the trace: {error}")))?;
        Ok(verifier.note(&self.checkpoint))
    }

    pub fn bookmark(&self) -> Bookmark {
        Bookmark { at: self.end(), tree: self.tree.clone(), checkpoint: self.checkpoint.clone() }
    }

    /// The `seq` that the batch's segment starts at.
    pub fn segment(&self) -> u64 {
        self.end().segment
    }

    /// The length of the unfinished write at the end.
    pub fn torn(&self) -> usize {
        self.reader.torn()
    }

    pub(super) fn end(&self) -> Position {
        self.reader.end()
    }

    pub(super) fn tree(&self) -> &Frontier {
        &self.tree
    }

    pub(super) fn open_at_start(&self) -> BTreeSet<u64> {
        self.header.open.clone()
    }
}
