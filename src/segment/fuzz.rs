//! Damage to a log, for the fuzzers of the trace's and the journal's readers.

#![allow(
    clippy::unwrap_used,
    clippy::indexing_slicing,
    clippy::string_slice,
    reason = "a panic is a finding"
)]

use std::fs;

use super::{Folder, TAG_WIDTH, leaf_hash, tag};

/// A log as it was written.
pub struct Original {
    pub folder: Folder,
    files: Vec<(u64, Vec<u8>)>,
    mark: Vec<u8>,
}

impl Original {
    pub fn of(folder: Folder) -> Self {
        let read = |segment| (segment, fs::read(folder.file(segment)).unwrap());
        let files = folder.segments().unwrap().into_iter().map(read).collect();
        Self { mark: fs::read(folder.path.join("mark")).unwrap(), folder, files }
    }

    pub fn mends_tags(input: &[u8]) -> bool {
        input.first().is_some_and(|flags| flags & 1 == 1)
    }

    /// Writes it with the edits that the input spells. Gives whether it has its mark, without which
    /// a cut is a torn write.
    pub fn damage(&self, input: &[u8]) -> bool {
        let ((flags, mut rest), mut files) =
            (input.split_first().unwrap_or((&0, &[])), self.files.clone());
        while let Some((&[file, high, low, removed, added], after)) = rest.split_first_chunk() {
            let (_, bytes) = &mut files[usize::from(file) % self.files.len()];
            let start = usize::from(u16::from_be_bytes([high, low])) % (bytes.len() + 1);
            let (new, after) = after.split_at(usize::from(added).min(after.len()));
            bytes.splice(start..(start + usize::from(removed)).min(bytes.len()), new.to_vec());
            rest = after;
        }
        for (segment, mut bytes) in files {
            for line in
                bytes.split_mut(|byte| *byte == b'\n').skip(1).filter(|_| Self::mends_tags(input))
            {
                if let Some((old, payload)) = line.split_at_mut_checked(TAG_WIDTH) {
                    old.copy_from_slice(&tag(&leaf_hash(payload)));
                }
            }
            fs::write(self.folder.file(segment), bytes).unwrap();
        }
        let mark = self.folder.path.join("mark");
        match flags & 2 == 0 {
            true => fs::write(mark, &self.mark).is_ok(),
            false => fs::remove_file(mark).is_ok_and(|()| false),
        }
    }
}
