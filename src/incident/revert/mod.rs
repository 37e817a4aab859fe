//! Giving items an earlier content, as new versions: a rollback, a snapshot's restore, or a replay
//! of the writes since. They differ only in which content they choose.

mod log;
mod native;
mod outside;
mod replay;

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;

use super::job::Run;
use super::scope::Start;
use super::snapshot::Manifest;
use super::{Error, Query, Scene, Scope, Snapshot};
use crate::call::{Name, Provenance};
use replay::Replay;

#[derive(Clone, Copy)]
enum Aim<'a> {
    /// The last version that is not in this scope.
    Clean(&'a Scope),
    Snapshot(&'a Snapshot, &'a Manifest),
    Replay(&'a Replay),
}

/// What became of each item, or would.
#[derive(Debug, Default)]
pub(super) struct Plan {
    pub items: Vec<Settled>,
    /// Scratch items, which have no earlier version to go back to.
    dropped: usize,
    pub notes: Vec<String>,
    /// Some store could not be reached, or was left for later.
    pub is_down: bool,
}

#[derive(Clone, Debug, Serialize)]
pub(super) struct Settled {
    #[serde(skip)]
    pub hash: String,
    #[serde(rename = "ref")]
    pub item: String,
    pub change: Change,
    /// The version whose content it gets, where that is known.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub to: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub why: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Change {
    Restored,
    Deleted,
    /// It is as it should be already.
    Unchanged,
    /// Someone else has changed it since, so it is left alone.
    Conflict,
    /// None of its writes is fit to be replayed.
    LeftOut,
    Failed,
}

#[derive(Debug, Serialize)]
pub(super) struct Totals {
    pub restored: usize,
    pub deleted: usize,
    pub unchanged: usize,
    pub conflicts: usize,
    pub left_out: usize,
    pub failed: usize,
}

/// What is to become of one item whose content is a `T`.
enum Choice<T> {
    Put(T),
    Delete {
        why: Option<&'static str>,
        /// The record of the earlier deletion that this repeats, and whose taint it shares.
        copy_of: Option<String>,
    },
    Leave(Change, Option<String>),
}

impl<T> Choice<T> {
    const UNCHANGED: Self = Self::Leave(Change::Unchanged, None);

    fn delete(why: Option<&'static str>) -> Self {
        Self::Delete { why, copy_of: None }
    }

    /// `by` gives the provenance of the content.
    fn unless_hidden(self, scene: &Scene, hash: &str, by: fn(&T) -> &Provenance) -> Self {
        match &self {
            Self::Put(source) if scene.gateway.containments.hides_copy(hash, by(source)) => {
                Self::failed("that content is hidden during an incident; release it first")
            }
            _ => self,
        }
    }

    fn conflict(why: &str) -> Self {
        Self::Leave(Change::Conflict, Some(why.into()))
    }

    fn failed(why: &str) -> Self {
        Self::Leave(Change::Failed, Some(why.into()))
    }
}

impl Settled {
    fn new(namespace: &str, hash: &str, change: Change, why: Option<String>) -> Self {
        Self { hash: hash.into(), item: format!("{namespace}/{hash}"), change, to: None, why }
    }

    fn fail(&mut self, why: &str) {
        (self.change, self.to, self.why) = (Change::Failed, None, Some(why.into()));
    }
}

impl Plan {
    pub fn totals(&self) -> Totals {
        let count = |change| self.items.iter().filter(|it| it.change == change).count();
        Totals {
            restored: count(Change::Restored),
            deleted: count(Change::Deleted) + self.dropped,
            unchanged: count(Change::Unchanged),
            conflicts: count(Change::Conflict),
            left_out: count(Change::LeftOut),
            failed: count(Change::Failed),
        }
    }
}

impl Scene {
    pub(super) async fn roll_back(&self, query: &Query, run: &Run<'_>) -> Result<Plan, Error> {
        self.undo(&self.scope(query, u64::MAX).await?, run).await
    }

    pub(super) async fn undo(&self, scope: &Scope, run: &Run<'_>) -> Result<Plan, Error> {
        let items = scope.items.iter().map(|(hash, it)| (it.upstream.as_ref(), &**hash));
        let mut plan = self.revert(Aim::Clean(scope), items.collect(), run).await?;
        let is_poison = |it: &crate::memory::Version| scope.taint.has(&it.hash, &it.provenance);
        let beyond;
        (plan.dropped, beyond) =
            self.gateway.memory.drop_scratch(&is_poison, run.apply.then_some(run.receipt)).await?;
        plan.notes
            .extend(beyond.map(|what| format!("It does not reach {what}. Containing hides them.")));
        plan.notes.extend(scope.gaps.iter().cloned());
        plan.notes.extend((plan.dropped > 0).then(|| format!("{} of the deleted are scratch items, or copies of them in checkpoints; those cannot be brought back.", plan.dropped)));
        let is_loose = scope.root.start != Start::Restore
            && !scope.sessions.is_empty()
            && self.gateway.containments.get(scope.root.seq).is_none();
        plan.notes.extend(is_loose.then(|| format!("The sessions that it reached are not suspended, and can write it again; `aegis incident contain {}` stops them.", scope.query.record.trim())));
        Ok(plan)
    }

    pub(super) async fn restore(&self, snapshot: &Snapshot, run: &Run<'_>) -> Result<Plan, Error> {
        let (then, now) =
            (self.manifest(snapshot).await?, self.manifest_now(&snapshot.namespace).await?);
        let upstream =
            Some(&snapshot.namespace).filter(|it| !self.gateway.config.memory.contains_key(*it));
        let is_log = self
            .gateway
            .config
            .memory
            .get(&snapshot.namespace)
            .is_some_and(|it| matches!(it.tier, crate::config::Tier::Log { .. }));
        let differing = then
            .keys()
            .chain(now.keys())
            .filter(|hash| is_log || then.get(*hash) != now.get(*hash));
        self.revert(
            Aim::Snapshot(snapshot, &then),
            differing.map(|hash| (upstream, &**hash)).collect(),
            run,
        )
        .await
    }

    /// Each item comes with its store's upstream, if it is in one.
    async fn revert(
        &self,
        aim: Aim<'_>,
        items: BTreeSet<(Option<&Name>, &str)>,
        run: &Run<'_>,
    ) -> Result<Plan, Error> {
        let (mut plan, total, mut places) =
            (Plan::default(), items.len(), BTreeMap::<_, Vec<_>>::new());
        items
            .into_iter()
            .for_each(|(upstream, hash)| places.entry(upstream).or_default().push(hash));
        for (upstream, hashes) in places {
            match upstream {
                None => {
                    Box::pin(native::revert(self, aim, &hashes, (run, total), &mut plan)).await?
                }
                Some(_) if run.is_local => plan.is_down = true,
                Some(upstream) => {
                    Box::pin(outside::revert(
                        self,
                        aim,
                        (upstream, &hashes),
                        (run, total),
                        &mut plan,
                    ))
                    .await?
                }
            }
        }
        plan.notes.extend(self.gateway.memory.cache_is_stale_for().map(|left| {
            format!("Redis could not be told, so a log's entries may be read as they were for up to {} s more.", left.as_secs() + 1)
        }));
        Ok(plan)
    }
}
