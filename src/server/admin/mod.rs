//! The operators' listener. The probes, the metrics and the console's files need no token; the rest does.

pub(super) mod approvals;
mod browse;
mod console;
mod control;
mod desk;
mod fleet;
mod incident;
mod memory;
mod policy;
mod probes;
mod records;
mod slack;
mod snapshots;
mod storage;
mod tokens;
mod visits;

use std::sync::Arc;

use axum::Router;
use axum::extract::DefaultBodyLimit;
use axum::routing::{delete, get, post};
use http_body_util::BodyExt;
use tower::ServiceExt;

pub(super) use visits::Visits;

use super::notify::Slack;
use super::{Node, Serving, listener};
use crate::config::Config;
use crate::keys::DataFolder;
use crate::source::Problem;
use crate::upstream::Body;

/// Of the policies, the config and its OpenAPI files. Any other body is at most 2 MiB.
const MAX_CANDIDATE: usize = 32 << 20;

pub(super) fn router(serving: &Arc<Serving>, slack: Option<Arc<Slack>>) -> Router {
    let probes = Router::new()
        .route("/healthz", get(async || "ok\n"))
        .route("/readyz", get(probes::ready))
        .route("/metrics", get(probes::metrics))
        .route("/", get(console::home))
        .route("/console", get(console::home))
        .route("/console/", get(console::file))
        .route("/console/{name}", get(console::file))
        .route("/approvals/{id}", get(console::approval))
        .route("/v1/openapi.json", get(console::openapi));
    let callback = |slack| {
        Router::new()
            .route("/v1/slack/actions", post(slack::click))
            .with_state((serving.node.clone(), slack))
    };
    api(serving.node.clone())
        .merge(probes.with_state(serving.clone()))
        .merge(slack.map(callback).unwrap_or_default())
}

fn api(node: Arc<Node>) -> Router {
    Router::new()
        .route("/v1/approvals", get(approvals::list))
        .route("/v1/approvals/approve", post(approvals::decide_many::<true>))
        .route("/v1/approvals/deny", post(approvals::decide_many::<false>))
        .route("/v1/approvals/{id}", get(approvals::show))
        .route("/v1/approvals/{id}/approve", post(approvals::decide_one::<true>))
        .route("/v1/approvals/{id}/deny", post(approvals::decide_one::<false>))
        .route("/v1/approvals/{id}/reveal", post(approvals::reveal))
        .route("/v1/backup", post(storage::backup))
        .route("/v1/budget", get(control::budget))
        .route("/v1/chain/key", get(records::chain_key))
        .route("/v1/compact", post(storage::compact))
        .route(
            "/v1/console/session",
            get(visits::show).post(visits::sign_in).delete(visits::sign_out),
        )
        .route("/v1/decisions", get(policy::decisions))
        .route("/v1/erase", post(incident::erase))
        .route("/v1/fleet", get(fleet::list))
        .route("/v1/fleet/verify", post(fleet::verify))
        .route("/v1/incident/contain", post(incident::contain))
        .route("/v1/incident/contained", get(incident::contained))
        .route("/v1/incident/origin", post(incident::origin))
        .route("/v1/incident/recipients", post(incident::recipients))
        .route("/v1/incident/release", post(incident::release))
        .route("/v1/incident/report", post(incident::report))
        .route("/v1/incident/rollback", post(incident::rollback))
        .route("/v1/incident/scope", post(incident::scope))
        .route("/v1/keys/rotate", post(storage::rotate))
        .route("/v1/memory/adopt", post(memory::adopt))
        .route("/v1/memory/clear-label", post(memory::clear_label))
        .route("/v1/memory/confirm", post(memory::confirm))
        .route("/v1/memory/discard", post(memory::discard))
        .route("/v1/memory/items", get(browse::items))
        .route("/v1/memory/namespaces", get(browse::namespaces))
        .route("/v1/memory/quarantine", get(browse::quarantine))
        .route("/v1/memory/show", post(memory::show))
        .route(
            "/v1/policy/backtest",
            post(policy::backtest).layer(DefaultBodyLimit::max(MAX_CANDIDATE)),
        )
        .route("/v1/policy/draft", post(policy::draft))
        .route("/v1/policy/explain", post(policy::explain))
        .route("/v1/policy/fuzz", post(policy::fuzz))
        .route("/v1/policy/report", get(policy::report))
        .route("/v1/session", get(control::session))
        .route("/v1/session/reset", post(control::reset))
        .route("/v1/snapshots", get(snapshots::list).post(snapshots::create))
        .route("/v1/snapshots/delete", post(snapshots::delete))
        .route("/v1/snapshots/diff", post(snapshots::diff))
        .route("/v1/snapshots/replay", post(snapshots::replay))
        .route("/v1/snapshots/restore", post(snapshots::restore))
        .route("/v1/suspensions", get(control::suspensions))
        .route("/v1/suspend", post(control::suspend))
        .route("/v1/resume", post(control::resume))
        .route("/v1/tokens", get(tokens::list).post(tokens::issue))
        .route("/v1/tokens/{id}", delete(tokens::revoke))
        .route("/v1/trace/checkpoint", get(records::checkpoint))
        .route("/v1/trace/find", post(incident::find))
        .route("/v1/trace/health", get(records::health))
        .route("/v1/trace/key", get(records::key))
        .route("/v1/trace/proof/{seq}", get(records::proof))
        .route("/v1/trace/records", get(records::list))
        .with_state(node)
}

pub(super) async fn serve(router: Router, request: axum::extract::Request) -> listener::Response {
    let Ok(response) = router.oneshot(request).await;
    response.map(|body| body.map_err(Into::into).boxed_unsync())
}

/// The admin API of a data folder that no gateway is using. It holds the folder until it is dropped.
pub struct Unattended(Arc<Node>);

impl Unattended {
    pub async fn open(config: &Config, data: DataFolder) -> Result<Self, Problem> {
        Ok(Self(Node::open_unattended(config, data).await?.into()))
    }

    pub async fn serve(&self, request: http::Request<Body>) -> http::Response<Body> {
        serve(api(self.0.clone()), request.map(axum::body::Body::new)).await
    }
}

impl Drop for Unattended {
    fn drop(&mut self) {
        self.0.close();
    }
}
