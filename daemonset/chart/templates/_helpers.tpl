{{/* Names are fixed, as there is one fairslice in a cluster: one resource name, one scheduler name. */}}

{{- define "fairslice.selector" -}}
app.kubernetes.io/name: fairslice
app.kubernetes.io/component: {{ . }}
{{- end }}

{{/* Labels that keep meshes and tracers out of our pods. The API server is outside any mesh, and a Job with a
proxy never ends. Linkerd needs an annotation. */}}
{{- define "fairslice.noSidecars" -}}
sidecar.istio.io/inject: "false"
admission.datadoghq.com/enabled: "false"
{{- end }}

{{/* The metadata of a cluster-scoped object of this name. */}}
{{- define "fairslice.metadata" -}}
name: {{ . }}
labels:
  app.kubernetes.io/name: fairslice
{{- end }}

{{/* The same for a namespaced one. Takes (list $ NAME). */}}
{{- define "fairslice.namespaced" -}}
namespace: {{ (first .).Release.Namespace | quote }}
{{ include "fairslice.metadata" (last .) }}
{{- end }}

{{/* The rest of a binding. Takes (list $ ACCOUNT KIND ROLE). */}}
{{- define "fairslice.grant" -}}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ index . 2 }}, name: {{ index . 3 | quote }}}
subjects:
  - {kind: ServiceAccount, name: {{ index . 1 }}, namespace: {{ (first .).Release.Namespace | quote }}}
{{- end }}

{{- define "fairslice.image" -}}
image: {{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
{{- end }}

{{/* What every pod takes from its section of the values. Takes (list $ SECTION). */}}
{{- define "fairslice.placement" -}}
{{- $fields := pick (last .) "affinity" "nodeSelector" "priorityClassName" "runtimeClassName" "tolerations" }}
{{- $secrets := list }}
{{- range (first .).Values.image.pullSecrets }}{{ $secrets = append $secrets (dict "name" .) }}{{ end }}
{{- range $key, $value := set $fields "imagePullSecrets" $secrets }}
{{- if not $value }}{{ $_ := unset $fields $key }}{{ end }}
{{- end }}
{{- with $fields }}{{ toYaml . }}{{ end }}
{{- end }}

{{- define "fairslice.confined" -}}
allowPrivilegeEscalation: false
capabilities: {drop: [ALL]}
readOnlyRootFilesystem: true
seccompProfile: {type: RuntimeDefault}
{{- end }}

{{- define "fairslice.restricted" -}}
{{ include "fairslice.confined" . }}
runAsNonRoot: true
{{- if not .Values.openshift }}{{/* which assigns a user itself */}}
runAsUser: 65532
{{- end }}
{{- end }}

{{- define "fairslice.liveness" -}}
startupProbe:
  httpGet: {path: /healthz, port: {{ . }}}
  periodSeconds: 1
  timeoutSeconds: 5
  failureThreshold: 120
livenessProbe:
  httpGet: {path: /healthz, port: {{ . }}}
  periodSeconds: 10
  timeoutSeconds: 5
{{- end }}

{{- define "fairslice.probes" -}}
{{ include "fairslice.liveness" . }}
readinessProbe:
  httpGet: {path: /readyz, port: {{ . }}}
  periodSeconds: 2
  timeoutSeconds: 5
{{- end }}

{{/* A program's configuration file. Takes (list $ SECTION). */}}
{{- define "fairslice.config" -}}
version: 1
mode: {{ (first .).Values.mode }}
{{- with (last .).config }}
{{ toYaml . }}
{{- end }}
{{- end }}
