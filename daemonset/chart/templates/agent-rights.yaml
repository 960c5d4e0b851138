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
      - {apiGroups: [""], apiVersions: [v1], resources: [nodes], operations: [UPDATE]}
      - {apiGroups: [fairslice.io], apiVersions: ["*"], resources: [gpunodes, gpupods], operations: [CREATE, UPDATE]}
  matchConditions:
    - name: by-an-agent
      expression: request.userInfo.username == 'system:serviceaccount:{{ .Release.Namespace }}:fairslice-agent'
  variables:
    - {name: isNode, expression: request.resource.resource == 'nodes'}
    - {name: new, expression: dyn(object.metadata)}
    - {name: old, expression: dyn(oldObject.metadata)}
    - name: nodes
      expression: >-
        request.resource.resource == 'gpupods'
          ? [dyn(object), dyn(oldObject)].filter(side, side != null).map(side, side.status.node)
          : [dyn(object.metadata.name)]
  validations:
    # A pod's token names the node that the pod runs on.
    - expression: >-
        variables.nodes.all(node,
          node in request.userInfo.?extra[?'authentication.kubernetes.io/node-name'].orValue([]))
      message: a fairslice agent may write only about its own node
      reason: Forbidden
    - expression: >-
        !variables.isNode || (
          dyn(object).spec == dyn(oldObject).spec
          && variables.new.?finalizers == variables.old.?finalizers
          && variables.new.?ownerReferences == variables.old.?ownerReferences
          {{- range $field, $prefix := dict "labels" "nvidia.com/gpu." "annotations" "fairslice.io/" }}
          && [variables.new, variables.old].all(side, side.?{{ $field }}.orValue({}).all(key,
            key.startsWith('{{ $prefix }}')
            {{- if eq $field "annotations" }}
            || key in ['cluster-autoscaler.kubernetes.io/scale-down-disabled', 'karpenter.sh/do-not-disrupt']
            {{- end }}
            || variables.new.?{{ $field }}[?key] == variables.old.?{{ $field }}[?key]))
          {{- end }})
      message: >-
        on its Node, a fairslice agent may change only the labels nvidia.com/gpu.* and the annotations fairslice.io/*,
        and keep autoscalers from it
      reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  {{- include "fairslice.metadata" "fairslice-agent" | nindent 2 }}
spec: {policyName: fairslice-agent, validationActions: [Deny]}
