{{/* At most 40 characters, which leaves room for a pool's name within a label value. */}}
{{- define "warmroute.fullname" -}}
{{- $name := ternary .Release.Name (printf "%s-warmroute" .Release.Name) (contains "warmroute" .Release.Name) -}}
{{- $name = .Values.fullnameOverride | default $name | replace "." "-" -}}
{{- /* A Service's name starts with a letter. */ -}}
{{- if regexMatch "^[0-9]" $name }}{{ $name = printf "w%s" $name }}{{ end -}}
{{- if gt (len $name) 40 -}}
{{- $name = printf "%s-%s" (trunc 33 $name | trimSuffix "-") (sha256sum $name | trunc 6) -}}
{{- end -}}
{{- $name -}}
{{- end }}

{{- define "warmroute.serviceAccount" -}}
{{- .Values.serviceAccount.name | default (include "warmroute.fullname" .) -}}
{{- end }}

{{/* Takes (list $ COMPONENT). The routers' component is `router`. */}}
{{- define "warmroute.selectorLabels" -}}
app.kubernetes.io/name: warmroute
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . | quote }}
{{- end }}

{{/* Takes (list $ COMPONENT). Objects are named after their component, except the routers'. */}}
{{- define "warmroute.name" -}}
{{- include "warmroute.fullname" (first .) }}{{ if ne (last .) "router" }}-{{ last . }}{{ end -}}
{{- end }}

{{/* Takes (list $ COMPONENT). It ends within `labels`, so that more can follow. */}}
{{- define "warmroute.metadata" -}}
{{- $root := first . -}}
name: {{ include "warmroute.name" . | quote }}
namespace: {{ $root.Release.Namespace | quote }}
labels:
  {{- include "warmroute.selectorLabels" . | nindent 2 }}
  app.kubernetes.io/version: {{ $root.Chart.AppVersion | quote }}
  app.kubernetes.io/managed-by: {{ $root.Release.Service }}
{{- end }}

{{/* Takes an `image` value. A tag may be a digest. */}}
{{- define "warmroute.image" -}}
image: {{ printf "%s%s%s" .repository (ternary "@" ":" (hasPrefix "sha256:" .tag)) .tag | quote }}
imagePullPolicy: {{ .pullPolicy }}
{{- end }}

{{/* Not empty if discovery watches this release's own pods. */}}
{{- define "warmroute.findsOwnPods" -}}
{{- with .Values.discovery -}}
{{- if and .enabled (not .selector) (has .namespace (list "" $.Release.Namespace)) }}yes{{ end -}}
{{- end -}}
{{- end }}

{{/* Not empty if routers find this release's render servers by a Service's name. */}}
{{- define "warmroute.findsRenderersByName" -}}
{{- if and .Values.render.enabled (or .Values.picker.enabled (not (include "warmroute.findsOwnPods" .))) }}yes{{ end -}}
{{- end }}

{{/* The engines' roles, separated by spaces. */}}
{{- define "warmroute.roles" -}}
{{- range .Values.engines }}{{ with . }}{{ .role | default "combined" }} {{ end }}{{ end -}}
{{- end }}
