{{- range $name, $pool := .Values.engines }}
{{- /* A later values file removes a pool by setting it to null. */}}
{{- if $pool }}
{{ include "warmroute.pool" (list $ (printf "engine-%s" $name) ($pool.role | default "combined") $pool) }}
{{- end }}
{{- end }}
