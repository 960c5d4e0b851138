apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: gpunodes.fairslice.io
spec:
  group: fairslice.io
  scope: Cluster
  names: {kind: GPUNode, plural: gpunodes, singular: gpunode, categories: [fairslice]}
  versions:
    - name: v1alpha1
      served: true
      storage: true
      additionalPrinterColumns:
        - {name: Model, type: string, jsonPath: .status.summary.models}
        - {name: Healthy, type: string, jsonPath: .status.summary.healthy}
        - {name: Reserved, type: string, jsonPath: .status.summary.reservedMemory}
        - {name: Used, type: string, jsonPath: .status.summary.usedMemory}
        - {name: Largest-Free, type: string, jsonPath: .status.summary.largestFree}
        - {name: Time-Reserved, type: string, jsonPath: .status.summary.reservedTime}
        - {name: Busy, type: string, jsonPath: .status.summary.busy}
        - {name: Waiting, type: string, jsonPath: .status.summary.waiting}
        - {name: Reported, type: date, jsonPath: .status.reportedAt}
        - {name: Flavor, type: string, jsonPath: .status.machine.flavor, priority: 1}
        - {name: Zone, type: string, jsonPath: .status.machine.zone, priority: 1}
        - {name: Host, type: string, jsonPath: .status.machine.host, priority: 1}
      schema:
        openAPIV3Schema:
          description: The GPUs of the node of this name, as its fairslice agent reports them.
          type: object
          properties:
            status:
              type: object
              required: [reportedAt]
              properties:
                reportedAt: {type: string, format: date-time}
                driverVersion: {type: string}
                driverProblem: {type: string, description: 'Why NVML does not start, or empty.'}
                resizes: {type: boolean, description: Its agent lets running containers grow.}
                api: {type: string, description: 'How the node offers its GPUs: device-plugin or dra.'}
                injection: {type: string, description: The way in which GPUs reach containers on this node.}
                injectionNote: {type: string, description: "Why that is not the agent's own CDI file, or empty."}
                skipped:
                  description: GPUs that are not used, such as those with MIG on while the agent's `mig` is off.
                  type: array
                  items:
                    type: object
                    required: [index, reason]
                    properties:
                      index: {type: integer}
                      reason: {type: string}
                machine:
                  description: What OpenStack says of the node. The controller writes it.
                  type: object
                  properties:
                    instance: {type: string, description: Its ID in Nova.}
                    ironicNode: {type: string}
                    flavor: {type: string, description: "Without Nova, Ironic's resource class."}
                    zone: {type: string}
                    host: {type: string, description: The same for nodes on one physical machine.}
                    promisedGpus: {type: integer}
                    missingGpus: {type: integer, description: Those of them that NVML does not show.}
                summary:
                  description: Text for kubectl's columns. Programs should read `gpus`.
                  type: object
                  additionalProperties: {type: string}
                gpus:
                  type: array
                  maxItems: 64
                  items:
                    type: object
                    required: [uuid, model, slices]
                    properties:
                      uuid: {type: string}
                      index: {type: integer}
                      model: {type: string}
                      part: {type: number, description: "Its part of a whole GPU: 1, or less for a MIG instance."}
                      sharing: {type: string, description: "How its tenants share it: turns, mps or hybrid."}
                      links:
                        description: How it is joined to the others. A group goes by the index of its first GPU.
                        type: object
                        properties:
                          nvlinkGroup: {type: integer, minimum: 0, description: NVLink joins each GPU of the group to each other.}
                          pcieGroup: {type: integer, minimum: 0, description: They reach each other through PCIe switches alone.}
                          numaNode: {type: integer, minimum: 0}
                          nvlinkDomain: {type: string, description: 'NVLink joins the GPUs that have the same one, across nodes.'}
                      healthy: {type: boolean, description: Whether it takes new pods.}
                      outage: {type: string, description: 'Why it does not: hardware, cordon, rival, driver, injection, disk or api.'}
                      problem: {type: string, description: The same in words.}
                      slowdowns: {type: array, items: {type: string}, description: Why its clocks are held down.}
                      slices: {type: integer, minimum: 0, maximum: 65536, description: Its size in slices of 256 MiB.}
                      withheldSlices: {type: integer, minimum: 0, description: Free slices whose memory is in use.}
                      reservedSlices: {type: integer}
                      reservedTime: {type: number, description: The sum of its tenants' time shares.}
                      usedBytes: {type: integer, format: int64}
                      busy: {type: number, description: The part of the last ten seconds in which a kernel ran.}
                      waiting: {type: number, description: The mean number of tenants that waited for a turn.}
                      tenants:
                        type: array
                        items:
                          type: object
                          required: [slices, timeShare]
                          properties:
                            podUid: {type: string}
                            container: {type: string}
                            slices: {type: integer, minimum: 0, maximum: 65536}
                            timeShare: {type: number, minimum: 0, maximum: 1}
                            busy: {type: number, description: The part of the GPU's time charged to it.}
                            idleSeconds: {type: integer, minimum: 0, description: For how long it has had no work. 0 if that cannot be told.}
                            profile:
                              description: What placement needs of the profile in its GPUPod.
                              type: object
                              required: [category, demand]
                              properties:
                                category: {type: string, maxLength: 32}
                                demand: {type: number, minimum: 0, maximum: 1}
                                width: {type: number, minimum: 0, maximum: 1}
