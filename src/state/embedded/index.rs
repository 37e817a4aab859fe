//! Where in the journal each entry is. This is the only file that knows of sled.
//!
//! sled's flush does not survive a power cut and its format is not stable, so it is trusted only
//! after a clean stop, and is otherwise deleted and rebuilt. It holds no content.

use std::io;
use std::ops::Bound;
use std::path::Path;

use crate::clock::Time;
use crate::segment::Position;
use crate::state::{Purged, Revision};

const CACHE: u64 = 8 << 20;
/// Holds the format and the journal's end after a clean stop. No entry's key starts with NUL.
const CLEAN: &[u8] = b"\0clean";
const FORMAT: u64 = 1;

#[derive(Debug)]
pub(super) struct Index(sled::Db);

#[derive(Clone, Copy, Debug)]
pub(super) struct Pointer {
    pub at: Position,
    pub length: u64,
    pub revision: Revision,
    pub expires: Option<Time>,
}

impl Index {
    /// The index as it was left, if it was closed when the journal ended at `end`.
    pub fn resume(path: &Path, end: Position) -> Option<Self> {
        let index = Self::open(path).ok()?;
        let clean = index.0.remove(CLEAN).ok()??;
        (clean == words(&[FORMAT, end.segment, end.offset])).then_some(index)
    }

    pub fn empty(path: &Path) -> io::Result<Self> {
        match std::fs::remove_dir_all(path) {
            Err(error) if error.kind() != io::ErrorKind::NotFound => Err(error),
            _ => Self::open(path),
        }
    }

    fn open(path: &Path) -> io::Result<Self> {
        let config = sled::Config::new().path(path).cache_capacity(CACHE).flush_every_ms(None);
        // sled can panic on a damaged file.
        let opened = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| config.open()));
        Ok(Self(opened.map_err(|_| io::Error::other("the index is damaged"))??))
    }

    pub fn close(self, end: Position) -> io::Result<()> {
        self.0.flush()?;
        self.0.insert(CLEAN, words(&[FORMAT, end.segment, end.offset]))?;
        Ok(self.0.flush().map(drop)?)
    }

    pub fn get(&self, key: &str, now: Time) -> io::Result<Option<Pointer>> {
        let pointer = self.0.get(key)?.map(|bytes| Pointer::decode(&bytes)).transpose()?;
        Ok(pointer.filter(|pointer| is_live(pointer.expires, now)))
    }

    pub fn scan(
        &self,
        prefix: &str,
        after: &str,
        limit: usize,
        now: Time,
    ) -> io::Result<Vec<(String, Pointer)>> {
        let start = if after < prefix { Bound::Included(prefix) } else { Bound::Excluded(after) };
        let mut found = Vec::new();
        for entry in self.0.range::<&str, _>((start, Bound::Unbounded)) {
            let (key, bytes) = entry?;
            if found.len() == limit || !key.starts_with(prefix.as_bytes()) {
                break;
            }
            let pointer = Pointer::decode(&bytes)?;
            if is_live(pointer.expires, now) {
                found.push((String::from_utf8_lossy(&key).into_owned(), pointer));
            }
        }
        Ok(found)
    }

    pub fn set(&self, key: &str, pointer: Option<Pointer>) -> io::Result<()> {
        match pointer {
            Some(pointer) => self.0.insert(key, pointer.encode())?,
            None => self.0.remove(key)?,
        };
        Ok(())
    }

    pub fn purge(&self, now: Time) -> io::Result<Purged> {
        let mut purged = Purged::default();
        for entry in &*self.0 {
            let (key, bytes) = entry?;
            match Pointer::decode(&bytes)? {
                pointer if is_live(pointer.expires, now) => purged.bytes_left += pointer.length,
                _ => purged.entries += usize::from(self.0.remove(key)?.is_some()),
            }
        }
        Ok(purged)
    }
}

pub(super) fn is_live(expires: Option<Time>, now: Time) -> bool {
    expires.is_none_or(|expires| now < expires)
}

impl Pointer {
    fn encode(self) -> Vec<u8> {
        let expires = self.expires.map_or(u64::MAX, |time| time.micros().cast_unsigned());
        words(&[self.at.segment, self.at.offset, self.length, self.revision, expires])
    }

    fn decode(bytes: &[u8]) -> io::Result<Self> {
        let words: Result<[[u8; 8]; 5], _> = bytes.as_chunks().0.try_into();
        let [segment, offset, length, revision, expires] =
            words.map_err(io::Error::other)?.map(u64::from_be_bytes);
        let expires = (expires != u64::MAX).then(|| Time::from_micros(expires.cast_signed()));
        Ok(Self { at: Position { segment, offset }, length, revision, expires })
    }
}

fn words(words: &[u64]) -> Vec<u8> {
    words.iter().flat_map(|word| word.to_be_bytes()).collect()
}
