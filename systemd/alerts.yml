# Prometheus alert rules for a scrape job named "decoded". docs/operations.md says what to do.
groups:
  - name: decoded
    rules:
      - alert: DecodedDown
        expr: up{job="decoded"} == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} does not answer"

      - alert: DecodedMemoryLost
        expr: changes(decoded_start_time_seconds[15m]) > 0
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} started anew, and its clients lost their memory"

      - alert: DecodedNotReady
        expr: decoded_state{state="serving"} == 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} answers, but has not been ready for 10 minutes"

      # A stall lasts only seconds, since the engine is then replaced.
      - alert: DecodedStalled
        expr: max_over_time(decoded_state{state="stalled"}[15m]) == 1
        labels: {severity: warning}
        annotations:
          summary: "The GPU of {{ $labels.instance }} was late with its work"

      - alert: DecodedEngineCrashed
        expr: increase(decoded_engine_crashes_total[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "An engine of {{ $labels.instance }} crashed"

      - alert: DecodedEngineKeepsCrashing
        expr: increase(decoded_engine_crashes_total[15m]) >= 3
        labels: {severity: critical}
        annotations:
          summary: "The engines of {{ $labels.instance }} keep crashing"

      - alert: DecodedOnSpare
        expr: decoded_spare == 1
        labels: {severity: warning}
        annotations:
          summary: "The program on {{ $labels.instance }}'s disk does not start"

      - alert: DecodedOnCpu
        expr: decoded_build_info{backend="cpu"}
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} runs on the CPU"

      - alert: DecodedMemoryNearlyFull
        expr: decoded_memory_bytes / decoded_memory_limit_bytes > 0.95
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} is near its limit of {{ $labels.memory }} memory"

      - alert: DecodedRefusingRequests
        expr: rate(decoded_errors_total{code=~"limit|out_of_memory"}[5m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} keeps refusing requests with {{ $labels.code }}"

      - alert: DecodedQueueSlow
        expr: >
          histogram_quantile(0.99,
            sum by (job, instance, le) (rate(decoded_op_queue_seconds_bucket[5m]))) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Calls on {{ $labels.instance }} wait more than 50 ms to start"
