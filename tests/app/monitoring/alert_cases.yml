# For `promtool test rules`. The instance "well" raises no alert, and each of the others raises those in its name.
rule_files: [../../../app/monitoring/alerts.yml]
tests:
  - interval: 1m
    input_series:
      - {series: 'up{job="alexserve", instance="well"}', values: 1x20}
      - {series: 'alexserve_model_workers{job="alexserve", instance="well", model="m"}', values: 2x20}
      - {series: 'alexserve_requests_total{instance="well", status="200"}', values: 0+1000x20}
      - {series: 'alexserve_requests_total{instance="well", status="400"}', values: 0+500x20}
      - {series: 'alexserve_requests_total{instance="well", status="503"}', values: 0+1x20}
      - {series: 'alexserve_worker_deaths_total{instance="well"}', values: 3x20}
      - {series: 'alexserve_rollout_failed{instance="well", model="m"}', values: 0x17 1x2}
      - {series: 'alexserve_drift_score{instance="well", model="m"}', values: 0.2x14 1.5x5}
      - {series: 'alexserve_captures_total{instance="well", outcome="saved"}', values: 0+5x20}

      - {series: 'up{job="alexserve", instance="down"}', values: 1x10 0x9}
      - {series: 'up{job="alexserve", instance="keyless"}', values: 1x20}
      - {series: 'alexserve_requests_total{instance="errors", status="200"}', values: 0+100x20}
      - {series: 'alexserve_requests_total{instance="errors", status="503"}', values: 0+5x20}
      - {series: 'alexserve_worker_deaths_total{instance="deaths"}', values: 0x15 1x4}
      - {series: 'alexserve_rollout_failed{instance="rollout", model="m"}', values: 0x10 1x9}
      - {series: 'alexserve_drift_score{instance="drift", model="m"}', values: 0.2x5 1.5x14}
      - {series: 'alexserve_captures_total{instance="capture", outcome="full"}', values: 0x15 1+1x4}
    promql_expr_test:
      - expr: count by (alertname, instance) (ALERTS{alertstate="firing"})
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="AlexserveDown", instance="down"}', value: 1}
          - {labels: '{alertname="AlexserveScrapeLacksKey", instance="keyless"}', value: 1}
          - {labels: '{alertname="AlexserveErrors", instance="errors"}', value: 1}
          - {labels: '{alertname="AlexserveWorkersDying", instance="deaths"}', value: 1}
          - {labels: '{alertname="AlexserveRolloutFailed", instance="rollout"}', value: 1}
          - {labels: '{alertname="AlexserveDrift", instance="drift"}', value: 1}
          - {labels: '{alertname="AlexserveCaptureStopped", instance="capture"}', value: 1}
