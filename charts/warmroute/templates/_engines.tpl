{{/* A pool's command line, as a YAML list. Takes (list $ ROLE POOL). Later flags beat earlier ones. */}}
{{- define "warmroute.vllmArgs" -}}
{{- $values := (first .).Values -}}
{{- $role := index . 1 -}}
{{- $pool := last . -}}
{{- $args := ternary (list "launch" "render") (list "serve") (eq $role "render") -}}
{{- $args = concat $args (list $values.vllm.model "--host" "0.0.0.0" "--port" "8000") -}}

{{- if ne $role "render" -}}
  {{- /* Without it, SIGTERM aborts every open request. */ -}}
  {{- $args = concat $args (list "--shutdown-timeout" (int $values.vllm.drainSeconds)) -}}
  {{- with $pool.maxNumBatchedTokens }}{{ $args = concat $args (list "--max-num-batched-tokens" (int .)) }}{{ end -}}
  {{- if $values.vllm.encoderEvents -}}
    {{- $events := dict "enable_ec_cache_events" true "endpoint" "tcp://*:6558" -}}
    {{- $args = concat $args (list "--ec-events-config" (toJson $events)) -}}
  {{- end -}}
{{- end -}}

{{- if has $role (list "combined" "prefill" "decode") -}}
  {{- /* Only `*` binds. Each data-parallel rank adds its number to both ports. */ -}}
  {{- $events := dict "enable_kv_cache_events" true "endpoint" "tcp://*:5557" "replay_endpoint" "tcp://*:5657" -}}
  {{- $args = concat $args (list "--enable-scale-out" "--enable-prompt-tokens-details" "--kv-events-config" (toJson $events)) -}}
{{- else if eq $role "encode" -}}
  {{- $args = append $args "--no-enable-prefix-caching" -}}
{{- end -}}

{{- with get (dict "prefill" "kv_producer" "decode" "kv_consumer") $role -}}
  {{- $args = concat $args (list "--kv-transfer-config" (toJson (dict "kv_connector" "NixlConnector" "kv_role" .))) -}}
{{- end -}}

{{- if include "warmroute.hasTier" . -}}
  {{- $args = concat $args (list "--kv-transfer-config" (include "warmroute.tierConfig" .)) -}}
{{- end -}}

{{- with include "warmroute.embeddingsRole" (initial .) -}}
  {{- $transfer := dict "ec_connector" "ECExampleConnector" "ec_role" . -}}
  {{- $_ := set $transfer "ec_connector_extra_config" (dict "shared_storage_path" "/embeddings") -}}
  {{- $args = concat $args (list "--ec-transfer-config" (toJson $transfer)) -}}
{{- end -}}

{{- /* The router puts these defaults into each request, which vLLM would otherwise refuse. */ -}}
{{- range $values.router.config.models -}}
  {{- if and (.).mm_processor_kwargs (not (has "--trust-request-mm-kwargs" $args)) -}}
    {{- $args = append $args "--trust-request-mm-kwargs" -}}
  {{- end -}}
{{- end -}}

{{- range concat $args $values.vllm.args ($pool.args | default list) }}
- {{ ternary . (toJson .) (kindIs "string" .) | quote }}
{{- end -}}
{{- end }}

{{/* Takes (list $ ROLE). Empty if the role has no use for the encoders' folder. */}}
{{- define "warmroute.embeddingsRole" -}}
{{- if contains "encode" (include "warmroute.roles" (first .)) -}}
{{- get (dict "encode" "ec_producer" "prefill" "ec_consumer" "decode" "ec_consumer" "combined" "ec_consumer") (last .) -}}
{{- end -}}
{{- end }}

{{/* The same for SGLang. Takes (list $ ROLE POOL). */}}
{{- define "warmroute.sglangArgs" -}}
{{- $values := (first .).Values -}}
{{- $role := index . 1 -}}
{{- $pool := last . -}}
{{- $events := dict "publisher" "zmq" "endpoint" "tcp://*:5557" "replay_endpoint" "tcp://*:5657" -}}
{{- $args := list "serve" "--model-path" $values.sglang.model "--host" "0.0.0.0" "--port" "8000" -}}
{{- $args = concat $args (list "--enable-metrics" "--enable-cache-report" "--kv-events-config" (toJson $events)) -}}
{{- with $pool.maxNumBatchedTokens }}{{ $args = concat $args (list "--chunked-prefill-size" (int .)) }}{{ end -}}
{{- if ne $role "combined" -}}
  {{- $args = concat $args (list "--disaggregation-mode" $role "--disaggregation-transfer-backend" "nixl") -}}
{{- end -}}
{{- /* It reads its key from no variable, so Kubernetes puts that in. */ -}}
{{- if $values.secrets.backendApiKey }}{{ $args = append $args "--api-key=$(SGLANG_API_KEY)" }}{{ end -}}
{{- range concat $args $values.sglang.args ($pool.args | default list) }}
- {{ ternary . (toJson .) (kindIs "string" .) | quote }}
{{- end -}}
{{- end }}

{{/* A pool of engines or render servers. Takes (list $ COMPONENT ROLE POOL). */}}
{{- define "warmroute.pool" -}}
{{- $root := first . -}}
{{- $component := slice . 0 2 -}}
{{- $role := index . 2 -}}
{{- $pool := last . -}}
{{- $kind := $pool.engine | default "vllm" -}}
{{- $isVllm := eq $kind "vllm" -}}
{{- $server := get $root.Values $kind -}}
{{- /* SGLang's /health generates a token, and takes longer than a probe waits by default. */ -}}
{{- $ready := ternary "/health" "/ready" $isVllm -}}
{{- $renders := eq $role "render" -}}
{{- $embeddings := ternary (include "warmroute.embeddingsRole" (list $root $role)) "" $isVllm -}}
{{- $hasTier := include "warmroute.hasTier" (list $root $role $pool) -}}
{{- $ownEnv := concat $server.env ($pool.env | default list) -}}
{{- /* Routers move the cache while the open requests run on, so the two times overlap. */ -}}
{{- $handover := (($root.Values.router.config.limits).handover_s | default 120) | float64 | ceil -}}
{{- $drain := ternary 0 (max $server.drainSeconds $handover) $renders -}}

{{- $labels := include "warmroute.selectorLabels" $component | fromYaml -}}
{{- $_ := set $labels "warmroute/fleet" (include "warmroute.fullname" $root) -}}
{{- $_ = set $labels "warmroute/role" $role -}}
{{- $annotations := dict "warmroute/port" "8000" -}}
{{- with $pool.maxNumBatchedTokens }}{{ $_ = set $annotations "warmroute/max-num-batched-tokens" (int . | toString) }}{{ end -}}
{{- if and $server.encoderEvents (not $renders) }}{{ $_ = set $annotations "warmroute/ec-events-port" "6558" }}{{ end -}}
{{- if $hasTier }}{{ $_ = set $annotations "warmroute/kv-source-port" (include "warmroute.tierPort" .) }}{{ end -}}
---
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "warmroute.metadata" $component | nindent 2 }}
spec:
  {{- if and (hasKey $pool "replicas") (not ($pool.autoscaling).enabled) }}
  replicas: {{ int $pool.replicas }}
  {{- end }}
  strategy:
    {{- if or $renders (le (int $pool.replicas) 1) }}
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
    {{- else }}
    # One by one, so that an update needs no spare GPU.
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
    {{- end }}
  progressDeadlineSeconds: {{ add $server.startupSeconds (max $server.drainSeconds $drain) 600 }}
  selector:
    matchLabels: {{- include "warmroute.selectorLabels" $component | nindent 6 }}
  template:
    metadata:
      labels: {{- merge $labels ($pool.podLabels | default dict) | toYaml | nindent 8 }}
      annotations: {{- merge $annotations ($pool.podAnnotations | default dict) | toYaml | nindent 8 }}
    spec:
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: {{ include "warmroute.graceSeconds" $drain }}
      securityContext: {{- toYaml $server.podSecurityContext | nindent 8 }}
      {{- include "warmroute.podPlacement" (list $root $pool) | nindent 6 }}
      {{- if $renders }}{{ include "warmroute.spread" $component | nindent 6 }}{{ end }}
      containers:
        - name: {{ $kind }}
          {{- include "warmroute.image" $server.image | nindent 10 }}
          command: [{{ $kind }}]
          args: {{- include (printf "warmroute.%sArgs" $kind) (list $root $role $pool) | trim | nindent 12 }}
          env:
            - {name: HOME, value: {{ ternary "/home/vllm" "/cache" $isVllm }}}
            {{- if $renders }}
            - {name: VLLM_TARGET_DEVICE, value: cpu}
            # On a GPU node, the image would otherwise be given every GPU.
            - {name: NVIDIA_VISIBLE_DEVICES, value: void}
            {{- else }}
            - name: WARMROUTE_POD_IP
              valueFrom:
                fieldRef: {fieldPath: status.podIP}
            {{- end }}
            {{- if $hasTier }}
            {{- include "warmroute.tierEnv" $ownEnv | trim | nindent 12 }}
            {{- else if has $role (list "prefill" "decode") }}
            - name: {{ ternary "VLLM_NIXL_SIDE_CHANNEL_HOST" "SGLANG_HOST_IP" $isVllm }}
              valueFrom:
                fieldRef: {fieldPath: status.podIP}
            {{- end }}
            {{- include "warmroute.secretVariable" (list (printf "%s_API_KEY" (upper $kind)) $root.Values.secrets.backendApiKey) | nindent 12 }}
            {{- include "warmroute.secretVariable" (list "HF_TOKEN" $root.Values.secrets.huggingFaceToken) | nindent 12 }}
            {{- with $ownEnv }}{{ toYaml . | nindent 12 }}{{ end }}
          ports:
            - {name: http, containerPort: 8000}
          startupProbe:
            httpGet: {path: {{ $ready }}, port: http}
            periodSeconds: 5
            failureThreshold: {{ div (add $server.startupSeconds 4) 5 }}
          # Both are patient: a busy frontend answers late, and routers probe it themselves.
          livenessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 10
            failureThreshold: 12
          readinessProbe:
            httpGet: {path: {{ $ready }}, port: http}
            timeoutSeconds: 10
            failureThreshold: 6
          lifecycle:
            preStop:
              {{- if $renders }}
              sleep: {seconds: {{ include "warmroute.noticeSeconds" . }}}
              {{- else }}
              exec:
                command:
                  - python3
                  - -c
                  - | {{- $root.Files.Get "files/drain.py" | trim | nindent 20 }}
                  - --routers={{ include "warmroute.name" (list $root "admin") }}.{{ $root.Release.Namespace }}.svc
                  - --admin-port={{ int $root.Values.router.adminPort }}
                  - --port=8000
                  - --wait={{ add $drain 5 }}
                  - --notice={{ include "warmroute.noticeSeconds" . }}
              {{- end }}
          resources: {{- toYaml $pool.resources | nindent 12 }}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: cache, mountPath: {{ ternary "/home/vllm/.cache" "/cache" $isVllm }}}
            - {name: shm, mountPath: /dev/shm}
            {{- if $embeddings }}
            - {name: embeddings, mountPath: /embeddings}
            {{- end }}
            {{- with $server.volumeMounts }}{{ toYaml . | nindent 12 }}{{ end }}
      volumes:
        - name: cache
          {{- with $server.cacheClaim }}
          persistentVolumeClaim: {claimName: {{ quote . }}}
          {{- else }}
          emptyDir: {}
          {{- end }}
        # An engine's processes talk through shared memory, of which a container has only 64 MiB.
        # A CPU tier lies there too. The volume may grow to the pod's memory limit.
        - name: shm
          emptyDir: {medium: Memory}
        {{- if $embeddings }}
        - name: embeddings
          persistentVolumeClaim: {claimName: {{ quote $server.embeddingsClaim }}}
        {{- end }}
        {{- with $server.volumes }}{{ toYaml . | nindent 8 }}{{ end }}
{{ include "warmroute.budgetAndAutoscaler" (append $component $pool) }}
{{- end }}
