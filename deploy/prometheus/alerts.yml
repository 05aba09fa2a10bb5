groups:
  - name: swingstream
    rules:
      - alert: SwingstreamUnhealthy
        expr: min(swingstream_healthy) == 0 or absent(swingstream_healthy)
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: Kafka, Redis or a role is away, or Redis is being rebuilt. /healthz says which.
      - alert: SwingstreamConsumerLag
        expr: max by (consumer) (swingstream_lag_records) > 10000
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: Records wait in Kafka. Add replicas of this role, up to the number of partitions.
      - alert: SwingstreamStaleRows
        expr: max(swingstream_stalest_row_seconds) > 60
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: Rows wait over a minute for a refresher. Add refresh replicas.
      - alert: SwingstreamRejectedEvents
        expr: sum(rate(swingstream_rejected_total[5m])) > 0.01 * sum(rate(swingstream_events_total[5m]))
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: Over 1% of input is rejected. The rejected topic and the dashboard give the reasons.
      - alert: SwingstreamSlowRequests
        expr: histogram_quantile(0.99, sum by (le, interface) (rate(swingstream_request_seconds_bucket[5m]))) > 0.25
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: The slowest 1% of requests take over 250 ms. Add score or serve replicas.
      - alert: SwingstreamOldModel
        expr: max(swingstream_model_age_seconds) > 2 * 86400
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: No model has been published for two days. See the trainer's log.
      - alert: SwingstreamTrainingFailed
        expr: sum(increase(swingstream_trainings_total{outcome="failed"}[2h])) > 0
        for: 1m
        labels:
          severity: warning
        annotations:
          summary: A periodic training failed. See the trainer's log; it may have run out of memory.
      - alert: SwingstreamFallbackResults
        expr: sum(rate(swingstream_fallback_results_total[5m])) > 0.05 * sum(rate(swingstream_results_total[5m]))
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: Over 5% of results come in recall order, because there is no working model.
      - alert: SwingstreamMissedRecords
        expr: sum(increase(swingstream_missed_records_total[2h])) > 0
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: Kafka dropped records before they were read. `gaps` in /v1/status says which.
      - alert: SwingstreamWindowWillNotFit
        expr: max(swingstream_memory_needed_bytes) > 0.9 * min(swingstream_memory_limit_bytes)
        for: 30m
        labels:
          severity: warning
        annotations:
          summary: At this rate of events the window will fill Redis. `swingstream status` says when.
      - alert: SwingstreamSuspiciousItem
        expr: max(swingstream_suspicious_items) > 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: An item's traffic has jumped from sessions that touch nothing else. /v1/status and the dashboard name it.
