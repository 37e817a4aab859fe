//! Readiness and metrics.

use std::sync::Arc;

use axum::extract::State;
use axum::http::StatusCode;
use axum::http::header::CONTENT_TYPE;
use axum::response::IntoResponse;

use crate::clock::Time;
use crate::gateway::Gateway;
use crate::server::Serving;
use crate::telemetry::{Feed, Levels, Metrics};
use crate::trace::Trace;

/// A policy set is always loaded, since the gateway does not start without one. No remote service
/// counts: one that is down must not take every pod out of service.
pub(super) async fn ready(State(serving): State<Arc<Serving>>) -> (StatusCode, &'static str) {
    let gateway = &serving.node.gateway;
    if gateway.draining.is_cancelled() {
        (StatusCode::SERVICE_UNAVAILABLE, "draining\n")
    } else if !(gateway.trace.is_writable() || gateway.config.trace.may_be_waived) {
        (StatusCode::SERVICE_UNAVAILABLE, "the trace cannot be written\n")
    } else {
        (StatusCode::OK, "ready\n")
    }
}

pub(super) async fn metrics(State(serving): State<Arc<Serving>>) -> impl IntoResponse {
    (
        [(CONTENT_TYPE, "application/openmetrics-text; version=1.0.0; charset=utf-8")],
        serving.metrics_text(),
    )
}

impl Feed for Serving {
    fn trace(&self) -> &Trace {
        &self.node.gateway.trace
    }

    fn metrics(&self) -> &Metrics {
        &self.node.gateway.telemetry.metrics
    }

    fn metrics_text(&self) -> String {
        let (gateway, in_flight) =
            (&self.node.gateway, self.front.as_ref().map_or(0, |it| it.bytes_in_flight()));
        for (name, health) in self.node.services() {
            self.metrics()
                .fleet
                .up
                .get_or_create(&[("service", name)])
                .set((!health.is_down()).into());
        }
        let levels = Levels {
            in_flight,
            max_in_flight: gateway.config.http.max_in_flight,
            ..levels(gateway)
        };
        self.metrics().render(&gateway.trace, gateway.policies.load().version(), levels)
    }
}

fn levels(gateway: &Gateway) -> Levels {
    let (levels, now) = (Levels { held: gateway.held.count(), ..Levels::default() }, Time::now());
    let pending = gateway.approvals.pending(now);
    for agent in gateway.config.agents.keys() {
        let count = pending.iter().filter(|approval| approval.agent_id == *agent).count();
        levels.pending.get_or_create(&[("agent", agent.to_string())]).set(count as i64);
    }
    for row in gateway.limits.standings(now) {
        // Users and sessions would be labels without end, so the fullest counter stands for them.
        let named = row.counter.iter().flat_map(|counter| counter.split(' '));
        let named: Vec<_> = named
            .map(|it| it.split_once("h1:").map_or(it.to_owned(), |(by, _)| format!("{by}*")))
            .collect();
        let measures = [
            ("calls", row.calls as f64, row.max_calls.map(|most| most as f64)),
            ("cost", row.cost.approximate(), row.max_cost.map(|most| most.approximate())),
            ("concurrent", row.concurrent as f64, row.max_concurrent.map(|most| most as f64)),
        ];
        for (measure, used, most) in
            measures.into_iter().filter_map(|(a, b, most)| Some((a, b, most?)))
        {
            let (limit, measure) =
                (("limit", row.limit.to_string()), ("measure", measure.to_owned()));
            levels.most.get_or_create(&[limit.clone(), measure.clone()]).set(most);
            let labels = [
                limit,
                measure,
                ("counter", named.join(" ")),
                ("enforced", row.enforced.to_string()),
            ];
            let gauge = levels.used.get_or_create(&labels);
            gauge.set(used.max(gauge.get()));
        }
    }
    levels
}
