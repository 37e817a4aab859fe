//! An append-only log in numbered files, as the trace and the journal both use.
//!
//! A segment is a line that names its format, then batches. A batch is entry lines and one commit
//! line. Each line starts with four bytes of its own hash, which locate damage; they do not
//! authenticate. Files are filled with zeros ahead of use, so a sync has no metadata to write.

mod append;
#[cfg(any(test, feature = "unstable"))]
pub mod fuzz;
mod read;

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use ring::digest;

pub use append::Appender;
pub use read::{Batch, Damage, Reader};

const COMMIT_START: &[u8] = b"commit ";
const COMMIT_END: &[u8] = b" end";
const BATCH_END: &[u8] = b" end\n";
/// The tag in hex and the space after it.
pub const TAG_WIDTH: usize = 9;

/// One log's folder.
#[derive(Clone, Debug)]
pub struct Folder {
    pub path: PathBuf,
    /// The first line of each segment, such as `aegis-trace 1`.
    pub format: &'static str,
}

/// A place in a log.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Position {
    pub segment: u64,
    pub offset: u64,
}

impl Folder {
    pub fn file(&self, segment: u64) -> PathBuf {
        self.path.join(format!("{segment:020}.seg"))
    }

    /// The numbers of the segments, oldest first.
    pub fn segments(&self) -> io::Result<Vec<u64>> {
        let mut numbers = Vec::new();
        for entry in fs::read_dir(&self.path)? {
            let name = entry?.file_name();
            let stem = name.to_str().and_then(|name| name.strip_suffix(".seg"));
            numbers.extend(stem.and_then(|stem| stem.parse::<u64>().ok()));
        }
        numbers.sort_unstable();
        Ok(numbers)
    }

    /// How far the log is known to have been synced: where it stood at the last start, roll or
    /// clean stop. Nothing before it can be a torn write.
    pub fn mark(&self) -> io::Result<Position> {
        self.position("mark")
    }

    fn set_mark(&self, at: Position) -> io::Result<()> {
        self.set_position("mark", at)
    }

    /// The oldest segment that counts, in a log whose older ones have been let go.
    pub fn first(&self) -> io::Result<u64> {
        self.position("first").map(|at| at.segment)
    }

    pub fn set_first(&self, segment: u64) -> io::Result<()> {
        self.set_position("first", Position { segment, offset: 0 })
    }

    /// Deletes the segments before this one, the oldest first.
    pub fn remove_before(&self, first: u64) -> io::Result<()> {
        for segment in self.segments()?.into_iter().take_while(|segment| *segment < first) {
            fs::remove_file(self.file(segment))?;
            sync_parent(&self.file(segment))?;
        }
        Ok(())
    }

    /// Each segment with its length, the oldest first.
    pub fn sizes(&self) -> io::Result<Vec<(u64, u64)>> {
        let size = |segment| Ok((segment, self.file(segment).metadata()?.len()));
        self.segments()?.into_iter().map(size).collect()
    }

    fn position(&self, name: &str) -> io::Result<Position> {
        let path = self.path.join(name);
        let text = match fs::read(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Position::default()),
            other => other?,
        };
        let parse = || {
            let (payload, _) = untag(text.strip_suffix(b"\n")?)?;
            let (segment, offset) = std::str::from_utf8(payload).ok()?.split_once(' ')?;
            Some(Position { segment: segment.parse().ok()?, offset: offset.parse().ok()? })
        };
        parse().ok_or_else(|| io::Error::other(format!("{} is damaged", path.display())))
    }

    fn set_position(&self, name: &str, Position { segment, offset }: Position) -> io::Result<()> {
        let mut line = Vec::new();
        push_line(&mut line, format!("{segment} {offset}").as_bytes());
        write_durably(&self.path.join(name), &line)
    }
}

/// RFC 6962's leaf hash. The trace needs it anyway, so it also serves as each line's tag.
pub fn leaf_hash(payload: &[u8]) -> [u8; 32] {
    sha256(&[&[0], payload])
}

pub fn sha256(pieces: &[&[u8]]) -> [u8; 32] {
    let mut context = digest::Context::new(&digest::SHA256);
    pieces.iter().for_each(|piece| context.update(piece));
    context.finish().as_ref().try_into().unwrap_or_default()
}

/// Adds an entry to a batch and gives its hash. The payload may hold no line feed and no NUL.
pub fn push_line(batch: &mut Vec<u8>, payload: &[u8]) -> [u8; 32] {
    let hash = leaf_hash(payload);
    batch.extend_from_slice(&tag(&hash));
    batch.extend_from_slice(payload);
    batch.push(b'\n');
    hash
}

/// Closes a batch.
pub fn push_commit(batch: &mut Vec<u8>, payload: &str) {
    push_line(batch, &[COMMIT_START, payload.as_bytes(), COMMIT_END].concat());
}

fn tag(hash: &[u8; 32]) -> [u8; TAG_WIDTH] {
    let mut tag = [b' '; TAG_WIDTH];
    let _ = hex::encode_to_slice(hash.split_at(4).0, tag.split_at_mut(8).0);
    tag
}

fn untag(line: &[u8]) -> Option<(&[u8], [u8; 32])> {
    let (given, payload) = line.split_at_checked(TAG_WIDTH)?;
    let hash = leaf_hash(payload);
    (given == tag(&hash)).then_some((payload, hash))
}

/// Replaces a file so that a crash leaves the old content or the new. Only its owner can read it.
pub fn write_durably(path: &Path, content: &[u8]) -> io::Result<()> {
    let temporary = path.with_extension("tmp");
    let mut options = File::options();
    let mut file = options.write(true).create(true).truncate(true).mode(0o600).open(&temporary)?;
    file.write_all(content)?;
    file.sync_all()?;
    fs::rename(&temporary, path)?;
    sync_parent(path)
}

pub fn sync_parent(path: &Path) -> io::Result<()> {
    let parent = path.parent().filter(|parent| !parent.as_os_str().is_empty());
    File::open(parent.unwrap_or(Path::new(".")))?.sync_all()
}

#[cfg(test)]
mod tests;
