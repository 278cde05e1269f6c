{{- if .Values.networkPolicy.enabled }}
{{- $policy := .Values.networkPolicy }}
{{- $fleet := include "warmroute.fullname" . | quote }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "warmroute.metadata" (list . "router") | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{- include "warmroute.selectorLabels" (list . "router") | nindent 6 }}
  policyTypes: [Ingress]
  {{- /* A rule without `ports` opens every port, and one without `from` admits everyone. */}}
  {{- $rules := list }}
  {{- $ports := list }}
  {{- range .Values.application.containers }}
    {{- range .ports }}{{ $ports = append $ports (dict "port" (int .containerPort) "protocol" (.protocol | default "TCP")) }}{{ end }}
  {{- else }}
    {{- $ports = list (dict "port" (int .Values.router.port)) }}
  {{- end }}
  {{- if .Values.picker.enabled }}
    {{- $from := include "warmroute.gatewayPeers" . | fromYamlArray }}
    {{- $rules = append $rules (dict "from" $from "ports" (list (dict "port" (int .Values.picker.port)))) }}
  {{- end }}
  {{- if and $ports (or (not .Values.picker.enabled) $policy.clients) }}
    {{- $rule := dict "ports" $ports }}
    {{- with $policy.clients }}
      {{- $_ := set $rule "from" . }}
      {{- if $.Values.router.config.frontend_decoding }}
        {{- /* Engines and render servers fetch pixels from the router. */}}
        {{- $own := dict "podSelector" (dict "matchLabels" (dict "warmroute/fleet" (include "warmroute.fullname" $))) }}
        {{- $_ = set $rule "from" (append . $own) }}
      {{- end }}
    {{- end }}
    {{- $rules = append $rules $rule }}
  {{- end }}
  {{- with $policy.monitoring }}
    {{- $rules = append $rules (dict "from" . "ports" (list (dict "port" (int $.Values.router.adminPort)))) }}
  {{- end }}
  {{- if include "warmroute.roles" . }}
    {{- /* An engine's preStop hook asks each router to drain it. */}}
    {{- $engines := dict "matchLabels" (dict "warmroute/fleet" (include "warmroute.fullname" .)) }}
    {{- $_ := set $engines "matchExpressions" (list (dict "key" "warmroute/role" "operator" "NotIn" "values" (list "render"))) }}
    {{- $rules = append $rules (dict "from" (list (dict "podSelector" $engines)) "ports" (list (dict "port" (int .Values.router.adminPort)))) }}
  {{- end }}
  ingress: {{- toYaml $rules | nindent 4 }}
{{- if or .Values.render.enabled (include "warmroute.roles" .) }}
---
# KV events carry prompts, and vLLM's API key leaves several of its routes open.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "warmroute.metadata" (list . "vllm") | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/instance: {{ .Release.Name | quote }}
      warmroute/fleet: {{ $fleet }}
  policyTypes: [Ingress]
  ingress:
    # Every port, since each data-parallel rank has event ports of its own.
    - from:
        - podSelector:
            matchLabels: {{- include "warmroute.selectorLabels" (list . "router") | nindent 14 }}
        {{- $senders := ternary (list "prefill" "decode") list (contains "prefill" (include "warmroute.roles" .)) }}
        {{- if (.Values.vllm.cpuTier).enabled }}{{ $senders = append $senders "combined" }}{{ end }}
        {{- with $senders }}
        # NIXL picks its ports at random.
        - podSelector:
            matchLabels:
              warmroute/fleet: {{ $fleet }}
            matchExpressions:
              - {key: warmroute/role, operator: In, values: {{ toJson . }}}
        {{- end }}
    {{- if .Values.picker.enabled }}
    - from: {{- include "warmroute.gatewayPeers" . | nindent 8 }}
      ports:
        - port: 8000
    {{- end }}
    {{- if and .Values.monitoring.serviceMonitor.enabled $policy.monitoring }}
    # vLLM has no port for its metrics alone.
    - from: {{- toYaml $policy.monitoring | nindent 8 }}
      ports:
        - port: 8000
    {{- end }}
{{- end }}
{{- end }}
