# These are Prometheus's alerting rules for an Outrider server. docs/monitoring.md says how to load them.
# The thresholds are starting points, and the two on latency depend most on the model and its hardware.
groups:
  - name: outrider-adapters
    rules:
      # An adapter's series appear with its first request, and `increase` misses what they count before their first
      # scrape. So these rules take the whole value of a series that is younger than the window.
      - record: adapter:vllm_requests:increase5m
        expr: |
          sum by (model_name, adapter) (
            (vllm:adapter_requests_total unless last_over_time(vllm:adapter_requests_total[1h] offset 5m))
            or increase(vllm:adapter_requests_total[5m])
          )
      - record: adapter_cause:vllm_request_errors:increase5m
        expr: |
          sum by (model_name, adapter, cause) (
            (vllm:adapter_request_errors_total unless last_over_time(vllm:adapter_request_errors_total[1h] offset 5m))
            or increase(vllm:adapter_request_errors_total[5m])
          )

      - alert: OutriderAdapterFailing
        expr: |
          (sum without (cause) (adapter_cause:vllm_request_errors:increase5m{cause=~"adapter|engine", adapter!=""}) >= 3)
          / adapter:vllm_requests:increase5m > 0.1
        labels: {severity: critical}
        annotations:
          summary: The adapter {{ $labels.adapter }} fails {{ $value | humanizePercentage }} of its requests.
          description: Its lines in the request log give the reason, under "error".
      - alert: OutriderAdapterRequestsRefused
        expr: |
          (sum without (cause) (adapter_cause:vllm_request_errors:increase5m{cause="request", adapter!=""}) >= 3)
          / adapter:vllm_requests:increase5m > 0.5
        labels: {severity: info}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the requests for {{ $labels.adapter }} are invalid."
          description: A client sends bad fields or prompts that are too long. Under (unknown), it has a wrong name or key.
      - alert: OutriderAdapterSlow
        expr: |
          histogram_quantile(0.95, sum by (model_name, adapter, le) (
            rate(vllm:adapter_time_to_first_token_seconds_bucket{adapter!=""}[5m])
          )) > 10
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: One request in 20 for {{ $labels.adapter }} waits {{ $value | humanizeDuration }} for its first token.
      - alert: OutriderAdapterSlotsShort
        expr: |
          sum by (model_name) (rate(vllm:adapter_evictions_total[5m]))
          / sum by (model_name) (rate(vllm:lora_cache_queries_total[5m])) > 0.5
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Most requests with an adapter of {{ $labels.model_name }} evict another.
          description: Raise max_loras, or add replicas.

  - name: outrider-server
    rules:
      - alert: OutriderMetricsMissing
        expr: absent(vllm:num_requests_running)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No replica has been scraped for 5 minutes.
      - alert: OutriderBaseModelFailing
        expr: |
          (sum without (cause) (adapter_cause:vllm_request_errors:increase5m{cause="engine", adapter=""}) >= 3)
          / adapter:vllm_requests:increase5m > 0.1
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.model_name }} fails {{ $value | humanizePercentage }} of the requests without an adapter."
      - alert: OutriderOverloaded
        expr: |
          sum by (model_name) (adapter_cause:vllm_request_errors:increase5m{cause="overload"})
          / sum by (model_name) (adapter:vllm_requests:increase5m) > 0.05
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model_name }} answers {{ $value | humanizePercentage }} of its requests with 429."
      - alert: OutriderSlow
        expr: |
          histogram_quantile(0.95, sum by (model_name, le) (rate(vllm:time_to_first_token_seconds_bucket[5m]))) > 10
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: One request in 20 for {{ $labels.model_name }} waits {{ $value | humanizeDuration }} for its first token.
      - alert: OutriderKvCacheShort
        expr: sum by (model_name) (rate(vllm:num_preemptions_total[5m])) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Sequences of {{ $labels.model_name }} keep losing their KV blocks, and are computed again.
      - alert: OutriderDraftFailing
        expr: sum by (model_name) (increase(vllm:spec_decode_draft_failures_total[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: An adapter's own draft could not be read or run. The adapter is still served.
