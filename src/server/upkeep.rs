//! Background work: reloading policies and secrets, forgetting what has expired, and checking the
//! older part of the trace.

use std::sync::Arc;
use std::time::Duration;

use super::Node;
use crate::clock::Time;
use crate::policy::{PolicySet, Stamp};
use crate::source::Problem;
use crate::state::Store;
use crate::trace::{Event, Stored};

const LOOK_EVERY: Duration = Duration::from_millis(250);
const PURGE_EVERY: Duration = Duration::from_secs(3600);

/// `loaded` is the policy folder as it was before the set in force was read.
pub(super) fn start(node: &Arc<Node>, loaded: Stamp) -> Result<(), Problem> {
    announce(node, &node.gateway.policies.load());
    let spawn = |name: &str, work: Box<dyn FnOnce(&Node) + Send>| {
        let node = node.clone();
        let thread = std::thread::Builder::new()
            .name(name.into())
            .stack_size(8 << 20)
            .spawn(move || work(&node));
        thread.map(drop).map_err(|error| Problem::error(format!("cannot start a thread: {error}")))
    };
    spawn("reload", Box::new(|node| watch_files(node, loaded)))?;
    if !node.data.is_new {
        spawn("verify", Box::new(verify_trace))?;
    }
    let store = node.store.clone();
    tokio::spawn(async move {
        loop {
            tokio::time::sleep(PURGE_EVERY).await;
            let purged = store.purge(Time::now()).await.ok();
            tracing::debug!(purged, "forgot expired entries");
        }
    });
    Ok(())
}

fn watch_files(node: &Node, mut loaded: Stamp) {
    let (mut previous, mut complaints) = (loaded.clone(), Vec::new());
    while !node.draining.is_cancelled() {
        std::thread::sleep(LOOK_EVERY);
        // An editor empties a file before it writes it. A set that lacks its `forbid`s for that
        // moment must never be loaded, so the files have to stand still before and while they are read.
        let stamp = Stamp::take(&node.config);
        if stamp != loaded && stamp == previous {
            let result = PolicySet::load(&node.config);
            if Stamp::take(&node.config) == stamp {
                apply(node, result);
                loaded = stamp.clone();
            }
        }
        previous = stamp;

        let current: Vec<_> = node.front.upkeep().iter().map(Problem::brief).collect();
        for problem in current.iter().filter(|problem| !complaints.contains(*problem)) {
            tracing::error!(problem, "cannot renew a token");
        }
        complaints = current;
    }
}

fn apply(node: &Node, result: Result<PolicySet, Vec<Problem>>) {
    let gateway = &node.gateway;
    gateway.telemetry.metrics.reloaded(result.is_ok());
    match result {
        Ok(policies) => {
            announce(node, &policies);
            gateway.policies.store(Arc::new(policies));
        }
        Err(problems) => {
            let errors = problems.iter().filter(|problem| !problem.is_warning()).take(20);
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

fn announce(node: &Node, policies: &PolicySet) {
    for problem in policies.warnings().iter().map(Problem::brief) {
        tracing::warn!(problem, "a policy may not do what it seems to");
    }
    tracing::info!(
        policy_version = &**policies.version(),
        policies = policies.len(),
        "policies loaded"
    );
    node.gateway.trace.event(Event::PolicyLoaded {
        policy_version: policies.version().clone(),
        policies: policies.len(),
    });
}

/// A start checks only the newest segment, so that it is quick whatever the trace's size.
fn verify_trace(node: &Node) {
    let verified = Stored::open(node.data.layout.trace())
        .and_then(|stored| stored.verify(node.gateway.trace.verifier(), None));
    match verified {
        Ok(walk) => tracing::info!(records = walk.checkpoint().size, "the trace verifies"),
        Err(fault) => {
            tracing::error!(%fault, "the trace is damaged");
            node.gateway.telemetry.metrics.trace_damaged.set(1);
            node.gateway.trace.event(Event::DamageFound { fault: fault.to_string() });
        }
    }
}
