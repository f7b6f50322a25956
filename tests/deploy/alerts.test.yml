rule_files: [../../deploy/alerts.yml]
evaluation_interval: 30s

tests:
  - name: a busy server with one restart, one bad request and one short throttle raises nothing
    interval: 30s
    input_series:
      - {series: 'up{job="qi"}', values: 1x20 0 1x280}
      - {series: 'qi_ready{job="qi"}', values: 1x300}
      - {series: 'qi_far_states_total{job="qi"}', values: 4x300}
      - {series: 'process_start_time_seconds{job="qi"}', values: 1x20 2x280}
      - {series: 'qi_anonymous_memory_bytes{job="qi"}', values: 1e9x20 2e9x280}
      - {series: 'qi_model_info{job="qi", random_weights="false"}', values: 1x300}
      - {series: 'qi_requests_total{job="qi"}', values: 0+1000x300}
      - {series: 'qi_dropped_total{job="qi", reason="deadline"}', values: 0+9x300}
      - {series: 'qi_dropped_total{job="qi", reason="superseded"}', values: 0+500x300}
      - {series: 'qi_errors_total{job="qi", cause="internal"}', values: 0x300}
      - {series: 'qi_errors_total{job="qi", cause="malformed"}', values: 0x20 1x280}
      - {series: 'qi_limited_total{job="qi", limit="range"}', values: 0x20 5x280}
      - {series: 'qi_throttled{job="qi", reason="power"}', values: 0x20 1 0x280}
      - {series: 'qi_overcurrent_events_total{job="qi", alarm="oc3"}', values: 17x300}
      - {series: 'qi_temperature_celsius{job="qi", sensor="tj"}', values: 89x300}
    promql_expr_test:
      - {expr: 'count_over_time(ALERTS{alertstate="firing"}[3h])', eval_time: 140m, exp_samples: []}

  - interval: 30s
    input_series:
      - {series: 'up{job="qi"}', values: 1 0x10}
    alert_rule_test:
      - alertname: QiDown
        eval_time: 2m
        exp_alerts:
          - exp_labels: {job: qi, severity: critical}
            exp_annotations: {summary: "Qi does not answer. It is stopped, or still loading."}

  - interval: 30s
    input_series:
      - {series: 'qi_ready{job="qi"}', values: 1 0x10}
    alert_rule_test:
      - alertname: QiNotReady
        eval_time: 1m
        exp_alerts:
          - exp_labels: {job: qi, severity: critical}
            exp_annotations: {summary: "The engine has failed or hangs."}

  - interval: 30s
    input_series:
      - {series: 'process_start_time_seconds{job="qi"}', values: 1 2 3 4x10}
    alert_rule_test:
      - alertname: QiRestarting
        eval_time: 5m
        exp_alerts:
          - exp_labels: {job: qi, severity: critical}
            exp_annotations: {summary: "Qi has restarted three times in half an hour."}

  - interval: 30s
    input_series:
      - {series: 'qi_model_info{job="qi", random_weights="true"}', values: 1x10}
    alert_rule_test:
      - alertname: QiRandomWeights
        eval_time: 1m
        exp_alerts:
          - exp_labels: {job: qi, severity: critical}
            exp_annotations: {summary: "The model has random weights, and must not move a robot."}

  - interval: 30s
    input_series:
      - {series: 'qi_errors_total{job="qi", cause="invalid_output"}', values: 0 0 1x10}
    alert_rule_test:
      - alertname: QiModelFaults
        eval_time: 2m
        exp_alerts:
          - exp_labels: {job: qi, severity: critical}
            exp_annotations: {summary: "An inference failed, or gave NaN or infinity."}

  - interval: 30s
    input_series:
      - {series: 'qi_errors_total{job="qi", cause="missing_input"}', values: 0+1x20}
    alert_rule_test:
      - alertname: QiRefusingRequests
        eval_time: 4m
        exp_alerts:
          - exp_labels: {job: qi, severity: warning, cause: missing_input}
            exp_annotations: {summary: "A client keeps being refused."}

  - interval: 30s
    input_series:
      - {series: 'qi_requests_total{job="qi"}', values: 0+1000x20}
      - {series: 'qi_dropped_total{job="qi", reason="deadline"}', values: 0+11x20}
    alert_rule_test:
      - alertname: QiMissingDeadlines
        eval_time: 3m
        exp_alerts:
          - exp_labels: {job: qi, severity: warning}
            exp_annotations: {summary: "Over 1% of observations miss their deadline."}

  - interval: 30s
    input_series:
      - {series: 'qi_limited_total{job="qi", limit="step"}', values: 0+1x20}
    alert_rule_test:
      - alertname: QiLimitingActions
        eval_time: 4m
        exp_alerts:
          - exp_labels: {job: qi, severity: warning, limit: step}
            exp_annotations: {summary: "The policy keeps running into a joint limit."}

  - interval: 30s
    input_series:
      - {series: 'qi_throttled{job="qi", reason="thermal"}', values: 1x20}
    alert_rule_test:
      - alertname: QiThrottled
        eval_time: 3m
        exp_alerts:
          - exp_labels: {job: qi, severity: warning, reason: thermal}
            exp_annotations: {summary: "Heat or power is holding the clocks down."}

  - interval: 30s
    input_series:
      - {series: 'qi_overcurrent_events_total{job="qi", alarm="oc3"}', values: 0+1x20}
    alert_rule_test:
      - alertname: QiThrottled
        eval_time: 4m
        exp_alerts:
          - exp_labels: {job: qi, severity: warning, alarm: oc3}
            exp_annotations: {summary: "Heat or power is holding the clocks down."}

  - interval: 30s
    input_series:
      - {series: 'qi_temperature_celsius{job="qi", sensor="tj"}', values: 91x20}
    alert_rule_test:
      - alertname: QiHot
        eval_time: 2m
        exp_alerts:
          - exp_labels: {job: qi, severity: warning}
            exp_annotations: {summary: "A sensor is above 90 °C."}

  - interval: 30s
    input_series:
      - {series: 'qi_anonymous_memory_bytes{job="qi"}', values: 0+2000000x300}
      - {series: 'process_start_time_seconds{job="qi"}', values: 1x300}
    alert_rule_test:
      - alertname: QiMemoryGrowing
        eval_time: 100m
        exp_alerts:
          - exp_labels: {job: qi, severity: warning}
            exp_annotations: {summary: "Memory has grown by over 200 MB in an hour."}

  - interval: 30s
    input_series:
      - {series: 'qi_far_states_total{job="qi"}', values: 0 0 1x10}
    alert_rule_test:
      - alertname: QiFarState
        eval_time: 2m
        exp_alerts:
          - exp_labels: {job: qi, severity: warning}
            exp_annotations: {summary: "A state was far outside the range of training. Check units and joint order."}
