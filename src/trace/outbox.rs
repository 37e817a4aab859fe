//! What of a trace has yet to be shipped, as the files of C2SP `tlog-tiles`.
//!
//! `trace/shipped` has the origin and the unfinished tiles as of the last shipment that arrived.

use std::collections::BTreeSet;
use std::fs;

use bytes::Bytes;

use super::read::{Fault, Stored};
use super::tiles::{Packer, Tiler, WIDTH, edge};
use super::{Checkpoint, Summary, Verifier};
use crate::clock::Time;
use crate::segment::{Folder, write_durably};

/// Of one shipment, beyond its last batch.
const MAX_BYTES: usize = 4 << 20;

pub struct Outbox {
    folder: Folder,
    verifier: Verifier,
    packer: Packer,
    /// Nothing has been shipped, so a pruned trace has yet to say where it starts.
    is_new: bool,
    /// The unfinished tiles of the last shipment.
    sent: BTreeSet<String>,
}

/// Its files never change once they are written. The checkpoint goes last.
#[derive(Clone, Debug)]
pub struct Shipment {
    pub files: Vec<(String, Bytes)>,
    /// `None` while it is among records that an earlier key has signed.
    pub checkpoint: Option<String>,
    pub size: u64,
}

impl Outbox {
    /// `afresh` ships all that the trace has, whatever was shipped before.
    pub fn open(folder: Folder, verifier: Verifier, afresh: bool) -> Result<Self, Fault> {
        let stored = Stored::open(folder.clone())?;
        let saved =
            saved(&folder, &verifier).filter(|it| !afresh && it.tree.size() >= stored.first());
        let (is_new, tiler) = (saved.is_none(), saved.map_or_else(|| edge(&stored), Ok)?);
        Ok(Self {
            packer: Packer::resume(&stored, tiler)?,
            folder,
            verifier,
            is_new,
            sent: BTreeSet::new(),
        })
    }

    /// How many records had been shipped when the gateway last ran, and the time of the next.
    pub fn progress(folder: &Folder, verifier: &Verifier) -> (u64, Option<Time>) {
        let Some(size) = saved(folder, verifier).map(|it| it.tree.size()) else { return (0, None) };
        let next = Stored::open(folder.clone()).and_then(|it| it.fetch(&[size].into())).ok();
        (size, next.and_then(|it| serde_json::from_slice::<Summary>(it.get(&size)?).ok()?.time))
    }

    /// The first record that shipping still needs, once so many have been shipped.
    pub fn needs_from(shipped: u64) -> u64 {
        shipped - shipped % WIDTH as u64
    }

    /// The next shipment of the records before `size`, if there are any.
    pub fn pack(&mut self, size: u64) -> Result<Option<Shipment>, Fault> {
        let (packer, mut files, bytes) = (&mut self.packer, Vec::new(), std::cell::Cell::new(0));
        let before = packer.size();
        if before < size && std::mem::take(&mut self.is_new) && before > 0 {
            files.push(("start".into(), packer.tiler.spell().into()));
        }
        let mut add = |name, content: &[u8]| {
            bytes.set(bytes.get() + content.len());
            files.push((name, Bytes::copy_from_slice(content)));
            Ok(())
        };
        while packer.size() < size && bytes.get() < MAX_BYTES && packer.advance(&mut add)? {}
        if packer.size() == before {
            return Ok(None);
        }
        let (at, size) = (packer.walk.checkpoint(), packer.size());
        let checkpoint = self.verifier.accepts(at).then(|| self.verifier.note(at));
        if let Some(note) = &checkpoint {
            let sent = std::mem::take(&mut self.sent);
            packer.finish(&mut |name, content| {
                self.sent.insert(name.clone());
                if sent.contains(&name) { Ok(()) } else { add(name, content) }
            })?;
            add(format!("checkpoints/{size:020}"), note.as_bytes())?;
        }
        Ok(Some(Shipment { files, checkpoint, size }))
    }

    /// Notes that the last shipment has arrived. If this is lost, it is only shipped again.
    pub fn confirm(&self) {
        let text = format!("{}\n{}", self.verifier.origin, self.packer.tiler.spell());
        if let Err(error) = write_durably(&self.folder.path.join("shipped"), text.as_bytes()) {
            tracing::warn!(%error, "cannot note how far the trace is shipped");
        }
    }
}

impl Stored {
    /// Whether its first records are those of an earlier checkpoint. `None` if that cannot be read.
    pub fn extends(&self, earlier: &Checkpoint) -> Option<bool> {
        let mut walk = self.walk_to(earlier.size).ok()?;
        while walk.checkpoint().size < earlier.size && walk.advance().ok()? {}
        Some(walk.checkpoint().root == earlier.root)
    }
}

fn saved(folder: &Folder, verifier: &Verifier) -> Option<Tiler> {
    let text = fs::read_to_string(folder.path.join("shipped")).ok()?;
    Tiler::parse(text.strip_prefix(&verifier.origin)?.strip_prefix('\n')?)
}
