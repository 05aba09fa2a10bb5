# promtool test rules alerts.test.yml
# Each series is well for ten minutes, and then is not.
rule_files: [alerts.yml]
tests:
  - interval: 1m
    input_series:
      - series: 'swingstream_healthy'
        values: 1x9 0x60
    alert_rule_test:
      - {alertname: SwingstreamUnhealthy, eval_time: 9m, exp_alerts: []}
      - alertname: SwingstreamUnhealthy
        eval_time: 40m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: Kafka, Redis or a role is away, or Redis is being rebuilt. /healthz says which.
  - interval: 1m
    input_series:
      - series: 'swingstream_lag_records{consumer="ingest"}'
        values: 5x9 20000x60
    alert_rule_test:
      - {alertname: SwingstreamConsumerLag, eval_time: 9m, exp_alerts: []}
      - alertname: SwingstreamConsumerLag
        eval_time: 40m
        exp_alerts:
          - exp_labels: {severity: warning, consumer: ingest}
            exp_annotations:
              summary: Records wait in Kafka. Add replicas of this role, up to the number of partitions.
  - interval: 1m
    input_series:
      - series: 'swingstream_stalest_row_seconds'
        values: 12x9 90x60
    alert_rule_test:
      - {alertname: SwingstreamStaleRows, eval_time: 9m, exp_alerts: []}
      - alertname: SwingstreamStaleRows
        eval_time: 40m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: Rows wait over a minute for a refresher. Add refresh replicas.
  - interval: 1m
    input_series:
      - series: 'swingstream_rejected_total'
        values: 0+1x9 50+50x60
      - series: 'swingstream_events_total'
        values: 0+1000x70
    alert_rule_test:
      - {alertname: SwingstreamRejectedEvents, eval_time: 9m, exp_alerts: []}
      - alertname: SwingstreamRejectedEvents
        eval_time: 40m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: Over 1% of input is rejected. The rejected topic and the dashboard give the reasons.
  - interval: 1m
    input_series:
      - series: 'swingstream_request_seconds_bucket{interface="http",le="0.25"}'
        values: 0+100x9 950+50x60
      - series: 'swingstream_request_seconds_bucket{interface="http",le="1.0"}'
        values: 0+100x70
      - series: 'swingstream_request_seconds_bucket{interface="http",le="+Inf"}'
        values: 0+100x70
    alert_rule_test:
      - {alertname: SwingstreamSlowRequests, eval_time: 9m, exp_alerts: []}
      - alertname: SwingstreamSlowRequests
        eval_time: 40m
        exp_alerts:
          - exp_labels: {severity: warning, interface: http}
            exp_annotations:
              summary: The slowest 1% of requests take over 250 ms. Add score or serve replicas.
  - interval: 1m
    input_series:
      - series: 'swingstream_model_age_seconds'
        values: 3600x9 200000x60
    alert_rule_test:
      - {alertname: SwingstreamOldModel, eval_time: 9m, exp_alerts: []}
      - alertname: SwingstreamOldModel
        eval_time: 40m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: No model has been published for two days. See the trainer's log.
  - interval: 1m
    input_series:
      - series: 'swingstream_trainings_total{outcome="failed"}'
        values: 0x9 1x60
    alert_rule_test:
      - {alertname: SwingstreamTrainingFailed, eval_time: 9m, exp_alerts: []}
      - alertname: SwingstreamTrainingFailed
        eval_time: 40m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: A periodic training failed. See the trainer's log; it may have run out of memory.
  - interval: 1m
    input_series:
      - series: 'swingstream_fallback_results_total'
        values: 0x9 50+50x60
      - series: 'swingstream_results_total'
        values: 0+100x70
    alert_rule_test:
      - {alertname: SwingstreamFallbackResults, eval_time: 9m, exp_alerts: []}
      - alertname: SwingstreamFallbackResults
        eval_time: 40m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: Over 5% of results come in recall order, because there is no working model.
  - interval: 1m
    input_series:
      - series: 'swingstream_missed_records_total'
        values: 0x9 30x60
    alert_rule_test:
      - {alertname: SwingstreamMissedRecords, eval_time: 9m, exp_alerts: []}
      - alertname: SwingstreamMissedRecords
        eval_time: 40m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: Kafka dropped records before they were read. `gaps` in /v1/status says which.
  - interval: 1m
    input_series:
      - series: 'swingstream_memory_needed_bytes'
        values: 500x9 950x60
      - series: 'swingstream_memory_limit_bytes'
        values: 1000x70
    alert_rule_test:
      - {alertname: SwingstreamWindowWillNotFit, eval_time: 9m, exp_alerts: []}
      - alertname: SwingstreamWindowWillNotFit
        eval_time: 45m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: At this rate of events the window will fill Redis. `swingstream status` says when.
  - interval: 1m
    input_series:
      - series: 'swingstream_suspicious_items'
        values: 0x9 1x60
    alert_rule_test:
      - {alertname: SwingstreamSuspiciousItem, eval_time: 9m, exp_alerts: []}
      - alertname: SwingstreamSuspiciousItem
        eval_time: 40m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: An item's traffic has jumped from sessions that touch nothing else. /v1/status and the dashboard name it.
