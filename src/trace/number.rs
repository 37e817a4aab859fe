//! One number for each record of a fleet.
//!
//! A fleet's logs have the origins `aegis/FLEET/1`, `aegis/FLEET/2` and so on, and a record's number is
//! its log's times [`LOG`], plus its `seq`. A lone gateway's log is log 0, so there the two are the same.

/// No log of a fleet holds more records.
pub const LOG: u64 = 100_000_000_000;

/// Takes `ORIGIN:SEQ`, or a number.
pub fn number_in(id: &str) -> Option<u64> {
    let (origin, seq) = id.rsplit_once(':').unwrap_or(("", id));
    seq.parse::<u64>().ok()?.checked_add(base_of(origin))
}

/// The number of a log's first record.
pub fn base_of(origin: &str) -> u64 {
    origin.split('/').nth(2).and_then(|log| log.parse::<u64>().ok()?.checked_mul(LOG)).unwrap_or(0)
}

/// That of another log of the same fleet.
pub fn origin_beside(origin: &str, log: u64) -> String {
    let fleet = origin.split('/').take(2).collect::<Vec<_>>().join("/");
    if log == 0 { fleet } else { format!("{fleet}/{log}") }
}
