{{- $component := list . "router" -}}
{{- if not .Values.serviceAccount.name }}
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "warmroute.metadata" $component | nindent 2 }}
  {{- with .Values.serviceAccount.annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
{{- end }}
{{- if .Values.discovery.enabled }}
{{- $metadata := include "warmroute.metadata" $component | fromYaml }}
{{- if not (has .Values.discovery.namespace (list "" .Release.Namespace)) }}
{{- /* Releases of one name in several namespaces may all watch the same engines. */}}
{{- $_ := set $metadata "name" (printf "%s.%s" $metadata.name .Release.Namespace) }}
{{- $_ = set $metadata "namespace" .Values.discovery.namespace }}
{{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {{- toYaml $metadata | nindent 2 }}
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch]
  {{- if .Values.picker.enabled }}
  - apiGroups: [inference.networking.k8s.io]
    resources: [inferencepools]
    resourceNames: [{{ include "warmroute.poolName" . | quote }}]
    verbs: [list, watch]
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {{- toYaml $metadata | nindent 2 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: {{ $metadata.name | quote }}
subjects:
  - kind: ServiceAccount
    name: {{ include "warmroute.serviceAccount" . | quote }}
    namespace: {{ .Release.Namespace | quote }}
{{- end }}
