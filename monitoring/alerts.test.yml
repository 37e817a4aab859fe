# Run with `promtool test rules alerts.test.yml`. Samples are a minute apart.
# Beside each series that must fire is one that must not: only the listed alerts may fire.
rule_files: [alerts.yml]

tests:
  - name: a gateway that is down, but no other target
    interval: 1m
    input_series:
      - {series: 'up{job="aegis", instance="a"}', values: 1 1 0x10}
      - {series: 'aegis_trace_writable{job="aegis", instance="a"}', values: 1 1 stale}
      - {series: 'up{job="aegis", instance="b"}', values: 1x12}
      - {series: 'aegis_trace_writable{job="aegis", instance="b"}', values: 1x12}
      - {series: 'up{job="node", instance="c"}', values: 0x12}
    alert_rule_test:
      - {alertname: AegisDown, eval_time: 3m}
      - alertname: AegisDown
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: critical, job: aegis, instance: a}
            exp_annotations: {summary: a cannot be scraped}

  - name: flags
    interval: 1m
    input_series:
      - {series: 'aegis_trace_writable{instance="a"}', values: 0x20}
      - {series: 'aegis_trace_writable{instance="b"}', values: 1x19 0}
      - {series: 'aegis_trace_damaged{instance="a"}', values: 1x20}
      - {series: 'aegis_trace_damaged{instance="b"}', values: 0x20}
      - {series: 'aegis_policy_stale{instance="a"}', values: 1x20}
      - {series: 'aegis_policy_stale{instance="b"}', values: 0x17 1x2}
      - {series: 'aegis_clock_doubted{instance="a"}', values: 1x20}
      - {series: 'aegis_clock_doubted{instance="b"}', values: 0x20}
    alert_rule_test:
      - alertname: AegisTraceUnwritable
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: critical, instance: a}
            exp_annotations: {summary: a cannot write its trace}
      - alertname: AegisTraceDamaged
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: critical, instance: a}
            exp_annotations: {summary: The trace of a fails verification}
      - alertname: AegisPolicyStale
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations: {summary: "a rejected a policy edit, and keeps an older set"}
      - alertname: AegisClockDoubted
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations: {summary: "a doubts its clock, and goes by its own time"}

  - name: a restore that fails, but not a success after an old failure, nor a restart
    interval: 1m
    input_series:
      - {series: 'aegis_restores_total{instance="a", kind="rollback", result="tried"}', values: 0x4 1x90}
      - {series: 'aegis_restores_total{instance="a", kind="rollback", result="succeeded"}', values: 0x95}
      - {series: 'aegis_restores_total{instance="b", kind="rollback", result="tried"}', values: 1x4 2x2 0x2}
      - {series: 'aegis_restores_total{instance="b", kind="rollback", result="succeeded"}', values: 0x4 1x2 0x2}
    alert_rule_test:
      - alertname: AegisRestoreFailed
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: critical, instance: a, kind: rollback}
            exp_annotations: {summary: A rollback on a did not restore every item}
      - {alertname: AegisRestoreFailed, eval_time: 70m}

  - name: the blocked share, but not in shadow mode or of a few calls
    interval: 1m
    input_series:
      - {series: 'aegis_decisions_total{agent="bad", decision="allow", enforced="true"}', values: 0+60x30}
      - {series: 'aegis_decisions_total{agent="bad", decision="deny", enforced="true"}', values: 0+30x30}
      - {series: 'aegis_decisions_total{agent="bad", decision="approval_needed", enforced="true"}', values: 0+10x30}
      - {series: 'aegis_decisions_total{decision="deny", enforced="true"}', values: 0+30x30}
      - {series: 'aegis_decisions_total{agent="good", decision="allow", enforced="true"}', values: 0+60x30}
      - {series: 'aegis_decisions_total{agent="good", decision="deny", enforced="true"}', values: 0+6x30}
      - {series: 'aegis_decisions_total{agent="trial", decision="deny", enforced="false"}', values: 0+60x30}
      - {series: 'aegis_decisions_total{agent="quiet", decision="deny", enforced="true"}', values: 0+0.5x30}
    alert_rule_test:
      - alertname: AegisBlockedShareHigh
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, agent: bad}
            exp_annotations: {summary: 40% of the calls of bad are blocked}
          - exp_labels: {severity: warning}
            exp_annotations: {summary: 100% of the calls of unidentified callers are blocked}

  - name: the first would-block and a further one, but not an old one after a failed scrape
    interval: 1m
    input_series:
      - {series: 'aegis_would_block_total{agent="first", source="mode"}', values: _x70 1x10}
      - {series: 'aegis_would_block_total{agent="again", source="rule"}', values: 4x69 5x10}
      - {series: 'aegis_would_block_total{agent="old", source="rule"}', values: 4x19 stale 4x60}
    alert_rule_test:
      - alertname: AegisWouldBlock
        eval_time: 80m
        exp_alerts:
          - exp_labels: {severity: info, agent: first, source: mode}
            exp_annotations: {summary: Calls of first would have been blocked (mode)}
          - exp_labels: {severity: info, agent: again, source: rule}
            exp_annotations: {summary: Calls of again would have been blocked (rule)}

  - name: a surge of writes, also from an agent that never wrote, but not a steady rate
    interval: 1m
    input_series:
      - {series: 'aegis_decisions_total{agent="loop", action="write"}', values: 0+6x79 480+600x12}
      - {series: 'aegis_decisions_total{agent="new", action="write"}', values: _x80 0+120x12}
      - {series: 'aegis_decisions_total{agent="busy", action="write"}', values: 0+600x92}
      - {series: 'aegis_decisions_total{agent="slow", action="write"}', values: 0x79 0+30x12}
    alert_rule_test:
      - alertname: AegisMemoryWriteSurge
        eval_time: 92m
        exp_alerts:
          - exp_labels: {severity: warning, agent: loop}
            exp_annotations: {summary: "loop writes to memory 10 times a second, over five times its usual rate"}
          - exp_labels: {severity: warning, agent: new}
            exp_annotations: {summary: "new writes to memory 2 times a second, over five times its usual rate"}

  - name: the sanitized share of writes
    interval: 1m
    input_series:
      - {series: 'aegis_decisions_total{agent="bad", action="write", decision="sanitize", enforced="true"}', values: 0+10x30}
      - {series: 'aegis_decisions_total{agent="bad", action="write", decision="allow", enforced="true"}', values: 0+10x30}
      - {series: 'aegis_decisions_total{agent="good", action="write", decision="sanitize", enforced="true"}', values: 0+1x30}
      - {series: 'aegis_decisions_total{agent="good", action="write", decision="allow", enforced="true"}', values: 0+10x30}
      - {series: 'aegis_decisions_total{agent="good", action="mail.send", decision="sanitize", enforced="true"}', values: 0+99x30}
    alert_rule_test:
      - alertname: AegisSanitizedShareHigh
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, agent: bad}
            exp_annotations: {summary: 50% of the memory writes of bad are sanitized}

  - name: evictions from scratch, but not one burst, nor from a log
    interval: 1m
    input_series:
      - {series: 'aegis_evictions_total{instance="a", tier="scratch"}', values: 0+5x20}
      - {series: 'aegis_evictions_total{instance="b", tier="scratch"}', values: 0x17 500x2}
      - {series: 'aegis_evictions_total{instance="b", tier="log"}', values: 0+5x20}
    alert_rule_test:
      - alertname: AegisScratchEvicting
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, tier: scratch}
            exp_annotations: {summary: a keeps evicting scratch items}

  - name: approvals
    interval: 1m
    input_series:
      - {series: 'aegis_approval_seconds_bucket{job="slow", le="900.0"}', values: 0+1x40}
      - {series: 'aegis_approval_seconds_bucket{job="slow", le="3600.0"}', values: 0+2x40}
      - {series: 'aegis_approval_seconds_bucket{job="slow", le="+Inf"}', values: 0+2x40}
      - {series: 'aegis_approval_seconds_count{job="slow"}', values: 0+2x40}
      - {series: 'aegis_approval_seconds_bucket{job="fast", le="900.0"}', values: 0+2x40}
      - {series: 'aegis_approval_seconds_bucket{job="fast", le="+Inf"}', values: 0+2x40}
      - {series: 'aegis_approvals_pending{job="slow", instance="a", agent="billing"}', values: 15x40}
      - {series: 'aegis_approvals_pending{job="slow", instance="b", agent="billing"}', values: 15x40}
      - {series: 'aegis_approvals_pending{job="fast", agent="billing"}', values: 0x40}
      - {series: 'aegis_approvals_pending{job="alone", agent="billing"}', values: 1x40}
    alert_rule_test:
      - alertname: AegisApprovalsSlow
        eval_time: 40m
        exp_alerts:
          - exp_labels: {severity: warning, job: slow}
            exp_annotations: {summary: A tenth of approvals take over 15 minutes}
      - alertname: AegisApprovalQueueDeep
        eval_time: 40m
        exp_alerts:
          - exp_labels: {severity: warning, job: slow, agent: billing}
            exp_annotations: {summary: 30 approvals of billing are waiting}
      - alertname: AegisApprovalsUnattended
        eval_time: 40m
        exp_alerts:
          - exp_labels: {severity: warning, job: alone}
            exp_annotations: {summary: "Approvals have waited for 30 minutes, and none was decided"}

  - name: a budget, but not shadow mode's counter, a count of calls or a budget of nothing
    interval: 1m
    input_series:
      - {series: 'aegis_limit_max{limit="refunds", measure="cost"}', values: "100"}
      - {series: 'aegis_limit_max{limit="refunds", measure="calls"}', values: "10"}
      - {series: 'aegis_limit_max{limit="closed", measure="cost"}', values: "0"}
      - {series: 'aegis_limit_used{limit="refunds", measure="cost", counter="billing", enforced="true"}', values: "95"}
      - {series: 'aegis_limit_used{limit="refunds", measure="cost", counter="mailer", enforced="true"}', values: "50"}
      - {series: 'aegis_limit_used{limit="refunds", measure="calls", counter="mailer", enforced="true"}', values: "10"}
      - {series: 'aegis_limit_used{limit="refunds", measure="cost", counter="trial", enforced="false"}', values: "99"}
      - {series: 'aegis_limit_used{limit="closed", measure="cost", counter="billing", enforced="true"}', values: "1"}
    alert_rule_test:
      - alertname: AegisBudgetNearlySpent
        eval_time: 0m
        exp_alerts:
          - exp_labels: {severity: warning, limit: refunds, counter: billing}
            exp_annotations: {summary: 95% of the budget refunds is spent}

  - name: a cost above its estimate, but not below
    interval: 1m
    input_series:
      - {series: 'aegis_cost_estimated_total{action="llm.chat"}', values: 0+2x20}
      - {series: 'aegis_cost_settled_total{action="llm.chat"}', values: 0+3x20}
      - {series: 'aegis_cost_estimated_total{action="llm.embed"}', values: 0+4x20}
      - {series: 'aegis_cost_settled_total{action="llm.embed"}', values: 0+1x20}
    alert_rule_test:
      - alertname: AegisCostOverEstimate
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, action: llm.chat}
            exp_annotations: {summary: llm.chat costs 50% more than was reserved}

  - name: a slow and filling disk, but not an idle one
    interval: 1m
    input_series:
      - {series: 'aegis_storage_seconds_bucket{instance="a", operation="write", le="0.25"}', values: 0+90x20}
      - {series: 'aegis_storage_seconds_bucket{instance="a", operation="write", le="1.0"}', values: 0+100x20}
      - {series: 'aegis_storage_seconds_bucket{instance="a", operation="write", le="+Inf"}', values: 0+100x20}
      - {series: 'aegis_storage_seconds_bucket{instance="a", operation="read", le="0.25"}', values: 0+100x20}
      - {series: 'aegis_storage_seconds_bucket{instance="a", operation="read", le="+Inf"}', values: 0+100x20}
      - {series: 'aegis_trace_commits_total{instance="a"}', values: 0+10x20}
      - {series: 'aegis_trace_commit_seconds_total{instance="a"}', values: 0+2x20}
      - {series: 'aegis_trace_commits_total{instance="b"}', values: 7x20}
      - {series: 'aegis_trace_commit_seconds_total{instance="b"}', values: 1x20}
      - {series: 'aegis_disk_full_in_seconds{instance="a"}', values: 7200x20}
      - {series: 'aegis_disk_full_in_seconds{instance="b"}', values: 86400x20}
    alert_rule_test:
      - alertname: AegisStorageSlow
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, operation: write}
            exp_annotations: {summary: One write in a hundred on a takes over 250 ms}
      - alertname: AegisTraceCommitsSlow
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations: {summary: A trace commit on a takes 200ms on average}
      - alertname: AegisDiskFilling
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: critical, instance: a}
            exp_annotations: {summary: The disk of a will be full in 2h 0m 0s}

  - name: no compaction for a day, but not on a new replica
    interval: 1m
    input_series:
      - {series: 'aegis_compactions_total{instance="a"}', values: 3x1570}
      - {series: 'aegis_compactions_total{instance="fleet"}', values: 3x1570}
      - {series: 'aegis_service_up{instance="fleet", service="postgres"}', values: 1x1700}
      - {series: 'aegis_compactions_total{instance="b"}', values: 3x1000 4x570}
      - {series: 'aegis_compactions_total{instance="new"}', values: _x1000 0x570}
    alert_rule_test:
      - alertname: AegisCompactionOverdue
        eval_time: 26h5m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations: {summary: a has not compacted its journal for 26 hours}

  - name: back-pressure, but not a moment of it, nor what is long past
    interval: 1m
    input_series:
      - {series: 'aegis_in_flight_bytes{instance="a"}', values: 90x20}
      - {series: 'aegis_in_flight_max_bytes{instance="a"}', values: 100x20}
      - {series: 'aegis_in_flight_bytes{instance="b"}', values: 0x19 90}
      - {series: 'aegis_in_flight_max_bytes{instance="b"}', values: 100x20}
      - {series: 'aegis_trace_queue_bytes{instance="a"}', values: 12582912x20}
      - {series: 'aegis_trace_queue_bytes{instance="b"}', values: 4096x19 12582912}
      - {series: 'aegis_overloaded_total{instance="a"}', values: 0x19 1}
      - {series: 'aegis_trace_refused_calls_total{instance="a"}', values: 0x20}
      - {series: 'aegis_overloaded_total{instance="b"}', values: 0 9x19}
      - {series: 'aegis_trace_refused_calls_total{instance="b"}', values: 0 9x19}
      - {series: 'aegis_trace_unrecorded_calls_total{instance="a"}', values: 0x20}
      - {series: 'aegis_trace_dropped_records_total{instance="a"}', values: 0x19 1}
      - {series: 'aegis_trace_unrecorded_calls_total{instance="b"}', values: 0 9x19}
      - {series: 'aegis_trace_dropped_records_total{instance="b"}', values: 0x20}
      - {series: 'aegis_logs_behind{instance="a"}', values: 1+1x20}
      - {series: 'aegis_logs_exported_total{instance="a"}', values: 5x20}
      - {series: 'aegis_logs_behind{instance="b"}', values: 40x20}
      - {series: 'aegis_logs_exported_total{instance="b"}', values: 0+900x20}
    alert_rule_test:
      - alertname: AegisInFlightHigh
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations: {summary: Bodies fill 90% of max_in_flight on a}
      - alertname: AegisTraceQueueHigh
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations: {summary: 12MiB of records wait for the disk of a}
      - alertname: AegisRefusingCalls
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: critical, instance: a}
            exp_annotations: {summary: a refuses calls that it cannot hold or record}
      - alertname: AegisRecordsLost
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: critical, instance: a}
            exp_annotations: {summary: The trace of a is missing calls or outcomes}
      - alertname: AegisLogExportBehind
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations: {summary: The collector takes no log records from a}

  - name: a fleet's servers and shipping
    interval: 1m
    input_series:
      - {series: 'aegis_service_up{instance="a", service="postgres"}', values: 0x20}
      - {series: 'aegis_service_up{instance="b", service="postgres"}', values: 1x19 0}
      - {series: 'aegis_service_up{instance="a", service="redis"}', values: 1x19 0}
      - {series: 'aegis_service_up{instance="b", service="redis"}', values: 0x20}
      - {series: 'aegis_degraded_total{instance="a"}', values: 0x19 1}
      - {series: 'aegis_degraded_total{instance="b"}', values: 0 9x19}
      - {series: 'aegis_ship_lag_seconds{instance="a"}', values: 0+36x20}
      - {series: 'aegis_ship_lag_seconds{instance="b"}', values: 4x19 70}
    alert_rule_test:
      - alertname: AegisDatabaseDown
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: critical, instance: a, service: postgres}
            exp_annotations: {summary: "a cannot reach PostgreSQL, and refuses enforced calls"}
      - alertname: AegisServiceDown
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, instance: b, service: redis}
            exp_annotations: {summary: "b cannot reach redis"}
      - alertname: AegisCallsDegraded
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations: {summary: "Calls in shadow mode on a went on without their labels and uncounted"}
      - alertname: AegisShippingBehind
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations: {summary: "A record of a has waited 12m 0s to be shipped"}
      - {alertname: AegisShippingStalled, eval_time: 10m}
      - alertname: AegisShippingStalled
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: critical, instance: a}
            exp_annotations: {summary: "a is 12m 0s behind in shipping, and refuses calls at max_lag"}

  - name: a faulty log and a newly lost one, but none that was lost long ago or came back
    interval: 1m
    input_series:
      - {series: 'aegis_fleet_faults{job="a", fault="fork"}', values: 0x19 1}
      - {series: 'aegis_fleet_faults{job="a", fault="cut"}', values: 0x20}
      - {series: 'aegis_fleet_logs{job="a", state="lost"}', values: 2x9 3x80}
      - {series: 'aegis_fleet_logs{job="b", state="lost"}', values: 2x90}
      - {series: 'aegis_fleet_logs{job="b", state="sealed"}', values: 0+1x90}
      - {series: 'aegis_fleet_logs{job="c", state="lost"}', values: 0x17 1 1 1 0x60}
    alert_rule_test:
      - alertname: AegisLogFault
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: critical, job: a, fault: fork}
            exp_annotations: {summary: "Shipped logs are not what the hub saw before (fork: 1)"}
      - alertname: AegisLogLost
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, job: a}
            exp_annotations: {summary: "Gateways fell silent without sealing their logs (1 in the last hour)"}
      - {alertname: AegisLogLost, eval_time: 80m}

  - name: a fleet's one approval queue counts once
    interval: 1m
    input_series:
      - {series: 'aegis_approvals_pending{job="deep", instance="a", agent="billing"}', values: 25x20}
      - {series: 'aegis_service_up{job="deep", instance="a", service="postgres"}', values: 1x20}
      - {series: 'aegis_approvals_pending{job="deep", instance="b", agent="billing"}', values: 25x20}
      - {series: 'aegis_service_up{job="deep", instance="b", service="postgres"}', values: 1x20}
      - {series: 'aegis_approvals_pending{job="short", instance="a", agent="billing"}', values: 15x20}
      - {series: 'aegis_service_up{job="short", instance="a", service="postgres"}', values: 1x20}
      - {series: 'aegis_approvals_pending{job="short", instance="b", agent="billing"}', values: 15x20}
      - {series: 'aegis_service_up{job="short", instance="b", service="postgres"}', values: 1x20}
    alert_rule_test:
      - alertname: AegisApprovalQueueDeep
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, job: deep, agent: billing}
            exp_annotations: {summary: "25 approvals of billing are waiting"}
