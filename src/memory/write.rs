//! Changing items, one or many: staged before the record is written, and committed after.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;

use super::head::Head;
use super::read::Heads;
use super::{
    Absence, Address, Content, End, Found, Memory, Reference, Sight, Vector, Version, Waiting,
    Wanted, transition,
};
use crate::call::{Author, Code, Mode, Provenance, Refusal};
use crate::clock::Time;
use crate::config::{Namespace, Tier};
use crate::state::{Change, Error, Turn, Withdrawn};
use crate::sync::lock;
use crate::trace::Receipt;

#[derive(Debug)]
pub struct Operation {
    pub address: Address,
    pub verb: Verb,
    pub condition: Condition,
    pub value: Bytes,
    pub provenance: Provenance,
    pub ttl: Option<Duration>,
    pub stale_after: Option<Duration>,
    pub vector: Option<Vector>,
    pub blob: Option<Content>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verb {
    /// On a log, this appends.
    Put,
    End(End),
    Revoke(u64),
    Check,
}

#[derive(Clone, Debug, Default)]
pub enum Condition {
    #[default]
    None,
    Absent,
    Present,
    OneOf(Vec<u64>),
    NoneOf(Vec<u64>),
}

/// Operations that can all be applied. No other writer has their items until this is dropped.
#[derive(Debug)]
pub struct Batch {
    pub steps: Vec<Step>,
    before: Heads,
    after: HashMap<String, Head>,
    _turns: Turn,
}

#[derive(Debug)]
pub struct Step {
    pub address: Address,
    /// The version that the operation meets.
    pub found: Found,
    pub written: Option<Version>,
    /// For a blob that is there already, in place of `written`.
    pub same: Option<Version>,
    pub quarantined: bool,
    /// Whose value it takes away.
    pub replaces: Option<Arc<Provenance>>,
    blob: Option<Content>,
}

impl Memory {
    pub async fn stage(&self, operations: Vec<Operation>, sight: Sight) -> Result<Batch, Refusal> {
        let durable = |wanted: &dyn Fn(&Namespace) -> bool| -> BTreeSet<&str> {
            let settings = |it: &Operation| self.config.memory.get(&it.address.namespace);
            let is_durable = |it: &Namespace| !matches!(it.tier, Tier::Scratch { .. });
            let each = operations
                .iter()
                .filter(|it| settings(it).is_some_and(|it| is_durable(it) && wanted(it)));
            each.map(|it| &*it.address.hash).collect()
        };
        let (machines, all) = (durable(&|it| it.states().is_some()), durable(&|_| true));
        let on_arrival = self.heads(machines, sight.now).await?;
        let turns =
            self.turns.take(operations.iter().map(|it| &*it.address.hash).collect()).await?;
        let before = self.heads(all, sight.now).await?;
        let wanted = operations.iter().map(|it| {
            let guarded = before.get(&it.address.hash).and_then(|(head, _)| head.guarded);
            match (it.verb, guarded) {
                (Verb::Revoke(number), _) | (Verb::End(_), Some((number, _))) => {
                    Wanted::at(&it.address, number)
                }
                _ => Wanted::current(&it.address),
            }
        });
        let mut fetch = self.fetch_by(&wanted.collect::<Vec<_>>(), &before, sight)?;
        let (mut steps, mut after, is_many) = (Vec::new(), HashMap::new(), operations.len() > 1);
        for (number, operation) in (1..).zip(operations) {
            let hash = &operation.address.hash;
            let [first, now] =
                [&on_arrival, &before].map(|heads| heads.get(hash).map(|(head, _)| head));
            let head =
                after.entry(hash.clone()).or_insert_with(|| now.cloned().unwrap_or_default());
            let mut step =
                self.step(operation, fetch.only().await?, head, first != now, sight.mode);
            // A transaction must not hold the values of all that it replaces.
            if let (Ok(Step { found: Ok(version), .. }), true) = (&mut step, is_many) {
                (version.value, version.vector) = Default::default();
            }
            steps.push(step.map_err(|refusal| match is_many {
                true => Refusal { reason: format!("operation {number}: {refusal}"), ..refusal },
                false => refusal,
            })?);
        }
        let writes = steps.iter().filter(|step| step.written.is_some()).count();
        if sight.mode == Mode::Enforce && writes > 1 && steps.iter().any(|step| step.quarantined) {
            let reason =
                "one of its writes would be quarantined, so it could not take effect as a whole";
            return Err(Refusal::new(Code::Protected, reason));
        }
        Ok(Batch { steps, before, after, _turns: turns })
    }

    /// Checks one operation, and moves `head` past it.
    fn step(
        &self,
        operation: Operation,
        found: Found,
        head: &mut Head,
        overtaken: bool,
        mode: Mode,
    ) -> Result<Step, Refusal> {
        let (_, namespace) = self.namespace(&operation.address.namespace)?;
        let (verb, is_log) = (operation.verb, matches!(namespace.tier, Tier::Log { .. }));
        let present = match (&found, is_log && !matches!(verb, Verb::Revoke(_))) {
            (_, true) => (head.newest >= head.first.max(1)).then_some(head.newest),
            (found, false) => found.as_ref().ok().map(|version| version.number),
        };
        let is_current = !matches!(verb, Verb::Revoke(number) if number != head.released);
        if let Some(states) = namespace.states().filter(|_| verb != Verb::Check && is_current) {
            transition::check(states, &operation, found.as_ref().ok(), overtaken)?;
        }
        operation.condition.check(present)?;
        let quarantined = namespace.quarantines(&operation.provenance);
        let cannot_wait = match verb {
            Verb::Revoke(_) => present.is_some(),
            Verb::End(_) => is_log && present.is_some(),
            _ => verb == Verb::Put && head.held.len() >= Head::MAX_HELD,
        };
        if quarantined && cannot_wait && mode == Mode::Enforce {
            let reason =
                "this session's writes are quarantined here, and this one could not be held back";
            return Err(Refusal::new(Code::Protected, reason));
        }
        let replaces =
            replaced(&operation, &found, head).filter(|_| !(is_log && verb == Verb::Put));
        // The same bytes, with no label or expiry that this write lacks, are there already. Another
        // session's upload gets a version of its own, so that undoing one does not lose the other.
        let is_known = |blob: &Version| {
            blob.expires_at.is_none()
                && blob.value == operation.value
                && blob.provenance.session == operation.provenance.session
                && blob.provenance.labels.is_subset(&operation.provenance.labels)
                && (operation.provenance.author.is_model() || !blob.provenance.author.is_model())
        };
        let is_known = operation.blob.is_some() && found.as_ref().is_ok_and(is_known);
        let (address, mut operation) = (operation.address.clone(), operation);
        let written = match (verb, &found) {
            (Verb::Put, _) if is_known => None,
            (Verb::Revoke(_), Ok(version)) => {
                Some(Version { ended: Some(End::Revoked), ..version.clone() })
            }
            (Verb::Put, _) => Some(self.next_version(&mut operation, namespace, head)),
            (Verb::End(_), _) if present.is_some() => {
                Some(self.next_version(&mut operation, namespace, head))
            }
            _ => None,
        };
        let replaces = replaces.filter(|_| written.is_some());
        let same = found.as_ref().ok().filter(|_| verb == Verb::Put && written.is_none()).cloned();
        let quarantined = quarantined && written.is_some() && !matches!(verb, Verb::Revoke(_));
        Ok(Step { address, found, written, same, quarantined, replaces, blob: operation.blob })
    }

    fn next_version(
        &self,
        operation: &mut Operation,
        namespace: &Namespace,
        head: &mut Head,
    ) -> Version {
        let Address { namespace: name, key, owner, hash } = operation.address.clone();
        let provenance = Provenance { owner, ..std::mem::take(&mut operation.provenance) };
        let ended = if let Verb::End(end) = operation.verb { Some(end) } else { None };
        let after = |age: Option<Duration>| age.map(|age| provenance.written_at.after(age));
        let ttl = operation.ttl.or(namespace.ttl).filter(|_| ended.is_none());
        head.newest = self.scratch.get(&name).map_or(head.newest + 1, |it| lock(it).next_number());
        let version = Version {
            expires_at: after(ttl).into_iter().chain(after(namespace.retention)).min(),
            stale_at: after(operation.stale_after),
            namespace: name,
            key,
            hash,
            number: head.newest,
            provenance: provenance.into(),
            ended,
            vector: operation.vector.take(),
            revoked_by: None,
            amended_by: None,
            restored_at: None,
            value: std::mem::take(&mut operation.value),
            is_stale: false,
        };
        head.advance(&version, namespace);
        version
    }

    /// Applies all of the batch, or none. `user` is the keyed hash of the caller's end user.
    pub async fn commit(
        &self,
        batch: &mut Batch,
        user: Option<&str>,
        receipt: &Receipt,
    ) -> Result<(), Refusal> {
        let mut changes = Vec::new();
        for Step { address, written, quarantined, blob, .. } in &mut batch.steps {
            let Some(version) = written else { continue };
            match version.ended {
                Some(End::Revoked) => {
                    (version.revoked_by, version.amended_by) = (Some(receipt.id().to_owned()), None)
                }
                _ => Arc::make_mut(&mut version.provenance).record = receipt.id().to_owned(),
            }
            if let Some(scratch) = self.scratch.get(&address.namespace) {
                self.metrics.evicted("scratch", lock(scratch).put(version.clone(), user));
                continue;
            } else if let Some(content) = blob.take() {
                self.blobs.keep(content, &address.hash, receipt).await?;
            }
            changes.push(version.change()?);
            if *quarantined {
                changes.push(Waiting::of(version).change(version.expires_at)?);
            }
            if let Some(head) = batch.after.remove(&address.hash) {
                changes.extend(self.move_head(address, &batch.before, &head)?);
                batch.before.insert(address.hash.clone(), (head, 0));
            }
        }
        let written: Vec<_> = batch.steps.iter().filter_map(|step| step.written.as_ref()).collect();
        self.store_versions(changes, &written, receipt).await?;
        for version in written {
            self.index(version, batch.before.get(&version.hash).map(|(head, _)| head));
            if version.ended == Some(End::Revoked) && !self.scratch.contains_key(&version.namespace)
            {
                self.ledger.note(Withdrawn::Version(version.reference().into()), receipt).await?;
            }
        }
        Ok(())
    }

    pub(super) fn move_head(
        &self,
        address: &Address,
        heads: &Heads,
        after: &Head,
    ) -> Result<Vec<Change>, Error> {
        let Address { namespace, key, owner, hash } = address;
        let (before, revision) = heads.get(hash).cloned().unzip();
        let before = before.unwrap_or_default();
        let mut changes = vec![Change::put(Head::store_key(hash), after, None)?.when(revision)];
        if after.listed != before.listed {
            let listed = self.listing(namespace, owner.as_deref(), key) + hash;
            changes.push(match after.listed {
                0 => Change::delete(listed),
                until => {
                    Change::put(listed, &(), (until < i64::MAX).then(|| Time::from_micros(until)))?
                }
            });
        }
        // A log that was emptied keeps its entries out of sight, as a deleted item does its versions.
        let evicted = (before.first.max(1)..after.first).filter(|_| after.first <= after.newest);
        self.metrics.evicted("log", evicted.clone().count() as u64);
        changes.extend(evicted.map(|number| Change::delete(Version::store_key(hash, number))));
        let waiting = |number: &u64| Reference {
            namespace: namespace.clone(),
            hash: hash.clone(),
            version: Some(*number),
        };
        changes.extend(
            before
                .held
                .range(..after.first)
                .map(|number| Change::delete(Waiting::key(&waiting(number)))),
        );
        Ok(changes)
    }
}

/// The provenance of what an operation would take away.
fn replaced(operation: &Operation, found: &Found, head: &Head) -> Option<Arc<Provenance>> {
    let is_guarded =
        head.guarded.is_some_and(|(_, until)| operation.provenance.written_at.micros() < until);
    match (found, operation.verb) {
        (Ok(version), _) => Some(version.provenance.clone()),
        // That a fact no longer holds is on the record too.
        (Err(Absence::Ended(ended)), Verb::Put) if ended.ended == Some(End::Invalidated) => {
            Some(ended.provenance.clone())
        }
        // The newest such entry has gone, and an older one may be there.
        (_, Verb::End(_)) if is_guarded => Some(
            Provenance {
                writer: Provenance::NOBODY.into(),
                author: Author::System,
                ..Provenance::default()
            }
            .into(),
        ),
        _ => None,
    }
}

impl Condition {
    /// `present` is the version that the item is at.
    pub fn check(&self, present: Option<u64>) -> Result<(), Refusal> {
        let holds = match self {
            Self::None => true,
            Self::Absent => present.is_none(),
            Self::Present => present.is_some(),
            Self::OneOf(numbers) => present.is_some_and(|number| numbers.contains(&number)),
            Self::NoneOf(numbers) => present.is_none_or(|number| !numbers.contains(&number)),
        };
        let state = || present.map_or("absent".into(), |number| format!("at version {number}"));
        holds.then_some(()).ok_or_else(|| {
            Refusal::new(
                Code::PreconditionFailed,
                format!("the condition does not hold: the item is {}", state()),
            )
        })
    }
}

impl Batch {
    /// Lets other writers have the items.
    pub fn into_steps(self) -> Vec<Step> {
        self.steps
    }
}
