//! Choosing what one item of an outside store is to become.

use std::sync::Arc;

use crate::call::{Provenance, Resource};
use crate::clock::Time;
use crate::incident::job::Run;
use crate::incident::revert::replay::GONE;
use crate::incident::revert::{Aim, Change, Choice, Replay};
use crate::incident::{Error, Scene, Scope, Snapshot};
use crate::protocol::store::{Present, adapter_of};
use crate::stores::{Draft, Known, Print, Register, State, Undo};

const NO_UNDO: &str =
    "its earlier value is not kept: `undo` was off, or its undo data has expired or was erased";
/// So many numbers in a row may be those of writes that the store rejected.
const GAP: u64 = 64;

/// A value that an item had.
pub(super) struct Earlier {
    pub value: String,
    pub vector: Option<String>,
    pub provenance: Arc<Provenance>,
}

/// One item, as the gateway knows it and as the store has it.
pub(super) struct Case<'a> {
    pub register: &'a Register,
    pub hash: &'a str,
    pub known: Known,
    /// Its newest undo data, which has its key.
    pub undo: Undo,
    pub present: Option<Present>,
    /// `None` if an outsider has changed it.
    pub state: Option<State>,
}

pub(super) fn without_undo(
    aim: Aim<'_>,
    hash: &str,
    known: &Known,
) -> (Change, Option<&'static str>) {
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

pub(super) async fn undo_below(
    register: &Register,
    hash: &str,
    number: u64,
) -> Result<Option<Undo>, Error> {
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
    pub fn earlier(&self) -> Option<&Earlier> {
        if let Self::Put(earlier) = self { Some(earlier) } else { None }
    }

    pub fn copy_of(&self) -> Option<String> {
        match self {
            Self::Put(earlier) => Some(earlier.provenance.record.clone()),
            Self::Delete { copy_of, .. } => copy_of.clone(),
            Self::Leave(..) => None,
        }
    }
}

impl Case<'_> {
    /// Finds the state that the store has it in.
    pub fn meet(&mut self, present: Option<&Present>) {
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

    pub fn draft(
        &self,
        resource: &Resource,
        provenance: Provenance,
        print: Option<Print>,
    ) -> Draft {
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

    pub async fn last_clean(&self, scope: &Scope) -> Result<Choice<Earlier>, Error> {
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

    pub async fn as_of(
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

    pub async fn replayed(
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
                None => Choice::Delete { why: None, copy_of: Some(by.record.clone()) },
            });
        }
        Ok(Choice::Leave(Change::LeftOut, why))
    }
}
