{{/* Which pods the webhooks see. */}}
{{- define "fairslice.gpuPods" -}}
{{- $translate := .Values.controller.config.translate | default list }}
{{- $annotations := list }}
{{- if or (eq .Values.mode "kai") (has "kai" $translate) (has "hkube" $translate) }}
{{- $annotations = list "gpu-fraction" "gpu-memory" }}
{{- end }}
{{- $schedulers := list }}
{{- $labels := list }}
{{- $plain := false }}
{{- if eq .Values.mode "controller" }}
{{- $plain = or (has "nvidia" $translate) (has "hami" $translate) }}
{{- if has "hkube" $translate }}{{ $annotations = append $annotations "nvidia.com/gpu" }}{{ end }}
{{- if has "kai" $translate }}{{ $schedulers = append $schedulers "kai-scheduler" }}{{ end }}
{{- if has "volcano" $translate }}{{ $schedulers = append $schedulers "volcano" }}{{ end }}
{{- if has "coscheduling" $translate }}{{ $labels = list "scheduling.x-k8s.io/pod-group" }}{{ end }}
{{- end -}}
# An outage therefore blocks no other pod, and not the controller's own.
- name: asks-for-a-gpu
  expression: >-
    (object.spec.?containers.orValue([]) + object.spec.?initContainers.orValue([])).exists(container,
      [container.?resources.?limits, container.?resources.?requests].exists(amounts,
        amounts.orValue({}).exists(key,
          key.startsWith('fairslice.io/'){{ if $plain }} || key.matches('^nvidia[.]com/(gpu|mig-)'){{ end }})))
    || object.metadata.?labels.orValue({}).exists(key,
      key.startsWith('fairslice.io/'){{ with $labels }} || key in {{ toJson . }}{{ end }})
    {{- if include "fairslice.dra" . }}
    || object.spec.?resourceClaims.orValue([]).size() > 0
    {{- end }}
    {{- with $schedulers }}
    || object.spec.?schedulerName.orValue('') in {{ toJson . }}
    {{- end }}
    {{- if has "nvidia.com/gpu" $annotations }}
    || object.spec.?schedulerName.orValue('') == 'kai-scheduler'
      && object.spec.?containers.orValue([]).exists(container, container.name == 'algorunner')
    {{- end }}
    || object.metadata.?annotations.orValue({}).exists(key,
      key.startsWith('fairslice.io/'){{ with $annotations }} || key in {{ toJson . }}{{ end }})
# Its stand-ins never run.
- name: not-by-the-controller
  expression: request.userInfo.username != 'system:serviceaccount:{{ .Release.Namespace }}:fairslice-controller'
{{- end }}

{{/* Takes (list $ NAME). */}}
{{- define "fairslice.webhook" -}}
- name: {{ index . 1 }}.fairslice.io
  admissionReviewVersions: [v1]
  clientConfig:
    service: {namespace: {{ quote (first .).Release.Namespace }}, name: fairslice-webhook, path: /{{ index . 1 }}}
  sideEffects: None
{{- end }}

{{- if ne .Values.mode "node" }}
apiVersion: v1
kind: Service
metadata:
  {{- include "fairslice.namespaced" (list $ "fairslice-webhook") | nindent 2 }}
spec:
  selector:
    {{- include "fairslice.selector" "controller" | nindent 4 }}
  ports:
    - {name: webhook, port: 443, targetPort: webhook}
---
# The controller fills and renews this, and the webhooks' caBundle.
apiVersion: v1
kind: Secret
metadata:
  {{- include "fairslice.namespaced" (list $ "fairslice-webhook") | nindent 2 }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata:
  {{- include "fairslice.metadata" "fairslice" | nindent 2 }}
webhooks:
  {{- include "fairslice.webhook" (list $ "pods") | nindent 2 }}
    rules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [CREATE]}
    failurePolicy: Fail
    reinvocationPolicy: IfNeeded
    matchConditions:
      {{- include "fairslice.gpuPods" . | nindent 6 }}
  {{- include "fairslice.webhook" (list $ "pod-updates") | nindent 2 }}
    rules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods, pods/ephemeralcontainers], operations: [UPDATE]}
    # An outage must not keep anybody from changing a running pod.
    failurePolicy: Ignore
    timeoutSeconds: 5
    matchConditions:
      {{- include "fairslice.gpuPods" . | nindent 6 }}
      - name: changes-the-request
        expression: object.spec != oldObject.spec || object.metadata.?annotations != oldObject.metadata.?annotations
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingWebhookConfiguration
metadata:
  {{- include "fairslice.metadata" "fairslice" | nindent 2 }}
webhooks:
  {{- include "fairslice.webhook" (list $ "final-pods") | nindent 2 }}
    rules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [CREATE]}
    failurePolicy: Fail
    matchConditions:
      {{- include "fairslice.gpuPods" . | nindent 6 }}
  {{- if eq .Values.mode "controller" }}
  {{- include "fairslice.webhook" (list $ "pools") | nindent 2 }}
    rules:
      - {apiGroups: [fairslice.io], apiVersions: ["*"], resources: [pools], operations: [CREATE, UPDATE]}
    failurePolicy: Fail
  {{- end }}
{{- end }}
