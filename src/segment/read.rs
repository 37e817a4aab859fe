//! Reading a segment, and telling a torn write from damage.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek, SeekFrom};
use std::ops::Range;
use std::path::PathBuf;

use memchr::memmem;

use super::{BATCH_END, COMMIT_END, COMMIT_START, Folder, Position, TAG_WIDTH, untag};

/// A disk writes whole sectors, and what it did not write still holds our zeros.
const SECTOR: usize = 512;

/// Gives a segment's batches one by one. It may be used while the segment is being written.
#[derive(Debug)]
pub struct Reader {
    path: PathBuf,
    file: BufReader<File>,
    end: Position,
    mark: Position,
    torn: usize,
}

#[derive(Debug, Default)]
pub struct Batch {
    bytes: Vec<u8>,
    start: u64,
    entries: Vec<(Range<usize>, [u8; 32])>,
    commit: Range<usize>,
}

#[derive(Debug)]
pub struct Entry<'a> {
    pub payload: &'a [u8],
    pub hash: [u8; 32],
    /// Where the payload starts in the file.
    pub offset: u64,
}

#[derive(Debug, thiserror::Error)]
#[error("{} at byte {offset}: {cause}", path.display())]
pub struct Damage {
    pub path: PathBuf,
    pub offset: u64,
    /// How many entries of the damaged batch are whole before it.
    pub whole: usize,
    pub cause: String,
}

impl Batch {
    pub fn entries(&self) -> impl ExactSizeIterator<Item = Entry<'_>> {
        self.entries.iter().map(|(span, hash)| Entry {
            payload: self.bytes.get(span.clone()).unwrap_or_default(),
            hash: *hash,
            offset: self.start + span.start as u64,
        })
    }

    pub fn commit(&self) -> &str {
        std::str::from_utf8(self.bytes.get(self.commit.clone()).unwrap_or_default()).unwrap_or("")
    }
}

impl Reader {
    /// `mark` is the folder's, read before its segments were listed.
    pub fn open(folder: &Folder, segment: u64, mark: Position) -> Result<Self, Damage> {
        let path = folder.file(segment);
        let damage = |cause: String| Damage { path: path.clone(), offset: 0, whole: 0, cause };
        let file = File::open(&path).map_err(|error| damage(error.to_string()))?;
        let (mut file, mut first) = (BufReader::with_capacity(1 << 16, file), Vec::new());
        let read = file.by_ref().take(64).read_until(b'\n', &mut first);
        read.map_err(|error| damage(error.to_string()))?;
        if first.strip_suffix(b"\n") != Some(folder.format.as_bytes()) {
            let format = folder.format;
            return Err(damage(format!(
                "it does not start with `{format}`: it is damaged, or a later version wrote it"
            )));
        }
        Ok(Self {
            path,
            file,
            end: Position { segment, offset: first.len() as u64 },
            mark,
            torn: 0,
        })
    }

    /// Where the last batch that was read ends.
    pub fn end(&self) -> Position {
        self.end
    }

    /// `offset` is where some batch ends.
    pub fn skip_to(&mut self, offset: u64) -> io::Result<()> {
        self.file.seek(SeekFrom::Start(offset)).map(|_| self.end.offset = offset)
    }

    /// The length of the unfinished write that follows the last batch.
    pub fn torn(&self) -> usize {
        self.torn
    }

    /// Makes what has been read durable. The writer may not have synced it yet.
    pub fn sync(&self) -> io::Result<()> {
        self.file.get_ref().sync_data().or_else(|error| match error.kind() {
            io::ErrorKind::ReadOnlyFilesystem | io::ErrorKind::InvalidInput => Ok(()),
            _ => Err(error),
        })
    }

    /// Reads the next batch into `batch`. At the end it gives false, and may be asked again later.
    pub fn next(&mut self, batch: &mut Batch) -> Result<bool, Damage> {
        let is_buffered = !self.file.buffer().is_empty();
        let mut result = self.attempt(batch);
        // The end may have been read ahead, before the writer got there.
        if is_buffered && matches!(result, Ok(false)) {
            result = self.attempt(batch);
        }
        // A read that races the writer can see zeros and then newer bytes. Damage stays put.
        for _ in 0..3 {
            if result.is_err() {
                result = self.attempt(batch);
            }
        }
        result.map_err(|error| Damage {
            path: self.path.clone(),
            offset: batch.entries.last().map_or(0, |(span, _)| span.end as u64 + 1) + batch.start,
            whole: batch.entries.len(),
            cause: error.to_string(),
        })
    }

    fn attempt(&mut self, batch: &mut Batch) -> io::Result<bool> {
        let whole = self.read_batch(batch);
        if let Ok(true) = whole {
            return whole;
        }
        let tail = whole.and_then(|_| self.file.read_to_end(&mut batch.bytes));
        self.file.seek(SeekFrom::Start(self.end.offset))?;
        tail?;
        self.torn = batch.bytes.iter().rposition(|&byte| byte != 0).map_or(0, |last| last + 1);
        let tail = batch.bytes.get(..self.torn).unwrap_or_default();
        let synced = self.end.segment == self.mark.segment && self.end < self.mark;
        if synced && !tail.contains(&b'\n') {
            Err(io::Error::other("the file is cut short"))
        } else if synced || !is_torn(tail, self.end.offset) {
            Err(io::Error::other("a line does not match its hash, or is missing"))
        } else {
            Ok(false)
        }
    }

    fn read_batch(&mut self, batch: &mut Batch) -> io::Result<bool> {
        batch.bytes.clear();
        batch.entries.clear();
        batch.start = self.end.offset;
        loop {
            let start = batch.bytes.len();
            self.file.read_until(b'\n', &mut batch.bytes)?;
            let line = batch.bytes.get(start..).unwrap_or_default();
            let ended = line.strip_suffix(b"\n");
            let line = ended.or(line.split(|&byte| byte == 0).next()).unwrap_or_default();
            let Some((payload, hash)) = untag(line) else { return Ok(false) };
            let span = start + TAG_WIDTH..start + line.len();
            if payload.starts_with(COMMIT_START) && payload.ends_with(COMMIT_END) {
                batch.commit = span.start + COMMIT_START.len()..span.end - COMMIT_END.len();
                self.end.offset += span.end as u64 + 1;
                if ended.is_none() {
                    self.file.seek(SeekFrom::Start(self.end.offset))?;
                }
                return Ok(true);
            }
            if ended.is_none() {
                return Ok(false);
            }
            batch.entries.push((span, hash));
        }
    }
}

/// Whether `tail`, which follows the last whole batch, can be one batch that was never finished.
///
/// A commit line shows that the writer got to the end of a batch. Then only a sector that never
/// reached the disk explains the fault, and no other batch can follow. The line is known by its
/// start or by its end, so that one changed byte cannot hide it.
fn is_torn(tail: &[u8], offset: u64) -> bool {
    let commit_end = memmem::find(tail, BATCH_END).map(|at| at + BATCH_END.len()).or_else(|| {
        let line = tail.get(memmem::find(tail, b" commit ")?..)?;
        let closed = line.contains(&b'\n') || memmem::find(line, COMMIT_END).is_some();
        closed.then_some(tail.len())
    });
    let Some(commit_end) = commit_end else { return true };
    let to_boundary = SECTOR - (offset % SECTOR as u64) as usize;
    let (first, rest) = tail.split_at(to_boundary.min(tail.len()));
    let mut sectors =
        std::iter::once(first).chain(rest.as_chunks::<SECTOR>().0.iter().map(|s| &s[..]));
    commit_end == tail.len() && sectors.any(|sector| sector.iter().all(|&byte| byte == 0))
}
