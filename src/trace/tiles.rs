//! A trace as static files, in the layout of C2SP `tlog-tiles`.
//!
//! Pruning saves the unfinished tiles at its edge. An export starts with those, and in its first
//! bundle the records that were pruned are empty.

use std::fs;
use std::path::Path;

use super::merkle::{Frontier, Hash, node_hash};
use super::note::{Checkpoint, Verifier};
use super::prune::pruned_before;
use super::read::{Fault, Record, Stored, Walk, check_prefix};
use crate::segment::{leaf_hash, write_durably};

pub(super) const WIDTH: usize = 256;
const EDGE: &str = "aegis-edge 1";

/// Writes the trace below `folder`, and gives the number of records. The checkpoint is written
/// last, so an export that was cut short does not pass for a whole one.
pub fn export(stored: &Stored, verifier: &Verifier, folder: &Path) -> Result<u64, Fault> {
    let mut write = |name: String, content: &[u8]| {
        let path = folder.join(name);
        let written = path
            .parent()
            .map_or(Ok(()), fs::create_dir_all)
            .and_then(|()| fs::write(&path, content));
        written.map_err(|error| Fault::Other(format!("cannot write {}: {error}", path.display())))
    };
    let mut packer = Packer::resume(stored, edge(stored)?)?;
    let first = packer.size();
    while packer.advance(&mut write)? {}
    packer.finish(&mut write)?;
    write("checkpoint".into(), packer.walk.publish(verifier)?.as_bytes())?;
    Ok(packer.size() - first)
}

/// Turns a trace into tiles, a batch at a time.
pub(super) struct Packer {
    pub tiler: Tiler,
    /// The unfinished one.
    bundle: Vec<u8>,
    pub walk: Walk,
}

impl Packer {
    /// Goes on where `tiler` is, which is at the end of a batch.
    pub fn resume(stored: &Stored, tiler: Tiler) -> Result<Self, Fault> {
        let size = tiler.tree.size();
        let start = size - size % WIDTH as u64;
        let first = start.max(stored.first());
        let (mut walk, mut bundle) =
            (stored.walk_to(first)?, vec![0; (first - start) as usize * 2]);
        while walk.tree().size() < size && walk.advance()? {
            walk.records()
                .filter(|it| it.seq >= first)
                .try_for_each(|it| pack(&it, &mut bundle))?;
        }
        match *walk.tree() == tiler.tree {
            true => Ok(Self { tiler, bundle, walk }),
            false => Err(Fault::Other(format!(
                "its first {size} records are not those that were tiled before"
            ))),
        }
    }

    pub fn size(&self) -> u64 {
        self.tiler.tree.size()
    }

    /// Gives the tiles that the next batch fills, and whether there was one.
    pub fn advance(&mut self, sink: Sink<'_>) -> Result<bool, Fault> {
        if !self.walk.advance()? {
            return Ok(false);
        }
        for record in self.walk.records() {
            pack(&record, &mut self.bundle)?;
            if (record.seq + 1) % WIDTH as u64 == 0 {
                sink(
                    tile_name("entries", record.seq / WIDTH as u64, WIDTH),
                    &std::mem::take(&mut self.bundle),
                )?;
            }
            self.tiler.push(record.hash, sink)?;
        }
        Ok(true)
    }

    /// Gives the unfinished tiles.
    pub fn finish(&self, sink: Sink<'_>) -> Result<(), Fault> {
        if !self.bundle.is_empty() {
            sink(
                tile_name("entries", self.size() / WIDTH as u64, self.size() as usize % WIDTH),
                &self.bundle,
            )?;
        }
        self.tiler.finish(sink)
    }
}

fn pack(record: &Record<'_>, bundle: &mut Vec<u8>) -> Result<(), Fault> {
    let length = u16::try_from(record.bytes.len())
        .map_err(|_| Fault::at(record.seq, "it is too long for a tile"))?;
    bundle.extend(length.to_be_bytes().iter().chain(record.bytes));
    Ok(())
}

/// Saves what an export needs of the records before `first`.
pub(super) fn save_edge(stored: &Stored, first: u64) -> Result<(), Fault> {
    let mut tiler = edge(stored)?;
    let mut walk = stored.walk_from(tiler.tree.size())?;
    while tiler.tree.size() < first && walk.advance()? {
        walk.records().try_for_each(|record| tiler.push(record.hash, &mut |_, _| Ok(())))?;
    }
    write_durably(&stored.folder.path.join("edge"), tiler.spell().as_bytes())
        .map_err(|error| stored.failure(&error))
}

pub(super) fn edge(stored: &Stored) -> Result<Tiler, Fault> {
    let path = stored.folder.path.join("edge");
    if stored.first() == 0 && !path.exists() {
        return Ok(Tiler::default());
    }
    let read = || {
        let tiler = Tiler::parse(&fs::read_to_string(&path).ok()?)?;
        (*stored.walk_from(tiler.tree.size()).ok()?.tree() == tiler.tree).then_some(tiler)
    };
    read().ok_or_else(|| Fault::Other(format!("{} is missing or damaged", path.display())))
}

/// Checks an export's records and hash tiles against its checkpoint, and gives that.
pub fn verify_export(
    folder: &Path,
    verifier: &Verifier,
    earlier: Option<&Checkpoint>,
) -> Result<Checkpoint, Fault> {
    let read = |name: &str| fs::read(folder.join(name)).map_err(|error| format!("{name}: {error}"));
    verify_tiles(&read, verifier, earlier)
}

/// The same, wherever the files are.
pub fn verify_tiles(
    read: &dyn Fn(&str) -> Result<Vec<u8>, String>,
    verifier: &Verifier,
    earlier: Option<&Checkpoint>,
) -> Result<Checkpoint, Fault> {
    let note = read("checkpoint").map_err(Fault::Other)?;
    let note = String::from_utf8_lossy(&note);
    let beside = verifier.for_origin(note.lines().next().unwrap_or_default().trim());
    let checkpoint = (beside.as_ref().unwrap_or(verifier).open(&note))
        .map_err(|error| Fault::Other(format!("the export's checkpoint is bad: {error}")))?;
    let mut compare = |name: String, computed: &[u8]| match read(&name).map_err(Fault::Other)? {
        stored if stored == computed => Ok(()),
        _ => Err(Fault::Other(format!("{name} does not match the records below it"))),
    };
    let width_at = |level: usize, index: u64| {
        ((checkpoint.size >> (8 * level)) - index * WIDTH as u64).min(WIDTH as u64) as usize
    };
    let is_there = |index: &u64| read(&tile_name("entries", *index, width_at(0, *index))).is_ok();
    let start =
        (0..checkpoint.size.div_ceil(WIDTH as u64)).find(is_there).unwrap_or(0) * WIDTH as u64;
    let tiler = Tiler::resume(start, |level| {
        let (index, count) =
            ((start >> (8 * level)) / WIDTH as u64, (start >> (8 * level)) as usize % WIDTH);
        let tile = || read(&tile_name(&level.to_string(), index, width_at(level, index))).ok();
        if count == 0 { Some(Vec::new()) } else { tile()?.get(..count * 32).map(Vec::from) }
    });
    let mut tiler = tiler.ok_or_else(|| Fault::at(0, "it is missing"))?;
    let (mut prefix, mut kept_from, mut pruned) = (tiler.tree.clone(), start, 0);
    for first in (start..checkpoint.size).step_by(WIDTH) {
        let (index, width) = (first / WIDTH as u64, (checkpoint.size - first).min(WIDTH as u64));
        let [bundle, hashes] =
            ["entries", "0"].map(|level| read(&tile_name(level, index, width as usize)));
        let lost = |cause| Fault::at(first, cause);
        let (bundle, hashes) = (bundle.map_err(lost)?, hashes.map_err(lost)?);
        let (mut rest, mut hashes) = (bundle.as_slice(), hashes.chunks(32));
        for seq in first..first + width {
            let leaf =
                match (next_entry(&mut rest), hashes.next().and_then(|it| Hash::try_from(it).ok()))
                {
                    (Some([]), leaf) if seq == kept_from => leaf.inspect(|_| kept_from += 1),
                    (Some(record), leaf) => {
                        pruned = pruned.max(pruned_before(record).unwrap_or(0));
                        leaf.filter(|leaf| *leaf == leaf_hash(record))
                    }
                    (None, _) => None,
                };
            let leaf =
                leaf.ok_or_else(|| Fault::at(seq, "it does not match its hash in the tree"))?;
            tiler.push(leaf, &mut compare)?;
            if earlier.is_some_and(|earlier| seq < earlier.size) {
                prefix.push(leaf);
            }
        }
        if !rest.is_empty() {
            return Err(Fault::at(first + width, "its bundle holds bytes that nothing signs"));
        }
    }
    if pruned < kept_from {
        return Err(Fault::at(pruned, "it is missing"));
    }
    tiler.finish(&mut compare)?;
    if tiler.tree.root() != checkpoint.root {
        return Err(Fault::among(
            0,
            checkpoint.size,
            "the records do not match the signed checkpoint",
        ));
    }
    earlier.map_or(Ok(()), |earlier| check_prefix(&prefix, earlier))?;
    Ok(checkpoint)
}

pub(super) fn next_entry<'a>(bundle: &mut &'a [u8]) -> Option<&'a [u8]> {
    let (length, rest) = bundle.split_first_chunk()?;
    let (entry, rest) = rest.split_at_checked(usize::from(u16::from_be_bytes(*length)))?;
    *bundle = rest;
    Some(entry)
}

type Sink<'a> = &'a mut dyn FnMut(String, &[u8]) -> Result<(), Fault>;

/// Turns a run of leaves into hash tiles. Level L holds the tree's nodes at height 8L.
#[derive(Default)]
pub(super) struct Tiler {
    pub tree: Frontier,
    /// The unfinished tile of each level.
    levels: [Vec<u8>; 8],
}

impl Tiler {
    pub fn spell(&self) -> String {
        format!(
            "{EDGE}\n{}\n{}\n",
            self.tree.size(),
            self.levels.each_ref().map(hex::encode).join("\n")
        )
    }

    pub fn parse(text: &str) -> Option<Self> {
        let mut lines = text.strip_prefix(EDGE)?.lines().skip(1);
        Self::resume(lines.next()?.parse().ok()?, |_| hex::decode(lines.next()?).ok())
    }

    /// `unfinished` gives that tile of each level in turn.
    fn resume(size: u64, mut unfinished: impl FnMut(usize) -> Option<Vec<u8>>) -> Option<Self> {
        let (mut levels, mut peaks) = (Self::default().levels, Vec::new());
        for (level, tile) in levels.iter_mut().enumerate() {
            let mut part = Frontier::default();
            *tile = unfinished(level)?;
            tile.as_chunks().0.iter().for_each(|node| part.push(*node));
            peaks.splice(..0, part.peaks().iter().copied());
        }
        Some(Self { tree: Frontier::resume(size, peaks)?, levels })
    }

    fn push(&mut self, leaf: Hash, sink: Sink<'_>) -> Result<(), Fault> {
        let mut nodes = vec![leaf];
        self.tree.push_watching(leaf, |height, left, right| {
            if height % 8 == 0 {
                nodes.push(node_hash(left, right));
            }
        });
        for (level, (tile, node)) in self.levels.iter_mut().zip(nodes).enumerate() {
            tile.extend(node);
            if tile.len() == WIDTH * 32 {
                let index = (self.tree.size() >> (8 * level)) / WIDTH as u64 - 1;
                sink(tile_name(&level.to_string(), index, WIDTH), &std::mem::take(tile))?;
            }
        }
        Ok(())
    }

    fn finish(&self, sink: Sink<'_>) -> Result<(), Fault> {
        for (level, tile) in self.levels.iter().enumerate().filter(|(_, tile)| !tile.is_empty()) {
            let index = (self.tree.size() >> (8 * level)) / WIDTH as u64;
            sink(tile_name(&level.to_string(), index, tile.len() / 32), tile)?;
        }
        Ok(())
    }
}

pub(super) fn tile_name(level: &str, index: u64, width: usize) -> String {
    let (mut name, mut rest) = (format!("{:03}", index % 1000), index / 1000);
    while rest > 0 {
        (name, rest) = (format!("x{:03}/{name}", rest % 1000), rest / 1000);
    }
    let partial = if width < WIDTH { format!(".p/{width}") } else { String::new() };
    format!("tile/{level}/{name}{partial}")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tiles_are_named_as_the_specification_says() {
        assert_eq!(tile_name("0", 1_234_067, 256), "tile/0/x001/x234/067");
        assert_eq!(tile_name("entries", 5, 17), "tile/entries/005.p/17");
    }

    /// The specification's own example is a tree of 70,000 leaves.
    #[test]
    fn a_large_tree_has_the_expected_tiles() {
        let (mut tiler, mut names) = (Tiler::default(), Vec::new());
        let mut sink = |name, _: &[u8]| {
            names.push(name);
            Ok(())
        };
        (0..70_000).for_each(|_| tiler.push([0; 32], &mut sink).unwrap());
        tiler.finish(&mut sink).unwrap();
        assert_eq!(names.iter().filter(|name| name.starts_with("tile/0/")).count(), 274);
        assert!(names.contains(&"tile/1/000".to_owned()));
        assert_eq!(
            names[names.len() - 3..],
            ["tile/0/273.p/112", "tile/1/001.p/17", "tile/2/000.p/1"]
        );
    }
}
