//! Background work: reloading policies and secrets, forgetting what has expired, and checking the
//! older part of the trace.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::runtime::Handle;

use super::reload::Watch;
use super::{Node, Serving};
use crate::policy::Stamp;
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
    let watch = Watch::start(node, loaded, runtime);
    let spawn = |name: &str, work: Box<dyn FnOnce(&Serving) + Send>| {
        let serving = serving.clone();
        let thread = std::thread::Builder::new()
            .name(name.into())
            .stack_size(8 << 20)
            .spawn(move || work(&serving));
        thread.map(drop).map_err(|error| Problem::error(format!("cannot start a thread: {error}")))
    };
    let runtime = runtime.clone();
    spawn("reload", Box::new(move |serving| watch_files(serving, watch, &runtime)))?;
    spawn("counters", Box::new(|serving| keep_books(&serving.node)))?;
    spawn("tally", Box::new(|serving| follow_trace(&serving.node)))?;
    match node.data.is_new {
        true => drop(node.verified.set(Ok(()))),
        false => spawn("verify", Box::new(|serving| verify_trace(&serving.node)))?,
    }
    let identity = node.identity.clone();
    tokio::spawn(async move { identity.follow_keys().await });
    Ok(())
}

/// Lets calls go first where they share a core with this thread.
fn give_way() {
    // Elsewhere a priority is the whole process's.
    #[cfg(target_os = "linux")]
    let _ = rustix::process::nice(10);
}

fn follow_trace(node: &Node) {
    give_way();
    while !node.gateway.draining.is_cancelled() {
        node.tally.follow();
        std::thread::sleep(4 * LOOK_EVERY);
    }
}

/// Saves the counters of limits when the trace has moved on to another segment.
fn keep_books(node: &Node) {
    give_way();
    let (mut saved_at, mut forgot) = (0, Instant::now());
    while !node.gateway.draining.is_cancelled() {
        std::thread::sleep(LOOK_EVERY);
        if forgot.elapsed() > FORGET_EVERY {
            node.forget_expired(node.horizon.now());
            forgot = Instant::now();
        }
        let newest = node.data.layout.trace().mark().map_or(saved_at, |mark| mark.segment);
        if std::mem::replace(&mut saved_at, newest) != newest
            && let Err(problem) = node.save_counters(node.data.layout.counters())
        {
            tracing::warn!(
                problem = problem.brief(),
                "cannot save the counters; the next start will read more of the trace"
            );
        }
    }
}

fn watch_files(
    Serving { node, front, certificates, .. }: &Serving,
    mut watch: Watch,
    runtime: &Handle,
) {
    let mut complaints = Vec::new();
    while !node.gateway.draining.is_cancelled() {
        std::thread::sleep(LOOK_EVERY);
        watch.look(node, runtime);
        node.gateway.trace.record_gap(false);
        node.gateway.summarise_refusals(false);
        let certificates = certificates.iter().filter_map(|files| files.reread().err());
        let problems = node
            .identity
            .reread()
            .into_iter()
            .chain(front.iter().flat_map(|it| it.upkeep()))
            .chain(certificates);
        let current: Vec<_> = problems.map(|problem| problem.brief()).collect();
        for problem in current.iter().filter(|problem| !complaints.contains(*problem)) {
            tracing::error!(problem, "cannot renew a token or a key");
        }
        complaints = current;
    }
}

/// A start checks only the newest segment, so that it is quick whatever the trace's size.
fn verify_trace(node: &Node) {
    give_way();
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
    let _ = node.verified.set(verified.as_ref().map(drop).map_err(ToString::to_string));
    match verified {
        Ok(walk) => tracing::info!(records = walk.checkpoint().size, "the trace verifies"),
        Err(fault) => {
            tracing::error!(%fault, "the trace is damaged");
            node.gateway.telemetry.metrics.trace_damaged.set(1);
            node.gateway.trace.event(Event::DamageFound { fault: fault.to_string() });
        }
    }
}
