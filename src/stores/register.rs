//! The provenance of the items in outside stores.
//!
//! `item/HASH` holds the states that an item may be in. A write adds its state before the store
//! hears of it, and the earlier one is retired afterwards. So whatever becomes of the write, a
//! reader finds the provenance of the content that it got. `undo/HASH/N` holds what version N
//! replaced, where the config asks for that.

use std::collections::{BTreeSet, HashMap};
use std::ops::RangeInclusive;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio::sync::{OwnedRwLockReadGuard, OwnedRwLockWriteGuard, RwLock};

use super::{Collection, Print};
use crate::call::{Code, Label, Name, Provenance, Refusal, Resource, vocabulary};
use crate::clock::Time;
use crate::config::{self, Namespace};
use crate::keys::Keys;
use crate::memory::{Reference, Waiting};
use crate::policy::PolicySet;
use crate::state::{Change, Error, Hold, Sort, Store, Turn, Turns};
use crate::sync::lock;
use crate::trace::Receipt;

/// How long a retired state is kept, for the reads that were under way.
const LINGER: Duration = Duration::from_secs(300);
const MAX_STATES: usize = 8;

#[derive(Debug)]
pub struct Register {
    store: Arc<dyn Store>,
    keys: Arc<Keys>,
    turns: Turns,
    /// One for each upstream.
    gates: Mutex<HashMap<Name, Arc<RwLock<()>>>>,
}

/// A writer's hold on some of a store's items, or on all of them.
#[derive(Debug)]
pub enum Gate {
    Items(#[expect(dead_code, reason = "held until dropped")] (Turn, OwnedRwLockReadGuard<()>)),
    Whole(
        #[expect(dead_code, reason = "held until dropped")]
        (Option<Hold>, OwnedRwLockWriteGuard<()>),
    ),
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Known {
    /// `<upstream>/<collection>`, as records name it.
    pub resource: Name,
    /// The last number that was given out.
    pub newest: u64,
    /// The newest first.
    pub states: Vec<State>,
    /// Of the states that there was no room for.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    labels: BTreeSet<Label>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct State {
    /// 0 for content that is not verified.
    pub number: u64,
    pub provenance: Arc<Provenance>,
    /// `None` if the item is deleted.
    pub print: Option<Print>,
    /// When a later state was found to have taken its place.
    pub retired: Option<Time>,
}

/// What one version replaced.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Undo {
    pub number: u64,
    pub provenance: Arc<Provenance>,
    pub deletes: bool,
    pub upstream: Name,
    pub collection: Collection,
    pub key: String,
    /// The earlier value and vector as JSON. Without a value, there was no such item.
    pub value: Option<String>,
    pub vector: Option<String>,
    pub earlier: Option<Arc<Provenance>>,
    /// There was a value, and it has been erased.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub erased: bool,
}

/// An item with its new state in front, which may or may not be applied.
#[derive(Debug)]
pub struct Draft {
    pub key: String,
    pub hash: String,
    pub known: Known,
    pub undo: Option<Undo>,
    /// Its content before, as far as the gateway knows.
    pub before: Option<Print>,
    /// The record of an earlier version, if it keeps some of that one's content.
    pub keeps: Option<String>,
}

impl Known {
    /// The states that it may be in now. There are several if a write had no known outcome.
    pub fn possible(&self) -> impl Iterator<Item = &State> {
        self.states.iter().filter(|state| state.retired.is_none())
    }

    /// The state of the content that a read got, which began at `since`.
    pub fn resolve(&self, matches: impl Fn(&Print) -> bool, since: Time) -> State {
        let mut current =
            self.states.iter().filter(|state| state.retired.is_none_or(|time| since <= time));
        if let Some(state) = current.find(|state| state.print.as_ref().is_some_and(&matches)) {
            return State { print: None, ..state.clone() };
        }
        // A change behind our back takes neither a label, an owner nor an age away. A write whose
        // outcome is not known may have left any content.
        let is_settled = self.possible().nth(1).is_none();
        let earlier = || {
            self.possible()
                .filter(|it| it.print.is_some() || !is_settled)
                .map(|state| &state.provenance)
        };
        let labels = earlier().flat_map(|it| &it.labels).chain(&self.labels).cloned();
        let labels = labels.chain([Provenance::UNVERIFIED.into()]).collect();
        let (owner, written_at) =
            earlier().next().map(|it| (it.owner.clone(), it.written_at)).unwrap_or_default();
        let provenance = Provenance {
            writer: Provenance::NOBODY.into(),
            labels,
            owner,
            written_at,
            ..Provenance::default()
        };
        State { provenance: provenance.into(), ..State::default() }
    }

    pub fn propose(&mut self, resource: &Resource, provenance: Provenance, print: Option<Print>) {
        let horizon = Time::now().before(LINGER);
        self.states.retain(|state| state.retired.is_none_or(|time| horizon < time));
        (self.resource, self.newest) = (resource.name().clone(), self.newest + 1);
        self.states.insert(
            0,
            State { number: self.newest, provenance: provenance.into(), print, retired: None },
        );
        let dropped = self
            .states
            .drain(MAX_STATES.min(self.states.len())..)
            .filter(|it| it.retired.is_none());
        self.labels.extend(dropped.flat_map(|state| state.provenance.labels.clone()));
    }

    /// Puts first the state that the store has just been seen to be in, so that it is kept.
    pub fn prefer(&mut self, number: u64) {
        self.states.sort_by_key(|state| state.number != number);
    }

    pub fn upstream(&self) -> &str {
        self.resource.split('/').next().unwrap_or_default()
    }

    fn reference(&self, hash: &str, number: u64) -> Reference {
        Reference { namespace: self.upstream().into(), hash: hash.into(), version: Some(number) }
    }

    /// Retires all states but the newest, and gives the changes that follow from that.
    fn retire(&mut self, hash: &str, settings: &Namespace) -> Vec<Change> {
        let held = self.possible().skip(1).filter(|state| settings.quarantines(&state.provenance));
        let changes = held
            .map(|state| Change::delete(Waiting::key(&self.reference(hash, state.number))))
            .collect();
        self.labels.clear();
        let now = Time::now();
        self.states
            .iter_mut()
            .skip(1)
            .for_each(|state| state.retired = state.retired.or(Some(now)));
        changes
    }
}

impl Register {
    pub const ITEMS: &str = "item/";
    pub const UNDO: &str = "undo/";

    pub fn new(store: Arc<dyn Store>, keys: Arc<Keys>) -> Self {
        Self {
            turns: Turns::new(store.clone(), Sort::Stores),
            store,
            keys,
            gates: Mutex::default(),
        }
    }

    /// The record's `memory_key`.
    pub fn hash(&self, upstream: &str, collection: &Collection, key: &str) -> String {
        self.keys.hash("store key", [upstream, &collection.id, key].map(str::as_bytes))
    }

    /// An agent chooses a collection's name, so one that no operator has written may be content.
    pub fn resource(
        &self,
        upstream: &str,
        collection: Option<&str>,
        policies: &PolicySet,
    ) -> Resource {
        let name = collection.unwrap_or(config::Store::OTHERS);
        let named = Resource::Memory(format!("{upstream}/{name}").into());
        match policies.names(&named) || vocabulary::is_common(name) {
            true => named,
            false => Resource::Memory(
                format!("{upstream}/{}", self.keys.hash("collection", [name.as_bytes()])).into(),
            ),
        }
    }

    /// Without `hashes`, it waits until it has the whole store.
    pub async fn enter(
        &self,
        upstream: &Name,
        hashes: Option<BTreeSet<&str>>,
    ) -> Result<Gate, Error> {
        let gate = lock(&self.gates).entry(upstream.clone()).or_default().clone();
        let Some(hashes) = hashes else {
            let alone = gate.write_owned().await;
            return Ok(Gate::Whole((self.turns.take_whole(upstream).await?, alone)));
        };
        let shared = gate.read_owned().await;
        Ok(Gate::Items((self.turns.take_within(Some(upstream), hashes).await?, shared)))
    }

    /// One for each hash. It has no states if the item was never written through the gateway.
    pub async fn known(&self, hashes: impl Iterator<Item = &str>) -> Result<Vec<Known>, Error> {
        let keys: Vec<_> = hashes.map(item_key).collect();
        let entries = if keys.is_empty() {
            Vec::new()
        } else {
            self.store.get_many(keys, Time::now()).await?
        };
        entries
            .into_iter()
            .map(|entry| entry.map_or(Ok(Known::default()), |entry| entry.parse()))
            .collect()
    }

    /// Stores the drafts, before their write is sent. `undo` is how long undo data is kept.
    pub async fn announce(
        &self,
        drafts: &mut [Draft],
        settings: &Namespace,
        undo: Option<Duration>,
        receipt: &Receipt,
    ) -> Result<(), Error> {
        let (mut changes, now) = (Vec::new(), Time::now());
        for Draft { hash, known, undo: earlier, .. } in drafts {
            changes.push(Change::put(item_key(hash), known, None)?);
            if let Some((earlier, retention)) = earlier.take().zip(undo) {
                changes.push(Change::put(
                    undo_key(hash, known.newest),
                    &earlier,
                    Some(now.after(retention)),
                )?);
            }
            if let Some(state) = known
                .states
                .first()
                .filter(|it| it.print.is_some() && settings.quarantines(&it.provenance))
            {
                let waiting =
                    Waiting::new(known.reference(hash, state.number), false, &state.provenance);
                let waiting = Waiting { collection: Some(known.resource.clone()), ..waiting };
                changes.push(waiting.change(settings.retains_until(&state.provenance))?);
            }
        }
        self.store.apply(changes, receipt).await
    }

    /// Stores what became of drafts: whether each was applied.
    pub async fn settle(
        &self,
        drafts: Vec<(Draft, bool)>,
        settings: &Namespace,
        receipt: &Receipt,
    ) -> Result<(), Error> {
        let mut changes = Vec::new();
        for (Draft { hash, mut known, .. }, applied) in drafts {
            match applied {
                true if known.possible().nth(1).is_none() => continue,
                true => changes.extend(known.retire(&hash, settings)),
                false => {
                    known.states.drain(..known.states.len().min(1));
                    let waiting = Waiting::key(&known.reference(&hash, known.newest));
                    changes.extend([waiting, undo_key(&hash, known.newest)].map(Change::delete));
                }
            }
            changes.push(Change::put(item_key(&hash), &known, None)?);
        }
        self.store.apply(changes, receipt).await
    }

    /// What is known of an item, and its undo data, the newest first.
    pub async fn inspect(&self, reference: &Reference) -> Result<(Known, Vec<Undo>), Error> {
        let known = self.known([&*reference.hash].into_iter()).await?.pop().unwrap_or_default();
        if known.reference(&reference.hash, 0).namespace != reference.namespace {
            return Ok(Default::default());
        }
        let numbers = reference.version.map_or(1..=known.newest, |number| number..=number);
        let keys =
            numbers.rev().take(100).map(|number| undo_key(&reference.hash, number)).collect();
        let entries = self.store.get_within(keys, 8 << 20, Time::now()).await?;
        Ok((known, entries.iter().flatten().map(|entry| entry.parse()).collect::<Result<_, _>>()?))
    }

    /// The undo data that is still there of these versions, the oldest first.
    pub async fn undo(&self, hash: &str, numbers: RangeInclusive<u64>) -> Result<Vec<Undo>, Error> {
        let keys = numbers.map(|number| undo_key(hash, number)).collect();
        self.store
            .get_many(keys, Time::now())
            .await?
            .iter()
            .flatten()
            .map(|it| it.parse())
            .collect()
    }

    /// Leaves of an item that the store no longer has only how many versions it had.
    pub async fn forget(&self, hashes: &[&str], receipt: &Receipt) -> Result<(), Error> {
        let mut changes = Vec::new();
        for (hash, known) in hashes
            .iter()
            .zip(self.known(hashes.iter().copied()).await?)
            .filter(|(_, it)| it.newest > 0)
        {
            changes.extend(
                known
                    .possible()
                    .map(|it| Change::delete(Waiting::key(&known.reference(hash, it.number)))),
            );
            changes.push(Change::put(
                item_key(hash),
                &Known { states: Vec::new(), ..known },
                None,
            )?);
        }
        self.store.apply(changes, receipt).await
    }

    /// Changes the provenance of a state that the item may still be in.
    pub async fn amend(
        &self,
        reference: &Reference,
        config: &config::Config,
        change: impl FnOnce(&mut Provenance),
        receipt: &Receipt,
    ) -> Result<(), Refusal> {
        let _gate = self.enter(&reference.namespace, Some([&*reference.hash].into())).await?;
        let (mut known, _) = self.inspect(reference).await?;
        let settings = config.namespace(&Resource::Memory(known.resource.clone()));
        let is_named = |state: &&mut State| {
            state.retired.is_none() && reference.version.is_none_or(|it| it == state.number)
        };
        let state = known.states.iter_mut().find(is_named);
        let state = state
            .ok_or_else(|| Refusal::new(Code::NotFound, "the store no longer has that version"))?;
        change(Arc::make_mut(&mut state.provenance));
        let (number, is_held) = (
            state.number,
            state.provenance.discarded.is_none()
                && settings.is_some_and(|it| it.quarantines(&state.provenance)),
        );
        let mut changes = vec![Change::put(item_key(&reference.hash), &known, None)?];
        changes.extend(
            (!is_held)
                .then(|| Change::delete(Waiting::key(&known.reference(&reference.hash, number)))),
        );
        Ok(self.store.apply(changes, receipt).await?)
    }
}

fn item_key(hash: &str) -> String {
    [Register::ITEMS, hash].concat()
}

fn undo_key(hash: &str, number: u64) -> String {
    format!("{}{hash}/{number:020}", Register::UNDO)
}
