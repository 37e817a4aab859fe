//! Reverting items of the native tiers.

use std::sync::Arc;

use super::{Aim, Change, Choice, Plan, Settled, log};
use crate::clock::Time;
use crate::config::{Namespace, Tier};
use crate::incident::job::Run;
use crate::incident::{Error, Scene, Scope};
use crate::memory::{End, Memory, Rework, Version};
use crate::trace::{self, RestoreRecord};

/// Of the items that share a record and a commit, and of their values.
const AT_ONCE: (usize, usize) = (250, 8 << 20);
const BY_ANOTHER: &str = "a clean session has changed it since";

/// One item, and what is at hand to revert it.
pub(super) struct Case<'a> {
    pub memory: &'a Memory,
    pub hash: &'a str,
    pub settings: &'a Namespace,
    pub run: &'a Run<'a>,
    /// Its newest few versions, the oldest first.
    recent: Vec<Version>,
}

pub(super) async fn revert(
    scene: &Scene,
    aim: Aim<'_>,
    mut hashes: &[&str],
    (run, total): (&Run<'_>, usize),
    plan: &mut Plan,
) -> Result<(), Error> {
    let (gateway, memory) = (&scene.gateway, &scene.gateway.memory);
    while !hashes.is_empty() {
        let mut rework = memory.rework(hashes.iter().take(AT_ONCE.0).copied().collect()).await?;
        let (first, mut bytes) = (plan.items.len(), 0);
        while let Some((hash, rest)) = hashes
            .split_first()
            .filter(|_| plan.items.len() - first < AT_ONCE.0 && bytes < AT_ONCE.1)
        {
            plan.items.push(one(scene, aim, hash, &mut rework, run).await?);
            (hashes, bytes) = (rest, bytes + rework.bytes_of(hash));
        }
        let named = |it: &Version| trace::Version {
            memory_key: it.hash.clone(),
            version: it.number,
            record: it.provenance.copy_of.clone().filter(|_| it.provenance.record.is_empty()),
        };
        let versions_written: Vec<_> = rework.written().map(named).collect();
        if run.apply && !versions_written.is_empty() {
            let record = RestoreRecord {
                time: Time::now(),
                part_of: run.seq,
                upstream: None,
                versions_written,
            };
            let differing = rework.commit(&gateway.trace.commit_restore(&record).await?).await?;
            let wrong = plan.items.iter_mut().skip(first).filter(|it| differing.contains(&it.hash));
            wrong.for_each(|it| it.fail("it did not read back as it was written"));
        }
        run.tell("items", plan.items.len(), total);
    }
    Ok(())
}

async fn one(
    scene: &Scene,
    aim: Aim<'_>,
    hash: &str,
    rework: &mut Rework<'_>,
    run: &Run<'_>,
) -> Result<Settled, Error> {
    let (memory, newest) = (&scene.gateway.memory, rework.numbers(hash).newest);
    let recent = memory.versions(hash, newest.saturating_sub(1)..=newest, Time::now()).await?;
    let any = match recent.last() {
        Some(version) => Some(version.namespace.clone()),
        None => memory.first_version(hash).await?.map(|it| it.namespace),
    };
    let Some(namespace) = any else { return Ok(nothing_left(aim, hash)) };
    let Some(settings) = scene.gateway.config.memory.get(&namespace) else {
        return Ok(Settled::new(
            &namespace,
            hash,
            Change::Failed,
            Some("its namespace is no longer in the config".into()),
        ));
    };
    let case = Case { memory, hash, settings, run, recent };
    if let Tier::Log { .. } = settings.tier {
        let (change, why) = log::revert(scene, &case, aim, rework).await?;
        return Ok(Settled::new(&namespace, hash, change, why));
    }
    let (numbers, mut is_amended) = (rework.numbers(hash), false);
    let choice = match aim {
        Aim::Clean(scope) => case.last_clean(scope, rework, &mut is_amended).await?,
        Aim::Snapshot(_, manifest) => {
            case.as_of(manifest.get(hash).map(|it| it.unsigned_abs()), numbers.released).await?
        }
        Aim::Replay(replay) => case.replayed(scene, replay, numbers.released).await?,
    };
    let choice = choice.unless_hidden(scene, hash, |it| &it.provenance);
    let current = case.at(newest).await?;
    let shown = if numbers.released == newest {
        current.clone()
    } else {
        case.at(numbers.released).await?
    };
    let mut settled = Settled::new(
        &namespace,
        hash,
        if is_amended { Change::Restored } else { Change::Unchanged },
        None,
    );
    match (choice, [current, shown].into_iter().flatten().find(|it| it.ended.is_none())) {
        (Choice::Put(source), _) => {
            (settled.change, settled.to) = (Change::Restored, Some(source.number));
            rework.copy(&source, run.record);
        }
        (Choice::Delete { why, copy_of }, Some(current)) => {
            (settled.change, settled.why) = (Change::Deleted, why.map(String::from));
            rework.delete(&current, (run.record, copy_of), settings);
        }
        (Choice::Delete { .. } | Choice::Leave(Change::Unchanged, _), _) => {}
        (Choice::Leave(change, why), _) => (settled.change, settled.why) = (change, why),
    }
    Ok(settled)
}

fn nothing_left(aim: Aim<'_>, hash: &str) -> Settled {
    match aim {
        Aim::Snapshot(snapshot, _) => {
            Settled::new(&snapshot.namespace, hash, Change::Failed, Some("it has expired".into()))
        }
        _ => Settled::new("?", hash, Change::Unchanged, None),
    }
}

impl Case<'_> {
    async fn at(&self, number: u64) -> Result<Option<Version>, Error> {
        Ok(match self.recent.iter().find(|it| it.number == number) {
            _ if number == 0 => None,
            Some(version) => Some(version.clone()),
            None => self.memory.versions(self.hash, number..=number, Time::now()).await?.pop(),
        })
    }

    async fn last_clean(
        &self,
        scope: &Scope,
        rework: &mut Rework<'_>,
        is_amended: &mut bool,
    ) -> Result<Choice<Version>, Error> {
        let Some(affected) = scope.items.get(self.hash) else { return Ok(Choice::UNCHANGED) };
        let (mut own, mut revived) = (affected.versions.clone(), Vec::new());
        for number in &affected.ended {
            let Some(version) =
                self.at(*number).await?.filter(|it| !scope.condemns(self.hash, &it.provenance))
            else {
                continue;
            };
            own.remove(number);
            let flipped = Some(version).filter(|it| log::was_flipped(it, scope)).map(log::flip);
            flipped
                .inspect(|it| rework.amend(it.clone()))
                .into_iter()
                .for_each(|it| revived.push(it));
        }
        *is_amended = !revived.is_empty();
        let (newest, released) =
            (rework.numbers(self.hash).newest, rework.numbers(self.hash).released);
        let mut number = newest;
        own.retain(|number| *number <= newest);
        let source = loop {
            // A long run of poison that no quarantine holds need not be read.
            while number < released && own.contains(&number) {
                number -= 1;
            }
            let version = revived.iter().find(|it| it.number == number).cloned();
            match if version.is_some() { version } else { self.at(number).await? } {
                None if own.contains(&number) => {}
                Some(mut version) if scope.condemns(self.hash, &version.provenance) => {
                    if number > released && version.provenance.discarded.is_none() {
                        Arc::make_mut(&mut version.provenance).discarded =
                            Some(self.run.record.into());
                        rework.amend(version);
                    }
                }
                Some(version)
                    if (number < newest || version.provenance.discarded.is_some())
                        && self.settings.quarantines(&version.provenance) => {}
                source => break source,
            }
            number -= 1;
        };
        Ok(match source {
            _ if own.is_empty() => Choice::UNCHANGED,
            Some(current) if number == newest && current.provenance.restored.is_some() => {
                Choice::UNCHANGED
            }
            _ if number == newest && released < newest => Choice::conflict(
                "a later write to it is in quarantine; confirm or discard that, and run this again",
            ),
            _ if number == newest => Choice::conflict(BY_ANOTHER),
            Some(source) if source.ended.is_none() => Choice::Put(source),
            Some(source) if source.ended == Some(End::Erased) => {
                Choice::delete(Some("its last clean version was erased"))
            }
            Some(source) => {
                Choice::Delete { why: None, copy_of: Some(source.provenance.record.clone()) }
            }
            None => Choice::delete(
                (number > 0).then_some("its last clean version has expired, or is no longer kept"),
            ),
        })
    }

    async fn as_of(&self, number: Option<u64>, released: u64) -> Result<Choice<Version>, Error> {
        let Some(number) = number else { return Ok(Choice::delete(None)) };
        let current = self.at(released).await?;
        Ok(match self.at(number).await? {
            Some(source) if current.is_some_and(|it| is_copy(&it, &source)) => Choice::UNCHANGED,
            Some(source) if source.ended.is_none() => Choice::Put(source),
            // Neither is ever taken back, and what came after it is not wanted.
            Some(source) if source.ended == Some(End::Erased) => {
                Choice::delete(Some("the snapshot's version was erased"))
            }
            Some(_) => Choice::delete(Some("the snapshot's version was revoked")),
            None => Choice::failed("the snapshot's version has expired"),
        })
    }

    async fn replayed(
        &self,
        scene: &Scene,
        replay: &super::Replay,
        released: u64,
    ) -> Result<Choice<Version>, Error> {
        let (current, mut why) = (self.at(released).await?, None);
        for write in replay.writes(self.hash).iter().rev() {
            let source = self
                .at(write.number)
                .await?
                .filter(|it| !matches!(it.ended, Some(End::Erased | End::Revoked)));
            let judged = match &source {
                Some(it) if self.settings.quarantines(&it.provenance) => {
                    Err("it is in quarantine".to_owned())
                }
                Some(it) => replay.judge_native(scene, write, it, self.run).await?,
                None => Err(super::replay::GONE.to_owned()),
            };
            let Some((source, value)) =
                source.zip(judged.map_err(|cause| why.get_or_insert(cause)).ok())
            else {
                continue;
            };
            return Ok(match &current {
                Some(it) if is_copy(it, &source) => Choice::UNCHANGED,
                Some(it) if !replay.may_replace(&it.provenance) => {
                    Choice::conflict("it has been changed since the restore")
                }
                _ if source.ended.is_some() => {
                    Choice::Delete { why: None, copy_of: Some(source.provenance.record.clone()) }
                }
                _ => Choice::Put(Version { value, ..source }),
            });
        }
        Ok(Choice::Leave(Change::LeftOut, why))
    }
}

fn is_copy(version: &Version, source: &Version) -> bool {
    version.ended == source.ended
        && (version.number == source.number
            || version.provenance.copy_of.as_ref() == Some(&source.provenance.record))
}
