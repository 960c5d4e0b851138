{{- if ne .Values.mode "node" }}
{{- $schedules := eq .Values.mode "controller" -}}
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "fairslice.namespaced" (list $ "fairslice-controller") | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  {{- include "fairslice.metadata" "fairslice-controller" | nindent 2 }}
rules:
  - apiGroups: [admissionregistration.k8s.io]
    resources: [mutatingwebhookconfigurations, validatingwebhookconfigurations]
    resourceNames: [fairslice]
    verbs: [get, patch]
  - {apiGroups: [fairslice.io], resources: [gpunodes, pools], verbs: [list, watch]}
  - {apiGroups: [""], resources: [nodes], verbs: [list, watch]}
  {{- if $schedules }}
  # It deletes a victim only once a disruption budget has had its time, and its own stand-ins.
  - {apiGroups: [""], resources: [pods], verbs: [get, list, watch, patch, delete]}
  - {apiGroups: [""], resources: [pods/status], verbs: [patch]}
  - {apiGroups: [""], resources: [pods/binding, pods/eviction, events], verbs: [create]}
  - {apiGroups: [""], resources: [namespaces, resourcequotas], verbs: [list, watch]}
  - {apiGroups: [policy], resources: [poddisruptionbudgets], verbs: [list, watch]}
  - {apiGroups: [fairslice.io], resources: [pools/status], verbs: [patch]}
  - {apiGroups: [fairslice.io], resources: [poolviews], verbs: [list, watch, create, patch, delete]}
  - {apiGroups: [resource.k8s.io], resources: [resourceclaims], verbs: [get, create, patch, delete]}
  - {apiGroups: [resource.k8s.io], resources: [resourceclaims/status, resourceclaims/binding], verbs: [patch]}
  - {apiGroups: [resource.k8s.io], resources: [resourceclaimtemplates], verbs: [get]}
  {{- $translate := .Values.controller.config.translate | default list }}
  {{- $kai := or (has "kai" $translate) (has "hkube" $translate) }}
  {{- if or $kai (has "volcano" $translate) (has "coscheduling" $translate) }}
  # Where other schedulers find a pod's queue, priority and gang.
  - {apiGroups: [scheduling.k8s.io], resources: [priorityclasses], verbs: [list]}
  - {apiGroups: [scheduling.run.ai, scheduling.volcano.sh, scheduling.x-k8s.io], resources: [podgroups], verbs: [get]}
  - {apiGroups: [apps], resources: [daemonsets, deployments, replicasets, statefulsets], verbs: [get]}
  - {apiGroups: [batch], resources: [cronjobs, jobs], verbs: [get]}
  {{- end }}
  {{- if $kai }}
  - apiGroups: [kubeflow.org]
    resources: [jaxjobs, mpijobs, notebooks, paddlejobs, pytorchjobs, tfjobs, xgboostjobs]
    verbs: [get]
  - {apiGroups: [trainer.kubeflow.org], resources: [trainjobs], verbs: [get]}
  - {apiGroups: [ray.io], resources: [rayclusters, rayjobs, rayservices], verbs: [get]}
  - {apiGroups: [jobset.x-k8s.io], resources: [jobsets], verbs: [get]}
  - {apiGroups: [leaderworkerset.x-k8s.io], resources: [leaderworkersets], verbs: [get]}
  - {apiGroups: [serving.knative.dev], resources: [configurations, revisions, services], verbs: [get]}
  - {apiGroups: [serving.kserve.io], resources: [inferenceservices], verbs: [get]}
  - {apiGroups: [argoproj.io], resources: [cronworkflows, workflows], verbs: [get]}
  - {apiGroups: [tekton.dev], resources: [pipelineruns, taskruns], verbs: [get]}
  {{- end }}
  {{- end }}
  {{- with (.Values.controller.config.openstack).clouds }}
  {{- if .keystone }}
  - {apiGroups: [fairslice.io], resources: [pools], verbs: [create, patch, delete]}
  {{- end }}
  {{- if or .nova .ironic }}
  - {apiGroups: [fairslice.io], resources: [gpunodes], verbs: [patch]}
  {{- end }}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  {{- include "fairslice.metadata" "fairslice-controller" | nindent 2 }}
{{ include "fairslice.grant" (list $ "fairslice-controller" "ClusterRole" "fairslice-controller") }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "fairslice.namespaced" (list $ "fairslice-controller") | nindent 2 }}
rules:
  - {apiGroups: [""], resources: [secrets], resourceNames: [fairslice-webhook], verbs: [get, update]}
  {{- if $schedules }}
  {{- if dig "standIns" true .Values.controller.config }}
  - {apiGroups: [""], resources: [pods], verbs: [create]}
  {{- end }}
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [list, watch]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [fairslice], verbs: [get, update]}
  - {apiGroups: [""], resources: [configmaps], resourceNames: [fairslice-profiles], verbs: [list, watch, patch]}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- include "fairslice.namespaced" (list $ "fairslice-controller") | nindent 2 }}
{{ include "fairslice.grant" (list $ "fairslice-controller" "Role" "fairslice-controller") }}
{{- if $schedules }}
{{- range list "kube-scheduler" "volume-scheduler" }}
---
# The cluster's own role, which follows what its version of the scheduler needs.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  {{- include "fairslice.metadata" (printf "fairslice-%s" .) | nindent 2 }}
{{ include "fairslice.grant" (list $ "fairslice-controller" "ClusterRole" (printf "system:%s" .)) }}
{{- end }}
---
# Agents obey a pod's plan. Unlike the webhook, this guard holds while the controller is down.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  {{- include "fairslice.metadata" "fairslice-plan" | nindent 2 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      # A Binding's annotations are copied to its pod, and a change of status can carry annotations too.
      - apiGroups: [""]
        apiVersions: [v1]
        resources: [pods, pods/status, pods/binding, bindings]
        operations: [CREATE, UPDATE]
  matchConditions:
    - name: not-by-the-controller
      expression: request.userInfo.username != 'system:serviceaccount:{{ .Release.Namespace }}:fairslice-controller'
  variables:
    - name: new
      expression: object.metadata.?annotations.orValue({})
    - name: old
      expression: "oldObject == null ? {} : oldObject.metadata.?annotations.orValue({})"
  validations:
    {{- range list "plan" "promise" "granted" }}
    - expression: variables.new[?'fairslice.io/{{ . }}'] == variables.old[?'fairslice.io/{{ . }}']
      message: only fairslice's controller may write the annotation fairslice.io/{{ . }}; leave it out, or as it is
      reason: Forbidden
    {{- end }}
    # The webhook writes this one, and the pools count by it.
    - expression: oldObject == null || variables.new[?'fairslice.io/claims'] == variables.old[?'fairslice.io/claims']
      message: the annotation fairslice.io/claims cannot be changed
      reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  {{- include "fairslice.metadata" "fairslice-plan" | nindent 2 }}
spec: {policyName: fairslice-plan, validationActions: [Deny]}
{{- end }}
{{- end }}
