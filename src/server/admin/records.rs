//! The trace and the public keys, for commands that run somewhere else.

use std::time::Duration;

use axum::body::Body;
use axum::extract::Path;
use axum::response::IntoResponse;
use bytes::Bytes;
use http::header::CONTENT_TYPE;
use serde::Deserialize;
use tokio::sync::mpsc;

use super::desk::{Answer, Asked, Desk};
use crate::identity;
use crate::incident::Error;
use crate::server::Node;
use crate::trace::{Fault, Proof, Stored};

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

pub(super) async fn key(desk: Desk) -> String {
    format!("{}\n", desk.node.gateway.trace.verifier())
}

pub(super) async fn chain_key(desk: Desk) -> String {
    format!("{}\n", identity::chain_key(&desk.node.gateway.keys))
}

pub(super) async fn proof(Desk { node, .. }: Desk, Path(id): Path<String>) -> Answer<String> {
    let proof = node.scene.with_trace(move |stored, gateway| {
        let proof = Proof::inclusion(
            stored,
            gateway.trace.verifier(),
            stored.seq_of(&id).map_err(Error::Bad)?,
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
