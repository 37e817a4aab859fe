//! The operators' listener. The probes and the metrics need no token; the rest does.

pub(super) mod approvals;
mod control;
mod desk;
mod memory;
mod page;
mod probes;
mod records;
mod slack;
mod tokens;

use std::sync::Arc;

use axum::Router;
use axum::routing::{delete, get, post};
use http_body_util::BodyExt;
use tower::ServiceExt;

use super::notify::Slack;
use super::{Node, Serving, listener};
use crate::config::Config;
use crate::identity::Identity;
use crate::keys::DataFolder;
use crate::policy::PolicySet;
use crate::source::Problem;
use crate::telemetry::Telemetry;
use crate::upstream::Body;

pub(super) fn router(serving: &Arc<Serving>, slack: Option<Arc<Slack>>) -> Router {
    let probes = Router::new()
        .route("/healthz", get(async || "ok\n"))
        .route("/readyz", get(probes::ready))
        .route("/metrics", get(probes::metrics));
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
        .route("/approvals/{id}", get(page::show).post(page::decide))
        .route("/v1/approvals", get(approvals::list))
        .route("/v1/approvals/approve", post(approvals::decide_many::<true>))
        .route("/v1/approvals/deny", post(approvals::decide_many::<false>))
        .route("/v1/approvals/{id}", get(approvals::show))
        .route("/v1/approvals/{id}/approve", post(approvals::decide_one::<true>))
        .route("/v1/approvals/{id}/deny", post(approvals::decide_one::<false>))
        .route("/v1/approvals/{id}/reveal", post(approvals::reveal))
        .route("/v1/budget", get(control::budget))
        .route("/v1/chain/key", get(records::chain_key))
        .route("/v1/memory/adopt", post(memory::adopt))
        .route("/v1/memory/clear-label", post(memory::clear_label))
        .route("/v1/memory/confirm", post(memory::confirm))
        .route("/v1/memory/discard", post(memory::discard))
        .route("/v1/memory/quarantine", get(memory::quarantine))
        .route("/v1/memory/show", post(memory::show))
        .route("/v1/session", get(control::session))
        .route("/v1/session/reset", post(control::reset))
        .route("/v1/suspensions", get(control::suspensions))
        .route("/v1/suspend", post(control::suspend))
        .route("/v1/resume", post(control::resume))
        .route("/v1/tokens", get(tokens::list).post(tokens::issue))
        .route("/v1/tokens/{id}", delete(tokens::revoke))
        .route("/v1/trace/checkpoint", get(records::checkpoint))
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
        // No call is decided, and a broken policy must not stand between an operator and the kill switch.
        let policies = PolicySet::compile(&config.pinned().unwrap_or_else(|_| config.clone()), &[]);
        let policies = policies.map_err(|problems| {
            Problem::error(problems.iter().map(Problem::brief).collect::<String>())
        })?;
        let config = Arc::new(config.clone());
        let identity = Identity::new(config.clone(), data.layout.admin_token())?;
        Ok(Self(
            Node::open(config, data, identity, policies, Telemetry::without_spans()).await?.into(),
        ))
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
