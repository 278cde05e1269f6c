{{- with .Values.monitoring.serviceMonitor }}
{{- if .enabled }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  {{- include "warmroute.metadata" (list $ "router") | nindent 2 }}
    {{- with .labels }}{{ toYaml . | nindent 4 }}{{ end }}
spec:
  selector:
    matchLabels: {{- include "warmroute.selectorLabels" (list $ "admin") | nindent 6 }}
  endpoints:
    - {port: admin, path: /metrics, interval: {{ .interval }}}
{{- if include "warmroute.roles" $ }}
---
# The dashboards set the engines' own counters beside the router's.
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  {{- include "warmroute.metadata" (list $ "engines") | nindent 2 }}
    {{- with .labels }}{{ toYaml . | nindent 4 }}{{ end }}
spec:
  selector:
    matchLabels:
      warmroute/fleet: {{ include "warmroute.fullname" $ | quote }}
    matchExpressions:
      - {key: warmroute/role, operator: NotIn, values: [render]}
  podMetricsEndpoints:
    - {port: http, path: /metrics, interval: {{ .interval }}}
{{- end }}
{{- end }}
{{- end }}
{{- with .Values.monitoring.alerts }}
{{- if .enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "warmroute.metadata" (list $ "router") | nindent 2 }}
    {{- with .labels }}{{ toYaml . | nindent 4 }}{{ end }}
spec: {{- $.Files.Get "files/alerts.yaml" | required "files/alerts.yaml is missing" | nindent 2 }}
{{- end }}
{{- end }}
{{- with .Values.monitoring.dashboards }}
{{- if .enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "warmroute.metadata" (list $ "dashboards") | nindent 2 }}
    {{- with .labels }}{{ toYaml . | nindent 4 }}{{ end }}
  {{- with .annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
data:
  {{- /* Grafana's sidecar puts every chart's files into one folder. */}}
  {{- range $path, $_ := $.Files.Glob "files/dashboards/*.json" }}
  warmroute-{{ base $path }}: {{ $.Files.Get $path | toJson }}
  {{- end }}
{{- end }}
{{- end }}
