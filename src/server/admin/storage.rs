//! Backups, compaction and new keys.

use axum::body::Body;
use axum::response::IntoResponse;
use http::StatusCode;
use http::header::{CACHE_CONTROL, CONTENT_TYPE};
use serde::Deserialize;
use serde_json::json;

use super::desk::{Answer, Desk, Failure, Given, answer};
use crate::config::Role;
use crate::identity::chain_key;
use crate::keys::Purpose;
use crate::server::{backup, housekeeping};
use crate::trace::Verifier;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Order {
    #[serde(default)]
    without_keys: bool,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Tidying {
    #[serde(default)]
    trust_clock: bool,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Rotation {
    keys: Vec<Purpose>,
}

pub(super) async fn backup(desk: Desk, Given(Order { without_keys }): Given<Order>) -> Answer {
    if desk.node.embedded().is_none() {
        return Err(Failure::bad(
            "a fleet's state and its wrapped keys are in PostgreSQL; back that up",
        ));
    }
    desk.begin(Role::Admin, "backup", json!({ "without_keys": without_keys })).await?;
    let mut pieces = backup::start(desk.node.clone(), !without_keys);
    let pieces = futures_util::stream::poll_fn(move |context| pieces.poll_recv(context));
    Ok((
        [(CONTENT_TYPE, "application/x-tar"), (CACHE_CONTROL, "no-store")],
        Body::from_stream(pieces),
    )
        .into_response())
}

pub(super) async fn compact(desk: Desk, Given(Tidying { trust_clock }): Given<Tidying>) -> Answer {
    desk.begin(Role::Admin, "compact", json!({ "trust_clock": trust_clock })).await?;
    let node = desk.node;
    if trust_clock {
        node.horizon.trust();
    }
    // It goes on if the client leaves.
    let tidied = tokio::spawn(async move { housekeeping::tidy_now(&node).await }).await;
    answer(tidied.map_err(|error| Failure(StatusCode::SERVICE_UNAVAILABLE, error.to_string()))??)
}

pub(super) async fn rotate(desk: Desk, Given(Rotation { keys }): Given<Rotation>) -> Answer {
    let keys: Vec<_> =
        Purpose::ALL.into_iter().filter(|it| keys.is_empty() || keys.contains(it)).collect();
    if desk.node.embedded().is_none() {
        return Err(Failure::bad(
            "a fleet's keys cannot be rotated; `aegis keys rewrap` changes what wraps them",
        ));
    }
    desk.begin(Role::Admin, "keys.rotate", json!({ "keys": keys })).await?;
    let (node, _turn, mut made) = (&desk.node, desk.node.scene.turn.lock().await, Vec::new());
    for purpose in keys {
        let rotated = crate::sync::blocking(|| node.data.rotate(purpose)).await;
        let (name, next) =
            rotated.map_err(|problem| Failure(StatusCode::SERVICE_UNAVAILABLE, problem.brief()))?;
        let public = match purpose {
            Purpose::Signing => Some(
                Verifier::of(&node.gateway.trace.verifier().origin, next.signing()).to_string(),
            ),
            Purpose::Chain => Some(chain_key(&next)),
            _ => None,
        };
        made.push(json!({ "key": name, "public": public }));
    }
    answer(made)
}
