//! The hub's view of the fleet. It copies each shipped log, and checks it against the last
//! checkpoint that it saw, which the database also keeps for a hub that has lost its disk.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use arc_swap::ArcSwap;
use futures_util::StreamExt;
use serde::Serialize;

use super::About;
use crate::call::{Mode, Name};
use crate::clock::Time;
use crate::keys::Layout;
use crate::segment::Folder;
use crate::services::{Objects, Postgres, Registration};
use crate::source::Problem;
use crate::state::{Change, Shared, Topic};
use crate::trace::{
    Event, Held, LOG, Mirror, Mismatch, Stored, Trace, Verifier, base_of, verify_tiles,
};

const AT_ONCE: usize = 16;
/// A log that has ended, and of which the hub has all, is looked at only so often.
const AUDIT_EVERY: Duration = Duration::from_secs(600);
/// For the running gateways to ship what they have.
const PATIENCE: Duration = Duration::from_secs(5);
/// A request that fails after so long has hung.
const SLOW: Duration = Duration::from_secs(1);
/// Of the logs that one answer names as incomplete.
const MAX_GAPS: usize = 20;

pub struct Hub {
    postgres: Arc<Postgres>,
    objects: Arc<Objects>,
    folder: PathBuf,
    /// That of the hub's own log.
    verifier: Verifier,
    copies: tokio::sync::Mutex<BTreeMap<u64, Copy>>,
    members: ArcSwap<Vec<Member>>,
}

/// The object store has hung in this round or audit, which then asks it nothing more.
type HasHung = Arc<AtomicBool>;

struct Copy {
    mirror: Mirror,
    checked: Option<Instant>,
    mismatch: Option<Mismatch>,
}

/// One log, and the gateway that writes it.
#[derive(Clone, Debug, Serialize)]
pub struct Member {
    pub origin: String,
    pub key: Verifier,
    pub name: String,
    pub is_hub: bool,
    pub state: State,
    pub version: String,
    pub mode: Mode,
    pub policy_version: Name,
    pub started: Time,
    pub seen: Time,
    pub problems: Vec<String>,
    /// How many records it last said that it has, and how many of them the hub has checked.
    pub records: u64,
    pub verified: u64,
    pub unshipped: u64,
    /// `fork`, `cut` or `damaged`.
    pub fault: Option<&'static str>,
    pub detail: Option<String>,
    #[serde(skip)]
    about: About,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum State {
    Running,
    Sealed,
    /// It has fallen silent without being sealed.
    Lost,
}

impl Hub {
    pub fn new(
        postgres: Arc<Postgres>,
        objects: Objects,
        folder: PathBuf,
        verifier: Verifier,
    ) -> Self {
        let (copies, members) = Default::default();
        Self { postgres, objects: objects.into(), folder, verifier, copies, members }
    }

    /// As of the last round.
    pub fn members(&self) -> Arc<Vec<Member>> {
        self.members.load_full()
    }

    /// Has the running gateways ship what they have, and takes that in. It does not wait for long.
    pub async fn gather(&self, trace: &Trace) -> Result<(), Problem> {
        let (asked, began) = (self.postgres.database.now().await?, Instant::now());
        let nudge = Change::delete(Topic::Shipping.prefix().into());
        self.postgres
            .commit_ahead(vec![nudge], asked)
            .await
            .map_err(|it| Problem::error(it.to_string()))?;
        loop {
            let all = self.postgres.logs::<About>().await?;
            let is_awaited = |it: &Registration<About>| {
                let about = it
                    .about
                    .as_ref()
                    .filter(|about| state(about, it.seen, asked) == State::Running);
                it.number != self.own()
                    && about.is_some_and(|it| it.shipped.is_some() && it.shipped_as_of < asked)
            };
            if began.elapsed() > PATIENCE || !all.iter().any(is_awaited) {
                return self.take_in(all, Some(asked), trace).await;
            }
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
    }

    pub async fn round(&self, trace: &Trace) -> Result<(), Problem> {
        self.take_in(self.postgres.logs().await?, None, trace).await
    }

    /// A gateway that has not shipped since it was `asked` to is behind.
    async fn take_in(
        &self,
        all: Vec<Registration<About>>,
        asked: Option<Time>,
        trace: &Trace,
    ) -> Result<(), Problem> {
        let (mut copies, now) = (self.copies.lock().await, self.postgres.database.now().await?);
        let has_hung = &HasHung::default();
        let all = Vec::from_iter(all.into_iter().map(|it| (copies.remove(&it.number), it)));
        let each = futures_util::stream::iter(all).map(|(copy, log)| async move {
            let (before, mut copy) = (
                copy.as_ref().and_then(|it| it.mismatch.clone()),
                self.follow(&log, copy, now, has_hung).await,
            );
            if log.about.is_none() {
                copy.iter_mut().for_each(|it| {
                    it.mismatch = Some(Mismatch::Damaged(
                        "no gateway of this fleet wrote its row in the database".into(),
                    ))
                });
            }
            let member = self.describe(&log, copy.as_ref(), (now, asked));
            if let Some((fault, detail)) = member
                .fault
                .zip(member.detail.clone())
                .filter(|(it, _)| before.as_ref().and_then(name) != Some(it))
            {
                tracing::error!(
                    origin = member.origin,
                    fault,
                    detail,
                    "a gateway's shipped trace is not what it was"
                );
                trace.event(Event::LogFault { origin: member.origin.clone(), fault, detail });
            }
            (member, copy.map(|it| (log.number, it)))
        });
        let (members, kept): (Vec<_>, Vec<_>) = each.buffered(AT_ONCE).unzip().await;
        copies.extend(kept.into_iter().flatten());
        self.members.store(members.into());
        Ok(())
    }

    /// The hub reads its own log where it writes it.
    async fn follow(
        &self,
        log: &Registration<About>,
        copy: Option<Copy>,
        now: Time,
        has_hung: &HasHung,
    ) -> Option<Copy> {
        let (about, number) = (log.about.clone().unwrap_or_default(), log.number);
        let (folder, verifier) = (self.folder_of(number), self.verifier.for_log(number));
        let is_done = |it: &Copy| {
            let is_fresh =
                it.checked.is_some_and(|at| at.elapsed() < AUDIT_EVERY) && it.mismatch.is_none();
            is_fresh
                && state(&about, log.seen, now) != State::Running
                && it.mirror.size() >= about.shipped.unwrap_or(0)
        };
        if number == self.own() || copy.as_ref().is_some_and(is_done) {
            return copy;
        }
        let (read, seen) = (
            self.reader(&verifier.origin, has_hung.clone()),
            log.witnessed.as_ref().and_then(|it| verifier.open(it).ok()),
        );
        let work = move || {
            let (mut mirror, earlier) = copy.map_or_else(
                || (Mirror::open(folder, verifier), None),
                |it| (it.mirror, it.mismatch),
            );
            let (note, mismatch) =
                match mirror.follow(&read, seen.as_ref(), about.shipped.unwrap_or(0)) {
                    Ok(note) => (note, None),
                    // An outage does not clear a fault.
                    Err(unread @ Mismatch::Unread(_)) => {
                        (None, earlier.filter(|it| name(it).is_some()).or(Some(unread)))
                    }
                    Err(mismatch) => (None, Some(mismatch)),
                };
            (note, Copy { mirror, checked: Some(Instant::now()), mismatch })
        };
        let (note, copy) = tokio::task::spawn_blocking(work).await.ok()?;
        if let Some(note) = note.filter(|note| log.witnessed.as_ref() != Some(note)) {
            // The next round tries again.
            let _ = self.postgres.database.witness(number, &note).await;
        }
        Some(copy)
    }

    fn describe(
        &self,
        log: &Registration<About>,
        copy: Option<&Copy>,
        (now, asked): (Time, Option<Time>),
    ) -> Member {
        let (about, key) =
            (log.about.clone().unwrap_or_default(), self.verifier.for_log(log.number));
        let (state, mismatch) =
            (state(&about, log.seen, now), copy.and_then(|it| it.mismatch.as_ref()));
        let verified = copy.map_or(about.records, |it| it.mirror.size());
        let mut problems = about.problems.clone();
        let due = asked.unwrap_or(now.before(3 * about.every));
        let is_late =
            state == State::Running && about.shipped_as_of < due && log.number != self.own();
        problems.extend(match (about.shipped, mismatch) {
            (None, _) => Some("it does not ship its trace".to_owned()),
            (_, Some(Mismatch::Unread(cause))) => {
                Some(format!("its shipped trace cannot be read: {cause}"))
            }
            _ => is_late.then(|| "its trace is not shipped in time".into()),
        });
        let detail = mismatch.and_then(|it| match it {
            Mismatch::Fork(text) | Mismatch::Cut(text) | Mismatch::Damaged(text) => {
                Some(text.clone())
            }
            Mismatch::Unread(_) => None,
        });
        let About { name: host, is_hub, version, mode, policy_version, started, records, .. } =
            about.clone();
        Member {
            origin: key.origin.clone(),
            key,
            name: host,
            is_hub,
            state,
            version,
            mode,
            policy_version,
            started,
            seen: log.seen,
            problems,
            records: records.max(verified),
            verified,
            unshipped: records.saturating_sub(verified.max(about.shipped.unwrap_or(0))),
            fault: mismatch.and_then(name),
            detail,
            about: About {
                shipped: about.shipped.filter(|_| !is_late && mismatch.is_none()),
                ..about
            },
        }
    }

    /// Each other log's folder, with the number of its first record and how many it has.
    pub fn folders(&self) -> Vec<(Folder, u64, u64)> {
        let members = self.members();
        let others = members
            .iter()
            .map(|it| (base_of(&it.origin), it.verified))
            .filter(|it| it.0 / LOG != self.own() && it.1 > 0);
        others.map(|(base, size)| (self.folder_of(base / LOG), base, size)).collect()
    }

    /// The copies of the other logs, how far the hub's clock is ahead, and the copies that cannot be read. It blocks.
    pub fn logs(&self) -> (Vec<Held>, i64, Vec<String>) {
        let (members, mut gaps, mut all) = (self.members(), Vec::new(), Vec::new());
        let skew = |base| {
            members.iter().find(|it| base_of(&it.origin) == base).map_or(0, |it| it.about.skew)
        };
        for (folder, base, _) in self.folders() {
            match Stored::open(folder) {
                Ok(stored) => all.push(Held::new(stored, skew(base))),
                Err(fault) => gaps.push(format!(
                    "It is incomplete: the hub's copy of log {} cannot be read: {fault}.",
                    base / LOG
                )),
            }
        }
        (all, skew(self.own() * LOG), gaps)
    }

    /// What the hub lacks of the time from `since` on. A gateway that was long gone by then has nothing to add.
    pub fn gaps(&self, since: Time) -> Vec<String> {
        let members = self.members();
        let is_past = |it: &&Member| {
            it.state != State::Running
                && state(&About { is_sealed: false, ..it.about.clone() }, it.seen, since)
                    == State::Lost
        };
        let others = members.iter().rev().filter(|it| base_of(&it.origin) / LOG != self.own());
        let mut gaps = Vec::from_iter(others.filter(|it| !is_past(it)).filter_map(Member::gap));
        if gaps.len() > MAX_GAPS {
            let more = gaps.split_off(MAX_GAPS).len();
            gaps.push(format!(
                "It is incomplete for {more} more logs; `aegis fleet list` has them."
            ));
        }
        gaps
    }

    /// Fetches all of a shipped log again, tiles too, and gives how many records it has.
    pub async fn audit(&self, member: &Member) -> Result<u64, String> {
        let (read, verifier) =
            (self.reader(&member.origin, HasHung::default()), member.key.clone());
        // The hub's own records count as checked before they are shipped.
        let is_own = base_of(&member.origin) / LOG == self.own();
        let least = if is_own { member.about.shipped.unwrap_or(0) } else { member.verified };
        let is_new = least == 0 && member.about.shipped.unwrap_or(0) == 0;
        let audit = tokio::task::spawn_blocking(move || {
            if is_new && read("checkpoint")?.is_none() {
                return Ok(0);
            }
            let read =
                |name: &str| read(name)?.map(Vec::from).ok_or_else(|| format!("{name} is gone"));
            verify_tiles(&read, &verifier, None).map(|it| it.size).map_err(|it| it.to_string())
        });
        match audit.await.map_err(|it| it.to_string())?? {
            size if size < least => Err(format!("it has {size} records, and had {least}")),
            size => Ok(size),
        }
    }

    /// For a thread that may block.
    fn reader(
        &self,
        origin: &str,
        has_hung: HasHung,
    ) -> impl Fn(&str) -> Result<Option<bytes::Bytes>, String> + Send + use<> {
        let (objects, origin, runtime) =
            (self.objects.clone(), origin.to_owned(), tokio::runtime::Handle::current());
        move |name| {
            if has_hung.load(Relaxed) {
                return Err("the object store does not answer".into());
            }
            let (began, objects, name) =
                (Instant::now(), objects.clone(), format!("{origin}/{name}"));
            // As a task, so that a stop ends it.
            let got = runtime.block_on(runtime.spawn(async move { objects.get(&name).await }));
            let got = got.map_err(|_| "the hub is stopping")?;
            has_hung.fetch_or(got.is_err() && began.elapsed() > SLOW, Relaxed);
            got
        }
    }

    fn folder_of(&self, number: u64) -> Folder {
        Layout::trace_at(self.folder.join(number.to_string()))
    }

    fn own(&self) -> u64 {
        base_of(&self.verifier.origin) / LOG
    }
}

impl Member {
    /// What an answer that rests on all the logs lacks of this one.
    fn gap(&self) -> Option<String> {
        let Self { origin, name, verified, unshipped, seen, .. } = self;
        let why = match (self.state, &self.detail) {
            (_, Some(detail)) => format!("cannot be trusted past record {verified}: {detail}"),
            (State::Lost, _) => format!(
                "ended unsealed. Its gateway was last heard at {:.19}Z, with {unshipped} records unshipped, and may have done more",
                seen.to_string()
            ),
            _ if self.about.shipped.is_none_or(|it| it > *verified)
                || (self.state == State::Sealed && *unshipped > 0) =>
            {
                format!("has not reached the hub from record {verified} on")
            }
            _ => return None,
        };
        Some(format!("It is incomplete: the log {origin} of {name} {why}."))
    }
}

fn state(about: &About, seen: Time, now: Time) -> State {
    match about.is_sealed {
        true => State::Sealed,
        false if now.since(seen) > 3 * about.every + PATIENCE => State::Lost,
        false => State::Running,
    }
}

fn name(mismatch: &Mismatch) -> Option<&'static str> {
    match mismatch {
        Mismatch::Fork(_) => Some("fork"),
        Mismatch::Cut(_) => Some("cut"),
        Mismatch::Damaged(_) => Some("damaged"),
        Mismatch::Unread(_) => None,
    }
}
