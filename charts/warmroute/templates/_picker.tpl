{{- define "warmroute.poolName" -}}
{{- .Values.picker.existingPool | default (include "warmroute.fullname" .) -}}
{{- end }}

{{/* The labels of the pool's pods, as YAML. Render servers stay out, since they cannot generate. */}}
{{- define "warmroute.poolLabels" -}}
{{- $labels := dict -}}
{{- with .Values.discovery.selector -}}
  {{- range splitList "," . -}}
    {{- if not (regexMatch "^ *[\\w./-]+ *==? *[\\w.-]* *$" .) -}}
      {{- fail "an InferencePool selects only by equal labels; write discovery.selector as a=b,c=d" -}}
    {{- end -}}
    {{- $parts := splitList "=" (nospace .) -}}
    {{- $_ := set $labels (first $parts) (last $parts) -}}
  {{- end -}}
{{- else -}}
  {{- $labels = dict "warmroute/fleet" (include "warmroute.fullname" .) "warmroute/role" "combined" -}}
{{- end -}}
{{- toYaml $labels -}}
{{- end }}

{{/* The gateway's pods, as NetworkPolicy peers. */}}
{{- define "warmroute.gatewayPeers" -}}
{{- $name := .Values.picker.gateway.name -}}
{{- $namespace := .Values.picker.gateway.namespace | default .Release.Namespace -}}
{{- with .Values.networkPolicy.gateways -}}
{{- toYaml . -}}
{{- else -}}
- namespaceSelector:
    matchLabels: {kubernetes.io/metadata.name: {{ quote $namespace }}}
  podSelector:
    matchLabels: {gateway.networking.k8s.io/gateway-name: {{ quote $name }}}
# Envoy Gateway runs them in its own namespace.
- namespaceSelector:
    matchLabels: {kubernetes.io/metadata.name: envoy-gateway-system}
  podSelector:
    matchLabels:
      gateway.envoyproxy.io/owning-gateway-name: {{ quote $name }}
      gateway.envoyproxy.io/owning-gateway-namespace: {{ quote $namespace }}
{{- end -}}
{{- end }}

{{/* What the router serves, so that a gateway that fails open exposes no other route of an engine. */}}
{{- define "warmroute.exactPaths" -}}
/v1/models /v1/chat/completions /v1/completions /v1/messages /v1/chat/completions/batch
/cohere/v2/chat /v1/embeddings /v2/embed /pooling /classify /v1/classify /rerank /v1/rerank
/v2/rerank /score /v1/score /generative_scoring /v1/systemone /v1/decisions /tokenize /detokenize
/v1/tokenize /v1/detokenize /v1/messages/count_tokens /v1/audio/transcriptions /v1/audio/translations
{{- end }}
