{{- /* Mistakes that the schema cannot put into words. This file renders nothing. */ -}}
{{- $router := .Values.router -}}
{{- $config := $router.config -}}
{{- $roles := include "warmroute.roles" . -}}
{{- $sidecar := .Values.application.containers -}}

{{- range $key, $value := dict "tenants" "secrets.tenants" "backend_api_key" "secrets.backendApiKey" -}}
  {{- if hasKey $config $key -}}
    {{- fail (printf "router.config.%s would put keys into a ConfigMap; name a Secret in %s" $key $value) -}}
  {{- end -}}
{{- end -}}
{{- $given := dict "WARMROUTE_BACKEND_API_KEY" .Values.secrets.backendApiKey "WARMROUTE_TENANTS" .Values.secrets.tenants -}}
{{- range $router.env }}{{ $_ := set $given .name true }}{{ end -}}
{{- if and $given.WARMROUTE_BACKEND_API_KEY (not $given.WARMROUTE_TENANTS) -}}
  {{- fail "secrets.backendApiKey without secrets.tenants would let any caller use the engines' key; give each client a key: put `my-app: {api_key: KEY}` into a Secret, and name it in secrets.tenants" -}}
{{- end -}}
{{- $owned := dict "port" "router.port" "admin_port" "router.adminPort" "limits.drain_s" "router.drainSeconds" -}}
{{- $_ := set $owned "discovery.kubernetes" "discovery" -}}
{{- $_ = set $owned "workers" "router.workers" -}}
{{- $_ = set $owned "picker_port" "picker.port" -}}
{{- $_ = set $owned "picker_tls" "picker.tls" -}}
{{- $_ = set $owned "tls.cert_file" "secrets.tls" -}}
{{- $_ = set $owned "tls.key_file" "secrets.tls" -}}
{{- range $key := list "host" "admin_host" "media_url" }}{{ $_ = set $owned $key (printf "WARMROUTE_%s in router.env" (upper $key)) }}{{ end -}}
{{- range $key, $value := $owned -}}
  {{- $path := splitList "." $key -}}
  {{- $section := ternary $config (get $config (first $path)) (eq (len $path) 1) -}}
  {{- if and (kindIs "map" $section) (hasKey $section (last $path)) -}}
    {{- fail (printf "the chart sets router.config.%s; use %s" $key $value) -}}
  {{- end -}}
{{- end -}}

{{- if eq (int $router.port) (int $router.adminPort) -}}
  {{- fail "router.port and router.adminPort must differ" -}}
{{- end -}}
{{- range $container := $sidecar -}}
  {{- range .ports -}}
    {{- if has (int .containerPort) (list (int $router.port) (int $router.adminPort)) -}}
      {{- fail (printf "the container %s and the router both use port %d; change router.port or router.adminPort" $container.name (int .containerPort)) -}}
    {{- end -}}
  {{- end -}}
{{- end -}}
{{- if and $sidecar .Values.secrets.tls -}}
  {{- fail "secrets.tls has no use in a sidecar, which listens on loopback" -}}
{{- end -}}

{{- with .Values.picker -}}
  {{- $policy := $.Values.networkPolicy -}}
  {{- if not .enabled -}}
  {{- else if $sidecar -}}
    {{- fail "a gateway cannot reach a sidecar; remove application.containers or picker.enabled" -}}
  {{- else if has (int .port) (list (int $router.port) (int $router.adminPort)) -}}
    {{- fail "picker.port must differ from router.port and router.adminPort" -}}
  {{- else if not (and $.Values.discovery.enabled (has $.Values.discovery.namespace (list "" $.Release.Namespace))) -}}
    {{- fail "a pool's picker runs beside its pods; install into their namespace, with discovery.enabled" -}}
  {{- else if and (not .gateway.name) (or (not .existingPool) (and $policy.enabled (not $policy.gateways))) -}}
    {{- fail "the picker needs picker.gateway.name, the Gateway that sends the requests" -}}
  {{- else if and .existingPool (or $.Values.discovery.selector .hostnames .failOpen) -}}
    {{- fail "picker.existingPool and its route say that themselves; remove discovery.selector, picker.hostnames and picker.failOpen" -}}
  {{- else if and .failOpen $given.WARMROUTE_TENANTS -}}
    {{- fail "picker.failOpen would let callers past the tenants' keys and into each other's caches" -}}
  {{- else if regexMatch "encode|prefill|decode" $roles -}}
    {{- fail "the roles encode, prefill and decode cannot work through a gateway, which cannot send a request again in another form" -}}
  {{- end -}}
{{- end -}}

{{- if not (or .Values.discovery.enabled $config.backends $config.discovery) -}}
  {{- fail "the router would have no backend; set discovery.enabled or router.config.backends" -}}
{{- end -}}
{{- if and $roles (not (include "warmroute.findsOwnPods" .)) -}}
  {{- fail "the router would not find these engines; leave `discovery` at its defaults, or remove `engines`" -}}
{{- end -}}
{{- $rolesOf := dict "vllm" "" "sglang" "" -}}
{{- range .Values.engines -}}
  {{- if . -}}
    {{- $kind := .engine | default "vllm" -}}
    {{- $_ = set $rolesOf $kind (cat (get $rolesOf $kind) (.role | default "combined")) -}}
  {{- end -}}
{{- end -}}
{{- if and (or $rolesOf.vllm .Values.render.enabled) (not .Values.vllm.model) -}}
  {{- fail "engines and render servers need vllm.model" -}}
{{- end -}}
{{- if and $rolesOf.sglang (not .Values.sglang.model) -}}
  {{- fail "SGLang engines need sglang.model" -}}
{{- else if contains "encode" $rolesOf.sglang -}}
  {{- fail "only vLLM engines can have the role encode" -}}
{{- end -}}
{{- if contains "encode" $roles -}}
  {{- if not (regexMatch "combined|prefill" $rolesOf.vllm) -}}
    {{- fail "engines with the role encode need others with the role combined or prefill" -}}
  {{- else if not .Values.vllm.embeddingsClaim -}}
    {{- fail "engines with the role encode need vllm.embeddingsClaim, a ReadWriteMany claim" -}}
  {{- end -}}
{{- end -}}
{{- if and (.Values.vllm.cpuTier).enabled (not (contains "combined" $rolesOf.vllm)) -}}
  {{- fail "vllm.cpuTier is for this release's vLLM engines with the role combined, and there are none" -}}
{{- end -}}
{{- range $rolesOf -}}
  {{- if ne (contains "prefill" .) (contains "decode" .) -}}
    {{- fail "engines with the roles prefill and decode need each other, on the same engine" -}}
  {{- end -}}
{{- end -}}

{{- $prefixLm := false -}}
{{- range $config.models }}{{ if (.).prefix_lm }}{{ $prefixLm = true }}{{ end }}{{ end -}}
{{- $flagLists := dict "vllm" .Values.vllm.args "sglang" .Values.sglang.args "render" .Values.render.args -}}
{{- range $name, $pool := .Values.engines -}}
  {{- if $pool -}}
    {{- $_ = set $flagLists (printf "engines.%s" $name) $pool.args -}}
    {{- if and $prefixLm (not $pool.maxNumBatchedTokens) (ne (toString $pool.role) "encode") -}}
      {{- fail (printf "a prefix_lm model needs engines.%s.maxNumBatchedTokens" $name) -}}
    {{- end -}}
  {{- end -}}
{{- end -}}
{{- $cures := dict "--max-num-batched-tokens" "set the pool's maxNumBatchedTokens, which tells the router too" -}}
{{- $_ = set $cures "--api-key" "name a Secret in secrets.backendApiKey, and the clients' keys in secrets.tenants" -}}
{{- $_ = set $cures "--hf-token" "name a Secret in secrets.huggingFaceToken" -}}
{{- $_ = set $cures "--port" "probes and routers expect 8000" -}}
{{- $_ = set $cures "--shutdown-timeout" "set vllm.drainSeconds" -}}
{{- range $owner, $flags := $flagLists -}}
  {{- range $flags -}}
    {{- $flag := toString . | replace "_" "-" | splitList "=" | first -}}
    {{- if regexMatch "^--[a-z-]+ " $flag -}}
      {{- fail (printf "%s.args has %s and its value in one item; write them as two, or join them with =" $owner (splitList " " $flag | first)) -}}
    {{- end -}}
    {{- with get $cures $flag }}{{ fail (printf "%s.args must not hold %s; %s" $owner $flag .) }}{{ end -}}
  {{- end -}}
{{- end -}}

{{- range $name := list "router" "render" -}}
  {{- $values := get $.Values $name -}}
  {{- if $values.autoscaling.enabled -}}
    {{- if gt (int $values.autoscaling.minReplicas) (int $values.autoscaling.maxReplicas) -}}
      {{- fail (printf "%s.autoscaling.minReplicas is above its maxReplicas" $name) -}}
    {{- end -}}
    {{- range concat (list $values) (ternary $sidecar list (eq $name "router")) -}}
      {{- if not (or ((.resources).requests).cpu ((.resources).limits).cpu) -}}
        {{- fail (printf "%s.autoscaling needs resources.requests.cpu on %s" $name (.name | default $name)) -}}
      {{- end -}}
    {{- end -}}
  {{- end -}}
{{- end -}}
