//! The journal's format: one encrypted change a line.
//!
//! A segment opens with the name of a data key, a random salt, from which its own key is derived,
//! and the length of the segment before. A change is sealed together with its position, so it
//! cannot be moved. A batch's commit line holds the newest trace record that the journal cites.

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::{Arc, Mutex};

use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::index::Pointer;
use crate::clock::Time;
use crate::keys::{self, Cipher, Keys};
use crate::recent::Recent;
use crate::segment::{self, Appender, Batch, Folder, Position, Reader};
use crate::state::Revision;
use crate::sync::lock;

const OPEN_FILES: usize = 32;

#[derive(Debug)]
pub(super) struct Journal {
    pub folder: Folder,
    keys: Arc<Keys>,
    ciphers: Mutex<HashMap<u64, Arc<Cipher>>>,
    files: Mutex<Recent<u64, Arc<File>>>,
}

/// The first line of a change's plaintext. Its value follows.
#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Label {
    pub key: String,
    /// Absent when the change deletes the entry.
    pub revision: Option<Revision>,
    pub expires: Option<Time>,
    /// The id of the decision that let the change through.
    pub record: String,
}

/// What reading a segment showed.
#[derive(Debug)]
pub(super) struct Found {
    pub end: Position,
    pub previous_length: u64,
    /// It is encrypted under a key that has been rotated since.
    pub has_old_key: bool,
    /// The length of the unfinished write that follows `end`.
    pub torn: usize,
    /// The newest trace record that the journal cites so far.
    pub cited: Option<u64>,
}

impl Label {
    pub fn pointer(&self, at: Position, length: usize) -> Option<Pointer> {
        Some(Pointer { at, length: length as u64, revision: self.revision?, expires: self.expires })
    }
}

impl Journal {
    pub fn new(folder: Folder, keys: Arc<Keys>) -> Self {
        Self { folder, keys, ciphers: Mutex::default(), files: Recent::new(OPEN_FILES).into() }
    }

    /// Reads the newest segment, and sees that none is missing. A new data folder gets its first.
    pub fn check(&self, is_new: bool) -> io::Result<Found> {
        if is_new && self.folder.segments()?.is_empty() {
            Appender::create(self.folder.clone(), 0, &self.header(0, 0, None)?)?;
        }
        let segments = self.folder.segments()?;
        let newest = self.folder.mark()?.segment.max(segments.last().copied().unwrap_or(0));
        match (self.folder.first()?.min(newest)..=newest)
            .find(|segment| segments.binary_search(segment).is_err())
        {
            Some(missing) => {
                Err(io::Error::other(format!("{} is missing", self.folder.file(missing).display())))
            }
            None => self.read(newest, |_| Ok(())),
        }
    }

    /// The first batch of a new segment.
    pub fn header(
        &self,
        segment: u64,
        previous_length: u64,
        cited: Option<u64>,
    ) -> io::Result<Vec<u8>> {
        lock(&self.ciphers).remove(&segment);
        let (mut batch, salt) = (Vec::new(), hex::encode(keys::random::<32>()?));
        segment::push_line(
            &mut batch,
            format!("{} {salt} {previous_length}", self.keys.data_name()).as_bytes(),
        );
        Self::push_commit(&mut batch, cited);
        Ok(batch)
    }

    pub fn push_commit(batch: &mut Vec<u8>, cited: Option<u64>) {
        segment::push_commit(batch, &cited.map_or("-".into(), |seq| seq.to_string()));
    }

    /// Adds a change to a batch that will be written at `end`.
    pub fn push(
        &self,
        batch: &mut Vec<u8>,
        end: Position,
        label: &Label,
        value: &[u8],
    ) -> io::Result<Option<Pointer>> {
        let at = Position { offset: end.offset + (batch.len() + segment::TAG_WIDTH) as u64, ..end };
        let plaintext = [&serde_json::to_vec(label)?, &b"\n"[..], value].concat();
        let line = BASE64_STANDARD.encode(self.cipher(at.segment)?.seal(&context(at), plaintext)?);
        segment::push_line(batch, line.as_bytes());
        Ok(label.pointer(at, line.len()))
    }

    pub fn value(&self, key: &str, pointer: Pointer) -> io::Result<Bytes> {
        let mut line = vec![0; pointer.length as usize];
        self.file(pointer.at.segment)?.read_exact_at(&mut line, pointer.at.offset)?;
        let (label, value) = self.open(pointer.at, &line)?;
        (label.key == key).then_some(value).ok_or_else(|| self.damaged(pointer.at))
    }

    /// Visits each change with its length, through the segment `newest`.
    pub fn replay(
        &self,
        newest: u64,
        mut visit: impl FnMut(Position, usize, Label, Bytes) -> io::Result<()>,
    ) -> io::Result<()> {
        let (mut previous, first) = (Position::default(), self.folder.first()?);
        for segment in first..=newest {
            let found = self.read(segment, |batch| {
                batch.entries().try_for_each(|entry| {
                    let at = Position { segment, offset: entry.offset };
                    let (label, value) = self.open(at, entry.payload)?;
                    visit(at, entry.payload.len(), label, value)
                })
            })?;
            if segment > first && found.previous_length != previous.offset {
                let file = self.folder.file(previous.segment);
                return Err(io::Error::other(format!("{} is cut short", file.display())));
            }
            previous = found.end;
        }
        Ok(())
    }

    /// Reads every batch of a segment.
    fn read(
        &self,
        segment: u64,
        mut visit: impl FnMut(&Batch) -> io::Result<()>,
    ) -> io::Result<Found> {
        let (mut reader, mut batch) = self.start(segment)?;
        let (key, _, previous_length) =
            read_header(&batch).ok_or_else(|| self.damaged(reader.end()))?;
        let has_old_key = key != self.keys.data_name();
        let mut cited = batch.commit().parse().ok();
        while reader.next(&mut batch).map_err(io::Error::other)? {
            cited = batch.commit().parse().ok();
            visit(&batch)?;
        }
        Ok(Found { end: reader.end(), previous_length, has_old_key, torn: reader.torn(), cited })
    }

    pub fn open(&self, at: Position, line: &[u8]) -> io::Result<(Label, Bytes)> {
        let cipher = self.cipher(at.segment)?;
        let open = || {
            let plaintext =
                Bytes::from(cipher.open(&context(at), BASE64_STANDARD.decode(line).ok()?)?);
            let end = memchr::memchr(b'\n', &plaintext)?;
            Some((serde_json::from_slice(plaintext.get(..end)?).ok()?, plaintext.slice(end + 1..)))
        };
        open().ok_or_else(|| self.damaged(at))
    }

    /// A reader that stands after the segment's header, and that header.
    pub fn start(&self, segment: u64) -> io::Result<(Reader, Batch)> {
        let mut batch = Batch::default();
        let mut reader =
            Reader::open(&self.folder, segment, self.folder.mark()?).map_err(io::Error::other)?;
        match reader.next(&mut batch).map_err(io::Error::other)? {
            true => Ok((reader, batch)),
            false => Err(self.damaged(reader.end())),
        }
    }

    /// That of the segment before this one.
    pub fn previous_length(&self, segment: u64) -> io::Result<u64> {
        let (reader, header) = self.start(segment)?;
        read_header(&header).map(|(.., length)| length).ok_or_else(|| self.damaged(reader.end()))
    }

    /// Deletes the segments before this one.
    pub fn remove_before(&self, first: u64) -> io::Result<()> {
        *lock(&self.files) = Recent::new(OPEN_FILES);
        lock(&self.ciphers).retain(|segment, _| *segment >= first);
        self.folder.remove_before(first)
    }

    fn file(&self, segment: u64) -> io::Result<Arc<File>> {
        if let Some(file) = lock(&self.files).get(&segment) {
            return Ok(file.clone());
        }
        let file = Arc::new(File::open(self.folder.file(segment))?);
        lock(&self.files).insert(segment, file.clone());
        Ok(file)
    }

    fn cipher(&self, segment: u64) -> io::Result<Arc<Cipher>> {
        let ciphers = || lock(&self.ciphers);
        if let Some(cipher) = ciphers().get(&segment) {
            return Ok(cipher.clone());
        }
        let (_, header) = self.start(segment)?;
        let derive =
            || read_header(&header).and_then(|(key, salt, _)| self.keys.cipher(key, &salt));
        let cipher =
            Arc::new(derive().ok_or_else(|| self.damaged(Position { segment, offset: 0 }))?);
        ciphers().insert(segment, cipher.clone());
        Ok(cipher)
    }

    fn damaged(&self, at: Position) -> io::Error {
        let file = self.folder.file(at.segment);
        io::Error::other(format!("{} at byte {} cannot be decrypted", file.display(), at.offset))
    }
}

/// The key's name, the salt, and the length of the segment before.
fn read_header(header: &Batch) -> Option<(&str, Vec<u8>, u64)> {
    let only = header.entries().next().filter(|_| header.entries().len() == 1)?;
    let mut words = std::str::from_utf8(only.payload).ok()?.split(' ');
    Some((words.next()?, hex::decode(words.next()?).ok()?, words.next()?.parse().ok()?))
}

fn context(at: Position) -> Vec<u8> {
    [at.segment.to_be_bytes(), at.offset.to_be_bytes()].concat()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_change_in_the_header_is_damage() {
        let place = tempfile::tempdir().unwrap();
        let folder = Folder { path: place.path().into(), format: "test 1" };
        let journal = Journal::new(folder.clone(), Keys::throwaway().unwrap().into());
        let mut batch = journal.header(0, 0, None).unwrap();
        batch.truncate(memchr::memchr(b'\n', &batch).unwrap() + 1);
        segment::push_line(&mut batch, b"a change");
        Journal::push_commit(&mut batch, None);
        Appender::create(folder, 0, &batch).unwrap();
        assert!(journal.check(false).is_err());
    }
}
