//! Prometheus metrics. Every label's value is a name from the config or a fixed word.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use prometheus_client::encoding::{EncodeLabelSet, text};
use prometheus_client::metrics::counter::{ConstCounter, Counter};
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::{ConstGauge, Gauge};
use prometheus_client::metrics::histogram::Histogram;
use prometheus_client::metrics::info::Info;
use prometheus_client::registry::Registry;
use smol_str::SmolStr;

use crate::call::{Executed, Name};
use crate::trace::{DecisionRecord, OutcomeRecord, Trace};

type One = [(&'static str, &'static str); 1];

#[derive(Debug)]
pub struct Metrics {
    decisions: Family<DecisionLabels, Counter>,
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
    pub disk: Disk,
    pub evidence_dropped: Counter,
    pub refusals_summarised: Counter,
    pub policy_stale: Gauge,
    pub trace_damaged: Gauge,
    pub(super) spans_exported: Counter,
    pub(super) spans_dropped: Counter,
}

/// The data folder's volume, and what keeps it from filling.
#[derive(Debug, Default)]
pub struct Disk {
    pub free_bytes: Gauge,
    pub full_in_seconds: Gauge<f64, AtomicU64>,
    pub bytes: Family<One, Gauge>,
    pub compactions: Counter,
    pub deletion_paused: Gauge,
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
            disk: Disk::default(),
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
        self.call_seconds.observe(duration.as_secs_f64());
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

    /// The metrics in the OpenMetrics text format.
    pub fn render(&self, trace: &Trace, policy_version: &Name, levels: Levels) -> String {
        let (mut all, counters) = (Registry::with_prefix("aegis"), trace.counters());
        let count = |counter: &AtomicU64| ConstCounter::new(counter.load(Relaxed));
        all.register("decisions", "Decisions recorded", self.decisions.clone());
        all.register(
            "outcomes",
            "Calls that were let through, by how they ended",
            self.outcomes.clone(),
        );
        all.register("dlp_findings", "Decisions in which a kind was found", self.findings.clone());
        all.register(
            "decision_seconds",
            "From arrival until the record is on disk",
            self.decision_seconds.clone(),
        );
        all.register("call_seconds", "From arrival until the outcome", self.call_seconds.clone());
        all.register(
            "in_flight_bytes",
            "Bodies held in memory",
            ConstGauge::new(levels.in_flight as i64),
        );
        all.register(
            "cost_estimated",
            "What was reserved for calls that were sent",
            self.estimated.clone(),
        );
        all.register(
            "cost_settled",
            "What those calls were charged in the end",
            self.settled.clone(),
        );
        all.register("limit_used", "What is used of a limit", levels.used);
        all.register("limit_max", "What a limit allows", levels.most);
        all.register("approvals_pending", "Approvals that wait for a person", levels.pending);
        all.register(
            "approvals_held_calls",
            "Calls that are being held",
            ConstGauge::new(levels.held as i64),
        );
        all.register(
            "approval_seconds",
            "From asking until the decision",
            self.approval_seconds.clone(),
        );
        all.register("notifications", "Attempts to tell approvers", self.notifications.clone());
        all.register(
            "refusals_summarised",
            "Refusals counted in place of a record each",
            self.refusals_summarised.clone(),
        );
        all.register(
            "policy",
            "The policy set in force",
            Info::new([("version", policy_version.to_string())]),
        );
        all.register("policy_reloads", "Edits of the policy folder", self.reloads.clone());
        all.register(
            "policy_stale",
            "1 while the policy folder holds a rejected edit",
            self.policy_stale.clone(),
        );
        all.register(
            "trace_writable",
            "1 while records can be written",
            ConstGauge::new(i64::from(trace.is_writable())),
        );
        all.register(
            "trace_damaged",
            "1 if the check after start found damage",
            self.trace_damaged.clone(),
        );
        all.register("trace_records", "Records in the trace", count(&counters.records));
        all.register("trace_commits", "Batches signed and synced", count(&counters.commits));
        let seconds = ConstCounter::new(counters.commit_micros.load(Relaxed) as f64 / 1e6);
        all.register("trace_commit_seconds", "Time spent on those batches", seconds);
        all.register(
            "trace_failures",
            "Attempts to write the trace that failed",
            count(&counters.failures),
        );
        all.register(
            "trace_refused_calls",
            "Calls refused because they could not be recorded",
            count(&counters.refused),
        );
        all.register(
            "trace_dropped_records",
            "Records lost to a full queue, of which no call depended on any",
            count(&counters.dropped),
        );
        all.register(
            "spans_exported",
            "Spans that the collector took",
            self.spans_exported.clone(),
        );
        all.register(
            "spans_dropped",
            "Spans lost to a full queue or a failed export",
            self.spans_dropped.clone(),
        );
        self.register_storage(&mut all);
        let mut out = String::new();
        let _ = text::encode(&mut out, &all);
        out
    }

    fn register_storage(&self, all: &mut Registry) {
        let Disk { free_bytes, full_in_seconds, bytes, compactions, deletion_paused } = &self.disk;
        all.register("restores", "Rollbacks, restores and replays", self.restores.clone());
        all.register("restore_seconds", "How long they took", self.restore_seconds.clone());
        all.register(
            "evidence_dropped",
            "Calls whose clues or arguments were lost",
            self.evidence_dropped.clone(),
        );
        all.register("disk_free_bytes", "Free on the data folder's volume", free_bytes.clone());
        all.register(
            "disk_full_in_seconds",
            "At the rate of the last ten minutes",
            full_in_seconds.clone(),
        );
        all.register("stored_bytes", "The size of the trace and of the journal", bytes.clone());
        all.register("compactions", "Compactions of the journal", compactions.clone());
        all.register("deletion_paused", "1 while the clock is in doubt", deletion_paused.clone());
    }
}
