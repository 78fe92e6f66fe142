# Each alert is quiet at 5 minutes, firing at 25 and clear again at 60.
rule_files: [../../config/alerts.yml]
tests:
  - interval: 1m
    input_series:
      - series: 'up{job="phcsyncd", instance="a"}'
        values: 1x9 0x19 1x40
    promql_expr_test:
      - expr: 'count(ALERTS{alertname="PhcsyncdDown", alertstate="firing"})'
        eval_time: 5m
        exp_samples: []
      - expr: 'count(ALERTS{alertname="PhcsyncdDown", alertstate="firing"})'
        eval_time: 25m
        exp_samples: [{value: 1}]
      - expr: 'count(ALERTS{alertname="PhcsyncdDown", alertstate="firing"})'
        eval_time: 60m
        exp_samples: []
  - interval: 1m
    input_series:
      - series: 'phcsyncd_clock_state{instance="a", clock="nic", state="lost"}'
        values: 0x9 1x19 0x40
      - series: 'phcsyncd_clock_expected{instance="a", clock="nic"}'
        values: 1x70
      - series: 'phcsyncd_clock_state{instance="a", clock="unused", state="lost"}'
        values: 1x70
      - series: 'phcsyncd_clock_expected{instance="a", clock="unused"}'
        values: 0x70
    promql_expr_test:
      - expr: 'count(ALERTS{alertname="PhcsyncdClockLost", alertstate="firing"})'
        eval_time: 5m
        exp_samples: []
      - expr: 'count(ALERTS{alertname="PhcsyncdClockLost", alertstate="firing"})'
        eval_time: 25m
        exp_samples: [{value: 1}]
      - expr: 'count(ALERTS{alertname="PhcsyncdClockLost", alertstate="firing"})'
        eval_time: 60m
        exp_samples: []
  - interval: 1m
    input_series:
      - series: 'phcsyncd_clock_state{instance="a", clock="nic", state="holdover"}'
        values: 0x9 1x19 0x40
    promql_expr_test:
      - expr: 'count(ALERTS{alertname="PhcsyncdClockInHoldover", alertstate="firing"})'
        eval_time: 5m
        exp_samples: []
      - expr: 'count(ALERTS{alertname="PhcsyncdClockInHoldover", alertstate="firing"})'
        eval_time: 25m
        exp_samples: [{value: 1}]
      - expr: 'count(ALERTS{alertname="PhcsyncdClockInHoldover", alertstate="firing"})'
        eval_time: 60m
        exp_samples: []
  - interval: 1m
    input_series:
      - series: 'phcsyncd_error_bound_seconds{instance="a", clock="nic"}'
        values: 0.0000007x9 0.00005x19 0.0000007x40
    promql_expr_test:
      - expr: 'count(ALERTS{alertname="PhcsyncdWideBound", alertstate="firing"})'
        eval_time: 5m
        exp_samples: []
      - expr: 'count(ALERTS{alertname="PhcsyncdWideBound", alertstate="firing"})'
        eval_time: 25m
        exp_samples: [{value: 1}]
      - expr: 'count(ALERTS{alertname="PhcsyncdWideBound", alertstate="firing"})'
        eval_time: 60m
        exp_samples: []
  - interval: 1m
    input_series:
      - series: 'phcsyncd_drift_ratio{instance="a", clock="nic"}'
        values: 0.000025x9 -0.0003x19 0.000025x40
    promql_expr_test:
      - expr: 'count(ALERTS{alertname="PhcsyncdUnusualDrift", alertstate="firing"})'
        eval_time: 5m
        exp_samples: []
      - expr: 'count(ALERTS{alertname="PhcsyncdUnusualDrift", alertstate="firing"})'
        eval_time: 25m
        exp_samples: [{value: 1}]
      - expr: 'count(ALERTS{alertname="PhcsyncdUnusualDrift", alertstate="firing"})'
        eval_time: 60m
        exp_samples: []
  - interval: 1m
    input_series:
      - series: 'phcsyncd_discontinuities_total{instance="a", clock="nic", kind="system_step"}'
        values: 0x19 1x50
      - series: 'phcsyncd_discontinuities_total{instance="a", clock="nic", kind="wrap"}'
        values: 0+1x70
    promql_expr_test:
      - expr: 'count(ALERTS{alertname="PhcsyncdClockStepped", alertstate="firing"})'
        eval_time: 5m
        exp_samples: []
      - expr: 'count(ALERTS{alertname="PhcsyncdClockStepped", alertstate="firing"})'
        eval_time: 25m
        exp_samples: [{value: 1}]
      - expr: 'count(ALERTS{alertname="PhcsyncdClockStepped", alertstate="firing"})'
        eval_time: 60m
        exp_samples: []
  - interval: 1m
    input_series:
      - series: 'phcsyncd_history_healthy{instance="a", clock="nic"}'
        values: 1x9 0x19 1x40
    promql_expr_test:
      - expr: 'count(ALERTS{alertname="PhcsyncdHistoryFailing", alertstate="firing"})'
        eval_time: 5m
        exp_samples: []
      - expr: 'count(ALERTS{alertname="PhcsyncdHistoryFailing", alertstate="firing"})'
        eval_time: 25m
        exp_samples: [{value: 1}]
      - expr: 'count(ALERTS{alertname="PhcsyncdHistoryFailing", alertstate="firing"})'
        eval_time: 60m
        exp_samples: []
  - interval: 1m
    input_series:
      - series: 'phcsyncd_utc_state{instance="a", source="chrony", state="synchronised"}'
        values: 1x9 0x19 1x40
      - series: 'phcsyncd_utc_state{instance="b", source="none", state="synchronised"}'
        values: 0x70
    promql_expr_test:
      - expr: 'count(ALERTS{alertname="PhcsyncdNotSynchronised", alertstate="firing"})'
        eval_time: 5m
        exp_samples: []
      - expr: 'count(ALERTS{alertname="PhcsyncdNotSynchronised", alertstate="firing"})'
        eval_time: 25m
        exp_samples: [{value: 1}]
      - expr: 'count(ALERTS{alertname="PhcsyncdNotSynchronised", alertstate="firing"})'
        eval_time: 60m
        exp_samples: []
  - interval: 1m
    input_series:
      - series: 'phcsyncd_utc_bound_seconds{instance="a"}'
        values: 0.00002x9 0.2x19 0.00002x40
    promql_expr_test:
      - expr: 'count(ALERTS{alertname="PhcsyncdFarFromUtc", alertstate="firing"})'
        eval_time: 5m
        exp_samples: []
      - expr: 'count(ALERTS{alertname="PhcsyncdFarFromUtc", alertstate="firing"})'
        eval_time: 25m
        exp_samples: [{value: 1}]
      - expr: 'count(ALERTS{alertname="PhcsyncdFarFromUtc", alertstate="firing"})'
        eval_time: 60m
        exp_samples: []
  - interval: 1m
    input_series:
      - series: 'phcsyncd_utc_history_healthy{instance="a"}'
        values: 1x9 0x19 1x40
    promql_expr_test:
      - expr: 'count(ALERTS{alertname="PhcsyncdUtcHistoryFailing", alertstate="firing"})'
        eval_time: 5m
        exp_samples: []
      - expr: 'count(ALERTS{alertname="PhcsyncdUtcHistoryFailing", alertstate="firing"})'
        eval_time: 25m
        exp_samples: [{value: 1}]
      - expr: 'count(ALERTS{alertname="PhcsyncdUtcHistoryFailing", alertstate="firing"})'
        eval_time: 60m
        exp_samples: []
