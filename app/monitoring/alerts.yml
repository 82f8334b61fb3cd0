# Prometheus alert rules for a scrape job named alexserve. See docs/monitoring.md.
groups:
  - name: alexserve
    rules:
      - alert: AlexserveDown
        expr: up{job="alexserve"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} does not answer."

      - alert: AlexserveErrors
        expr: |
          sum by (instance) (rate(alexserve_requests_total{status=~"5.."}[5m]))
            / sum by (instance) (rate(alexserve_requests_total[5m])) > 0.01
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Over 1% of the requests to {{ $labels.instance }} fail, or find it overloaded."

      - alert: AlexserveWorkersDying
        expr: increase(alexserve_worker_deaths_total[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "A worker of {{ $labels.instance }} has died."

      - alert: AlexserveRolloutFailed
        expr: alexserve_rollout_failed > 0
        for: 5m  # a slow copy fails until it is complete
        labels: {severity: warning}
        annotations:
          summary: "The new {{ $labels.model }} does not load, so the old one is still serving."

      - alert: AlexserveDrift
        expr: alexserve_drift_score > 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The images sent to {{ $labels.model }} are unlike those that it was calibrated on."

      - alert: AlexserveCaptureStopped
        expr: increase(alexserve_captures_total{outcome=~"full|failed"}[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "The capture folder of {{ $labels.instance }} is full, or cannot be written."

      - alert: AlexserveScrapeLacksKey
        expr: up{job="alexserve"} == 1 unless on (job, instance) alexserve_model_workers
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Prometheus lacks the API key of {{ $labels.instance }}, so it sees neither drift nor rollouts."
