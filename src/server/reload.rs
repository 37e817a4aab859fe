//! Following edits of the policies in force, and of the candidate.

use std::path::Path;
use std::sync::Arc;

use tokio::runtime::Handle;

use super::Node;
use crate::policy::{PolicySet, Stamp};
use crate::source::Problem;
use crate::trace::Event;

/// Of the errors of one edit.
const MAX_ERRORS: usize = 20;

pub(super) struct Watch {
    /// `None` where a bundle takes the folder's place.
    policies: Option<Watched>,
    candidate: Option<Watched>,
}

/// A folder as it was when it was last loaded, and at the last look.
struct Watched {
    loaded: Stamp,
    previous: Stamp,
}

impl Watch {
    /// `loaded` is the policy folder as it was before the set in force was read. A candidate that
    /// does not load stops nothing.
    pub fn start(node: &Node, loaded: Stamp, runtime: &Handle) -> Self {
        let has_folder = node.config.bundle.is_none();
        if has_folder {
            runtime.block_on(announce(node, &node.gateway.policies.load()));
        }
        let watched = |loaded: Stamp| Watched { previous: loaded.clone(), loaded };
        let candidate = node.config.candidate_policies.as_deref().map(|folder| {
            let stamp = Stamp::take(folder);
            apply_candidate(node, PolicySet::load_from(&node.config, folder));
            watched(stamp)
        });
        Self { policies: has_folder.then(|| watched(loaded)), candidate }
    }

    pub fn look(&mut self, node: &Node, runtime: &Handle) {
        let config = &node.config;
        if let Some(result) = self
            .policies
            .as_mut()
            .and_then(|it| it.edited(&config.policies, || PolicySet::load(config)))
        {
            runtime.block_on(apply(node, result));
        }
        if let Some((watched, folder)) =
            self.candidate.as_mut().zip(config.candidate_policies.as_deref())
            && let Some(result) = watched.edited(folder, || PolicySet::load_from(config, folder))
        {
            apply_candidate(node, result);
        }
    }
}

impl Watched {
    /// An editor empties a file before it writes it. A set that lacks its `forbid`s for that moment
    /// must never be loaded, so the files have to stand still before and while they are read.
    fn edited<T>(&mut self, folder: &Path, load: impl FnOnce() -> T) -> Option<T> {
        let stamp = Stamp::take(folder);
        let is_still = std::mem::replace(&mut self.previous, stamp.clone()) == stamp;
        let result =
            (is_still && stamp != self.loaded).then(load).filter(|_| Stamp::take(folder) == stamp);
        result.inspect(|_| self.loaded = stamp)
    }
}

fn apply_candidate(node: &Node, result: Result<PolicySet, Vec<Problem>>) {
    let gateway = &node.gateway;
    gateway.telemetry.metrics.candidate_stale.set(result.is_err().into());
    let event = match &result {
        Ok(set) => {
            Event::CandidateLoaded { policy_version: set.version().clone(), policies: set.len() }
        }
        Err(problems) => {
            let errors = problems.iter().filter(|problem| !problem.is_warning()).take(MAX_ERRORS);
            for problem in errors.clone().map(Problem::brief) {
                tracing::error!(problem, "the candidate policies were rejected");
            }
            Event::CandidateRejected { errors: errors.filter_map(Problem::location).collect() }
        }
    };
    if let Ok(set) = result {
        gateway.candidate.store(Some(Arc::new(set)));
    }
    gateway.trace.event(event);
}

pub(super) async fn apply(node: &Node, result: Result<PolicySet, Vec<Problem>>) {
    let gateway = &node.gateway;
    gateway.telemetry.metrics.reloaded(result.is_ok());
    match result {
        Ok(policies) => {
            announce(node, &policies).await;
            gateway.policies.store(Arc::new(policies));
        }
        Err(problems) => {
            let errors = problems.iter().filter(|problem| !problem.is_warning()).take(MAX_ERRORS);
            for problem in errors.clone().map(Problem::brief) {
                tracing::error!(
                    problem,
                    "a policy edit was rejected; the last good set stays in force"
                );
            }
            let policy_version = gateway.policies.load().version().clone();
            gateway.trace.event(Event::PolicyRejected {
                policy_version,
                errors: errors.filter_map(Problem::location).collect(),
            });
        }
    }
}

async fn announce(node: &Node, policies: &PolicySet) {
    for problem in policies.warnings().iter().map(Problem::brief) {
        tracing::warn!(problem, "a policy may not do what it seems to");
    }
    tracing::info!(
        policy_version = &**policies.version(),
        policies = policies.len(),
        "policies loaded"
    );
    let event = || Event::PolicyLoaded {
        policy_version: policies.version().clone(),
        policies: policies.len(),
    };
    let kept = match node.gateway.trace.commit_event(event()).await {
        Ok(receipt) => node.scene.keep_policies(policies, &receipt).await,
        Err(refusal) => {
            node.gateway.trace.event(event());
            Err(refusal.into())
        }
    };
    if let Err(error) = kept {
        tracing::warn!(%error, "cannot keep this policy version for replays");
    }
}
