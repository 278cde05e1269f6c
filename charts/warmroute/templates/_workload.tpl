{{/* What routers, engines and render servers have in common. */}}

{{/* Takes (list $ VALUES). */}}
{{- define "warmroute.podPlacement" -}}
{{- $root := first . -}}
{{- $values := last . -}}
# Service links would set WARMROUTE_PORT or VLLM_PORT to a URL, on which vLLM fails.
enableServiceLinks: false
{{- with $root.Values.imagePullSecrets }}
imagePullSecrets: {{- toYaml . | nindent 2 }}
{{- end }}
{{- range $key := list "nodeSelector" "tolerations" "affinity" "priorityClassName" "runtimeClassName" }}
{{- with get $values $key }}
{{ $key }}: {{- toYaml . | nindent 2 }}
{{- end }}
{{- end }}
{{- end }}

{{/* Takes (list $ COMPONENT). Engines go without, so that they fill whole GPU nodes. */}}
{{- define "warmroute.spread" -}}
topologySpreadConstraints:
  - maxSkew: 1
    topologyKey: kubernetes.io/hostname
    whenUnsatisfiable: ScheduleAnyway
    labelSelector:
      matchLabels: {{- include "warmroute.selectorLabels" . | nindent 8 }}
{{- end }}

{{/* How long a pod serves on after its deletion, until all its callers have heard of that. */}}
{{- define "warmroute.noticeSeconds" }}10{{ end }}

{{/* Takes the drain's seconds. */}}
{{- define "warmroute.graceSeconds" -}}
{{- add (include "warmroute.noticeSeconds" .) . 20 -}}
{{- end }}

{{/* Takes (list VARIABLE REFERENCE). */}}
{{- define "warmroute.secretVariable" -}}
{{- if last . -}}
- name: {{ first . }}
  valueFrom:
    secretKeyRef: {{- toYaml (last .) | nindent 6 }}
{{- end -}}
{{- end }}

{{/* Takes (list $ COMPONENT VALUES). */}}
{{- define "warmroute.budgetAndAutoscaler" -}}
{{- $component := initial . -}}
{{- $values := last . -}}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{- include "warmroute.metadata" $component | nindent 2 }}
spec:
  maxUnavailable: {{ hasKey $values "maxUnavailable" | ternary $values.maxUnavailable 1 | toJson }}
  # A router without backends is not ready, and must not hold up a node's drain.
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "warmroute.selectorLabels" $component | nindent 6 }}
{{- if ($values.autoscaling).enabled }}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata: {{- include "warmroute.metadata" $component | nindent 2 }}
spec:
  scaleTargetRef:
    apiVersion: apps/v1
    kind: Deployment
    name: {{ include "warmroute.name" $component | quote }}
  minReplicas: {{ int $values.autoscaling.minReplicas }}
  maxReplicas: {{ int $values.autoscaling.maxReplicas }}
  metrics:
    - type: Resource
      resource:
        name: cpu
        target:
          type: Utilization
          averageUtilization: {{ int $values.autoscaling.cpuPercent }}
{{- end }}
{{- end }}
