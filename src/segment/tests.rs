use super::*;

/// A log of three batches as a crash leaves it, and where the last batch starts and ends.
fn crashed() -> (tempfile::TempDir, Folder, Vec<u8>, std::ops::Range<usize>) {
    let dir = tempfile::tempdir().unwrap();
    let folder = Folder { path: dir.path().into(), format: "test 1" };
    let mut appender = Appender::create(folder.clone(), 0, b"").unwrap();
    let mut last = 0;
    for size in [10, 20, 700] {
        let mut batch = Vec::new();
        push_line(&mut batch, &vec![b'a'; size]);
        push_line(&mut batch, &vec![b'b'; size]);
        push_commit(&mut batch, "seal");
        last = appender.end().offset as usize;
        appender.append(&batch).unwrap();
    }
    let mut bytes = fs::read(folder.file(0)).unwrap();
    bytes.truncate(4096);
    (dir, folder, bytes, last..appender.end().offset as usize)
}

fn batches(folder: &Folder, bytes: &[u8]) -> Result<usize, Damage> {
    fs::write(folder.file(0), bytes).unwrap();
    let mut reader = Reader::open(folder, 0, folder.mark().unwrap())?;
    let (mut count, mut batch) = (0, Batch::default());
    while reader.next(&mut batch)? {
        count += 1;
    }
    Ok(count)
}

#[test]
fn a_write_that_stops_at_any_byte_is_a_torn_tail() {
    let (_dir, folder, bytes, last) = crashed();
    for cut in last.clone() {
        let expected = if cut == last.end - 1 { 3 } else { 2 };
        let mut torn = bytes.clone();
        torn[cut..].fill(0);
        assert_eq!(batches(&folder, &torn).unwrap(), expected, "zeros from {cut}");
        assert_eq!(batches(&folder, &bytes[..cut]).unwrap(), expected, "cut at {cut}");
    }
}

#[test]
fn a_sector_that_never_reached_the_disk_is_a_torn_tail() {
    let (_dir, folder, bytes, last) = crashed();
    for hole in [last.start..512, 512..1024, 1024..1536] {
        let mut torn = bytes.clone();
        torn[hole].fill(0);
        assert_eq!(batches(&folder, &torn).unwrap(), 2);
    }
}

#[test]
fn a_changed_byte_is_never_taken_for_a_torn_tail() {
    let (_dir, folder, bytes, last) = crashed();
    for at in 0..last.end {
        for new in [bytes[at] ^ 1, !bytes[at]] {
            let mut changed = bytes.clone();
            changed[at] = new;
            assert!(batches(&folder, &changed).is_err(), "byte {at} set to {new}");
        }
    }
}

#[test]
fn a_cut_below_the_mark_is_damage() {
    let (_dir, folder, bytes, last) = crashed();
    folder.set_mark(Position { segment: 0, offset: last.end as u64 }).unwrap();
    assert!(batches(&folder, &bytes[..last.start]).unwrap_err().cause.contains("cut short"));
}
