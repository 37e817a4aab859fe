# Prometheus alert rules for Aegis. docs/monitoring.md says what to do about each.
# The thresholds are starting points. `promtool test rules alerts.test.yml` tests them.
groups:
  - name: aegis-health
    rules:
      # It goes by the metrics, whatever the job is called, and so ends a day after the last scrape.
      - alert: AegisDown
        expr: up == 0 and on (job, instance) last_over_time(aegis_trace_writable[1d])
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot be scraped"

      - alert: AegisTraceUnwritable
        expr: aegis_trace_writable == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot write its trace"

      - alert: AegisTraceDamaged
        expr: aegis_trace_damaged == 1
        labels: {severity: critical}
        annotations:
          summary: "The trace of {{ $labels.instance }} fails verification"

      - alert: AegisPolicyStale
        expr: aegis_policy_stale == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} rejected a policy edit, and keeps an older set"

      - alert: AegisRestoreFailed
        expr: |
          increase((
            aegis_restores_total{result="tried"}
            - ignoring (result) aegis_restores_total{result="succeeded"}
          )[1h:1m]) > 0
        labels: {severity: critical}
        annotations:
          summary: "A {{ $labels.kind }} on {{ $labels.instance }} did not restore every item"

  - name: aegis-decisions
    rules:
      # Shares count only above a call a minute.
      - alert: AegisBlockedShareHigh
        expr: |
          sum by (job, agent) (rate(aegis_decisions_total{decision=~"deny|approval_needed", enforced="true"}[10m]))
          / (sum by (job, agent) (rate(aegis_decisions_total[10m])) > 1 / 60)
          > 0.25
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: '{{ $value | humanizePercentage }} of the calls of {{ or $labels.agent "unidentified callers" }} are blocked'

      # A series begins at 1, which `increase` does not see. The first half counts such new ones.
      - alert: AegisWouldBlock
        expr: |
          sum by (job, agent, source) (
            (aegis_would_block_total unless last_over_time(aegis_would_block_total[5m] offset 1h))
            or increase(aegis_would_block_total[1h])
          ) > 0
        labels: {severity: info}
        annotations:
          summary: "Calls of {{ $labels.agent }} would have been blocked ({{ $labels.source }})"

  - name: aegis-memory
    rules:
      - alert: AegisMemoryWriteSurge
        expr: |
          sum by (job, agent) (rate(aegis_decisions_total{action="write"}[5m])) > 1
          unless
          sum by (job, agent) (rate(aegis_decisions_total{action="write"}[5m]))
          <= 5 * sum by (job, agent) (rate(aegis_decisions_total{action="write"}[1h] offset 15m))
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.agent }} writes to memory {{ $value | humanize }} times a second, over five times its usual rate"

      - alert: AegisSanitizedShareHigh
        expr: |
          sum by (job, agent) (rate(aegis_decisions_total{action="write", decision="sanitize", enforced="true"}[10m]))
          / (sum by (job, agent) (rate(aegis_decisions_total{action="write"}[10m])) > 1 / 60)
          > 0.25
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the memory writes of {{ $labels.agent }} are sanitized"

      # A full log drops its oldest entry with each write, as it is meant to.
      - alert: AegisScratchEvicting
        expr: rate(aegis_evictions_total{tier="scratch"}[5m]) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} keeps evicting scratch items"

  - name: aegis-approvals
    rules:
      - alert: AegisApprovalsSlow
        expr: histogram_quantile(0.9, sum by (job, le) (rate(aegis_approval_seconds_bucket[1h]))) > 900
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "A tenth of approvals take over 15 minutes"

      # Lone gateways each have a queue. Those of a fleet all report the same one.
      - alert: AegisApprovalQueueDeep
        expr: |
          (
            sum by (job, agent) (aegis_approvals_pending unless on (job, instance) aegis_service_up{service="postgres"})
            or max by (job, agent) (aegis_approvals_pending)
          ) > 20
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} approvals of {{ $labels.agent }} are waiting"

      # An approval that nobody decides has no latency.
      - alert: AegisApprovalsUnattended
        expr: |
          sum by (job) (aegis_approvals_pending) > 0
          unless sum by (job) (increase(aegis_approval_seconds_count[10m])) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "Approvals have waited for 30 minutes, and none was decided"

  - name: aegis-spend
    rules:
      - alert: AegisBudgetNearlySpent
        expr: |
          max by (job, limit, counter) (
            aegis_limit_used{measure="cost", enforced="true"}
            / ignoring (counter, enforced) group_left () (aegis_limit_max > 0)
          ) > 0.9
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the budget {{ $labels.limit }} is spent"

      # Only upwards: an estimate is mostly a ceiling, such as a request's max_tokens.
      - alert: AegisCostOverEstimate
        expr: |
          sum by (job, action) (increase(aegis_cost_settled_total[1h]))
          / (sum by (job, action) (increase(aegis_cost_estimated_total[1h])) > 0)
          - 1 > 0.2
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.action }} costs {{ $value | humanizePercentage }} more than was reserved"

  - name: aegis-storage
    rules:
      - alert: AegisStorageSlow
        expr: histogram_quantile(0.99, rate(aegis_storage_seconds_bucket[5m])) > 0.25
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "One {{ $labels.operation }} in a hundred on {{ $labels.instance }} takes over 250 ms"

      - alert: AegisTraceCommitsSlow
        expr: rate(aegis_trace_commit_seconds_total[5m]) / rate(aegis_trace_commits_total[5m]) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "A trace commit on {{ $labels.instance }} takes {{ $value | humanizeDuration }} on average"

      # One is due every day, except in a fleet, which has no journal.
      - alert: AegisCompactionOverdue
        expr: |
          increase(aegis_compactions_total[26h]) == 0 and aegis_compactions_total offset 26h
          unless on (job, instance) aegis_service_up{service="postgres"}
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has not compacted its journal for 26 hours"

      - alert: AegisDiskFilling
        expr: aegis_disk_full_in_seconds < 4 * 3600
        for: 15m
        labels: {severity: critical}
        annotations:
          summary: "The disk of {{ $labels.instance }} will be full in {{ $value | humanizeDuration }}"

      - alert: AegisClockDoubted
        expr: aegis_clock_doubted == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} doubts its clock, and goes by its own time"

  - name: aegis-back-pressure
    rules:
      - alert: AegisInFlightHigh
        expr: aegis_in_flight_bytes / aegis_in_flight_max_bytes > 0.8
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Bodies fill {{ $value | humanizePercentage }} of max_in_flight on {{ $labels.instance }}"

      - alert: AegisTraceQueueHigh
        expr: aegis_trace_queue_bytes > 8 * 1024 * 1024
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanize1024 }}B of records wait for the disk of {{ $labels.instance }}"

      - alert: AegisRefusingCalls
        expr: increase(aegis_overloaded_total[5m]) + increase(aegis_trace_refused_calls_total[5m]) > 0
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} refuses calls that it cannot hold or record"

      - alert: AegisRecordsLost
        expr: increase(aegis_trace_unrecorded_calls_total[15m]) + increase(aegis_trace_dropped_records_total[15m]) > 0
        labels: {severity: critical}
        annotations:
          summary: "The trace of {{ $labels.instance }} is missing calls or outcomes"

      - alert: AegisLogExportBehind
        expr: aegis_logs_behind > 0 and rate(aegis_logs_exported_total[5m]) == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The collector takes no log records from {{ $labels.instance }}"

  - name: aegis-fleet
    rules:
      - alert: AegisDatabaseDown
        expr: aegis_service_up{service="postgres"} == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot reach PostgreSQL, and refuses enforced calls"

      - alert: AegisServiceDown
        expr: aegis_service_up{service!="postgres"} == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot reach {{ $labels.service }}"

      - alert: AegisCallsDegraded
        expr: increase(aegis_degraded_total[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "Calls in shadow mode on {{ $labels.instance }} went on without their labels and uncounted"

      - alert: AegisShippingBehind
        expr: aegis_ship_lag_seconds > 60
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "A record of {{ $labels.instance }} has waited {{ $value | humanizeDuration }} to be shipped"

      # Five minutes before the default `max_lag`.
      - alert: AegisShippingStalled
        expr: aegis_ship_lag_seconds > 600
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} is {{ $value | humanizeDuration }} behind in shipping, and refuses calls at max_lag"

      - alert: AegisLogFault
        expr: aegis_fleet_faults > 0
        labels: {severity: critical}
        annotations:
          summary: "Shipped logs are not what the hub saw before ({{ $labels.fault }}: {{ $value }})"

      # A log whose gateway never returns stays lost, so only a rise counts.
      - alert: AegisLogLost
        expr: |
          max by (job) (aegis_fleet_logs{state="lost"})
          - min by (job) (min_over_time(aegis_fleet_logs{state="lost"}[1h])) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Gateways fell silent without sealing their logs ({{ $value }} in the last hour)"
