{{- $component := list . "router" -}}
{{- $router := .Values.router -}}
apiVersion: v1
kind: ConfigMap
metadata: {{- include "warmroute.metadata" $component | nindent 2 }}
data:
  config.yaml: | {{- include "warmroute.config" . | nindent 4 }}
---
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "warmroute.metadata" $component | nindent 2 }}
spec:
  {{- if not $router.autoscaling.enabled }}
  replicas: {{ int $router.replicas }}
  {{- end }}
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  {{- if .Values.engines }}
  # A router is ready only once an engine is.
  progressDeadlineSeconds: {{ add (max .Values.vllm.startupSeconds .Values.sglang.startupSeconds) 600 }}
  {{- end }}
  selector:
    matchLabels: {{- include "warmroute.selectorLabels" $component | nindent 6 }}
  template:
    metadata:
      labels:
        {{- merge (include "warmroute.selectorLabels" $component | fromYaml) $router.podLabels | toYaml | nindent 8 }}
      annotations:
        # The router reads its settings once, so new ones need new pods.
        checksum/config: {{ include "warmroute.config" . | sha256sum | quote }}
        {{- with $router.podAnnotations }}{{ toYaml . | nindent 8 }}{{ end }}
    spec:
      serviceAccountName: {{ include "warmroute.serviceAccount" . | quote }}
      {{- if not (or .Values.discovery.enabled .Values.application.containers) }}
      automountServiceAccountToken: false
      {{- end }}
      terminationGracePeriodSeconds: {{ include "warmroute.graceSeconds" $router.drainSeconds }}
      securityContext: {{- toYaml $router.podSecurityContext | nindent 8 }}
      {{- include "warmroute.podPlacement" (list . $router) | nindent 6 }}
      {{- include "warmroute.spread" $component | nindent 6 }}
      {{- with .Values.application.containers }}
      containers: {{- toYaml . | nindent 8 }}
      initContainers:
      {{- else }}
      containers:
      {{- end }}
        - {{ include "warmroute.routerContainer" . | indent 10 | trim }}
      volumes:
        - name: warmroute-config
          configMap: {name: {{ include "warmroute.name" $component | quote }}}
        - name: warmroute-tmp
          emptyDir: {}
        {{- with .Values.secrets.tls }}
        - name: warmroute-tls
          secret: {secretName: {{ .name | quote }}}
        {{- end }}
        {{- with $router.volumes }}{{ toYaml . | nindent 8 }}{{ end }}
{{ include "warmroute.budgetAndAutoscaler" (append $component $router) }}
