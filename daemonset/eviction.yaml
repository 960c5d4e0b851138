# Lets the agent evict pods, which it does only if its configuration has evictAfter:
#
#   evictAfter:
#     overQuotaSeconds: 60  # a container has been over its memory quota for this long
#     kernelSeconds: 300    # one of its kernels has run for this long
#
# kubectl apply -f daemonset/eviction.yaml
#
# RBAC cannot narrow this right to the agent's own node. Disruption budgets still hold.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: fairslice-agent-eviction
rules:
  - apiGroups: [""]
    resources: [pods/eviction]
    verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: fairslice-agent-eviction
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: fairslice-agent-eviction
subjects:
  - kind: ServiceAccount
    name: fairslice-agent
    namespace: fairslice
