//! Compaction: what is still current in the oldest segment is written again, and the segment goes.
//!
//! The oldest always goes first, so a deletion never outlives what it deleted. A crash in between
//! leaves an entry twice, with one revision.

use std::io;
use std::sync::PoisonError;

use super::writer::{Pending, Writer};
use crate::clock::Time;
use crate::segment::{Batch, Position};

/// Commits wait while so much is read.
const STEP: u64 = 1 << 20;

impl Writer {
    /// Starts a segment, and gives its number. All that is there now lies before it.
    pub(super) fn seal(&mut self) -> io::Result<u64> {
        self.must_roll = true;
        self.prepare().map(|()| self.appender.end().segment)
    }

    /// Does a little of the work, and gives whether any segment before `end` is left.
    pub(super) fn compact_some(&mut self, end: u64) -> io::Result<bool> {
        let view = self.view.clone();
        let (journal, oldest) = (&view.journal, view.journal.folder.first()?);
        if oldest >= end {
            return journal.remove_before(oldest).map(|()| false);
        }
        self.prepare()?;
        let resumed = self.compacted.take().filter(|reader| reader.end().segment == oldest);
        let mut reader = resumed.map_or_else(|| journal.start(oldest).map(|it| it.0), Ok)?;
        let (mut batch, mut pending, until) =
            (Batch::default(), Pending::default(), reader.end().offset + STEP);
        while reader.end().offset < until && reader.next(&mut batch).map_err(io::Error::other)? {
            for entry in batch.entries() {
                let at = Position { segment: oldest, offset: entry.offset };
                let (label, value) = journal.open(at, entry.payload)?;
                let current = view.with_index(|index| index.get(&label.key, Time::default()))?;
                pending.changes.extend(current.filter(|it| it.at == at).map(|_| (label, value)));
            }
        }
        if !pending.changes.is_empty() {
            self.write(&pending).map_err(io::Error::other)?;
        }
        if reader.end().offset >= until {
            self.compacted = Some(reader);
            return Ok(true);
        }
        // What could not be read to its end may hold entries that are current.
        if reader.end().offset != journal.previous_length(oldest + 1)? {
            return Err(io::Error::other(format!(
                "{} is cut short",
                journal.folder.file(oldest).display()
            )));
        }
        journal.folder.set_first(oldest + 1)?;
        drop(view.reading.write().unwrap_or_else(PoisonError::into_inner));
        journal.remove_before(oldest + 1).map(|()| true)
    }
}
