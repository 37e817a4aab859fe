//! Writing to the newest segment.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use super::{BATCH_END, Folder, Position, sync_parent, write_durably};

/// How far ahead of the last batch a file is filled with zeros.
const AHEAD: u64 = 1 << 20;

#[derive(Debug)]
pub struct Appender {
    folder: Folder,
    file: File,
    end: Position,
    /// The file's length, as far as it is known to be written and synced.
    room: u64,
}

impl Appender {
    /// Starts a segment that holds `first`, a whole batch or nothing.
    pub fn create(folder: Folder, segment: u64, first: &[u8]) -> io::Result<Self> {
        let content = [folder.format.as_bytes(), b"\n", first].concat();
        write_durably(&folder.file(segment), &content)?;
        Self::resume(folder, Position { segment, offset: content.len() as u64 })
    }

    /// Continues a segment at `end`, and cuts what follows.
    pub fn resume(folder: Folder, end: Position) -> io::Result<Self> {
        let path = folder.file(end.segment);
        let file = File::options().read(true).write(true).open(&path)?;
        if folder.mark()? < end {
            rewrite_last_batch(&file, end.offset)?;
            sync_parent(&path)?;
        }
        // A write that was torn at its very last byte lacks only this.
        file.write_all_at(b"\n", end.offset.saturating_sub(1))?;
        let mut appender = Self { folder, file, end, room: end.offset };
        appender.trim()?;
        appender.mark();
        Ok(appender)
    }

    pub fn end(&self) -> Position {
        self.end
    }

    /// Makes room for `bytes` more. If this fails, the log is as it was.
    pub fn reserve(&mut self, bytes: usize) -> io::Result<()> {
        static ZEROS: [u8; 1 << 16] = [0; 1 << 16];
        let needed = self.end.offset + bytes as u64;
        if needed <= self.room {
            return Ok(());
        }
        let mut filled = self.room;
        while filled < needed + AHEAD {
            match self.file.write_at(&ZEROS, filled) {
                Ok(written @ 1..) => filled += written as u64,
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                _ if filled >= needed => break,
                Ok(_) => return Err(io::ErrorKind::WriteZero.into()),
                Err(error) => return Err(error),
            }
        }
        self.file.sync_data()?;
        self.room = filled;
        Ok(())
    }

    /// Writes a batch and syncs it.
    ///
    /// After an error the batch may or may not be on disk. Append the same bytes again, or `trim`.
    /// Both write afresh: Linux marks pages clean when a sync fails, so a bare second sync would
    /// report a success that it has not had.
    pub fn append(&mut self, batch: &[u8]) -> io::Result<()> {
        self.reserve(batch.len())?;
        self.file.write_all_at(batch, self.end.offset)?;
        self.file.sync_data()?;
        self.end.offset += batch.len() as u64;
        Ok(())
    }

    /// Removes all that follows the last batch that was appended with success.
    pub fn trim(&mut self) -> io::Result<()> {
        self.room = self.end.offset;
        self.file.set_len(self.end.offset)?;
        self.file.sync_all()
    }

    /// Moves on to a new segment. After an error, call it again before appending: the new file
    /// may already exist.
    pub fn roll(&mut self, segment: u64, first: &[u8]) -> io::Result<()> {
        self.trim()?;
        *self = Self::create(self.folder.clone(), segment, first)?;
        Ok(())
    }

    pub fn close(&mut self) -> io::Result<()> {
        self.trim()?;
        self.mark();
        Ok(())
    }

    /// The mark is a lower bound, so a full disk that leaves an older one does no harm.
    fn mark(&self) {
        if let Err(error) = self.folder.set_mark(self.end) {
            tracing::warn!(%error, folder = %self.folder.path.display(), "cannot update the mark");
        }
    }
}

/// Its sync may have failed. Then it is read from memory, and no later sync would take it to the disk.
fn rewrite_last_batch(file: &File, end: u64) -> io::Result<()> {
    let mut length = 1 << 16;
    loop {
        let start = end.saturating_sub(length);
        let mut tail = vec![0; (end - start).saturating_sub(1) as usize];
        file.read_exact_at(&mut tail, start)?;
        let earlier = memchr::memmem::rfind(&tail, BATCH_END).map(|at| at + BATCH_END.len());
        if let Some(at) = earlier.or((start == 0).then_some(0)) {
            return file.write_all_at(tail.split_at(at).1, start + at as u64);
        }
        length *= 8;
    }
}
