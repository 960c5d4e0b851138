{{/* The settings of each DaemonSet of agents, as a JSON list: .Values.agent, and that with each of its groups
on top. Each has a `suffix` for its objects' names, and is kept to its own nodes. */}}
{{- define "fairslice.agents" -}}
{{- $base := omit .Values.agent "groups" }}
{{- $groups := .Values.agent.groups | default dict }}
{{- $agents := list }}
{{- if and $groups (not $base.groupLabel) }}
{{- fail "agent.groups needs agent.groupLabel, the node label whose values name the groups" }}
{{- end }}
{{- $rest := merge (dict "suffix" "") (deepCopy $base) }}
{{- if $groups }}
{{- $outside := dict "key" $base.groupLabel "operator" "NotIn" "values" (keys $groups | sortAlpha) }}
{{- $key := "requiredDuringSchedulingIgnoredDuringExecution" }}
{{- $terms := dig "affinity" "nodeAffinity" $key "nodeSelectorTerms" (list dict) $rest }}
{{- range $terms }}{{ $_ := set . "matchExpressions" (append (.matchExpressions | default list) $outside) }}{{ end }}
{{- $_ := mergeOverwrite $rest (dict "affinity" (dict "nodeAffinity" (dict $key (dict "nodeSelectorTerms" $terms)))) }}
{{- end }}
{{- $agents = append $agents $rest }}
{{- range $name, $own := $groups }}
{{- $suffix := printf "-%s" (regexReplaceAll "[^a-z0-9]+" (lower $name) "-" | trunc 36 | trimAll "-") }}
{{- $where := dict "suffix" $suffix "nodeSelector" (dict $base.groupLabel $name) }}
{{- range $agents }}{{ if eq .suffix $suffix }}
{{- fail (printf "agent.groups has two names that both become fairslice-agent%s: rename one" $suffix) }}
{{- end }}{{ end }}
{{- $agents = append $agents (mergeOverwrite (deepCopy $base) (deepCopy $own) $where) }}
{{- end }}
{{- range $agents }}
{{- /* With injection auto it finds the driver and the container runtime among the node's own files. */}}
{{- $_ := set . "seesHost" (and (eq (.config.injection | default "auto") "auto") (not .simulate)) }}
{{- if .seesHost }}{{ $_ := set .config "hostRoot" "/host" }}{{ end }}
{{- end }}
{{- toJson $agents }}
{{- end }}

{{/* Not empty if some agent uses DRA. */}}
{{- define "fairslice.dra" -}}
{{- range include "fairslice.agents" . | fromJsonArray }}{{ if eq (.config.api | default "") "dra" }}yes{{ end }}{{ end }}
{{- end }}

{{/* Takes (list COMPONENT AGENT). */}}
{{- define "fairslice.groupSelector" -}}
{{ include "fairslice.selector" (first .) }}
{{- with (last .).suffix }}
app.kubernetes.io/instance: fairslice{{ . }}
{{- end }}
{{- end }}

{{/* How the agent's pod and that of the MPS daemons reach the driver. Each takes one of fairslice.agents. */}}

{{/* The driver's folder, unless the state folder's mount brings it. */}}
{{- define "fairslice.driverFolder" -}}
{{- with .config.driverRoot }}{{ if not (or $.seesHost (hasPrefix (printf "%s/" $.stateDir) .)) }}{{ . }}{{ end }}{{ end }}
{{- end }}

{{- define "fairslice.driverMounts" -}}
{{- if .seesHost }}
# A driver container may mount its files later.
- {name: host, mountPath: /host, readOnly: true, mountPropagation: HostToContainer}
- {name: cdi, mountPath: /host/run/cdi}
{{- end }}
{{- with include "fairslice.driverFolder" . }}
- {name: driver, mountPath: {{ quote . }}, readOnly: true}
{{- end }}
{{- if eq (.config.injection | default "") "volume-mounts" }}
# A runtime that ignores NVIDIA_VISIBLE_DEVICES is asked for every GPU in this way.
- {name: all-gpus, mountPath: /var/run/nvidia-container-devices/all, readOnly: true}
{{- end }}
{{- end }}

{{- define "fairslice.driverVolumes" -}}
{{- if .seesHost }}
- name: host
  hostPath: {path: /, type: Directory}
- name: cdi
  hostPath: {path: /run/cdi, type: DirectoryOrCreate}
{{- end }}
{{- with include "fairslice.driverFolder" . }}
- name: driver
  hostPath: {path: {{ quote . }}, type: Directory}
{{- end }}
{{- if eq (.config.injection | default "") "volume-mounts" }}
- name: all-gpus
  hostPath: {path: /dev/null}
{{- end }}
{{- end }}
