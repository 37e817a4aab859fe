//! Each metric's name and help.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use prometheus_client::encoding::text;
use prometheus_client::metrics::counter::ConstCounter;
use prometheus_client::metrics::gauge::ConstGauge;
use prometheus_client::metrics::info::Info;
use prometheus_client::registry::Registry;

use super::{Disk, Fleet, Levels, Metrics};
use crate::call::Name;
use crate::trace::Trace;

impl Metrics {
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
        all.register(
            "would_block",
            "Calls that went on, and would have been stopped",
            self.would_block.clone(),
        );
        all.register(
            "candidate_stale",
            "1 while the candidate folder holds a rejected edit",
            self.candidate_stale.clone(),
        );
        all.register(
            "in_flight_max_bytes",
            "The most that may be held",
            ConstGauge::new(levels.max_in_flight as i64),
        );
        all.register("overloaded", "Calls refused for lack of room", self.overloaded.clone());
        all.register(
            "trace_queue_bytes",
            "Records that wait for the disk",
            ConstGauge::new(trace.queued_bytes() as i64),
        );
        all.register(
            "trace_unrecorded_calls",
            "Calls in shadow mode that went on without a record",
            count(&counters.unrecorded),
        );
        all.register(
            "logs_exported",
            "Log records that the collector took",
            self.logs.exported.clone(),
        );
        all.register(
            "logs_dropped",
            "Log records that it refused for good",
            self.logs.dropped.clone(),
        );
        all.register(
            "logs_behind",
            "Trace records that have yet to be exported",
            self.logs.behind.clone(),
        );
        self.register_storage(&mut all);
        self.register_fleet(&mut all);
        let mut out = String::new();
        let _ = text::encode(&mut out, &all);
        out
    }

    fn register_fleet(&self, all: &mut Registry) {
        let Fleet { up, degraded, ship_lag, unshipped, logs, faults } = &self.fleet;
        all.register("service_up", "1 while a shared server answers", up.clone());
        all.register(
            "degraded",
            "Calls in shadow mode that went on without the store",
            degraded.clone(),
        );
        all.register(
            "ship_lag_seconds",
            "How long the oldest unshipped record has waited",
            ship_lag.clone(),
        );
        all.register(
            "unshipped_records",
            "Records that are not in object storage yet",
            unshipped.clone(),
        );
        all.register("fleet_logs", "At a hub, the fleet's logs", logs.clone());
        all.register(
            "fleet_faults",
            "At a hub, the logs that are not what they were",
            faults.clone(),
        );
    }

    fn register_storage(&self, all: &mut Registry) {
        let Disk { free_bytes, full_in_seconds, bytes, compactions, clock_doubted } = &self.disk;
        all.register(
            "storage_seconds",
            "Reads and writes of the store",
            self.storage_seconds.clone(),
        );
        all.register(
            "evictions",
            "Items and entries that a cap pushed out",
            self.evictions.clone(),
        );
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
        all.register("clock_doubted", "1 while the clock is in doubt", clock_doubted.clone());
    }
}
