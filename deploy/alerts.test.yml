# promtool test rules deploy/alerts.test.yml
rule_files: [alerts.yml]
evaluation_interval: 30s
tests:
  - interval: 1m
    input_series:
      - { series: 'up{job="keelmq", instance="mq:9443"}', values: "1 1 0x20" }
      - { series: 'keelmq_accepting_puts{qmgr="QM1"}', values: "1 1 0x20" }
      - { series: 'keelmq_queue_depth{queue="ORDERS"}', values: "79 79 85x20" }
      - { series: 'keelmq_queue_max_depth{queue="ORDERS"}', values: "100x22" }
      - { series: 'keelmq_queue_depth{queue="SYSTEM.ADMIN.PERFM.EVENT"}', values: "3000x22" }
      - { series: 'keelmq_queue_max_depth{queue="SYSTEM.ADMIN.PERFM.EVENT"}', values: "3000x22" }
      - { series: 'keelmq_latency_seconds_bucket{qmgr="QM1", segment="sync", le="0.1"}', values: "0+90x22" }
      - { series: 'keelmq_latency_seconds_bucket{qmgr="QM1", segment="sync", le="0.3"}', values: "0+100x22" }
      - { series: 'keelmq_latency_seconds_bucket{qmgr="QM1", segment="sync", le="+Inf"}', values: "0+100x22" }
      - { series: 'keelmq_finding{kind="channel_stopped", subject="TO.QM2", severity="critical"}', values: "_ _ 1x20" }
      - { series: 'keelmq_finding{kind="dead_letters", subject="DLQ", severity="warning"}', values: "_ _ 1x20" }
      - { series: 'keelmq_finding{kind="no_deadq", subject="QM1", severity="note"}', values: "1x22" }
    promql_expr_test:
      - { eval_time: 1m, expr: 'ALERTS{alertstate="firing"}', exp_samples: [] }
    alert_rule_test:
      - eval_time: 4m
        alertname: KeelmqDown
        exp_alerts:
          - exp_labels: { severity: critical, job: keelmq, instance: "mq:9443" }
            exp_annotations: { summary: "mq:9443 does not answer. Look at its journal." }
      - eval_time: 2m
        alertname: KeelmqRefusesPuts
        exp_alerts:
          - exp_labels: { severity: critical, qmgr: QM1 }
            exp_annotations: { summary: "QM1 stores no messages. Run keelmq status." }
      - eval_time: 4m
        alertname: KeelmqQueueNearlyFull
        exp_alerts:
          - exp_labels: { severity: warning, queue: ORDERS }
            exp_annotations: { summary: "ORDERS is 85% full." }
      - eval_time: 10m
        alertname: KeelmqSlowDisk
        exp_alerts:
          - exp_labels: { severity: warning, qmgr: QM1, segment: sync }
            exp_annotations: { summary: "Syncs of QM1 take over 100 ms at p99." }
      - eval_time: 3m
        alertname: KeelmqCriticalFinding
        exp_alerts:
          - exp_labels: { severity: critical, kind: channel_stopped, subject: TO.QM2 }
            exp_annotations: { summary: "TO.QM2: channel_stopped. Run keelmq status." }
      - { eval_time: 4m, alertname: KeelmqWarningFinding, exp_alerts: [] }
      - eval_time: 10m
        alertname: KeelmqWarningFinding
        exp_alerts:
          - exp_labels: { severity: warning, kind: dead_letters, subject: DLQ }
            exp_annotations: { summary: "DLQ: dead_letters. Run keelmq status." }
  - interval: 1m
    input_series:
      - { series: 'keelmq_group_has_leader{qmgr="QM1", instance="a"}', values: "1 0x20" }
      - { series: 'keelmq_group_has_leader{qmgr="QM1", instance="b"}', values: "1 1 1 0x20" }
      - { series: 'keelmq_member_reachable{qmgr="QM1", member="mq-1"}', values: "1x22" }
      - { series: 'keelmq_member_in_sync{qmgr="QM1", member="mq-1"}', values: "1 1 0x20" }
      - { series: 'keelmq_member_reachable{qmgr="QM1", member="mq-2"}', values: "1 1 0x20" }
      - { series: 'keelmq_member_in_sync{qmgr="QM1", member="mq-2"}', values: "1 1 0x20" }
      - { series: 'keelmq_member_disk_short{qmgr="QM1", member="mq-1"}', values: "0 0 1x20" }
      - { series: 'keelmq_member_clock_skew_seconds{qmgr="QM1", member="mq-1"}', values: "0.5 0.5 -3x20" }
    promql_expr_test:
      - { eval_time: 2m30s, expr: 'ALERTS{alertstate="firing"}', exp_samples: [] }
    alert_rule_test:
      - eval_time: 10m
        alertname: KeelmqGroupHasNoLeader
        exp_alerts:
          - exp_labels: { severity: critical, qmgr: QM1 }
            exp_annotations: { summary: "No member of QM1 serves. Run keelmq group status." }
      - eval_time: 10m
        alertname: KeelmqMemberLost
        exp_alerts:
          - exp_labels: { severity: warning, qmgr: QM1, member: mq-2 }
            exp_annotations: { summary: "mq-2 cannot be reached. Run keelmq group status." }
      - eval_time: 10m
        alertname: KeelmqMemberBehind
        exp_alerts:
          - exp_labels: { severity: warning, qmgr: QM1, member: mq-1 }
            exp_annotations: { summary: "mq-1 could not take over. Run keelmq group status." }
      - eval_time: 10m
        alertname: KeelmqMemberDiskShort
        exp_alerts:
          - exp_labels: { severity: critical, qmgr: QM1, member: mq-1 }
            exp_annotations: { summary: "The disk of mq-1 is nearly full." }
      - eval_time: 10m
        alertname: KeelmqClockSkew
        exp_alerts:
          - exp_labels: { severity: warning, qmgr: QM1 }
            exp_annotations: { summary: "The clocks of the members of QM1 differ by over a second." }
