{{- if include "warmroute.servesHttp" . }}
apiVersion: v1
kind: Service
metadata:
  {{- include "warmroute.metadata" (list . "router") | nindent 2 }}
  {{- with .Values.service.annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  type: {{ .Values.service.type }}
  selector: {{- include "warmroute.selectorLabels" (list . "router") | nindent 4 }}
  ports:
    - {name: {{ ternary "http" "https" (empty .Values.secrets.tls) }}, port: {{ int .Values.service.port }}, targetPort: http}
{{- end }}
---
# A Service of its own, so that a LoadBalancer never exposes the admin port.
apiVersion: v1
kind: Service
metadata: {{- include "warmroute.metadata" (list . "admin") | nindent 2 }}
spec:
  clusterIP: None
  # A router that is not ready has the metrics that say why.
  publishNotReadyAddresses: true
  selector: {{- include "warmroute.selectorLabels" (list . "router") | nindent 4 }}
  ports:
    - {name: admin, port: {{ int .Values.router.adminPort }}}
