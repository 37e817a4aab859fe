//! Reverting the items of an outside store, from their undo data.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::replay::GONE;
use super::{Aim, Change, Choice, Plan, Replay, Settled};
use crate::call::{Name, Provenance, Refusal, Resource};
use crate::clock::Time;
use crate::incident::job::Run;
use crate::incident::{Error, Scene, Scope, Snapshot};
use crate::protocol::store::{Line, Present, Shelf, Survey, adapter_of};
use crate::stores::{
    Collection, Draft, Fields, Known, PAGE, Placing, Print, Register, State, Undo,
};
use crate::trace::{RestoreRecord, Version};

const NO_UNDO: &str =
    "its earlier value is not kept: `undo` was off, or its undo data has expired or was erased";
/// So many numbers in a row may be those of writes that the store rejected.
const GAP: u64 = 64;

/// A value that an item had.
struct Earlier {
    value: String,
    vector: Option<String>,
    provenance: Arc<Provenance>,
}

/// One item, as the gateway knows it and as the store has it.
struct Case<'a> {
    register: &'a Register,
    hash: &'a str,
    known: Known,
    /// Its newest undo data, which has its key.
    undo: Undo,
    present: Option<Present>,
    /// `None` if an outsider has changed it.
    state: Option<State>,
}

pub(super) async fn revert(
    scene: &Scene,
    aim: Aim<'_>,
    (upstream, hashes): (&Name, &[&str]),
    (run, total): (&Run<'_>, usize),
    plan: &mut Plan,
) -> Result<(), Error> {
    let (survey, first) = (scene.survey(upstream, run.receipt), plan.items.len());
    let work = async {
        let link = survey.connect()?;
        let done = async {
            let line = link.line(run.receipt).await?;
            // The items of a graph depend on each other.
            let at_once = if adapter_of(&scene.gateway.config, upstream)?.is_serial() {
                usize::MAX
            } else {
                PAGE
            };
            for hashes in hashes.chunks(at_once) {
                some(scene, aim, (&survey, &line), hashes, run, plan).await?;
                run.tell("items", plan.items.len(), total);
            }
            Ok::<_, Error>(())
        };
        let done = done.await;
        link.close().await;
        done
    };
    if let Err(error) = work.await {
        let settled: BTreeSet<_> =
            plan.items.iter().skip(first).map(|it| it.hash.clone()).collect();
        let rest = hashes.iter().filter(|hash| !settled.contains(**hash));
        plan.items.extend(
            rest.map(|hash| Settled::new(upstream, hash, Change::Failed, Some(error.to_string()))),
        );
        plan.is_down = true;
    }
    Ok(())
}

async fn some(
    scene: &Scene,
    aim: Aim<'_>,
    (survey, line): (&Survey<'_>, &Line<'_>),
    hashes: &[&str],
    run: &Run<'_>,
    plan: &mut Plan,
) -> Result<(), Error> {
    let (register, upstream) = (&scene.gateway.register, &survey.upstream);
    let (_gate, mut collections) =
        (register.enter(upstream, None).await, BTreeMap::<_, Vec<_>>::new());
    for (hash, known) in hashes.iter().zip(register.known(hashes.iter().copied()).await?) {
        match undo_below(register, hash, known.newest + 1).await? {
            Some(undo) => collections
                .entry((undo.collection.path.clone(), known.resource.clone()))
                .or_default()
                .push(Case { register, hash, known, undo, present: None, state: None }),
            None => {
                let (change, why) = without_undo(aim, hash, &known);
                plan.items.push(Settled::new(upstream, hash, change, why.map(String::from)));
            }
        }
    }
    for mut cases in collections.into_values() {
        let collection = cases.first().map(|it| it.undo.collection.clone()).unwrap_or_default();
        let keys: Vec<_> = cases.iter().map(|it| &*it.undo.key).collect();
        let (shelf, mut choices) = (survey.look(line, &collection, &keys).await?, Vec::new());
        for case in &mut cases {
            case.meet(shelf.get(&case.undo.key));
            choices.push(match aim {
                Aim::Clean(scope) => case.last_clean(scope).await?,
                Aim::Snapshot(snapshot, manifest) => {
                    case.as_of(
                        scene,
                        snapshot,
                        manifest.get(case.hash).map_or(0, |it| it.unsigned_abs()),
                    )
                    .await?
                }
                Aim::Replay(replay) => case.replayed(scene, replay, run).await?,
            });
        }
        spare_dependents(&cases, &mut choices, &shelf);
        let mut settled: Vec<_> = cases
            .iter()
            .zip(&choices)
            .map(|(case, choice)| match choice {
                Choice::Put(_) => Settled::new(upstream, case.hash, Change::Restored, None),
                Choice::Delete { .. } if case.present.is_none() => {
                    Settled::new(upstream, case.hash, Change::Unchanged, None)
                }
                Choice::Delete { why, .. } => {
                    Settled::new(upstream, case.hash, Change::Deleted, why.map(String::from))
                }
                Choice::Leave(change, why) => {
                    Settled::new(upstream, case.hash, *change, why.clone())
                }
            })
            .collect();
        let is_due =
            |settled: &&mut Settled| matches!(settled.change, Change::Restored | Change::Deleted);
        let due = cases.into_iter().zip(choices).zip(&mut settled).filter(|(_, it)| is_due(it));
        let due: Vec<_> = due.map(|((case, choice), settled)| (case, choice, settled)).collect();
        if run.apply && !due.is_empty() {
            Box::pin(write(scene, (survey, line), &collection, due, run)).await?;
        }
        plan.items.append(&mut settled);
    }
    Ok(())
}

/// Registers the new versions, sends them, and reads them back.
async fn write(
    scene: &Scene,
    (survey, line): (&Survey<'_>, &Line<'_>),
    collection: &Collection,
    mut due: Vec<(Case<'_>, Choice<Earlier>, &mut Settled)>,
    run: &Run<'_>,
) -> Result<(), Error> {
    let (gateway, upstream) = (&scene.gateway, &survey.upstream);
    let resource = Resource::Memory(
        due.first().map(|(case, ..)| case.known.resource.clone()).unwrap_or_default(),
    );
    let store = gateway.config.upstreams.get(upstream).and_then(|it| it.store.as_ref());
    let (settings, store) = gateway
        .config
        .namespace(&resource)
        .zip(store)
        .ok_or_else(|| Error::Failed("the store is no longer in the config".into()))?;
    let named = |(case, choice, _): &(Case<'_>, Choice<Earlier>, _)| Version {
        memory_key: case.hash.into(),
        version: case.known.newest + 1,
        record: choice.copy_of(),
    };
    let record = RestoreRecord {
        time: Time::now(),
        part_of: run.seq,
        upstream: Some(upstream.clone()),
        versions_written: due.iter().map(named).collect(),
    };
    let (receipt, has_pieces) = (
        gateway.trace.commit_restore(&record).await?,
        adapter_of(&gateway.config, upstream)?.has_pieces(),
    );
    let mut drafts: Vec<_> = due
        .iter()
        .map(|(case, choice, _)| {
            let own = Provenance {
                writer: Provenance::NOBODY.into(),
                written_at: Time::now(),
                ..Provenance::default()
            };
            let source = choice.earlier().map_or(own, |it| Provenance::clone(&it.provenance));
            let provenance = Provenance {
                record: receipt.id().into(),
                restored: Some(run.record.into()),
                copy_of: choice.copy_of(),
                ..source
            };
            let print = choice.earlier().map(|it| {
                Print::of(
                    &Fields::of_json(&it.value, has_pieces).unwrap_or_default(),
                    case.hash,
                    &gateway.keys,
                )
            });
            case.draft(&resource, provenance, print)
        })
        .collect();
    gateway.register.announce(&mut drafts, settings, store.undo, &receipt).await?;
    let items: Vec<_> = due
        .iter()
        .map(|(case, choice, _)| Placing {
            key: &case.undo.key,
            value: choice.earlier().map(|it| &*it.value),
            vector: choice.earlier().and_then(|it| it.vector.as_deref()),
            present: case.present.as_ref().map(|it| &*it.value),
        })
        .collect();
    let unsure = |refusal: Refusal| {
        Error::Failed(format!("it may or may not have been restored: {refusal}"))
    };
    let (shelf, failure) =
        survey.place(line, collection, &items, &receipt).await.map_err(unsure)?;
    let mut outcomes = Vec::new();
    for (draft, (.., settled)) in drafts.into_iter().zip(&mut due) {
        let now = shelf.get(&draft.key).map(|it| &it.print);
        let is = |print: Option<&Print>| {
            print.zip(now).map_or(print.is_none() && now.is_none(), |(print, now)| print.is(now))
        };
        let (is_new, is_old) = (
            is(draft.known.states.first().and_then(|it| it.print.as_ref())),
            is(draft.before.as_ref()),
        );
        // A vector is not compared, so with the same fields only the store's word tells.
        let is_applied = is_new && !(is_old && failure.is_some());
        if !is_applied {
            settled.fail(
                failure.as_ref().map_or("it did not read back as it was written", |it| &it.reason),
            );
        }
        outcomes.extend((is_applied || is_old).then_some((draft, is_applied)));
    }
    Ok(gateway.register.settle(outcomes, settings, &receipt).await?)
}

/// Deleting an entity takes its observations and relations along, which may be someone else's.
fn spare_dependents(cases: &[Case<'_>], choices: &mut [Choice<Earlier>], shelf: &Shelf) {
    let changed =
        cases.iter().zip(&*choices).filter(|(_, choice)| !matches!(choice, Choice::Leave(..)));
    let changed: BTreeSet<_> = changed.map(|(case, _)| &case.undo.key).collect();
    let needed: BTreeSet<_> = shelf
        .values()
        .filter(|it| !changed.contains(&it.key))
        .flat_map(|it| &it.depends_on)
        .collect();
    for (case, choice) in cases.iter().zip(choices) {
        if case.present.is_some()
            && changed.contains(&case.undo.key)
            && needed.contains(&case.undo.key)
        {
            *choice = Choice::conflict("observations or relations that are to stay depend on it");
        }
    }
}

fn without_undo(aim: Aim<'_>, hash: &str, known: &Known) -> (Change, Option<&'static str>) {
    let current = known.possible().next().map(|it| &*it.provenance);
    match (aim, current) {
        (Aim::Clean(scope), _) if scope.condemns(hash, &Provenance::default()) => {
            (Change::Failed, Some(OUTSIDERS))
        }
        (_, None) => (Change::Unchanged, None),
        (Aim::Clean(scope), Some(by)) if !scope.condemns(hash, by) && by.restored.is_some() => {
            (Change::Unchanged, None)
        }
        (Aim::Clean(scope), Some(by)) if !scope.condemns(hash, by) => {
            (Change::Conflict, Some(CLEAN))
        }
        _ => (Change::Failed, Some(NO_UNDO)),
    }
}

const OUTSIDERS: &str = "it was written behind the gateway's back, so what it replaced is not known; `aegis erase --item` deletes it";
const CLEAN: &str = "a clean session has changed it since";
const MIXED: &str =
    "a clean session has merged a write into it, so it has poison and clean content both";

async fn undo_below(register: &Register, hash: &str, number: u64) -> Result<Option<Undo>, Error> {
    let (last, lowest) = (number.saturating_sub(1), number.saturating_sub(GAP));
    match register.undo(hash, last..=last).await?.pop() {
        None => Ok(register.undo(hash, lowest..=last).await?.pop()),
        found => Ok(found),
    }
}

fn replaced(undo: Undo) -> Choice<Earlier> {
    match undo.value.zip(undo.earlier) {
        Some((value, provenance)) => {
            Choice::Put(Earlier { value, vector: undo.vector, provenance })
        }
        None => Choice::delete(undo.erased.then_some("its earlier value was erased")),
    }
}

impl Choice<Earlier> {
    fn earlier(&self) -> Option<&Earlier> {
        if let Self::Put(earlier) = self { Some(earlier) } else { None }
    }

    fn copy_of(&self) -> Option<String> {
        match self {
            Self::Put(earlier) => Some(earlier.provenance.record.clone()),
            Self::Delete { copy_of, .. } => copy_of.clone(),
            Self::Leave(..) => None,
        }
    }
}

impl Case<'_> {
    /// Finds the state that the store has it in.
    fn meet(&mut self, present: Option<&Present>) {
        let fits = |state: &&State| {
            state
                .print
                .as_ref()
                .zip(present)
                .map_or(state.print.is_none() && present.is_none(), |(print, it)| {
                    print.is(&it.print)
                })
        };
        // Chroma has an item deleted for a moment while it is put back, and a crash can leave it so.
        let is_halfway = present.is_none()
            && self.known.possible().next().is_some_and(|it| it.provenance.restored.is_some());
        let earlier = self
            .known
            .possible()
            .filter(|it| is_halfway && it.provenance.restored.is_none())
            .last();
        (self.state, self.present) =
            (self.known.possible().find(fits).or(earlier).cloned(), present.cloned());
    }

    fn draft(&self, resource: &Resource, provenance: Provenance, print: Option<Print>) -> Draft {
        let (mut known, present) = (self.known.clone(), self.present.as_ref());
        let earlier =
            present.map(|it| known.resolve(|print| print.is(&it.print), Time::now()).provenance);
        known.prefer(self.state.as_ref().map_or(0, |it| it.number));
        let undo = Undo {
            number: known.newest + 1,
            provenance: provenance.clone().into(),
            deletes: print.is_none(),
            value: present.map(|it| it.value.clone()),
            vector: present.and_then(|it| it.vector.clone()),
            earlier,
            erased: false,
            ..self.undo.clone()
        };
        known.propose(resource, provenance, print);
        Draft {
            key: self.undo.key.clone(),
            hash: self.hash.into(),
            known,
            undo: Some(undo),
            before: present.map(|it| it.print.clone()),
            keeps: None,
        }
    }

    async fn last_clean(&self, scope: &Scope) -> Result<Choice<Earlier>, Error> {
        let state = match &self.state {
            None if self.known.states.is_empty() && self.present.is_none() => {
                return Ok(Choice::UNCHANGED);
            }
            None if scope.condemns(self.hash, &Provenance::default()) => {
                return Ok(Choice::failed(OUTSIDERS));
            }
            None => return Ok(Choice::conflict("it has been changed behind the gateway's back")),
            Some(state) if scope.condemns(self.hash, &state.provenance) => state,
            Some(state) if scope.taint.has(self.hash, &state.provenance) => {
                return Ok(Choice::conflict(MIXED));
            }
            Some(state) if state.provenance.restored.is_some() => return Ok(Choice::UNCHANGED),
            Some(_) => return Ok(Choice::conflict(CLEAN)),
        };
        let mut undo = undo_below(self.register, self.hash, state.number + 1)
            .await?
            .filter(|it| it.number == state.number);
        while let Some(own) = undo.take() {
            let below = undo_below(self.register, self.hash, own.number).await?;
            let is_poison = |by: &Provenance| scope.condemns(self.hash, by);
            undo = match (&own.earlier, below) {
                (Some(by), below) if is_poison(by) => {
                    below.filter(|it| it.provenance.record == by.record)
                }
                (Some(by), _) if !by.record.is_empty() && scope.taint.has(self.hash, by) => {
                    return Ok(Choice::conflict(MIXED));
                }
                (None, Some(below)) if below.deletes && is_poison(&below.provenance) => Some(below),
                (None, Some(below)) if below.deletes && !own.erased => {
                    return Ok(Choice::Delete {
                        why: None,
                        copy_of: Some(below.provenance.record.clone()),
                    });
                }
                (None, None)
                    if scope
                        .items
                        .get(self.hash)
                        .is_some_and(|it| it.ended.contains(&(own.number - 1))) =>
                {
                    None
                }
                _ => return Ok(replaced(own)),
            };
        }
        Ok(Choice::failed(NO_UNDO))
    }

    /// What the first write after version `number` replaced.
    async fn after(&self, number: u64) -> Result<Option<Undo>, Error> {
        match self.register.undo(self.hash, number + 1..=number + 1).await?.pop() {
            None => Ok(self
                .register
                .undo(self.hash, number + 1..=self.known.newest.min(number + GAP))
                .await?
                .into_iter()
                .next()),
            found => Ok(found),
        }
    }

    fn is_copy_of(&self, source: &Provenance) -> bool {
        self.present.is_some()
            && self.state.as_ref().is_some_and(|it| {
                it.provenance.copy_of.as_ref() == Some(&source.record)
                    || it.provenance.record == source.record
            })
    }

    async fn as_of(
        &self,
        scene: &Scene,
        snapshot: &Snapshot,
        number: u64,
    ) -> Result<Choice<Earlier>, Error> {
        let kept_for = scene
            .gateway
            .config
            .upstreams
            .get(&snapshot.namespace)
            .and_then(|it| it.store.as_ref()?.undo);
        let is_within = kept_for.is_some_and(|period| Time::now() < snapshot.taken.after(period));
        Ok(match self.after(number).await?.filter(|it| is_within || it.number == number + 1) {
            Some(undo) if undo.earlier.as_ref().is_some_and(|it| self.is_copy_of(it)) => {
                Choice::UNCHANGED
            }
            Some(undo) => replaced(undo),
            None if is_within => Choice::UNCHANGED,
            None => Choice::failed(NO_UNDO),
        })
    }

    async fn replayed(
        &self,
        scene: &Scene,
        replay: &Replay,
        run: &Run<'_>,
    ) -> Result<Choice<Earlier>, Error> {
        let mut why = None;
        for write in replay.writes(self.hash).iter().rev() {
            let own = self.register.undo(self.hash, write.number..=write.number).await?.pop();
            if self.state.as_ref().is_some_and(|it| it.number == write.number) {
                return Ok(Choice::UNCHANGED);
            }
            let next = self.after(write.number).await?.filter(|next| {
                next.earlier
                    .as_ref()
                    .zip(own.as_ref())
                    .is_some_and(|(by, own)| by.record == own.provenance.record)
            });
            let (by, earlier) = match (own, next.map(replaced)) {
                (Some(own), _) if own.deletes => (own.provenance, None),
                (_, Some(Choice::Put(earlier))) => (earlier.provenance.clone(), Some(earlier)),
                _ => {
                    why.get_or_insert(GONE.to_owned());
                    continue;
                }
            };
            let judged = replay
                .judge(
                    scene,
                    write,
                    (&self.known.resource, self.hash, &by),
                    earlier.as_ref().map(|it| it.value.clone().into()),
                    run,
                )
                .await?;
            let Ok(value) = judged
                .map(|it| String::from_utf8_lossy(&it).into_owned())
                .map_err(|cause| why.get_or_insert(cause))
            else {
                continue;
            };
            return Ok(match earlier {
                _ if self.is_copy_of(&by) => Choice::UNCHANGED,
                _ if self.state.as_ref().is_none_or(|it| !replay.may_replace(&it.provenance)) => {
                    Choice::conflict("it has been changed since the restore")
                }
                // In a graph the text is the key.
                Some(it)
                    if it.value != value
                        && adapter_of(&scene.gateway.config, self.known.upstream())?
                            .is_serial() =>
                {
                    Choice::Leave(
                        Change::LeftOut,
                        Some("today it would be sanitized, and so be another item".into()),
                    )
                }
                Some(it) => Choice::Put(Earlier { value, ..it }),
                None => Choice::delete(None),
            });
        }
        Ok(Choice::Leave(Change::LeftOut, why))
    }
}
