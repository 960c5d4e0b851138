apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "fairslice.namespaced" (list $ "fairslice-agent") | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  {{- include "fairslice.metadata" "fairslice-agent" | nindent 2 }}
rules:
  - {apiGroups: [""], resources: [pods], verbs: [list, watch]}
  - {apiGroups: [""], resources: [events], verbs: [create]}
  # The admission policy of the same name keeps these writes to the agent's own node.
  - {apiGroups: [""], resources: [nodes], verbs: [get, list, watch, patch]}
  - {apiGroups: [fairslice.io], resources: [gpunodes], verbs: [get, create, patch, update]}
  - {apiGroups: [fairslice.io], resources: [gpupods], verbs: [create, patch]}
  {{- if include "fairslice.dra" . }}
  - {apiGroups: [""], resources: [nodes/status], verbs: [patch]}
  {{- end }}
  # Under either API: it looks for other drivers, and serves the claims that remain after a change.
  - {apiGroups: [resource.k8s.io], resources: [resourceslices], verbs: [list, watch, create, update, delete]}
  - {apiGroups: [resource.k8s.io], resources: [resourceclaims], verbs: [get]}
  {{- $evicts := false }}
  {{- range include "fairslice.agents" . | fromJsonArray }}
  {{- $evicts = or $evicts .config.evictAfter (dig "evictForNeighbours" true .config) (dig "followDriverUpgrades" true .config) }}
  {{- end }}
  {{- if $evicts }}
  # Nothing can narrow this to one node: an Eviction does not name it. Disruption budgets still hold.
  - {apiGroups: [""], resources: [pods/eviction], verbs: [create]}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  {{- include "fairslice.metadata" "fairslice-agent" | nindent 2 }}
{{ include "fairslice.grant" (list $ "fairslice-agent" "ClusterRole" "fairslice-agent") }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  {{- include "fairslice.metadata" "fairslice-agent" | nindent 2 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], resources: [nodes, nodes/status], operations: [UPDATE]}
      - {apiGroups: [resource.k8s.io], apiVersions: ["*"], resources: [resourceslices], operations: [CREATE, UPDATE, DELETE]}
      - {apiGroups: [fairslice.io], apiVersions: ["*"], resources: [gpunodes, gpupods], operations: [CREATE, UPDATE]}
  matchConditions:
    - name: by-an-agent
      expression: request.userInfo.username == 'system:serviceaccount:{{ .Release.Namespace }}:fairslice-agent'
  variables:
    - {name: isNode, expression: request.resource.resource == 'nodes'}
    - {name: new, expression: dyn(object.metadata)}
    - {name: old, expression: dyn(oldObject.metadata)}
    - {name: isSlice, expression: request.resource.resource == 'resourceslices'}
    - {name: sides, expression: "[dyn(object), dyn(oldObject)].filter(side, side != null)"}
    - name: nodes
      expression: >-
        variables.sides.map(side,
          request.resource.resource == 'gpupods' ? side.status.node
          : variables.isSlice ? side.spec.?nodeName.orValue('') : side.metadata.name)
  validations:
    # A pod's token names the node that the pod runs on.
    - expression: >-
        variables.nodes.all(node,
          node in request.userInfo.?extra[?'authentication.kubernetes.io/node-name'].orValue([]))
      message: a fairslice agent may write only about its own node
      reason: Forbidden
    - expression: "!variables.isSlice || variables.sides.all(side, side.spec.driver == 'gpu.fairslice.io')"
      message: a fairslice agent may write only its own driver's ResourceSlices
      reason: Forbidden
    - expression: >-
        !variables.isNode || (
          dyn(object).spec == dyn(oldObject).spec
          && variables.new.?finalizers == variables.old.?finalizers
          && variables.new.?ownerReferences == variables.old.?ownerReferences
          {{- range $field, $prefix := dict "labels" "nvidia.com/gpu." "annotations" "fairslice.io/" }}
          && [variables.new, variables.old].all(side, side.?{{ $field }}.orValue({}).all(key,
            key.startsWith('{{ $prefix }}') || key == 'fairslice.io/api'
            {{- if eq $field "annotations" }}
            || key in ['cluster-autoscaler.kubernetes.io/scale-down-disabled', 'karpenter.sh/do-not-disrupt']
            {{- end }}
            || variables.new.?{{ $field }}[?key] == variables.old.?{{ $field }}[?key]))
          {{- end }})
      message: >-
        on its Node, a fairslice agent may change only the labels nvidia.com/gpu.* and fairslice.io/api and the
        annotations fairslice.io/*, and keep autoscalers from it
      reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  {{- include "fairslice.metadata" "fairslice-agent" | nindent 2 }}
spec: {policyName: fairslice-agent, validationActions: [Deny]}
