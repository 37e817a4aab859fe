//! Background work: reloading policies and secrets, forgetting what has expired, and checking the
//! older part of the trace.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::runtime::Handle;

use super::{Node, Serving};
use crate::policy::{PolicySet, Stamp};
use crate::source::Problem;
use crate::trace::{Event, Stored};

const LOOK_EVERY: Duration = Duration::from_millis(250);
const FORGET_EVERY: Duration = Duration::from_secs(60);

/// `loaded` is the policy folder as it was before the set in force was read.
pub(super) fn start(
    serving: &Arc<Serving>,
    loaded: Stamp,
    runtime: &Handle,
) -> Result<(), Problem> {
    let node = &serving.node;
    runtime.block_on(announce(node, &node.gateway.policies.load()));
    let spawn = |name: &str, work: Box<dyn FnOnce(&Serving) + Send>| {
        let serving = serving.clone();
        let thread = std::thread::Builder::new()
            .name(name.into())
            .stack_size(8 << 20)
            .spawn(move || work(&serving));
        thread.map(drop).map_err(|error| Problem::error(format!("cannot start a thread: {error}")))
    };
    let runtime = runtime.clone();
    spawn("reload", Box::new(move |serving| watch_files(serving, loaded, &runtime)))?;
    spawn("ledger", Box::new(|serving| keep_books(&serving.node)))?;
    if !node.data.is_new {
        spawn("verify", Box::new(|serving| verify_trace(&serving.node)))?;
    }
    let identity = node.identity.clone();
    tokio::spawn(async move { identity.follow_keys().await });
    Ok(())
}

/// Saves the ledger when the trace has moved on to another segment.
fn keep_books(node: &Node) {
    let (mut saved_at, mut forgot) = (0, Instant::now());
    while !node.gateway.draining.is_cancelled() {
        std::thread::sleep(LOOK_EVERY);
        if forgot.elapsed() > FORGET_EVERY {
            node.forget_expired(node.horizon.now());
            forgot = Instant::now();
        }
        let newest = node.data.layout.trace().mark().map_or(saved_at, |mark| mark.segment);
        if std::mem::replace(&mut saved_at, newest) != newest
            && let Err(problem) = node.save_ledger(node.data.layout.ledger())
        {
            tracing::warn!(
                problem = problem.brief(),
                "cannot save the ledger; the next start will read more of the trace"
            );
        }
    }
}

fn watch_files(
    Serving { node, front, certificates, .. }: &Serving,
    mut loaded: Stamp,
    runtime: &Handle,
) {
    let (mut previous, mut complaints) = (loaded.clone(), Vec::new());
    while !node.gateway.draining.is_cancelled() {
        std::thread::sleep(LOOK_EVERY);
        // An editor empties a file before it writes it. A set that lacks its `forbid`s for that
        // moment must never be loaded, so the files have to stand still before and while they are read.
        let stamp = Stamp::take(&node.config);
        if stamp != loaded && stamp == previous {
            let result = PolicySet::load(&node.config);
            if Stamp::take(&node.config) == stamp {
                runtime.block_on(apply(node, result));
                loaded = stamp.clone();
            }
        }
        previous = stamp;

        node.gateway.summarise_refusals(false);
        let certificates = certificates.iter().filter_map(|files| files.reread().err());
        let problems = node.identity.reread().into_iter().chain(front.upkeep()).chain(certificates);
        let current: Vec<_> = problems.map(|problem| problem.brief()).collect();
        for problem in current.iter().filter(|problem| !complaints.contains(*problem)) {
            tracing::error!(problem, "cannot renew a token or a key");
        }
        complaints = current;
    }
}

async fn apply(node: &Node, result: Result<PolicySet, Vec<Problem>>) {
    let gateway = &node.gateway;
    gateway.telemetry.metrics.reloaded(result.is_ok());
    match result {
        Ok(policies) => {
            announce(node, &policies).await;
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

/// A start checks only the newest segment, so that it is quick whatever the trace's size.
fn verify_trace(node: &Node) {
    let verified = loop {
        let open = || Stored::open(node.data.layout.trace());
        let verified = open()
            .map(|stored| (stored.first(), stored.verify(node.gateway.trace.verifier(), None)));
        match verified {
            // It was pruned under our hands.
            Ok((first, Err(_))) if open().is_ok_and(|now| now.first() != first) => {}
            verified => break verified.and_then(|(_, verified)| verified),
        }
    };
    match verified {
        Ok(walk) => tracing::info!(records = walk.checkpoint().size, "the trace verifies"),
        Err(fault) => {
            tracing::error!(%fault, "the trace is damaged");
            node.gateway.telemetry.metrics.trace_damaged.set(1);
            node.gateway.trace.event(Event::DamageFound { fault: fault.to_string() });
        }
    }
}
