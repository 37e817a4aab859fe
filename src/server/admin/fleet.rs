//! The fleet's logs, as the hub sees them.

use std::sync::Arc;

use serde::Deserialize;
use serde_json::json;

use super::desk::{Answer, Asked, Desk, Failure, Given, answer, in_progress, limit};
use crate::config::Role;
use crate::fleet::{Hub, State};
use crate::incident::Error;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Listing {
    /// Also the logs that ended well.
    #[serde(default)]
    all: bool,
    /// These two page it.
    after: Option<String>,
    limit: Option<usize>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Audit {
    origin: Option<String>,
}

/// The newest first.
pub(super) async fn list(
    desk: Desk,
    Asked(Listing { all, after, limit: most }): Asked<Listing>,
) -> Answer {
    let hub = hub(&desk)?;
    hub.round(&desk.node.gateway.trace).await.map_err(|it| Error::Failed(it.brief()))?;
    let members = hub.members();
    let passed = after
        .and_then(|it| members.iter().rev().position(|member| member.origin == it.trim()))
        .map_or(0, |at| at + 1);
    let shown =
        members.iter().rev().skip(passed).filter(|it| {
            all || it.state != State::Sealed || it.fault.is_some() || it.unshipped > 0
        });
    answer(Vec::from_iter(shown.take(limit(most, usize::MAX)?)))
}

pub(super) async fn verify(desk: Desk, Given(Audit { origin }): Given<Audit>) -> Answer {
    let hub = hub(&desk)?;
    desk.begin(Role::Viewer, "fleet.verify", json!({})).await?;
    desk.node.scene.gather().await?;
    let mut members = Vec::clone(&hub.members());
    members.retain(|it| origin.as_ref().is_none_or(|origin| it.origin == origin.trim()));
    if members.is_empty() {
        return Err(Failure::absent("the fleet has no log of that origin"));
    }
    Ok(in_progress(|progress| async move {
        let mut results = Vec::new();
        for member in &members {
            let _ = progress.try_send(json!({ "progress": { "stage": "logs", "done": results.len(), "total": members.len() } }));
            let (records, error) = match hub.audit(member).await {
                Ok(records) => (records, member.detail.clone()),
                Err(cause) => (0, member.detail.clone().or(Some(cause))),
            };
            let (origin, state, unshipped) = (&member.origin, member.state, member.unshipped);
            results.push(json!({ "origin": origin, "state": state, "records": records, "unshipped": unshipped, "error": error }));
        }
        Ok(results)
    }))
}

fn hub(desk: &Desk) -> Answer<Arc<Hub>> {
    desk.node.scene.hub.clone().ok_or_else(|| {
        Failure::absent("this is no hub; `aegis hub` runs one, and --server reaches it")
    })
}
