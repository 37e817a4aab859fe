//! The trace and the public keys, for commands that run somewhere else.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use axum::body::Body;
use axum::extract::Path;
use axum::response::IntoResponse;
use bytes::Bytes;
use http::header::CONTENT_TYPE;
use serde::Deserialize;
use serde_json::json;
use tokio::sync::mpsc;

use super::desk::{Answer, Asked, Desk, answer};
use crate::clock::Time;
use crate::identity;
use crate::incident::Error;
use crate::server::Node;
use crate::trace::{Fault, LOG, Proof, Stored};

const FOLLOW_EVERY: Duration = Duration::from_millis(100);

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Reading {
    #[serde(default)]
    follow: bool,
}

pub(super) async fn checkpoint(desk: Desk) -> String {
    desk.node.gateway.trace.checkpoint()
}

pub(super) async fn health(desk: Desk) -> Answer {
    desk.blocking(|node| {
        let (gateway, trace) = (&node.gateway, &node.gateway.trace);
        let (metrics, counters, policies) = (&gateway.telemetry.metrics, trace.counters(), gateway.policies.load());
        let (first, gaps, met) = node.tally.own.health(trace.size()).unwrap_or_else(|it| (0, Vec::new(), Some(it.to_string())));
        let damage = node.verified.get().and_then(|it| it.clone().err()).or(met);
        let stored = |part| metrics.disk.bytes.get(&[("part", part)]).map_or(0, |it| it.get());
        answer(json!({
            "origin": trace.verifier().origin,
            "key": trace.verifier().to_string(),
            "checkpoint": trace.checkpoint(),
            "records": trace.size(),
            "first": first,
            "writable": trace.is_writable(),
            "verification": if damage.is_some() { "damaged" } else { node.verified.get().map_or("running", |_| "ok") },
            "damage": damage,
            "gaps": gaps,
            "queued_bytes": trace.queued_bytes(),
            "failures": counters.failures,
            "refused_calls": counters.refused,
            "unrecorded_calls": counters.unrecorded,
            "dropped_records": counters.dropped,
            "commits": counters.commits,
            "commit_seconds": counters.commit_micros.load(Relaxed) as f64 / 1e6,
            "trace_bytes": stored("trace"),
            "journal_bytes": stored("journal"),
            "disk_free_bytes": metrics.disk.free_bytes.get(),
            // A start takes room at a rate that does not last.
            "disk_full_in_seconds": (node.horizon.uptime().as_secs() > 600).then(|| metrics.disk.full_in_seconds.get()),
            "clock_doubted": node.horizon.is_doubted(),
            "mode": node.config.mode,
            "policy_version": policies.version(),
            "policies": policies.len(),
            "policy_stale": metrics.policy_stale.get() > 0,
            "candidate_version": gateway.candidate.load().as_ref().map(|it| it.version()),
            "candidate_stale": metrics.candidate_stale.get() > 0,
            "is_hub": node.config.is_hub,
            "in_fleet": gateway.peers.exist(),
            "shipped": node.shipper.as_ref().map(|it| it.shipped()),
            "ship_lag_seconds": node.shipper.as_ref().map(|it| it.lag(trace).as_secs_f64()),
            "services_down": Vec::from_iter(node.services().iter().filter(|(_, it)| it.is_down()).map(|(name, _)| *name)),
            "approvals_pending": gateway.approvals.pending(Time::now()).len(),
        }))
    })
    .await
}

pub(super) async fn key(desk: Desk) -> String {
    format!("{}\n", desk.node.gateway.trace.verifier())
}

pub(super) async fn chain_key(desk: Desk) -> String {
    format!("{}\n", identity::chain_key(&desk.node.gateway.keys))
}

pub(super) async fn proof(Desk { node, .. }: Desk, Path(id): Path<String>) -> Answer<String> {
    let proof = node.scene.with_logs(move |logs, gateway| {
        let number = logs.number_of(&id).map_err(Error::Bad)?;
        let held = logs
            .holding(number)
            .ok_or_else(|| Error::Absent(format!("there is no record {number}")))?;
        let proof = Proof::inclusion(
            &held.stored,
            &gateway.trace.verifier().for_log(number / LOG),
            number - held.base,
        );
        proof.map_err(|fault| Error::Absent(fault.to_string()))
    });
    Ok(proof.await?.to_string())
}

/// Each record as it is stored, a line each. Damage breaks the reply off.
pub(super) async fn list(
    Desk { node, .. }: Desk,
    Asked(Reading { follow }): Asked<Reading>,
) -> impl IntoResponse {
    let (out, mut batches) = mpsc::channel(4);
    tokio::task::spawn_blocking(move || {
        if let Err(fault) = read(&node, follow, &out) {
            let _ = out.blocking_send(Err(fault));
        }
    });
    let batches = futures_util::stream::poll_fn(move |context| batches.poll_recv(context));
    ([(CONTENT_TYPE, "application/x-ndjson")], Body::from_stream(batches))
}

fn read(node: &Node, follow: bool, out: &mpsc::Sender<Result<Bytes, Fault>>) -> Result<(), Fault> {
    let mut walk = Stored::open(node.data.layout.trace())?.walk()?;
    while !out.is_closed() {
        if walk.advance()? {
            let lines: Vec<_> = walk.records().flat_map(|record| [record.bytes, b"\n"]).collect();
            let _ = out.blocking_send(Ok(lines.concat().into()));
        } else if follow && !node.gateway.draining.is_cancelled() {
            std::thread::sleep(FOLLOW_EVERY);
        } else {
            break;
        }
    }
    Ok(())
}
