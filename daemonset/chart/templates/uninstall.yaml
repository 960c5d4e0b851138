{{- /* These exist only during `helm uninstall`, once all else has gone: no agent or webhook can undo their work. */}}
{{- define "fairslice.removalHook" -}}
annotations:
  helm.sh/hook: post-delete
  helm.sh/hook-weight: {{ quote . }}
  helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded,hook-failed
{{- end }}
{{- /* `lookup` finds nothing under `helm template`, whose output is applied with no regard for hooks. */}}
{{- if or .Values.alwaysRenderUninstallHook (lookup "v1" "Namespace" "" "kube-system") }}
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "fairslice.namespaced" (list $ "fairslice-uninstall") | nindent 2 }}
  {{- include "fairslice.removalHook" 0 | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  {{- include "fairslice.metadata" "fairslice-uninstall" | nindent 2 }}
  {{- include "fairslice.removalHook" 0 | nindent 2 }}
rules:
  - {apiGroups: [""], resources: [nodes, pods], verbs: [list, patch]}
  - {apiGroups: [""], resources: [nodes/status, pods/status], verbs: [patch]}
  - {apiGroups: [rbac.authorization.k8s.io], resources: [clusterroles], resourceNames: [fairslice-agent], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  {{- include "fairslice.metadata" "fairslice-uninstall" | nindent 2 }}
  {{- include "fairslice.removalHook" 1 | nindent 2 }}
{{ include "fairslice.grant" (list $ "fairslice-uninstall" "ClusterRole" "fairslice-uninstall") }}
---
apiVersion: batch/v1
kind: Job
metadata:
  {{- include "fairslice.namespaced" (list $ "fairslice-uninstall") | nindent 2 }}
  {{- include "fairslice.removalHook" 2 | nindent 2 }}
spec:
  backoffLimit: 3
  # Within Helm's five minutes, so that Helm sees the failure and deletes the hook.
  activeDeadlineSeconds: 240
  template:
    metadata:
      labels:
        {{- include "fairslice.selector" "uninstall" | nindent 8 }}
        {{- include "fairslice.noSidecars" . | nindent 8 }}
      annotations:
        linkerd.io/inject: disabled
    spec:
      serviceAccountName: fairslice-uninstall
      restartPolicy: Never
      {{- /* Every node may be a GPU node, and tainted so. */}}
      {{- $tolerations := concat .Values.controller.tolerations .Values.agent.tolerations }}
      {{- $where := dict "nodeSelector" .Values.controller.nodeSelector "tolerations" $tolerations }}
      {{- include "fairslice.placement" (list $ $where) | nindent 6 }}
      containers:
        - name: uninstall
          {{- include "fairslice.image" . | nindent 10 }}
          args: [uninstall]
          resources:
            requests: {cpu: 50m, memory: 128Mi}
            limits: {memory: 512Mi}
          securityContext:
            {{- include "fairslice.restricted" . | nindent 12 }}
{{- end }}
