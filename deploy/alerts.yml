groups:
  - name: qi
    rules:
      - alert: QiDown
        expr: up{job="qi"} == 0
        for: 1m
        labels: {severity: critical}
        annotations: {summary: "Qi does not answer. It is stopped, or still loading."}

      - alert: QiNotReady
        expr: qi_ready == 0
        labels: {severity: critical}
        annotations: {summary: "The engine has failed or hangs."}

      - alert: QiRestarting
        expr: changes(process_start_time_seconds{job="qi"}[30m]) >= 3
        labels: {severity: critical}
        annotations: {summary: "Qi has restarted three times in half an hour."}

      - alert: QiRandomWeights
        expr: max by (job, instance) (qi_model_info{random_weights="true"})
        labels: {severity: critical}
        annotations: {summary: "The model has random weights, and must not move a robot."}

      - alert: QiModelFaults
        expr: sum without (cause) (increase(qi_errors_total{cause=~"invalid_output|internal"}[5m])) > 0
        labels: {severity: critical}
        annotations: {summary: "An inference failed, or gave NaN or infinity."}

      - alert: QiRefusingRequests
        expr: rate(qi_errors_total{cause!~"invalid_output|internal"}[1m]) > 0
        for: 2m
        labels: {severity: warning}
        annotations: {summary: "A client keeps being refused."}

      - alert: QiMissingDeadlines
        expr: rate(qi_dropped_total{reason="deadline"}[1m]) / ignoring (reason) rate(qi_requests_total[1m]) > 0.01
        for: 1m
        labels: {severity: warning}
        annotations: {summary: "Over 1% of observations miss their deadline."}

      - alert: QiLimitingActions
        expr: rate(qi_limited_total[1m]) > 0
        for: 2m
        labels: {severity: warning}
        annotations: {summary: "The policy keeps running into a joint limit."}

      - alert: QiFarState
        expr: increase(qi_far_states_total[5m]) > 0
        labels: {severity: warning}
        annotations: {summary: "A state was far outside the range of training. Check units and joint order."}

      - alert: QiThrottled
        expr: qi_throttled == 1 or rate(qi_overcurrent_events_total[1m]) > 0
        for: 2m
        labels: {severity: warning}
        annotations: {summary: "Heat or power is holding the clocks down."}

      - alert: QiHot
        expr: max without (sensor) (qi_temperature_celsius) > 90
        for: 1m
        labels: {severity: warning}
        annotations: {summary: "A sensor is above 90 °C."}

      - alert: QiMemoryGrowing
        expr: >-
          qi_anonymous_memory_bytes - qi_anonymous_memory_bytes offset 1h > 200e6
          and changes(process_start_time_seconds[70m]) == 0
        for: 30m
        labels: {severity: warning}
        annotations: {summary: "Memory has grown by over 200 MB in an hour."}
