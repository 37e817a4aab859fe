//! The operators' listener. The probes and the metrics need no token; the rest does.

use std::sync::Arc;

use axum::Router;
use axum::extract::State;
use axum::http::header::{CONTENT_TYPE, WWW_AUTHENTICATE};
use axum::http::{HeaderMap, StatusCode};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use http_body_util::BodyExt;
use tower::ServiceExt;

use super::{Node, listener};
use crate::config::Secret;
use crate::identity::presented_tokens;
use crate::segment::sha256;

type Shared = State<Arc<Node>>;

pub(super) fn router(node: Arc<Node>) -> Router {
    Router::new()
        .route("/healthz", get(async || "ok\n"))
        .route("/readyz", get(ready))
        .route("/metrics", get(metrics))
        .route("/v1/trace/checkpoint", get(checkpoint))
        .with_state(node)
}

pub(super) async fn serve(router: Router, request: listener::Request) -> listener::Response {
    let Ok(response) = router.oneshot(request).await;
    response.map(|body| body.map_err(Into::into).boxed_unsync())
}

/// A policy set is always loaded, since the gateway does not start without one. No remote service
/// counts: one that is down must not take every pod out of service.
async fn ready(State(node): Shared) -> (StatusCode, &'static str) {
    if node.draining.is_cancelled() {
        (StatusCode::SERVICE_UNAVAILABLE, "draining\n")
    } else if !node.gateway.trace.is_writable() {
        (StatusCode::SERVICE_UNAVAILABLE, "the trace cannot be written\n")
    } else {
        (StatusCode::OK, "ready\n")
    }
}

async fn metrics(State(node): Shared) -> impl IntoResponse {
    let gateway = &node.gateway;
    let text = gateway.telemetry.metrics.render(
        &gateway.trace,
        gateway.policies.load().version(),
        node.front.bytes_in_flight(),
    );
    ([(CONTENT_TYPE, "application/openmetrics-text; version=1.0.0; charset=utf-8")], text)
}

async fn checkpoint(State(node): Shared, headers: HeaderMap) -> Response {
    let secret = Secret::File(node.data.layout.admin_token());
    let token = tokio::task::spawn_blocking(move || secret.read()).await.ok().and_then(Result::ok);
    let is_admin = |given: &Vec<u8>| {
        token.as_ref().is_some_and(|token| sha256(&[given]) == sha256(&[token.as_bytes()]))
    };
    if presented_tokens(&headers).iter().any(is_admin) {
        return node.gateway.trace.checkpoint().into_response();
    }
    let challenge = [(WWW_AUTHENTICATE, "Bearer realm=\"aegis-admin\"")];
    (StatusCode::UNAUTHORIZED, challenge, "this needs the token in the data folder's admin.token\n")
        .into_response()
}
