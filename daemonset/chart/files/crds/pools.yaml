apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: pools.fairslice.io
  # Deleting this would delete every Pool. The next release adopts it.
  annotations:
    helm.sh/resource-policy: keep
    argocd.argoproj.io/sync-options: Delete=false,Prune=false
    kustomize.toolkit.fluxcd.io/prune: disabled
spec:
  group: fairslice.io
  scope: Cluster
  names: {kind: Pool, listKind: PoolList, plural: pools, singular: pool, categories: [fairslice]}
  versions:
    - name: v1alpha1
      served: true
      storage: true
      subresources:
        status: {}
      additionalPrinterColumns:
        - {name: Guarantee, type: number, jsonPath: .status.guarantee}
        - {name: In use, type: number, jsonPath: .status.inUse}
        - {name: Borrowed, type: number, jsonPath: .status.borrowed}
        - {name: Measured, type: number, jsonPath: .status.measured}
        - {name: Waiting, type: integer, jsonPath: .status.waiting}
        - {name: Maximum, type: number, jsonPath: .status.maximum, priority: 1}
        - {name: Parent, type: string, jsonPath: .spec.parent, priority: 1}
        - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
      schema:
        # The controller's webhook checks Pools, with the code of `fairslice policy check`. Unknown keys are
        # preserved so that it sees and refuses them: only strict clients would notice that one was pruned.
        # A figure has no type, since a schema has none for "a fraction or a string".
        openAPIV3Schema:
          description: A team's claim on the cluster's GPUs.
          type: object
          x-kubernetes-preserve-unknown-fields: true
          properties:
            spec:
              type: object
              x-kubernetes-preserve-unknown-fields: true
              properties:
                namespaces:
                  description: The namespaces whose pods may use this pool.
                  type: array
                  items: {type: string}
                namespaceSelector:
                  description: A label selector for more namespaces. It takes none that any pool names.
                  type: object
                  x-kubernetes-preserve-unknown-fields: true
                guarantee:
                  description: >-
                    GPUs that nobody can take from it, like 30, 0.5 or 30% (of the cluster). Its non-preemptible
                    work never exceeds this. The default is the sum of its children's.
                  x-kubernetes-preserve-unknown-fields: true
                weight:
                  description: Its claim on what is left over, against its siblings'. The default is 1.
                  x-kubernetes-preserve-unknown-fields: true
                maximum:
                  description: The most GPUs that all its work may hold, like 70 or 70%. With -1, the default, there is no cap.
                  x-kubernetes-preserve-unknown-fields: true
                models:
                  description: >-
                    A guarantee or a maximum for single models, like {H100: {guarantee: 2, maximum: 4}}. Such a
                    guarantee is a part of the pool's whole one, and serves no other model.
                  type: object
                  x-kubernetes-preserve-unknown-fields: true
                idle:
                  description: What becomes of preemptible pods that do not use their GPUs. The default is its parent's, or nothing.
                  type: object
                  x-kubernetes-preserve-unknown-fields: true
                  properties:
                    after: {description: 'How long a pod may be idle, like 30m.', x-kubernetes-preserve-unknown-fields: true}
                    action: {description: 'PreemptFirst, the default, or Evict.', x-kubernetes-preserve-unknown-fields: true}
                    warning: {description: The time from the warning to the eviction. The default is 10m., x-kubernetes-preserve-unknown-fields: true}
                parent:
                  description: The pool that it is part of.
                  type: string
                schedules:
                  description: Other figures for certain hours. The first schedule that holds applies.
                  type: array
                  items:
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                    properties:
                      days:
                        description: Like [Mon-Fri] or [Sat, Sun]. The default is every day.
                        type: array
                        items: {type: string}
                      hours:
                        description: Like 9-18, or 22:30-06:00, which ends on the next day. The default is all day.
                        type: string
                      timeZone:
                        description: An IANA name, like Europe/Berlin. Required.
                        type: string
                      guarantee: {x-kubernetes-preserve-unknown-fields: true}
                      weight: {x-kubernetes-preserve-unknown-fields: true}
                      maximum: {x-kubernetes-preserve-unknown-fields: true}
                      models: {x-kubernetes-preserve-unknown-fields: true}
            status:
              type: object
              properties:
                guarantee: {type: number, description: GPUs guaranteed at this moment.}
                maximum: {type: number, description: The most GPUs that it may hold at this moment. Absent if there is no cap.}
                inUse: {type: number, description: GPUs that its pods hold.}
                borrowed: {type: number, description: GPUs that it holds above its guarantee.}
                measured: {type: number, description: GPUs that its pods really keep busy.}
                waiting: {type: integer, description: Pods that wait to start.}
                models:
                  description: The same figures, for each model for which it has a guarantee or a maximum.
                  type: array
                  items:
                    type: object
                    properties:
                      model: {type: string}
                      guarantee: {type: number}
                      maximum: {type: number}
                      inUse: {type: number}
                acceptedSpec: {type: string, description: 'The last spec that had no mistake, as JSON. It holds while the spec has one.'}
                conditions:
                  type: array
                  x-kubernetes-list-type: map
                  x-kubernetes-list-map-keys: [type]
                  items:
                    type: object
                    required: [type, status]
                    properties:
                      type: {type: string}
                      status: {type: string, enum: ["True", "False", Unknown]}
                      reason: {type: string}
                      message: {type: string}
                      observedGeneration: {type: integer, format: int64}
                      lastTransitionTime: {type: string, format: date-time}
