{{- define "fairslice.scrape" -}}
- port: metrics
  interval: 15s
  # A series' namespace, pod and container are its tenant's, not the agent's.
  honorLabels: true
  relabelings:
    - {action: replace, sourceLabels: [__meta_kubernetes_pod_node_name], targetLabel: node}
{{- end }}

{{/* Takes (list $ NAME LABELS FILES). */}}
{{- define "fairslice.rules" -}}
{{- $groups := list }}
{{- range $path, $_ := (first .).Files.Glob (last .) }}
{{- $groups = concat $groups ((first $).Files.Get $path | fromYaml).groups }}
{{- end -}}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "fairslice.namespaced" (slice . 0 2) | nindent 2 }}
    {{- with index . 2 }}{{ toYaml . | nindent 4 }}{{ end }}
spec:
  groups:
    {{- toYaml $groups | nindent 4 }}
{{- end }}

{{- $monitoring := .Values.monitoring }}
{{- if $monitoring.podMonitor }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  {{- include "fairslice.namespaced" (list $ "fairslice") | nindent 2 }}
    {{- with $monitoring.labels }}{{ toYaml . | nindent 4 }}{{ end }}
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: fairslice
  podMetricsEndpoints:
    {{- include "fairslice.scrape" . | nindent 4 }}
{{- end }}
{{- if $monitoring.rules }}
---
{{ include "fairslice.rules" (list $ "fairslice" $monitoring.labels "files/rules/*.yaml") }}
{{- end }}
{{- with $monitoring.kaiNamespace }}
{{- /* KAI's own Prometheus reads only its namespace, only objects with this label, and no PodMonitor. */}}
{{- $label := dict "kai.scheduler/accounting" "true" }}
{{- $there := dict "Release" (dict "Namespace" .) "Files" $.Files }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "fairslice.namespaced" (list $ "fairslice-metrics") | nindent 2 }}
    app.kubernetes.io/component: agent
spec:
  clusterIP: None
  selector:
    {{- include "fairslice.selector" "agent" | nindent 4 }}
  ports:
    - {name: metrics, port: 9410, targetPort: metrics}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  {{- include "fairslice.namespaced" (list $there "fairslice-accounting") | nindent 2 }}
    {{- toYaml $label | nindent 4 }}
spec:
  namespaceSelector:
    matchNames: [{{ quote $.Release.Namespace }}]
  selector:
    matchLabels:
      {{- include "fairslice.selector" "agent" | nindent 6 }}
  endpoints:
    {{- include "fairslice.scrape" . | nindent 4 }}
---
{{ include "fairslice.rules" (list $there "fairslice-accounting" $label "files/rules/records.yaml") }}
{{- end }}
{{- if $monitoring.dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "fairslice.namespaced" (list $ "fairslice-dashboard") | nindent 2 }}
    grafana_dashboard: "1"
data:
  fairslice.json: {{ .Files.Get "files/dashboard.json" | quote }}
{{- end }}
