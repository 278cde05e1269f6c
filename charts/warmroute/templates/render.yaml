{{- if .Values.render.enabled }}
{{ include "warmroute.pool" (list . "render" "render" .Values.render) }}
{{- if include "warmroute.findsRenderersByName" . }}
---
# Discovery watches other pods than these, so routers find them by name.
apiVersion: v1
kind: Service
metadata: {{- include "warmroute.metadata" (list . "render") | nindent 2 }}
spec:
  clusterIP: None
  selector: {{- include "warmroute.selectorLabels" (list . "render") | nindent 4 }}
  ports:
    - {name: http, port: 8000}
{{- end }}
{{- end }}
