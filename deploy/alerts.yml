# Prometheus rules. `keelmq status` has each alert's numbers and its next step.
groups:
  - name: keelmq
    rules:
      - alert: KeelmqDown
        expr: up{job="keelmq"} == 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} does not answer. Look at its journal."
      - alert: KeelmqRefusesPuts
        expr: keelmq_accepting_puts == 0
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.qmgr }} stores no messages. Run keelmq status."
      - alert: KeelmqQueueNearlyFull
        expr: keelmq_queue_depth{queue!~"SYSTEM.ADMIN..*.EVENT"} / (keelmq_queue_max_depth > 0) >= 0.8
        for: 1m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.queue }} is {{ $value | humanizePercentage }} full."
      - alert: KeelmqSlowDisk
        expr: histogram_quantile(0.99, rate(keelmq_latency_seconds_bucket{segment="sync"}[5m])) > 0.1
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "Syncs of {{ $labels.qmgr }} take over 100 ms at p99."
      # A group. Scrape every member.
      - alert: KeelmqGroupHasNoLeader
        expr: max by (qmgr) (keelmq_group_has_leader) == 0
        for: 30s
        labels: { severity: critical }
        annotations:
          summary: "No member of {{ $labels.qmgr }} serves. Run keelmq group status."
      - alert: KeelmqMemberLost
        expr: min by (qmgr, member) (keelmq_member_reachable) == 0
        for: 1m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.member }} cannot be reached. Run keelmq group status."
      - alert: KeelmqMemberBehind
        expr: max by (qmgr, member) (keelmq_member_in_sync) == 0 and min by (qmgr, member) (keelmq_member_reachable) == 1
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.member }} could not take over. Run keelmq group status."
      - alert: KeelmqMemberDiskShort
        expr: max by (qmgr, member) (keelmq_member_disk_short) == 1
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "The disk of {{ $labels.member }} is nearly full."
      - alert: KeelmqClockSkew
        expr: max by (qmgr) (abs(keelmq_member_clock_skew_seconds)) > 1
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "The clocks of the members of {{ $labels.qmgr }} differ by over a second."
      # Growing backlogs, dead letters, stopped channels, a filling disk and the rest.
      - alert: KeelmqCriticalFinding
        expr: keelmq_finding{severity="critical", kind!~"puts_refused|no_quorum|no_leader|member_disk_short"}
        for: 30s
        annotations:
          summary: "{{ $labels.subject }}: {{ $labels.kind }}. Run keelmq status."
      - alert: KeelmqWarningFinding
        expr: keelmq_finding{severity="warning", kind!~"member_lost|member_behind|clock_skew"}
        for: 5m
        annotations:
          summary: "{{ $labels.subject }}: {{ $labels.kind }}. Run keelmq status."
