# Alert rules for phcsyncd, for any job name. docs/metrics.md describes them.
#
# An alert's labels are the job, the host's name in its history and, if it has one, the clock. A new
# pod, address or source of UTC therefore leaves it the same alert. To route by a label of your own,
# add it wherever `job,` appears.
#
# Missing data must not resolve an alert. So each ends with a line that keeps it firing until the
# host answers again.
groups:
  - name: phcsyncd
    # With this, a breach fires within two minutes even if it is scraped only once a minute.
    interval: 15s
    rules:
      # When each target last answered. One that gave no name is called by its instance. A target is
      # remembered while Prometheus tries it, for an hour after that, and for a day if it has alerts.
      - record: phcsyncd:answered:timestamp_seconds
        expr: |
          topk by (job, instance) (1,
            time() * (
              group by (job, instance, host) (phcsyncd_host_info)
              or on (job, instance) label_replace(
                group by (job, instance) ({__name__=~"phcsyncd_.+", clock=""}),
                "host", "$1", "instance", "(.*)")
            )
            or (last_over_time(phcsyncd:answered:timestamp_seconds[1h]) and on (job, instance) up)
            or phcsyncd:answered:timestamp_seconds > time() - 3600
            or (phcsyncd:answered:timestamp_seconds > time() - 86400
                and on (job, host) ALERTS{alertname=~"Phcsyncd.+", alertname!="PhcsyncdMissing"})
          )

      # The host of each target. One that has never answered is recognised by the job's name in
      # prometheus.yml or by the pod's label in daemonset.yaml, and is called by its node or instance.
      - record: phcsyncd:host:info
        expr: |
          group by (job, instance, host) (phcsyncd:answered:timestamp_seconds)
          or on (job, instance) topk by (job, instance) (1, group by (job, instance, host) (
            label_replace(label_replace(
              up{job="phcsyncd"} or up{app_kubernetes_io_name="phcsyncd"},
              "host", "$1", "instance", "(.*)"), "host", "$1", "node", "(.+)")
          ))

      - record: phcsyncd:silent:info
        expr: |
          group by (job, host) (phcsyncd:host:info)
          unless on (job, host) phcsyncd:answered:timestamp_seconds == time()

      # Whether each host that should follow UTC does, under whichever source.
      - record: phcsyncd:utc_synchronised:bool
        expr: |
          min by (job, host) (
            (
              phcsyncd_utc_state{state="synchronised", source!="none"}
              or (phcsyncd_utc_state{state="synchronised"} and on (job, instance) phcsyncd_utc_expected == 1)
            ) * on (job, instance) group_left (host) phcsyncd:host:info
          )

      - alert: PhcsyncdDown
        expr: |
          group by (job, host) (phcsyncd:host:info and on (job, instance) up == 0)
          or group by (job, host) (ALERTS{alertname="PhcsyncdDown", alertstate="firing"} and on (job, host) phcsyncd:silent:info)
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: "phcsyncd on {{ $labels.host }} does not answer"
          description: "Readers go stale after the holdover limit. See the service's log."

      - alert: PhcsyncdMissing
        expr: |
          phcsyncd:silent:info unless on (job, host) (phcsyncd:host:info and on (job, instance) up)
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: "phcsyncd on {{ $labels.host }} is no longer scraped"
          description: "Its pod or target has gone, and none has replaced it. Ignore this if the host was retired."

      # The gauge has what a counter's first sample hides. The counter has what happened while
      # Prometheus could not scrape.
      - alert: PhcsyncdUtcBreach
        expr: |
          group by (job, host) (
            (
              phcsyncd_utc_recent_breach_seconds > 0
              or increase(phcsyncd_utc_breach_seconds_total[5m]) > 0
              or phcsyncd_utc_breach_seconds_total > last_over_time(phcsyncd_utc_breach_seconds_total[1h] offset 5m)
            ) * on (job, instance) group_left (host) phcsyncd:host:info
          )
          or group by (job, host) (ALERTS{alertname="PhcsyncdUtcBreach", alertstate="firing"} and on (job, host) phcsyncd:silent:info)
        labels:
          severity: critical
        annotations:
          summary: "The bound to UTC on {{ $labels.host }} was over its limit, or was lost"
          description: "phcsyncd status shows the present bound, and phcsyncd history audit each breach."

      - alert: PhcsyncdUtcUnwatched
        expr: |
          group by (job, host) (
            (phcsyncd_utc_watched == 0 and phcsyncd_utc_expected == 1)
            * on (job, instance) group_left (host) phcsyncd:host:info
          )
          or group by (job, host) (ALERTS{alertname="PhcsyncdUtcUnwatched", alertstate="firing"} and on (job, host) phcsyncd:silent:info)
        for: 30s
        labels:
          severity: critical
        annotations:
          summary: "Nothing is watching the bound to UTC on {{ $labels.host }}"
          description: "No time daemon is found or named, or phcsyncd's polls have stopped. phcsyncd status says which."

      - alert: PhcsyncdUtcGap
        expr: |
          group by (job, host) (
            (phcsyncd_utc_recent_unwatched_seconds > 0 and phcsyncd_utc_limit_seconds)
            * on (job, instance) group_left (host) phcsyncd:host:info
          )
          or group by (job, host) (ALERTS{alertname="PhcsyncdUtcGap", alertstate="firing"} and on (job, host) phcsyncd:silent:info)
        labels:
          severity: warning
        annotations:
          summary: "An audit of {{ $labels.host }} will find unwatched time"
          description: "phcsyncd was restarted or held up, or asked no source. phcsyncd history events says when."

      - alert: PhcsyncdNotSynchronised
        expr: |
          avg_over_time(phcsyncd:utc_synchronised:bool[5m]) < 0.8
          or group by (job, host) (ALERTS{alertname="PhcsyncdNotSynchronised", alertstate="firing"} and on (job, host) phcsyncd:silent:info)
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.host }} is not following UTC"
          description: "Stamps have no bound to UTC, or a growing one. phcsyncd status says why."

      # A host whose own limit is wider than 50 ms may use all of it. Losing the bound is no
      # recovery, so this ends only with a narrower bound, or once the host should have none.
      - alert: PhcsyncdFarFromUtc
        expr: |
          group by (job, host) (
            (phcsyncd_utc_bound_seconds > 50e-3 unless phcsyncd_utc_bound_seconds <= phcsyncd_utc_limit_seconds)
            * on (job, instance) group_left (host) phcsyncd:host:info
          )
          or group by (job, host) (
            ALERTS{alertname="PhcsyncdFarFromUtc", alertstate="firing"} and on (job, host) (
              phcsyncd:host:info unless on (job, host) (
                phcsyncd:host:info and on (job, instance) (phcsyncd_utc_bound_seconds or phcsyncd_utc_expected == 0)
              )
            )
          )
        for: 1m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.host }} may be over 50 ms from UTC"
          description: "phcsyncd status shows the bound's terms, and history events what happened."

      - alert: PhcsyncdUtcHistoryFailing
        expr: |
          group by (job, host) (
            (phcsyncd_utc_history_healthy == 0)
            * on (job, instance) group_left (host) phcsyncd:host:info
          )
          or group by (job, host) (ALERTS{alertname="PhcsyncdUtcHistoryFailing", alertstate="firing"} and on (job, host) phcsyncd:silent:info)
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "The bound to UTC on {{ $labels.host }} is not being recorded"
          description: "The state directory is full or read-only. The live bound goes on."

      - alert: PhcsyncdClockLost
        expr: |
          group by (job, host, clock) (
            (phcsyncd_clock_state{state="lost"} == 1 and ignoring (state) phcsyncd_clock_expected == 1)
            * on (job, instance) group_left (host) phcsyncd:host:info
          )
          or group by (job, host, clock) (ALERTS{alertname="PhcsyncdClockLost", alertstate="firing"} and on (job, host) phcsyncd:silent:info)
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.clock }} on {{ $labels.host }} gives no times"
          description: "Run phcsyncd doctor for the cause."

      - alert: PhcsyncdClockInHoldover
        expr: |
          group by (job, host, clock) (
            (avg_over_time(phcsyncd_clock_state{state="holdover"}[5m]) > 0.2)
            * on (job, instance) group_left (host) phcsyncd:host:info
          )
          or group by (job, host, clock) (ALERTS{alertname="PhcsyncdClockInHoldover", alertstate="firing"} and on (job, host) phcsyncd:silent:info)
        for: 1m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.clock }} on {{ $labels.host }} is often in holdover"
          description: "The device is busy or resetting, or the sampler is starved of CPU."

      - alert: PhcsyncdWideBound
        expr: |
          group by (job, host, clock) (
            (phcsyncd_error_bound_seconds > 10e-6)
            * on (job, instance) group_left (host) phcsyncd:host:info
          )
          or group by (job, host, clock) (ALERTS{alertname="PhcsyncdWideBound", alertstate="firing"} and on (job, host) phcsyncd:silent:info)
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.clock }} on {{ $labels.host }} has a bound over 10 µs"
          description: "Look for PCIe congestion, or a clock that is steered hard."

      - alert: PhcsyncdUnusualDrift
        expr: |
          group by (job, host, clock) (
            (abs(phcsyncd_drift_ratio) > 200e-6)
            * on (job, instance) group_left (host) phcsyncd:host:info
          )
          or group by (job, host, clock) (ALERTS{alertname="PhcsyncdUnusualDrift", alertstate="firing"} and on (job, host) phcsyncd:silent:info)
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.clock }} on {{ $labels.host }} is over 200 ppm off nominal"
          description: "The oscillator may be failing, or its nominal rate is wrong."

      - alert: PhcsyncdClockStepped
        expr: |
          group by (job, host, clock, kind) (
            (increase(phcsyncd_discontinuities_total{kind=~"system_step|phc_step|counter_reset"}[10m]) > 0)
            * on (job, instance) group_left (host) phcsyncd:host:info
          )
          or group by (job, host, clock, kind) (ALERTS{alertname="PhcsyncdClockStepped", alertstate="firing"} and on (job, host) phcsyncd:silent:info)
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.clock }} on {{ $labels.host }} saw a {{ $labels.kind }}"
          description: "Live answers just after it were wrong. Settled ones are right or flagged."

      - alert: PhcsyncdHistoryFailing
        expr: |
          group by (job, host, clock) (
            (phcsyncd_history_healthy == 0)
            * on (job, instance) group_left (host) phcsyncd:host:info
          )
          or group by (job, host, clock) (ALERTS{alertname="PhcsyncdHistoryFailing", alertstate="firing"} and on (job, host) phcsyncd:silent:info)
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.clock }} on {{ $labels.host }} is not being recorded"
          description: "phcsyncd status gives the cause, such as a full disk. Live conversion goes on."
