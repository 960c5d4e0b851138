apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: poolviews.fairslice.io
spec:
  group: fairslice.io
  scope: Namespaced
  names: {kind: PoolView, listKind: PoolViewList, plural: poolviews, singular: poolview, categories: [fairslice]}
  versions:
    - name: v1alpha1
      served: true
      storage: true
      additionalPrinterColumns:
        - {name: Guarantee, type: number, jsonPath: .status.guarantee}
        - {name: Maximum, type: number, jsonPath: .status.maximum}
        - {name: In use, type: number, jsonPath: .status.inUse}
        - {name: Borrowed, type: number, jsonPath: .status.borrowed}
        - {name: Waiting, type: integer, jsonPath: .status.waiting}
      schema:
        openAPIV3Schema:
          description: The figures of a pool that this namespace may use. The controller writes it.
          type: object
          properties:
            status:
              type: object
              properties:
                guarantee: {type: number, description: GPUs guaranteed at this moment.}
                maximum: {type: number, description: The most GPUs that it may hold at this moment. Absent if there is no cap.}
                inUse: {type: number, description: 'GPUs that its pods hold, in all its namespaces.'}
                borrowed: {type: number, description: GPUs that it holds above its guarantee.}
                waiting: {type: integer, description: Pods that wait to start.}
                models:
                  description: The same figures, for each model for which it has a guarantee or a maximum.
                  type: array
                  items:
                    type: object
                    required: [model]
                    properties:
                      model: {type: string}
                      guarantee: {type: number}
                      maximum: {type: number}
                      inUse: {type: number}
                canStart:
                  description: For each model, what would start now with no eviction.
                  type: array
                  items:
                    type: object
                    required: [model]
                    properties:
                      model: {type: string}
                      preemptible:
                        type: object
                        properties:
                          memoryBytes: {type: integer, format: int64, description: The largest request on one GPU.}
                          wholeGpus: {type: integer, description: 'Empty GPUs, on any number of nodes.'}
                      nonPreemptible:
                        type: object
                        properties:
                          memoryBytes: {type: integer, format: int64}
                          wholeGpus: {type: integer}
