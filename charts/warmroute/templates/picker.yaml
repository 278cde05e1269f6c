{{- if .Values.picker.enabled }}
{{- $picker := .Values.picker }}
{{- $component := list . "picker" }}
apiVersion: v1
kind: Service
metadata: {{- include "warmroute.metadata" $component | nindent 2 }}
spec:
  selector: {{- include "warmroute.selectorLabels" (list . "router") | nindent 4 }}
  ports:
    - {name: grpc-ext-proc, port: {{ int $picker.port }}, targetPort: picker, appProtocol: http2}
{{- if not $picker.existingPool }}
---
apiVersion: inference.networking.k8s.io/v1
kind: InferencePool
metadata: {{- include "warmroute.metadata" (list . "router") | nindent 2 }}
spec:
  selector:
    matchLabels: {{- include "warmroute.poolLabels" . | nindent 6 }}
  targetPorts:
    - number: {{ ternary 8000 (int .Values.discovery.port) (empty .Values.discovery.selector) }}
  endpointPickerRef:
    name: {{ include "warmroute.name" $component | quote }}
    port: {number: {{ int $picker.port }}}
    failureMode: {{ ternary "FailOpen" "FailClose" $picker.failOpen }}
---
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
metadata: {{- include "warmroute.metadata" (list . "router") | nindent 2 }}
spec:
  parentRefs:
    - name: {{ quote $picker.gateway.name }}
      namespace: {{ $picker.gateway.namespace | default .Release.Namespace | quote }}
  {{- with $picker.hostnames }}
  hostnames: {{- toYaml . | nindent 4 }}
  {{- end }}
  rules:
    - matches:
        - path: {type: PathPrefix, value: /v1/responses}
        {{- range regexSplit "\\s" (include "warmroute.exactPaths" .) -1 }}
        - path: {type: Exact, value: {{ . }}}
        {{- end }}
      backendRefs:
        - group: inference.networking.k8s.io
          kind: InferencePool
          name: {{ include "warmroute.poolName" . | quote }}
      {{- with $picker.timeout }}
      timeouts: {request: {{ quote . }}}
      {{- end }}
{{- end }}
{{- end }}
