# This PodMonitor makes the Prometheus Operator scrape the RayServices of this folder. See docs/monitoring.md.
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: outrider
  labels:
    release: prometheus  # This must match the podMonitorSelector of your Prometheus.
spec:
  # One scrape returns every replica's series, so only the head has this label. Any second pod would double the sums.
  selector:
    matchLabels:
      outrider/scrape: "true"
  podMetricsEndpoints:
    - port: metrics
      path: /metrics
      interval: 15s
      relabelings:
        # The only port that KubeRay names in a pod is that of Ray's own exporter. Serve's proxy listens on 8000.
        - sourceLabels: [__address__]
          regex: (.+):\d+
          replacement: $1:8000
          targetLabel: __address__
