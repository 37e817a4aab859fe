//! Reverting the items of an outside store, from their undo data.

mod case;

use std::collections::{BTreeMap, BTreeSet};

use super::{Aim, Change, Choice, Plan, Settled};
use crate::call::{Name, Provenance, Refusal, Resource};
use crate::clock::Time;
use crate::incident::job::Run;
use crate::incident::{Error, Scene};
use crate::protocol::store::{Line, Shelf, Survey, adapter_of};
use crate::stores::{Collection, Fields, PAGE, Placing, Print};
use crate::trace::{RestoreRecord, Version};
use case::{Case, Earlier, undo_below, without_undo};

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
        (register.enter(upstream, None).await?, BTreeMap::<_, Vec<_>>::new());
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
            let choice = match aim {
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
            };
            choices.push(choice.unless_hidden(scene, case.hash, |it| &it.provenance));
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
