# For `promtool test rules`. tests/daemon/test_alerts.py runs it, and generates many more cases.
rule_files: [../../config/alerts.yml]
evaluation_interval: 15s
tests:
  - name: a breach of 46 s, from 10m04s to 10m50s
    interval: 15s
    input_series:
      - series: 'up{job="kubernetes-pods", instance="192.0.2.7:19588"}'
        values: 1x80
      - series: 'phcsyncd_host_info{job="kubernetes-pods", instance="192.0.2.7:19588", host="gpu7"}'
        values: 1x80
      - series: 'phcsyncd_utc_breach_seconds_total{job="kubernetes-pods", instance="192.0.2.7:19588"}'
        values: 0x40 11 26 41 46x36
      - series: 'phcsyncd_utc_recent_breach_seconds{job="kubernetes-pods", instance="192.0.2.7:19588"}'
        values: 0x40 11 26 41 46x16 35 20 5 0x16
    alert_rule_test:
      - {alertname: PhcsyncdUtcBreach, eval_time: 10m, exp_alerts: []}
      - alertname: PhcsyncdUtcBreach
        eval_time: 10m15s
        exp_alerts: &breach
          - exp_labels: {job: kubernetes-pods, host: gpu7, severity: critical}
            exp_annotations:
              summary: The bound to UTC on gpu7 was over its limit, or was lost
              description: phcsyncd status shows the present bound, and phcsyncd history audit each breach.
      - {alertname: PhcsyncdUtcBreach, eval_time: 15m, exp_alerts: *breach}
      - {alertname: PhcsyncdUtcBreach, eval_time: 17m, exp_alerts: []}

  - name: the bound is 200 ms, then chronyd is dead from 10m to 30m, and then all is well
    interval: 1m
    input_series:
      - series: 'up{job="kubernetes-pods", instance="192.0.2.7:19588"}'
        values: 1x40
      - series: 'phcsyncd_host_info{job="kubernetes-pods", instance="192.0.2.7:19588", host="gpu7"}'
        values: 1x40
      - series: 'phcsyncd_utc_bound_seconds{job="kubernetes-pods", instance="192.0.2.7:19588"}'
        values: 0.2x9 stale _x19 0.00002x10
      - series: 'phcsyncd_utc_breach_seconds_total{job="kubernetes-pods", instance="192.0.2.7:19588"}'
        values: 0x9 30+60x19 1200x10
    alert_rule_test:
      - alertname: PhcsyncdFarFromUtc
        eval_time: 9m
        exp_alerts: &far
          - exp_labels: {job: kubernetes-pods, host: gpu7, severity: warning}
            exp_annotations:
              summary: gpu7 may be over 50 ms from UTC
              description: phcsyncd status shows the bound's terms, and history events what happened.
      - {alertname: PhcsyncdFarFromUtc, eval_time: 10m15s, exp_alerts: *far}
      - {alertname: PhcsyncdFarFromUtc, eval_time: 29m, exp_alerts: *far}
      - {alertname: PhcsyncdFarFromUtc, eval_time: 30m, exp_alerts: []}
      - {alertname: PhcsyncdUtcBreach, eval_time: 10m, exp_alerts: *breach}
      - {alertname: PhcsyncdUtcBreach, eval_time: 29m, exp_alerts: *breach}
      - {alertname: PhcsyncdUtcBreach, eval_time: 36m, exp_alerts: []}
