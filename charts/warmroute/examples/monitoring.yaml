# Add this to any other example, for a kube-prometheus-stack whose release and namespace are both
# named `monitoring`.
monitoring:
  serviceMonitor:
    enabled: true
    labels: {release: monitoring}
  alerts:
    enabled: true
    labels: {release: monitoring}
  dashboards:
    enabled: true
