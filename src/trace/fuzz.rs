//! A trace that verifies has the records that were written.

#![allow(
    clippy::unwrap_used,
    clippy::indexing_slicing,
    clippy::string_slice,
    reason = "a panic is a finding"
)]

use std::sync::LazyLock;

use serde_json::json;
use tempfile::TempDir;

use super::encode::Encoded;
use super::log::Log;
use super::queue::{Effect, Entry};
use super::{Checked, Proof, Stored, Verifier};
use crate::keys::DataFolder;
use crate::segment::fuzz::Original;

static WRITTEN: LazyLock<(Original, Verifier, Vec<Vec<u8>>, TempDir)> = LazyLock::new(|| {
    let place = tempfile::tempdir().unwrap();
    let data = DataFolder::open(place.path(), None, None).unwrap();
    let (mut log, _) = Log::resume(Checked::read(&data).unwrap(), 700).unwrap();
    for count in [1, 3, 2, 1, 2] {
        let entry = |n: usize| Encoded::new("event", &json!({ "n": n })).unwrap();
        let entry = |n| Entry { record: entry(n), effect: Effect::Opens, waiter: None };
        log.reserve(0).unwrap();
        log.seal(&Vec::from_iter((0..count).map(entry)));
        log.flush().unwrap();
    }
    log.close().unwrap();
    let all = records(&Stored::open(data.layout.trace()).unwrap());
    (Original::of(data.layout.trace()), log.verifier().clone(), all, place)
});

pub fn read(input: &[u8]) {
    let ((original, verifier, written, _), text) = (&*WRITTEN, String::from_utf8_lossy(input));
    assert!(verifier.open(&text).is_err());
    let _ = (text.parse::<Verifier>(), Proof::parse(&text));
    let has_mark = original.damage(input);
    let stored = Stored::open(original.folder.clone());
    match stored.and_then(|it| it.verify(verifier, None).map(|_| records(&it))) {
        Ok(found) if has_mark => assert_eq!(found, *written),
        Ok(found) => assert!(written.starts_with(&found)),
        Err(fault) => assert!(input.len() > 5, "{fault}"),
    }
}

fn records(stored: &Stored) -> Vec<Vec<u8>> {
    let (mut walk, mut all) = (stored.walk().unwrap(), Vec::new());
    while walk.advance().unwrap() {
        all.extend(walk.records().map(|it| it.bytes.to_vec()));
    }
    all
}
