# Whoever has the role view, edit or admin in a namespace can run `fairslice top`, `queue` and `explain` there.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  {{- include "fairslice.metadata" "fairslice-view" | nindent 2 }}
    rbac.authorization.k8s.io/aggregate-to-view: "true"
rules:
  # The last two belong to no namespace, so only a ClusterRoleBinding grants them.
  - {apiGroups: [fairslice.io], resources: [gpupods, poolviews, gpunodes, pools], verbs: [get, list, watch]}
