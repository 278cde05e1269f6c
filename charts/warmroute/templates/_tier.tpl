{{/* vLLM's CPU tier, and pulls between engines. */}}

{{/* Takes (list $ ROLE POOL). Prefillers and decoders have another connector already. */}}
{{- define "warmroute.hasTier" -}}
{{- $isVllm := eq ((last .).engine | default "vllm") "vllm" -}}
{{- if and ((first .).Values.vllm.cpuTier).enabled $isVllm (eq (index . 1) "combined") }}yes{{ end -}}
{{- end }}

{{/* Each data-parallel rank adds its number. */}}
{{- define "warmroute.tierPort" }}5710{{ end }}

{{/* Takes (list $ ROLE POOL). The value of --kv-transfer-config. */}}
{{- define "warmroute.tierConfig" -}}
{{- $vllm := (first .).Values.vllm -}}
{{- $pool := last . -}}
{{- $flags := concat $vllm.args ($pool.args | default list) | join " " | replace "_" "-" | replace "=" " " | printf " %s " -}}
{{- with regexFind " --kv-(transfer-config|offloading-size)" $flags -}}
  {{- fail (printf "vllm.cpuTier gives engines their connector; remove%s from their args, or turn it off" .) -}}
{{- end -}}

{{- /* A pod that takes more than it requests is among the first to be evicted. */ -}}
{{- $resources := $pool.resources -}}
{{- $memory := ($resources.requests).memory | default ($resources.limits).memory -}}
{{- if not $memory -}}
  {{- fail "vllm.cpuTier is sized from a pool's memory; set its resources.requests.memory" -}}
{{- end -}}
{{- $gpus := 1 -}}
{{- range $name, $count := $resources.limits -}}
  {{- if hasSuffix "/gpu" $name }}{{ $gpus = max 1 (int $count) }}{{ end -}}
{{- end -}}
{{- $reserved := mulf (dig "reservedGiBPerGpu" 16 $vllm.cpuTier) $gpus -}}
{{- $bytes := subf (include "warmroute.bytes" $memory) (mulf $reserved 1073741824) | int64 -}}

{{- /* Each rank in the pod has a tier of its own. */ -}}
{{- $ranks := 1 -}}
{{- range $names := list "--data-parallel-size|-dp" "--data-parallel-size-local|-dpl" -}}
  {{- range regexFindAll (printf " (%s) [0-9]+" $names) $flags -1 -}}
    {{- $ranks = splitList " " . | last | atoi | max 1 -}}
  {{- end -}}
{{- end -}}
{{- if regexMatch " (--data-parallel-rank|-dpn) " $flags }}{{ $ranks = 1 }}{{ end -}}
{{- $bytes = div $bytes $ranks -}}
{{- if lt $bytes 1073741824 -}}
  {{- fail (printf "vllm.cpuTier needs more memory than %v, of which vLLM keeps %vGi; raise the pool's resources.requests.memory" $memory $reserved) -}}
{{- end -}}

{{- $peers := list (dict "type" "p2p" "port" (include "warmroute.tierPort" . | atoi)) -}}
{{- $tier := dict "spec_name" "TieringOffloadingSpec" "cpu_bytes_to_use" $bytes "secondary_tiers" $peers -}}
{{- /* The tier is a file in /dev/shm, named by this id, that outlives a crash. Under a new id, the
restarted container would need the memory twice. */ -}}
{{- dict "kv_connector" "OffloadingConnector" "kv_role" "kv_both" "engine_id" "tier" "kv_connector_extra_config" $tier | toJson -}}
{{- end }}

{{/* Takes the pool's own variables, which win. */}}
{{- define "warmroute.tierEnv" -}}
{{- $given := dict -}}
{{- range . }}{{ $_ := set $given .name true }}{{ end }}
# Routers name a source by this address, and the engine must spell it alike.
- {name: VLLM_P2P_SIDE_CHANNEL_HOST, value: $(WARMROUTE_POD_IP)}
{{- /* The first gives all engines the same hashes. The second must not follow `replicas`, or
scaling would replace every pod; ZeroMQ's 1,023 sockets allow few more. */}}
{{- range $name, $value := dict "PYTHONHASHSEED" "0" "VLLM_P2P_MAX_PEERS" "256" }}
{{- if not (hasKey $given $name) }}
- {name: {{ $name }}, value: {{ quote $value }}}
{{- end }}
{{- end }}
{{- end }}

{{/* Takes a Kubernetes quantity. */}}
{{- define "warmroute.bytes" -}}
{{- $unit := regexFind "(Ki|[MGT]i?|k)$" (toString .) -}}
{{- $units := dict "" 1 "k" 1e3 "M" 1e6 "G" 1e9 "T" 1e12 "Ki" 1024 "Mi" 1048576 "Gi" 1073741824 "Ti" 1099511627776 -}}
{{- mulf (toString . | trimSuffix $unit | float64) (get $units $unit) | int64 -}}
{{- end }}
