//! Prometheus metrics. Every label's value is a name from the config or a fixed word.

mod render;

use std::sync::atomic::AtomicU64;
use std::time::Duration;

use prometheus_client::encoding::EncodeLabelSet;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::Histogram;
use smol_str::SmolStr;

use crate::call::{Code, Decision, Executed};
use crate::trace::{DecisionRecord, OutcomeRecord};

type One = [(&'static str, &'static str); 1];

#[derive(Debug)]
pub struct Metrics {
    decisions: Family<DecisionLabels, Counter>,
    would_block: Family<TrialLabels, Counter>,
    outcomes: Family<OutcomeLabels, Counter>,
    findings: Family<One, Counter>,
    reloads: Family<One, Counter>,
    decision_seconds: Histogram,
    call_seconds: Histogram,
    estimated: Family<ActionLabel, Counter<f64, AtomicU64>>,
    settled: Family<ActionLabel, Counter<f64, AtomicU64>>,
    approval_seconds: Family<One, Histogram, fn() -> Histogram>,
    notifications: Family<[(&'static str, &'static str); 2], Counter>,
    restores: Family<[(&'static str, &'static str); 2], Counter>,
    restore_seconds: Family<One, Histogram, fn() -> Histogram>,
    pub(super) storage_seconds: Family<One, Histogram, fn() -> Histogram>,
    evictions: Family<One, Counter>,
    overloaded: Counter,
    pub(super) logs: Logs,
    pub candidate_stale: Gauge,
    pub disk: Disk,
    pub fleet: Fleet,
    pub evidence_dropped: Counter,
    pub refusals_summarised: Counter,
    pub policy_stale: Gauge,
    pub trace_damaged: Gauge,
    pub(super) spans_exported: Counter,
    pub(super) spans_dropped: Counter,
}

/// The export of log records.
#[derive(Debug, Default)]
pub(super) struct Logs {
    pub exported: Counter,
    pub dropped: Counter,
    pub behind: Gauge,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, EncodeLabelSet)]
struct TrialLabels {
    agent: Text,
    action: Text,
    source: &'static str,
}

/// Shipping, the shared servers, and at a hub the other gateways' logs.
#[derive(Debug, Default)]
pub struct Fleet {
    pub up: Family<One, Gauge>,
    pub degraded: Counter,
    pub ship_lag: Gauge<f64, AtomicU64>,
    pub unshipped: Gauge,
    pub logs: Family<One, Gauge>,
    pub faults: Family<One, Gauge>,
}

/// The data folder's volume, and what keeps it from filling.
#[derive(Debug, Default)]
pub struct Disk {
    pub free_bytes: Gauge,
    pub full_in_seconds: Gauge<f64, AtomicU64>,
    pub bytes: Family<One, Gauge>,
    pub compactions: Counter,
    pub clock_doubted: Gauge,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, EncodeLabelSet)]
struct DecisionLabels {
    agent: Text,
    action: Text,
    decision: &'static str,
    enforced: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, EncodeLabelSet)]
struct OutcomeLabels {
    action: Text,
    outcome: &'static str,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, EncodeLabelSet)]
struct ActionLabel {
    action: Text,
}

/// What is measured when the metrics are asked for.
#[derive(Debug, Default)]
pub struct Levels {
    pub in_flight: usize,
    pub max_in_flight: usize,
    pub held: usize,
    /// By agent.
    pub pending: Family<[(&'static str, String); 1], Gauge>,
    /// By limit, measure, counter and whether it is enforced.
    pub used: Family<[(&'static str, String); 4], Gauge<f64, AtomicU64>>,
    /// By limit and measure.
    pub most: Family<[(&'static str, String); 2], Gauge<f64, AtomicU64>>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct Text(SmolStr);

impl prometheus_client::encoding::EncodeLabelValue for Text {
    fn encode(
        &self,
        encoder: &mut prometheus_client::encoding::LabelValueEncoder<'_>,
    ) -> std::fmt::Result {
        self.0.as_str().encode(encoder)
    }
}

impl Metrics {
    pub fn new() -> Self {
        let seconds = || {
            Histogram::new([
                1e-4, 2.5e-4, 5e-4, 1e-3, 2.5e-3, 5e-3, 0.01, 0.05, 0.25, 1.0, 5.0, 30.0,
            ])
        };
        let metrics = Self {
            decisions: Family::default(),
            would_block: Family::default(),
            outcomes: Family::default(),
            findings: Family::default(),
            reloads: Family::default(),
            decision_seconds: seconds(),
            call_seconds: seconds(),
            estimated: Family::default(),
            settled: Family::default(),
            approval_seconds: Family::new_with_constructor(|| {
                Histogram::new([
                    1.0, 5.0, 15.0, 30.0, 60.0, 300.0, 900.0, 3600.0, 14_400.0, 86_400.0,
                ])
            }),
            notifications: Family::default(),
            restores: Family::default(),
            restore_seconds: Family::new_with_constructor(|| {
                Histogram::new([0.1, 0.5, 1.0, 5.0, 15.0, 60.0, 300.0, 1800.0])
            }),
            storage_seconds: Family::new_with_constructor(seconds),
            evictions: Family::default(),
            overloaded: Counter::default(),
            logs: Logs::default(),
            candidate_stale: Gauge::default(),
            disk: Disk::default(),
            fleet: Fleet::default(),
            evidence_dropped: Counter::default(),
            refusals_summarised: Counter::default(),
            policy_stale: Gauge::default(),
            trace_damaged: Gauge::default(),
            spans_exported: Counter::default(),
            spans_dropped: Counter::default(),
        };
        // A series that starts at zero lets an alert see its first rise.
        for result in ["loaded", "rejected"] {
            metrics.reloads.get_or_create(&[("result", result)]).inc_by(0);
        }
        for kind in ["rollback", "snapshot", "replay"] {
            for result in ["tried", "succeeded"] {
                metrics.restores.get_or_create(&[("kind", kind), ("result", result)]).inc_by(0);
            }
        }
        ["scratch", "log"].into_iter().for_each(|tier| metrics.evicted(tier, 0));
        metrics.disk.full_in_seconds.set(f64::INFINITY);
        metrics
    }

    /// `latency` is from a request's arrival until its record was on disk.
    pub fn decided(&self, record: &DecisionRecord, latency: Option<Duration>) {
        let labels = DecisionLabels {
            agent: Text(record.agent_id.as_deref().unwrap_or_default().into()),
            action: Text((*record.action).into()),
            decision: record.verdict.decision.name(),
            enforced: record.enforced,
        };
        self.decisions.get_or_create(&labels).inc();
        let (verdict, blocks) = (&record.verdict, |it: Decision| it >= Decision::ApprovalNeeded);
        let own = if verdict.code == Code::Approved {
            Decision::ApprovalNeeded
        } else {
            verdict.decision
        };
        let sources = [
            ("mode", !record.enforced && blocks(own)),
            (
                "rule",
                verdict.shadow.as_ref().is_some_and(|it| blocks(it.decision) && it.decision > own),
            ),
            (
                "candidate",
                record.candidate.as_ref().is_some_and(|it| {
                    blocks(it.decision) && it.instead_of.is_some_and(|was| was < it.decision)
                }),
            ),
        ];
        for (source, _) in sources.into_iter().filter(|(_, would)| *would) {
            let (agent, action) = (labels.agent.clone(), labels.action.clone());
            self.would_block.get_or_create(&TrialLabels { agent, action, source }).inc();
        }
        self.fleet.degraded.inc_by(record.degraded.into());
        self.overloaded.inc_by((verdict.code == Code::Overloaded).into());
        for kind in &record.dlp {
            self.findings.get_or_create(&[("kind", kind.0)]).inc();
        }
        if let Some(latency) = latency {
            self.decision_seconds.observe(latency.as_secs_f64());
        }
    }

    pub fn finished(&self, request: &DecisionRecord, outcome: &OutcomeRecord, duration: Duration) {
        let action = Text((*request.action).into());
        if let Some(estimate) = request.cost.filter(|_| outcome.executed != Executed::No) {
            let label = ActionLabel { action: action.clone() };
            self.estimated.get_or_create(&label).inc_by(estimate.approximate());
            self.settled
                .get_or_create(&label)
                .inc_by(outcome.cost.unwrap_or(estimate).approximate());
        }
        self.outcomes
            .get_or_create(&OutcomeLabels { action, outcome: outcome.outcome.name() })
            .inc();
        self.overloaded.inc_by((outcome.code == Some(Code::Overloaded)).into());
        self.call_seconds.observe(duration.as_secs_f64());
    }

    pub fn evicted(&self, tier: &'static str, count: u64) {
        self.evictions.get_or_create(&[("tier", tier)]).inc_by(count);
    }

    pub fn approval_decided(&self, status: &'static str, after: Duration) {
        self.approval_seconds.get_or_create(&[("status", status)]).observe(after.as_secs_f64());
    }

    pub fn notified(&self, channel: &'static str, result: &'static str) {
        self.notifications.get_or_create(&[("channel", channel), ("result", result)]).inc();
    }

    pub fn restored(&self, kind: &'static str, succeeded: bool, duration: Duration) {
        self.restores.get_or_create(&[("kind", kind), ("result", "tried")]).inc();
        self.restores
            .get_or_create(&[("kind", kind), ("result", "succeeded")])
            .inc_by(succeeded.into());
        self.restore_seconds.get_or_create(&[("kind", kind)]).observe(duration.as_secs_f64());
    }

    pub fn reloaded(&self, accepted: bool) {
        self.reloads
            .get_or_create(&[("result", if accepted { "loaded" } else { "rejected" })])
            .inc();
        self.policy_stale.set(i64::from(!accepted));
    }
}
