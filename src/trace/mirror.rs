//! A copy of another gateway's trace, made from what that has shipped. It is a trace folder like any
//! other, and gets only records that a signed checkpoint covers.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, BufWriter, Seek, Write};
use std::os::unix::fs::FileExt;

use bytes::Bytes;

use super::merkle::Frontier;
use super::note::{Checkpoint, Verifier};
use super::read::{Fault, Header, Stored};
use super::tiles::{Tiler, WIDTH, next_entry, tile_name};
use crate::segment::{self, Folder, Position, leaf_hash, write_durably};

const SEGMENT: u64 = 32 << 20;
const BATCH: usize = 1 << 20;

#[derive(Debug)]
pub struct Mirror {
    folder: Folder,
    verifier: Verifier,
    /// `None` while it is empty.
    end: Option<(Position, Frontier, Checkpoint)>,
}

/// What is wrong with a shipped log.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Mismatch {
    /// It has signed two histories.
    Fork(String),
    /// It has less than it had.
    Cut(String),
    Damaged(String),
    /// Nothing is known of it, since it or the copy cannot be reached.
    Unread(String),
}

/// Gives a shipped file by its name.
type Shipped<'a> = &'a dyn Fn(&str) -> Result<Option<Bytes>, String>;

impl Mirror {
    /// A copy that is damaged starts again.
    pub fn open(folder: Folder, verifier: Verifier) -> Self {
        let end = || {
            let mut walk = Stored::open(folder.clone())?.walk_newest()?;
            while walk.advance()? {}
            Ok::<_, Fault>((walk.end(), walk.tree().clone(), walk.checkpoint().clone()))
        };
        let end = end().inspect_err(|_| drop(fs::remove_dir_all(&folder.path))).ok();
        Self { folder, verifier, end }
    }

    /// How many records it covers.
    pub fn size(&self) -> u64 {
        self.end.as_ref().map_or(0, |(_, tree, _)| tree.size())
    }

    /// Takes in what is new, and gives the checkpoint. The log must still have all that was `seen`
    /// of it before, and the `least` number of records that its gateway says it has shipped.
    pub fn follow(
        &mut self,
        read: Shipped<'_>,
        seen: Option<&Checkpoint>,
        least: u64,
    ) -> Result<Option<String>, Mismatch> {
        let least = least.max(self.size()).max(seen.map_or(0, |it| it.size));
        let Some(note) = read("checkpoint").map_err(Mismatch::Unread)? else {
            return if least == 0 {
                Ok(None)
            } else {
                Err(Mismatch::Cut(format!("its checkpoint is gone, and covered {least} records")))
            };
        };
        let to = self.verifier.open(&String::from_utf8_lossy(&note));
        let to =
            to.map_err(|error| Mismatch::Damaged(format!("its checkpoint is bad: {error}")))?;
        if to.size < least {
            return Err(Mismatch::Cut(format!(
                "its checkpoint has the size {}, and it had {least}",
                to.size
            )));
        }
        let start = match &self.end {
            Some((_, tree, _)) => tree.clone(),
            None => {
                read("start")
                    .map_err(Mismatch::Unread)?
                    .and_then(|it| Tiler::parse(str::from_utf8(&it).ok()?))
                    .unwrap_or_default()
                    .tree
            }
        };
        let (mut tree, mut spool) = (start.clone(), None);
        let differs = |tree: &Frontier| {
            seen.is_some_and(|it| it.size == tree.size() && it.root != tree.root())
        };
        let mut is_fork = differs(&tree);
        while tree.size() < to.size {
            let (index, passed) = (tree.size() / WIDTH as u64, tree.size() as usize % WIDTH);
            let width = (to.size - index * WIDTH as u64).min(WIDTH as u64) as usize;
            let name = tile_name("entries", index, width);
            let bundle = read(&name)
                .map_err(Mismatch::Unread)?
                .ok_or_else(|| Mismatch::Cut(format!("{name} is gone")))?;
            let (mut rest, out) = (&*bundle, self.spool(&mut spool)?);
            for place in 0..width {
                let record = next_entry(&mut rest).filter(|it| !it.contains(&b'\n'));
                let record = record.ok_or_else(|| {
                    Mismatch::Damaged(format!("{name} is no bundle of {width} records"))
                })?;
                if place >= passed {
                    tree.push(leaf_hash(record));
                    is_fork |= differs(&tree);
                    out.write_all(record).and_then(|()| out.write_all(b"\n"))?;
                }
            }
        }
        if is_fork || tree.root() != to.root {
            let is_whole = || {
                super::verify_tiles(
                    &|name| read(name)?.map(Vec::from).ok_or_else(String::new),
                    &self.verifier,
                    None,
                )
                .is_ok()
            };
            return Err(match is_fork || start.size() == to.size || is_whole() {
                true => Mismatch::Fork(format!(
                    "its checkpoint at {} does not extend the last that was seen",
                    to.size
                )),
                false => Mismatch::Damaged(format!(
                    "the records from {} on do not match its checkpoint at {}",
                    start.size(),
                    to.size
                )),
            });
        }
        if let Some(spool) = spool {
            let mut file = spool.into_inner().map_err(io::Error::from)?;
            file.rewind().and_then(|()| self.append(start, BufReader::new(file), &to))?;
        }
        Ok(Some(self.verifier.note(&to)))
    }

    fn spool<'a>(
        &self,
        spool: &'a mut Option<BufWriter<File>>,
    ) -> io::Result<&'a mut BufWriter<File>> {
        Ok(match spool.take() {
            Some(made) => spool.insert(made),
            None => {
                crate::keys::make_folder(&self.folder.path)?;
                spool.insert(BufWriter::new(tempfile::tempfile_in(&self.folder.path)?))
            }
        })
    }

    fn append(
        &mut self,
        mut tree: Frontier,
        records: impl BufRead,
        to: &Checkpoint,
    ) -> io::Result<()> {
        let (mut batch, mut start) = (Vec::new(), tree.clone());
        for record in records.split(b'\n') {
            let record = record?;
            let continues = || {
                memchr::memmem::find(
                    record.get(..64).unwrap_or(&record),
                    br#""kind":"continuation""#,
                )
                .is_some()
            };
            if batch.len() > BATCH && !continues() {
                self.write(
                    &start,
                    std::mem::take(&mut batch),
                    (&tree, Checkpoint::unsigned(&tree)),
                )?;
                start = tree.clone();
            }
            tree.push(segment::push_line(&mut batch, &record));
        }
        self.write(&start, batch, (&tree, to.clone()))
    }

    fn write(
        &mut self,
        start: &Frontier,
        mut batch: Vec<u8>,
        (tree, at): (&Frontier, Checkpoint),
    ) -> io::Result<()> {
        let end = match &self.end {
            Some((end, ..)) if end.offset < SEGMENT => *end,
            full => {
                let last = full
                    .as_ref()
                    .map_or_else(|| Checkpoint::unsigned(start), |(.., last)| last.clone());
                let header =
                    Header::batch((&self.verifier.origin, &[]), start, &BTreeSet::new(), &last);
                let content = [self.folder.format.as_bytes(), b"\n", &header].concat();
                write_durably(&self.folder.file(start.size()), &content)?;
                Position { segment: start.size(), offset: content.len() as u64 }
            }
        };
        segment::push_commit(&mut batch, &at.to_line());
        let file = File::options().write(true).open(self.folder.file(end.segment))?;
        file.set_len(end.offset)?;
        file.write_all_at(&batch, end.offset)?;
        file.sync_data()?;
        self.end =
            Some((Position { offset: end.offset + batch.len() as u64, ..end }, tree.clone(), at));
        Ok(())
    }
}

impl From<io::Error> for Mismatch {
    fn from(error: io::Error) -> Self {
        Self::Unread(format!("the hub cannot write its copy: {error}"))
    }
}
