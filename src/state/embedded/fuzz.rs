//! What a damaged journal gives is what was written there.

#![allow(
    clippy::unwrap_used,
    clippy::indexing_slicing,
    clippy::string_slice,
    reason = "a panic is a finding"
)]

use std::collections::BTreeMap;
use std::io;
use std::sync::LazyLock;

use bytes::Bytes;
use tempfile::TempDir;

use super::journal::{Journal, Label};
use crate::keys::DataFolder;
use crate::segment::fuzz::Original;
use crate::segment::{Appender, Position};

type Changes = BTreeMap<Position, (String, Bytes)>;

static WRITTEN: LazyLock<(Original, DataFolder, Changes, TempDir)> = LazyLock::new(|| {
    let place = tempfile::tempdir().unwrap();
    let data = DataFolder::open(place.path(), None, None).unwrap();
    let journal = Journal::new(data.layout.journal(), data.keys.clone());
    let mut appender =
        Appender::resume(journal.folder.clone(), journal.check(true).unwrap().end).unwrap();
    for (seq, key) in (0..).zip(["a", "b", "a", "c"]) {
        if seq == 2 {
            appender.roll(1, &journal.header(1, appender.end().offset, None).unwrap()).unwrap();
        }
        let label =
            Label { key: key.into(), revision: Some(seq), expires: None, record: "".into() };
        let mut batch = Vec::new();
        journal.push(&mut batch, appender.end(), &label, &seq.to_be_bytes()).unwrap();
        Journal::push_commit(&mut batch, Some(seq));
        appender.append(&batch).unwrap();
    }
    appender.close().unwrap();
    let all = changes(&data).unwrap();
    (Original::of(journal.folder), data, all, place)
});

pub fn read(input: &[u8]) {
    let (original, data, written, _) = &*WRITTEN;
    let has_mark = original.damage(input);
    match changes(data) {
        // Whoever mends the tags can drop a change, and cannot forge or move one.
        Ok(found) if Original::mends_tags(input) => {
            assert!(found.iter().all(|(at, change)| written.get(at) == Some(change)));
        }
        Ok(found) if has_mark => assert_eq!(found, *written),
        Ok(found) => assert!(found.iter().eq(written.iter().take(found.len()))),
        Err(error) => assert!(input.len() > 5, "{error}"),
    }
}

fn changes(data: &DataFolder) -> io::Result<Changes> {
    let (journal, mut all) =
        (Journal::new(data.layout.journal(), data.keys.clone()), Changes::new());
    journal.replay(journal.check(false)?.end.segment, |at, _, label, value| {
        all.insert(at, (label.key, value));
        Ok(())
    })?;
    Ok(all)
}
