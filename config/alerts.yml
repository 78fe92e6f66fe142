groups:
  - name: phcsyncd
    rules:
      - alert: PhcsyncdDown
        expr: up{job="phcsyncd"} == 0
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: "phcsyncd on {{ $labels.instance }} does not answer"
          description: "Readers go stale after the holdover limit. See the service's log."

      - alert: PhcsyncdClockLost
        expr: phcsyncd_clock_state{state="lost"} == 1 and on (instance, clock) phcsyncd_clock_expected == 1
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.clock }} on {{ $labels.instance }} gives no times"
          description: "Run phcsyncd doctor for the cause."

      - alert: PhcsyncdClockInHoldover
        expr: avg_over_time(phcsyncd_clock_state{state="holdover"}[5m]) > 0.2
        for: 1m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.clock }} on {{ $labels.instance }} is often in holdover"
          description: "The device is busy or resetting, or the sampler is starved of CPU."

      - alert: PhcsyncdWideBound
        expr: phcsyncd_error_bound_seconds > 10e-6
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.clock }} on {{ $labels.instance }} has a bound over 10 µs"
          description: "Look for PCIe congestion, or a clock that is steered hard."

      - alert: PhcsyncdUnusualDrift
        expr: abs(phcsyncd_drift_ratio) > 200e-6
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.clock }} on {{ $labels.instance }} is over 200 ppm off nominal"
          description: "The oscillator may be failing, or its nominal rate is wrong."

      - alert: PhcsyncdClockStepped
        expr: increase(phcsyncd_discontinuities_total{kind=~"system_step|phc_step|counter_reset"}[10m]) > 0
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.clock }} on {{ $labels.instance }} saw a {{ $labels.kind }}"
          description: "Live answers just after it were wrong. Settled ones are right or flagged."

      - alert: PhcsyncdHistoryFailing
        expr: phcsyncd_history_healthy == 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.clock }} on {{ $labels.instance }} is not being recorded"
          description: "phcsyncd status gives the cause, such as a full disk. Live conversion goes on."

      - alert: PhcsyncdNotSynchronised
        expr: avg_over_time(phcsyncd_utc_state{state="synchronised", source!="none"}[5m]) < 0.8
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.source }} on {{ $labels.instance }} is not following UTC"
          description: "Stamps have no bound to UTC, or a growing one. phcsyncd status says why."

      - alert: PhcsyncdFarFromUtc
        expr: phcsyncd_utc_bound_seconds > 50e-3  # set your own limit
        for: 1m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} may be {{ $value | humanizeDuration }} from UTC"
          description: "phcsyncd status shows the bound's terms, and history events what happened."

      - alert: PhcsyncdUtcHistoryFailing
        expr: phcsyncd_utc_history_healthy == 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "The bound to UTC on {{ $labels.instance }} is not being recorded"
          description: "The state directory is full or read-only. The live bound goes on."
