{{/* The router's settings file. */}}
{{- define "warmroute.config" -}}
{{- $router := .Values.router -}}
{{- $own := dict "port" (int $router.port) "admin_host" "0.0.0.0" "admin_port" (int $router.adminPort) -}}
{{- $_ := set $own "host" (ternary "0.0.0.0" "127.0.0.1" (empty .Values.application.containers)) -}}
{{- $_ = set $own "limits" (dict "drain_s" (int $router.drainSeconds)) -}}
{{- $_ = set $own "workers" (int (include "warmroute.workers" .)) -}}
{{- $adminName := printf "%s.%s" (include "warmroute.name" (list . "admin")) .Release.Namespace -}}
{{- $_ = set $own "admin_names" (append ($router.config.admin_names | default list) $adminName) -}}
{{- if .Values.secrets.tls -}}
{{- $_ = set $own "tls" (dict "cert_file" "/etc/warmroute-tls/tls.crt" "key_file" "/etc/warmroute-tls/tls.key") -}}
{{- end -}}
{{- with .Values.discovery -}}
{{- if .enabled -}}
{{- $selector := .selector | default (printf "warmroute/fleet=%s" (include "warmroute.fullname" $)) -}}
{{- $pods := dict "selector" $selector "namespace" (.namespace | default $.Release.Namespace) "port" (int .port) -}}
{{- if $.Values.picker.enabled -}}
{{- $pods = dict "pool" (include "warmroute.poolName" $) "namespace" $.Release.Namespace -}}
{{- $_ = set $own "picker_port" (int $.Values.picker.port) -}}
{{- $_ = set $own "picker_tls" $.Values.picker.tls -}}
{{- end -}}
{{- $_ = set $own "discovery" (dict "kubernetes" $pods) -}}
{{- end -}}
{{- end -}}
{{- if include "warmroute.findsRenderersByName" . -}}
{{- $url := printf "http://%s.%s.svc:8000" (include "warmroute.name" (list . "render")) .Release.Namespace -}}
{{- $names := append (($router.config.discovery).dns | default list) (dict "url" $url "role" "render") -}}
{{- $_ = set $own "discovery" (merge (dict "dns" $names) ($own.discovery | default dict)) -}}
{{- end -}}
{{- mergeOverwrite (deepCopy $router.config) $own | toYaml -}}
{{- end }}

{{/* A gateway's requests all go to the main process, so workers would be idle beside a picker. */}}
{{- define "warmroute.workers" -}}
{{- $resources := .Values.router.resources | default dict -}}
{{- $cpu := ($resources.requests).cpu | default ($resources.limits).cpu | default 1 | toString -}}
{{- $cores := divf (trimSuffix "m" $cpu) (ternary 1000 1 (hasSuffix "m" $cpu)) | floor | int -}}
{{- .Values.router.workers | default (ternary 1 (max 1 (min 64 $cores)) .Values.picker.enabled) -}}
{{- end }}

{{- define "warmroute.routerContainer" -}}
{{- $router := .Values.router -}}
{{- $sidecar := .Values.application.containers -}}
{{- $scheme := ternary "HTTP" "HTTPS" (empty .Values.secrets.tls) -}}
name: warmroute
{{ include "warmroute.image" (merge (dict "tag" ($router.image.tag | default .Chart.AppVersion)) $router.image) }}
args: [serve]
env:
  # A variable, so that `kubectl exec ... warmroute doctor` reads the same file.
  - name: WARMROUTE_CONFIG
    value: /etc/warmroute/config.yaml
  {{- /* Engines reach neither a sidecar's loopback port, nor a certificate's name by pod IP. */}}
  {{- if and $router.config.frontend_decoding (not $sidecar) (not .Values.secrets.tls) (not .Values.picker.enabled) }}
  - name: POD_IP
    valueFrom:
      fieldRef: {fieldPath: status.podIP}
  - name: WARMROUTE_MEDIA_URL
    value: http://$(POD_IP):{{ int $router.port }}
  {{- end }}
  {{- include "warmroute.secretVariable" (list "WARMROUTE_BACKEND_API_KEY" .Values.secrets.backendApiKey) | nindent 2 }}
  {{- include "warmroute.secretVariable" (list "WARMROUTE_TENANTS" .Values.secrets.tenants) | nindent 2 }}
  {{- with $router.env }}{{ toYaml . | nindent 2 }}{{ end }}
ports:
  - {name: warmroute-admin, containerPort: {{ int $router.adminPort }}}
{{- if $sidecar }}
# It starts before the application and stops after it, so it needs no preStop hook.
restartPolicy: Always
# The kubelet cannot reach a loopback port. There is no readiness probe, since the application
# may have work to do while no engine is up.
startupProbe:
  httpGet: {path: /state, port: {{ int $router.adminPort }}}
  periodSeconds: 1
  failureThreshold: 120
livenessProbe:
  httpGet: {path: /state, port: {{ int $router.adminPort }}}
  timeoutSeconds: 5
  failureThreshold: 6
{{- else }}
  - {name: http, containerPort: {{ int $router.port }}}
  {{- if .Values.picker.enabled }}
  - {name: picker, containerPort: {{ int .Values.picker.port }}}
  {{- end }}
startupProbe:
  httpGet: {path: /health, port: http, scheme: {{ $scheme }}}
  periodSeconds: 1
  failureThreshold: 120
livenessProbe:
  httpGet: {path: /health, port: http, scheme: {{ $scheme }}}
  timeoutSeconds: 5
  failureThreshold: 6
readinessProbe:
  httpGet: {path: /ready, port: http, scheme: {{ $scheme }}}
  periodSeconds: 2
  timeoutSeconds: 2
lifecycle:
  preStop:
    sleep: {seconds: {{ include "warmroute.noticeSeconds" . }}}
{{- end }}
resources: {{- toYaml $router.resources | nindent 2 }}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
volumeMounts:
  - {name: warmroute-config, mountPath: /etc/warmroute, readOnly: true}
  - {name: warmroute-tmp, mountPath: /tmp}
  {{- if .Values.secrets.tls }}
  - {name: warmroute-tls, mountPath: /etc/warmroute-tls, readOnly: true}
  {{- end }}
  {{- with $router.volumeMounts }}{{ toYaml . | nindent 2 }}{{ end }}
{{- end }}

{{/* Not empty if the Service has a port named `http` to lead to, and would bypass no gateway unasked. */}}
{{- define "warmroute.servesHttp" -}}
{{- range .Values.application.containers -}}
{{- range .ports }}{{ if eq (toString .name) "http" }}yes{{ end }}{{ end -}}
{{- else }}{{ if or (not .Values.picker.enabled) .Values.networkPolicy.clients }}yes{{ end }}{{ end -}}
{{- end }}
