//! After a snapshot's restore: the writes that it took away, each judged as if it were made today.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use bytes::Bytes;

use super::{Aim, Plan};
use crate::call::{Call, Decision, Executed, Item, Name, Part, Provenance, Resource};
use crate::clock::Time;
use crate::config::{Owner, Tier};
use crate::gateway::Rehearsed;
use crate::incident::job::Run;
use crate::incident::records::{self, Seen};
use crate::incident::{Error, Query, Scene, Snapshot};
use crate::json::Rules;
use crate::memory::Version;
use crate::session::Taint;
use crate::trace::{Logs, number_in};

pub(super) const GONE: &str = "what it wrote has expired, or was revoked or erased";

#[derive(Default)]
pub(super) struct Replay {
    /// The `seq` of the operator's record of the restore.
    pub restore: u64,
    /// By item, the oldest first.
    writes: BTreeMap<String, Vec<Write>>,
    taint: Taint,
    /// Those that have been rolled back, as far as the trace still has their start.
    incidents: Vec<Query>,
    /// The operators' records of the snapshot's restores and replays.
    own: BTreeSet<u64>,
}

pub(super) struct Write {
    pub number: u64,
    call: Arc<Seen>,
}

impl Scene {
    pub(in crate::incident) async fn replay(
        &self,
        snapshot: &str,
        without: &[Query],
        run: &Run<'_>,
    ) -> Result<Plan, Error> {
        if self.store.shared().is_some() {
            return Err(Error::Bad("a fleet's writes have no one order to be replayed in; roll the incident back instead".into()));
        }
        let snapshot = self.snapshot(snapshot).await?;
        let upstream = Some(snapshot.namespace.clone())
            .filter(|it| !self.gateway.config.memory.contains_key(it));
        let about = snapshot.clone();
        let mut replay = self.with_logs(move |logs, _| gather(logs, &about)).await?;
        let mut incidents = BTreeSet::new();
        for query in without.iter().chain(&replay.incidents) {
            let scope = self.scope(query, u64::MAX).await?;
            replay.taint.add(&scope.taint);
            incidents.insert(scope.root.seq);
        }
        for contained in self.gateway.containments.list() {
            replay.taint.add(&contained.hidden);
            incidents.insert(contained.incident);
        }
        if upstream.is_none() {
            // A transaction's record does not say which of its items are in which namespace.
            let mixed = replay
                .writes
                .iter()
                .filter(|(_, all)| all.iter().all(|it| !it.call.also.is_empty()));
            for hash in mixed.map(|(hash, _)| hash.clone()).collect::<Vec<_>>() {
                if self
                    .gateway
                    .memory
                    .first_version(&hash)
                    .await?
                    .is_none_or(|it| it.namespace != snapshot.namespace)
                {
                    replay.writes.remove(&hash);
                }
            }
        }
        let items = replay.writes.keys().map(|hash| (upstream.as_ref(), &**hash)).collect();
        let mut plan = self.revert(Aim::Replay(&replay), items, run).await?;
        plan.notes
            .push(match incidents.iter().map(u64::to_string).collect::<Vec<_>>().join(", ") {
            none if none.is_empty() => {
                "No write counts as tainted, since no incident is named, contained or rolled back."
                    .into()
            }
            some => format!("What followed from these records is left out: {some}."),
        });
        Ok(plan)
    }
}

/// The writes between a snapshot and its newest restore.
fn gather(logs: &Logs, snapshot: &Snapshot) -> Result<Replay, Error> {
    let (mut replay, mut open, mut written) = (Replay::default(), BTreeMap::new(), Vec::new());
    let names = [
        format!("Memory::\"{}\"", snapshot.namespace),
        format!("Memory::\"{}/", snapshot.namespace),
    ];
    let memory = memchr::memmem::Finder::new(r#"Memory::\""#);
    let own =
        logs.holding(snapshot.since).ok_or_else(|| Error::Absent("its trace is gone".into()))?;
    // A write that was under way as the snapshot was taken has an earlier record.
    let from = records::walk_to(own, snapshot.since)?.checkpoint().size;
    records::each(logs, (None, u64::MAX), |record| {
        let closes =
            record.kind == b"outcome" && record.call().is_some_and(|call| open.contains_key(&call));
        if !(closes
            || record.kind == b"operator"
            || (record.kind == b"decision" && record.seq >= from && record.has(&memory)))
        {
            return Ok(());
        }
        let seen = record.parse()?;
        let is_here = seen
            .also
            .iter()
            .map(|it| &**it)
            .chain([&*seen.resource])
            .any(|it| names.iter().any(|name| it.contains(name)));
        match &*seen.action {
            _ if seen.refused.is_some() => {}
            action @ ("snapshot.restore" | "snapshot.replay")
                if seen.apply
                    && seen.snapshot.as_ref() == Some(&snapshot.snapshot)
                    && seen.seq >= snapshot.since =>
            {
                replay.own.insert(seen.seq);
                if action == "snapshot.restore" {
                    replay.restore = seen.seq
                }
            }
            "incident.rollback" if seen.apply && seen.incident >= Some(own.stored.first()) => {
                replay.incidents.extend(seen.query.map(|it| *it))
            }
            _ if seen.admitted && is_here && seen.changes_memory() => {
                drop(open.insert(seen.seq, Arc::new(seen)))
            }
            _ if closes => {
                let call = seen.call.and_then(|call| open.remove(&call));
                let call = call
                    .filter(|_| seen.executed != Some(Executed::No) && seen.seq >= snapshot.since);
                let versions = |call: &Seen| {
                    [&call.versions_written, &seen.versions_written, &seen.versions_unknown]
                        .map(Vec::clone)
                        .concat()
                };
                written.extend(call.map(|call| (versions(&call), call)));
            }
            _ => {}
        }
        Ok(())
    })?;
    if replay.restore == 0 {
        return Err(Error::Bad(format!(
            "that snapshot has not been restored; run `aegis snapshot restore {} --apply` first",
            snapshot.snapshot
        )));
    }
    written.sort_by_key(|(_, call)| call.seq);
    for (versions, call) in written.into_iter().filter(|(_, call)| call.seq < replay.restore) {
        for version in versions {
            replay
                .writes
                .entry(version.memory_key)
                .or_default()
                .push(Write { number: version.version, call: call.clone() });
        }
    }
    Ok(replay)
}

impl Replay {
    pub fn writes(&self, hash: &str) -> &[Write] {
        self.writes.get(hash).map_or(&[], Vec::as_slice)
    }

    /// Whether nobody but the restore, or an earlier replay, has written this since.
    pub fn may_replace(&self, current: &Provenance) -> bool {
        let is_own = current
            .restored
            .as_deref()
            .and_then(number_in)
            .is_some_and(|seq| self.own.contains(&seq));
        !current.record.is_empty() && (is_own || number_in(&current.record) < Some(self.restore))
    }

    pub async fn judge_native(
        &self,
        scene: &Scene,
        write: &Write,
        version: &Version,
        run: &Run<'_>,
    ) -> Result<Result<Bytes, String>, Error> {
        let value = version.ended.is_none().then(|| version.value.clone());
        self.judge(
            scene,
            write,
            (&version.namespace, &version.hash, &version.provenance),
            value,
            run,
        )
        .await
    }

    /// Gives the value as it may be written, or why it may not be. `None` is a deletion.
    pub async fn judge(
        &self,
        scene: &Scene,
        write: &Write,
        (place, hash, by): (&Name, &str, &Provenance),
        value: Option<Bytes>,
        run: &Run<'_>,
    ) -> Result<Result<Bytes, String>, Error> {
        let (gateway, resource, call) =
            (&scene.gateway, Resource::Memory(place.clone()), &write.call);
        let (policies, settings) =
            (gateway.policies.load_full(), gateway.config.namespace(&resource));
        let user = by.owner.clone().filter(|_| settings.is_some_and(|it| it.owner == Owner::User));
        let lacks_user = call.user.is_some() && user.is_none();
        let subject =
            call.subject(if value.is_some() { "write" } else { "delete" }, &resource.uid(), user);
        let Some((subject, settings)) = subject.zip(settings) else {
            return Ok(Err("its namespace is no longer in the config".into()));
        };
        let reads = |name: &str| {
            policies
                .reads(&subject)
                .into_iter()
                .flatten()
                .any(|path| path.first().is_none_or(|it| it == name))
        };
        let why = match call.decision {
            _ if self.taint.has(hash, by) => Some("it is tainted"),
            // It names the version that it revoked.
            _ if number_in(&by.record) != Some(call.seq) => Some(GONE),
            Some(Decision::Deny | Decision::ApprovalNeeded) => {
                Some("only shadow mode let it through")
            }
            _ if (lacks_user && reads("user")) || reads("spent") => {
                Some("today's rules read its end user or a budget, which are not known")
            }
            _ => None,
        };
        if let Some(why) = why {
            return Ok(Err(why.into()));
        }
        // A blob's content is not read again, so to the rules it is unscanned.
        let is_blob = matches!(settings.tier, Tier::Blob);
        let parts = value
            .iter()
            .filter(|_| !is_blob)
            .map(|json| Part::json(json.clone(), Rules::lenient(512)));
        let item = Item {
            parts: parts.collect::<Result<_, _>>()?,
            unscanned: is_blob && value.is_some(),
            ..Item::default()
        };
        let call = Call { subject, items: vec![item], flaw: None };
        let Rehearsed { verdict, changed, issued, .. } =
            gateway.rehearsal(&policies).judge(&call, Time::now());
        if verdict.decision >= Decision::ApprovalNeeded {
            return Ok(Err(format!(
                "today it gets `{}`: {}",
                verdict.decision.name(),
                verdict.reason
            )));
        }
        let Some(value) = changed
            .iter()
            .flatten()
            .find_map(|it| it.parts.first())
            .map(|it| it.raw().clone())
            .or(value)
        else {
            return Ok(Ok(Bytes::new()));
        };
        if let Err(refusal) = if is_blob { Ok(()) } else { settings.check(&value) } {
            return Ok(Err(refusal.reason));
        } else if run.apply {
            gateway
                .vault
                .keep(&issued, &Default::default(), &call.subject.caller, run.receipt)
                .await?;
        }
        Ok(Ok(value))
    }
}
