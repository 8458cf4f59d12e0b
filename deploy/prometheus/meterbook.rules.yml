# A gauge is the same on every server, so `max without (instance)` gives one alert for the books.
groups:
  # Usage is being refused or lost, or invoices have stopped.
  - name: meterbook-pages
    rules:
      - alert: MeterbookDown
        expr: up{job="meterbook"} == 0 or absent(up{job="meterbook"})
        for: 5m
        labels: { severity: page }
        annotations:
          summary: A server is down, or Prometheus has no target or no valid key for it.

      - alert: MeterbookDatabaseDown
        expr: min without (instance) (meterbook_database_up) == 0
        for: 2m
        labels: { severity: page }
        annotations:
          summary: A server cannot read its books, so it takes no events.

      # Probes are left out, or on a quiet server they would hide the failures.
      - alert: MeterbookRequestsFailing
        expr: |
          sum without (route, status) (rate(meterbook_request_seconds_count{route!~"GET /(healthz|readyz|metrics)", status=~"5..|429"}[5m]))
            / sum without (route, status) (rate(meterbook_request_seconds_count{route!~"GET /(healthz|readyz|metrics)"}[5m]))
            > 0.05
        for: 10m
        labels: { severity: page }
        annotations:
          summary: Over 5% of requests fail. Look for a full disk or a stuck writer.

      - alert: MeterbookManyEventsRejected
        expr: |
          sum without (instance, outcome) (rate(meterbook_events_total{outcome=~"rejected|conflict"}[5m]))
            / sum without (instance, outcome) (rate(meterbook_events_total[5m]))
            > 0.05
        for: 15m
        labels: { severity: page }
        annotations:
          summary: Over 5% of the events from {{ $labels.source }} are rejected or in conflict.

      - alert: MeterbookBooksInDoubt
        expr: max without (instance) (meterbook_alerts_open{kind=~"damaged|differences|events_missing|offsets_lost|messages_rejected"}) > 0
        labels: { severity: page }
        annotations:
          summary: The books are damaged or lack events ({{ $labels.kind }}). Run `meterbook status`.

      - alert: MeterbookCloseStalled
        expr: max without (instance) (meterbook_alerts_open{kind="stalled"}) > 0
        labels: { severity: page }
        annotations:
          summary: A source has held up invoices for 6 hours. Run `meterbook status`.

      # A slow task rests for up to an hour. Without the task `alerts`, the two rules above are blind.
      - alert: MeterbookRoutineStopped
        expr: time() - max without (instance) (meterbook_task_last_success_timestamp_seconds{task=~"close|alerts"}) > 3 * 3600
        for: 5m
        labels: { severity: page }
        annotations:
          summary: The task {{ $labels.task }} has not succeeded for 3 hours.

      - alert: MeterbookRoutineNeverRan
        expr: |
          max without (instance) (meterbook_database_up) == 1
            unless max without (instance, task) (meterbook_task_last_success_timestamp_seconds{task="close"})
        for: 3h
        labels: { severity: page }
        annotations:
          summary: No server has ever finished a close. Do they all have --no-scheduler?

      - alert: MeterbookStreamStopped
        expr: |
          max without (instance) (meterbook_stream_checkpoint_age_seconds) > 600
            or max without (instance) (meterbook_stream_seen_age_seconds) > 600
        for: 5m
        labels: { severity: page }
        annotations:
          summary: Flink is failing, or `meterbook flink run` has stopped.

  # These can wait for working hours.
  - name: meterbook-tickets
    rules:
      # 6 hours is the default grace. Change it if your catalog has another.
      - alert: MeterbookSourceBehind
        expr: max without (instance) (meterbook_source_lag_seconds) > 6 * 3600
        for: 15m
        labels: { severity: ticket }
        annotations:
          summary: The source {{ $labels.source }} is behind, and will hold up the next close.

      - alert: MeterbookStreamBehind
        expr: |
          max without (instance) (min_over_time(meterbook_stream_lag_messages[10m]))
            > max without (instance) (max_over_time(meterbook_stream_lag_messages[10m] offset 30m))
        for: 30m
        labels: { severity: ticket }
        annotations:
          summary: The stream keeps falling further behind.

      # A counter appears with a source's first batch, whose rejections `increase` does not see.
      - alert: MeterbookEventsRejected
        expr: |
          sum without (instance, outcome) (
            increase(meterbook_events_total{outcome=~"rejected|conflict"}[1h]) > 0
              or meterbook_events_total{outcome=~"rejected|conflict"}
                unless last_over_time(meterbook_events_total[1h] offset 1h)
          ) > 0
        labels: { severity: ticket }
        annotations:
          summary: Some events from {{ $labels.source }} were rejected or in conflict.

      # Also those of files and brokers, which no server counts.
      - alert: MeterbookEventsSetAside
        expr: max without (instance, outcome) (meterbook_events_set_aside) > 0
        for: 1h
        labels: { severity: ticket }
        annotations:
          summary: Rejected or conflicting events wait for a person. Run `meterbook status`.

      - alert: MeterbookCloseBlocked
        expr: max without (instance) (meterbook_blocked_periods) > 0
        for: 15m
        labels: { severity: ticket }
        annotations:
          summary: A period cannot be invoiced. Run `meterbook status`.

      - alert: MeterbookReviewsWaiting
        expr: max without (instance) (meterbook_reviews_open) > 0
        for: 1d
        labels: { severity: ticket }
        annotations:
          summary: Reviews have been open for a day. Run `meterbook reviews list`.

      # The other reasons are ordinary, or have alerts of their own.
      - alert: MeterbookUsageUnbilled
        expr: |
          max without (instance) (meterbook_unbilled_events{reason=~"too_old|unpriced|unreadable|unmetered|no_subscription"})
            unless max without (instance) (meterbook_unbilled_events) <= max without (instance) (max_over_time(meterbook_unbilled_events[1h] offset 1d))
        for: 30m
        labels: { severity: ticket }
        annotations:
          summary: More usage is unbilled as {{ $labels.reason }} than a day ago. Run `meterbook unbilled`.

      - alert: MeterbookTaskFailing
        expr: max without (instance) (meterbook_task_failures) > 0
        for: 15m
        labels: { severity: ticket }
        annotations:
          summary: The task {{ $labels.task }} keeps failing. Run `meterbook status`.

      - alert: MeterbookNotReconciled
        expr: time() - max without (instance) (meterbook_task_last_success_timestamp_seconds{task="reconcile"}) > 2 * 86400
        for: 15m
        labels: { severity: ticket }
        annotations:
          summary: The books have not been reconciled for two days.

      - alert: MeterbookNoticesFailed
        expr: max without (instance) (meterbook_notices{state="failed"}) > 0
        labels: { severity: ticket }
        annotations:
          summary: Notices to a webhook were given up. Run `meterbook webhooks list`.

      # Every kind that has no rule above, so that a new kind is never silent.
      - alert: MeterbookNeedsAttention
        expr: max without (instance) (meterbook_alerts_open{kind!~"damaged|differences|events_missing|offsets_lost|messages_rejected|stalled|task_failing"}) > 0
        labels: { severity: ticket }
        annotations:
          summary: An alert of the kind {{ $labels.kind }} is open. Run `meterbook alerts`.
