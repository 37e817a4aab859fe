//! The ledger, from the trace.
//!
//! `index/counters` holds it as of the start of some segment, so that a start reads only the records
//! after that. Like all of the index it may be deleted, and one that does not fit is passed over.
//! Pruning first puts one beside the trace, to stand for the records that go.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::Duration;

use memchr::memmem::Finder;
use serde::{Deserialize, Serialize};

use super::ledger::{Booked, Booking, Closing, Lane, Ledger};
use crate::call::{Cost, Decision, Executed};
use crate::clock::Time;
use crate::config::Config;
use crate::keys::DataFolder;
use crate::source::Problem;
use crate::trace::{Charge, Claim, Fault, Stored};

const FORMAT: &str = "aegis-counters 1";

pub struct Rebuild<'a> {
    pub config: &'a Config,
    pub data: &'a DataFolder,
    /// Nothing that lasts beyond this is forgotten.
    pub now: Time,
    /// When the oldest approval that is still kept was asked for.
    pub oldest_approval: Option<Time>,
}

#[derive(Serialize, Deserialize)]
struct Snapshot {
    origin: String,
    /// The first segment that is not in it.
    next: u64,
    ledger: Ledger,
    /// The calls that have no outcome yet, by their `seq`.
    open: BTreeMap<u64, Booked>,
}

/// What the ledger needs of a decision record.
#[derive(Deserialize)]
struct Admitted {
    seq: u64,
    time: Time,
    decision: Decision,
    enforced: bool,
    #[serde(default)]
    admitted: bool,
    cost: Option<Cost>,
    #[serde(default)]
    limits: Vec<Charge>,
    #[serde(default)]
    claims: Vec<Claim>,
}

#[derive(Deserialize)]
struct Ended {
    call: u64,
}

impl Rebuild<'_> {
    /// As it stood when the gateway last ran. A call that had no outcome stays charged.
    pub(super) fn ledger(&self) -> Result<Ledger, Problem> {
        let Some((stored, mut snapshot)) = self.start().map_err(damaged)? else {
            return Ok(Ledger::new(&self.config.limits));
        };
        snapshot.advance(&stored, u64::MAX, self.now).map_err(damaged)?;
        let unknown = Closing::without_reply(Executed::Unknown, Time::now());
        snapshot.open.values().for_each(|booked| snapshot.ledger.close(booked, &unknown));
        snapshot.ledger.forget_expired(self.now);
        Ok(snapshot.ledger)
    }

    /// Brings the ledger in this file up to the newest segment.
    pub fn save(&self, path: PathBuf) -> Result<(), Problem> {
        let Some((stored, mut snapshot)) = self.start().map_err(damaged)? else { return Ok(()) };
        let newest = stored.segments().last().copied().unwrap_or_default();
        snapshot.advance(&stored, newest, self.now).map_err(damaged)?;
        snapshot.next = newest;
        let write = |path: &Path| {
            let body = serde_json::to_string(&snapshot)?;
            std::fs::create_dir_all(path.parent().unwrap_or(path))?;
            crate::segment::write_durably(path, format!("{}\n{body}", self.seal(&body)).as_bytes())
        };
        write(&path).map_err(|error: std::io::Error| {
            Problem::error(format!("cannot write {}: {error}", path.display()))
        })
    }

    /// `None` if no record can matter.
    fn start(&self) -> Result<Option<(Stored, Snapshot)>, Fault> {
        let tools = self.config.upstreams.values().flat_map(|upstream| upstream.tools.values());
        let claims = tools.flat_map(|tool| tool.once.iter().chain(&tool.one_at_a_time));
        let windows = self.config.limits.iter().filter_map(|limit| limit.per);
        // The slack is for a call that ran long, and for a claim that outlasts its call.
        let longest = claims.map(|same| same.within).chain(windows).max();
        let since =
            longest.map(|longest| self.now.before(longest + Duration::from_secs(24 * 3600)));
        let Some(since) = since.into_iter().chain(self.oldest_approval).min() else {
            return Ok(None);
        };

        let stored = Stored::open(self.data.layout.trace())?;
        let fits = |saved: &Snapshot| {
            (saved.origin == stored.origin()
                || stored.handovers().iter().any(|it| it.from.origin == saved.origin))
                && stored.segments().contains(&saved.next)
        };
        let newest = self.saved(&self.data.layout.counters()).ok().flatten().filter(fits);
        let saved = match newest.filter(|it| it.ledger.is_for(&self.config.limits)) {
            // The records behind this one are gone, so it is used for as much as it still says.
            None => (self.saved(&self.data.layout.pruned_counters())?.filter(fits))
                .map(|it| Snapshot { ledger: it.ledger.adapted(&self.config.limits), ..it }),
            newest => newest,
        };
        let earliest = saved.as_ref().map_or(0, |saved| saved.next);
        for &next in stored.segments().iter().rev().take_while(|&&segment| segment > earliest) {
            if stored.started(next)?.is_some_and(|time| time < since) {
                return Ok(Some((stored.clone(), self.empty(&stored, next))));
            }
        }
        let snapshot = saved.unwrap_or_else(|| self.empty(&stored, stored.first()));
        Ok(Some((stored, snapshot)))
    }

    fn empty(&self, stored: &Stored, next: u64) -> Snapshot {
        let (ledger, open) = (Ledger::new(&self.config.limits), BTreeMap::new());
        Snapshot { origin: stored.origin().to_owned(), next, ledger, open }
    }

    fn saved(&self, file: &Path) -> Result<Option<Snapshot>, Fault> {
        let bad =
            |cause: &dyn std::fmt::Display| Fault::Other(format!("{}: {cause}", file.display()));
        let text = match std::fs::read_to_string(file) {
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => return Ok(None),
            text => text.map_err(|error| bad(&error))?,
        };
        let sealed = text.split_once('\n').filter(|(seal, body)| *seal == self.seal(body));
        let saved = sealed.and_then(|(_, body)| serde_json::from_str(body).ok());
        saved.map(Some).ok_or_else(|| bad(&"it was changed, or a later version wrote it"))
    }

    fn seal(&self, body: &str) -> String {
        format!("{FORMAT} {}", self.data.keys.hash("ledger", [body.as_bytes()]))
    }
}

impl Snapshot {
    /// Takes in the records before `end`.
    fn advance(&mut self, stored: &Stored, end: u64, now: Time) -> Result<(), Fault> {
        let [limits, claims, outcome] =
            [r#","limits":[{"#, r#","claims":[{"#, r#","kind":"outcome","#].map(Finder::new);
        let (mut walk, mut latest) = (stored.walk_from(self.next)?, Time::default());
        while walk.checkpoint().size < end && walk.advance()? {
            for record in walk.records() {
                let bad = |error: serde_json::Error| Fault::Record {
                    seq: record.seq,
                    cause: error.to_string(),
                };
                let has = |field: &Finder<'_>| field.find(record.bytes).is_some();
                if !self.open.is_empty() && has(&outcome) {
                    let Ended { call } = serde_json::from_slice(record.bytes).map_err(bad)?;
                    if let Some(booked) = self.open.remove(&call) {
                        self.ledger
                            .close(&booked, &serde_json::from_slice(record.bytes).map_err(bad)?);
                    }
                } else if has(&limits) || has(&claims) {
                    let admitted: Admitted = serde_json::from_slice(record.bytes).map_err(bad)?;
                    latest = admitted.time;
                    self.book(admitted);
                }
                if record.seq % 1_000_000 == 0 {
                    self.ledger.forget_expired(latest.min(now));
                }
            }
        }
        self.ledger.forget_expired(latest.min(now));
        Ok(())
    }

    fn book(
        &mut self,
        Admitted { seq, time, decision, enforced, admitted, cost, limits, claims }: Admitted,
    ) {
        let lane = match (enforced, decision < Decision::ApprovalNeeded) {
            _ if !admitted => return,
            (true, _) => Lane::Enforced,
            (false, true) => Lane::Shadow,
            (false, false) => Lane::Excess,
        };
        let mut booked = self.ledger.book(Booking {
            time,
            lane,
            cost: cost.unwrap_or_default(),
            limits,
            claims,
        });
        self.ledger.recorded(&mut booked, seq);
        self.open.insert(seq, booked);
    }
}

fn damaged(fault: Fault) -> Problem {
    Problem::error(format!("cannot tell what has been spent, since the trace is damaged: {fault}"))
        .help("nothing was changed; restore the data folder")
}
