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
      # Growing backlogs, dead letters, stopped channels, a filling disk and the rest.
      - alert: KeelmqCriticalFinding
        expr: keelmq_finding{severity="critical", kind!="puts_refused"}
        for: 30s
        annotations:
          summary: "{{ $labels.subject }}: {{ $labels.kind }}. Run keelmq status."
      - alert: KeelmqWarningFinding
        expr: keelmq_finding{severity="warning"}
        for: 5m
        annotations:
          summary: "{{ $labels.subject }}: {{ $labels.kind }}. Run keelmq status."
