# fairslice with the chart's default values, for use without Helm: see docs/how-to/install.md.
# Written by `python -m hack.generate.chart`.
apiVersion: v1
kind: Namespace
metadata:
  name: fairslice
  labels:
    # The agent's hostPID and hostPath volumes need this level.
    pod-security.kubernetes.io/enforce: privileged
---
# Source: fairslice/templates/priorities.yaml
apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
metadata:
  name: fairslice-high
  labels:
    app.kubernetes.io/name: fairslice
value: 125
# Pools decide who makes room, not the scheduler.
preemptionPolicy: Never
---
# Source: fairslice/templates/priorities.yaml
apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
metadata:
  name: fairslice-low
  labels:
    app.kubernetes.io/name: fairslice
value: 50
# Pools decide who makes room, not the scheduler.
preemptionPolicy: Never
---
# Source: fairslice/templates/priorities.yaml
apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
metadata:
  name: fairslice-normal
  labels:
    app.kubernetes.io/name: fairslice
value: 100
# Pools decide who makes room, not the scheduler.
preemptionPolicy: Never

---
# Source: fairslice/templates/network-policy.yaml
# The metrics name every tenant. `top`, `explain` and `doctor` read the API server, and need no rule.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  namespace: "fairslice"
  name: fairslice
  labels:
    app.kubernetes.io/name: fairslice
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: fairslice
  policyTypes: [Ingress]
  ingress:
    # No selector can name the API server, and the webhook tells nothing of other pods.
    - ports: [{port: 9443}]
    - ports: [{port: 9410}, {port: 9411}]
      from:
        - namespaceSelector:
            matchExpressions:
              - key: kubernetes.io/metadata.name
                operator: In
                values: ["fairslice","monitoring","prometheus","observability","kube-system","gmp-system","cattle-monitoring-system","openshift-monitoring","openshift-user-workload-monitoring"]

---
# Source: fairslice/templates/controller.yaml
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  namespace: "fairslice"
  name: fairslice-controller
  labels:
    app.kubernetes.io/name: fairslice
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/name: fairslice
      app.kubernetes.io/component: controller

---
# Source: fairslice/templates/agent-rights.yaml
apiVersion: v1
kind: ServiceAccount
metadata:
  namespace: "fairslice"
  name: fairslice-agent
  labels:
    app.kubernetes.io/name: fairslice
---
# Source: fairslice/templates/controller-rights.yaml
apiVersion: v1
kind: ServiceAccount
metadata:
  namespace: "fairslice"
  name: fairslice-controller
  labels:
    app.kubernetes.io/name: fairslice
---
# Source: fairslice/templates/webhooks.yaml
# The controller fills and renews this, and the webhooks' caBundle.
apiVersion: v1
kind: Secret
metadata:
  namespace: "fairslice"
  name: fairslice-webhook
  labels:
    app.kubernetes.io/name: fairslice
---
# Source: fairslice/templates/agent.yaml
apiVersion: v1
kind: ConfigMap
metadata:
  namespace: "fairslice"
  name: fairslice-agent
  labels:
    app.kubernetes.io/name: fairslice
data:
  config.yaml: |
    version: 1
    mode: controller
    hostRoot: /host
    injection: auto
---
# Source: fairslice/templates/controller.yaml
apiVersion: v1
kind: ConfigMap
metadata:
  namespace: "fairslice"
  name: fairslice-controller
  labels:
    app.kubernetes.io/name: fairslice
data:
  config.yaml: |
    version: 1
    mode: controller
  scheduler.yaml: |
    apiVersion: kubescheduler.config.k8s.io/v1
    kind: KubeSchedulerConfiguration
    # The only election: a controller leads while the scheduler beside it holds this Lease.
    leaderElection:
      leaderElect: true
      resourceName: fairslice
      resourceNamespace: "fairslice"
    # The best GPU may be on any node.
    percentageOfNodesToScore: 100
    podMaxBackoffSeconds: 2
    profiles:
      - schedulerName: fairslice
        plugins:
          # Stock preemption does not ask the extender, so it would evict pods to no purpose.
          postFilter:
            disabled: [{name: "*"}]
          # The scores that remain are preferences that a pod states. With none, the extender alone decides.
          score:
            disabled: [{name: NodeResourcesFit}, {name: NodeResourcesBalancedAllocation}, {name: ImageLocality}]
        pluginConfig:
          - name: NodeResourcesFit
            args: {ignoredResources: [fairslice.io/slices]}
          - name: PodTopologySpread
            args: {defaultingType: List}
    extenders:
      - urlPrefix: http://127.0.0.1:9412
        filterVerb: filter
        prioritizeVerb: prioritize
        bindVerb: bind
        weight: 1
        nodeCacheCapable: true
        # A gang's binds wait for each other.
        httpTimeout: 40s
---
# Source: fairslice/templates/controller.yaml
# The controller fills this. It outlives the release, and the next one adopts it.
apiVersion: v1
kind: ConfigMap
metadata:
  namespace: "fairslice"
  name: fairslice-profiles
  labels:
    app.kubernetes.io/name: fairslice
  annotations:
    helm.sh/resource-policy: keep
    argocd.argoproj.io/sync-options: Delete=false,Prune=false
    kustomize.toolkit.fluxcd.io/prune: disabled
---
# Source: fairslice/templates/crds.yaml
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
---
# Source: fairslice/templates/crds.yaml
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: gpupods.fairslice.io
spec:
  group: fairslice.io
  scope: Namespaced
  names: {kind: GPUPod, plural: gpupods, singular: gpupod, categories: [fairslice]}
  versions:
    - name: v1alpha1
      served: true
      storage: true
      additionalPrinterColumns:
        - {name: Node, type: string, jsonPath: .status.node}
        - {name: Quota, type: string, jsonPath: .status.summary.quota}
        - {name: Used, type: string, jsonPath: .status.summary.used}
        - {name: Refusals, type: string, jsonPath: .status.summary.refusals}
        - {name: Share, type: string, jsonPath: .status.summary.share}
        - {name: Busy, type: string, jsonPath: .status.summary.busy}
        - {name: Waiting, type: string, jsonPath: .status.summary.waiting}
        - {name: Profile, type: string, jsonPath: .status.summary.profile}
        - {name: Reported, type: date, jsonPath: .status.reportedAt}
      schema:
        openAPIV3Schema:
          description: >-
            What the pod of this name holds and uses of GPUs, as its node's fairslice agent reports it. It is
            written when something changes, and lasts as long as the pod.
          type: object
          required: [status]
          properties:
            status:
              type: object
              required: [node, podUid, reportedAt]
              properties:
                node: {type: string}
                podUid: {type: string}
                reportedAt: {type: string, format: date-time}
                mode: {type: string, description: The agent's.}
                pool: {type: string}
                summary:
                  description: Text for kubectl's columns. Programs should read `containers`.
                  type: object
                  additionalProperties: {type: string}
                containers:
                  type: array
                  items:
                    type: object
                    required: [name]
                    properties:
                      name: {type: string}
                      ended: {type: boolean, description: 'It holds nothing now, and these are its last figures.'}
                      enforcement: {type: string}
                      claim: {type: string, description: The ResourceClaim by which it asked for its GPUs.}
                      arbiterDown: {type: boolean, description: 'Its time is neither shared out nor measured.'}
                      timeShare: {type: number}
                      timeLimit: {type: number}
                      ceiling: {type: number, description: 'Its part of the multiprocessors, where a GPU is shared in space.'}
                      recent:
                        description: Parts of the last ten seconds.
                        type: object
                        properties:
                          busy: {type: number, description: GPU time charged to it.}
                          entitled: {type: number, description: 'What it was due, given who else had work.'}
                          waiting: {type: number, description: 'It had work and no turn, or lost part of a shared one.'}
                          throttled: {type: number, description: The part of that in which its own limit held it.}
                          sideBySide: {type: number, description: 'It ran beside others under the hybrid, and was charged a part.'}
                      idleSince: {type: string, format: date-time, description: Absent if it had work lately.}
                      meanBusy: {type: number, description: Its part of the GPU's time since it was admitted.}
                      highestDemand: {type: number, description: The highest part of ten seconds in which it had work.}
                      observedSeconds: {type: integer, description: The time over which that is known.}
                      profile:
                        description: The kind of work that it does, as if alone. A figure that is absent is unknown.
                        type: object
                        required: [category, demand]
                        properties:
                          category: {type: string, description: 'light, narrow, saturating, bursty or moderate.'}
                          demand: {type: number, description: The part of the time in which a kernel of it would run.}
                          width: {type: number, description: The part of the multiprocessors that its kernels fill.}
                          kernelSeconds: {type: number, description: The mean length of a kernel.}
                          burstSeconds: {type: number, description: The mean time between pauses of 10 ms or more.}
                          density: {type: number, description: The part of a burst in which a kernel runs.}
                          slowdown: {type: number, description: How many times as long its bursts take as with no neighbour.}
                          sideBySideSlowdown: {type: number, description: 'The same, had it never waited for a turn.'}
                      resizable: {type: boolean, description: Its node would let it grow into free memory.}
                      memory:
                        description: Its resizes and loans, if it has had any.
                        type: object
                        properties:
                          wantedBytes: {type: integer, format: int64, description: What its latest resize asks for.}
                          resize: {type: string, description: 'done, waiting or refused.'}
                          resizeNote: {type: string}
                          limitBytes: {type: integer, format: int64}
                          ceilingBytes: {type: integer, format: int64, description: The most that it may hold now.}
                          loanProblem: {type: string, description: Why it cannot borrow.}
                          state: {type: string, description: 'awake, suspending, suspended or waking.'}
                          borrowedBytes: {type: integer, format: int64}
                          suspendedBytes: {type: integer, format: int64, description: What it has on the host.}
                          lentBytes: {type: integer, format: int64, description: What borrowers still hold of its guarantee.}
                          suspensions: {type: integer, format: int64}
                          wakeSeconds: {type: number, description: For which its calls have waited.}
                          wokenBy: {type: string, description: The call that last woke it.}
                      gpus:
                        type: array
                        items:
                          type: object
                          required: [uuid, quotaBytes]
                          properties:
                            uuid: {type: string}
                            index: {type: integer}
                            model: {type: string}
                            cardBytes: {type: integer, format: int64}
                            sharing: {type: string, description: "How the card's tenants share it: turns, mps or hybrid."}
                            nvlinkGroup: {type: integer, description: The same for cards that NVLink joins.}
                            problem: {type: string, description: A fault of the card.}
                            slowdowns: {type: array, items: {type: string}, description: Why its clocks are held down.}
                            busyNeighbours: {type: integer, description: Other containers that have work for the card.}
                            quotaBytes: {type: integer, format: int64}
                            usedBytes: {type: integer, format: int64}
                            peakBytes: {type: integer, format: int64}
                            contextBytes: {type: integer, format: int64, description: The most that CUDA contexts took.}
                            unenforcedBytes: {type: integer, format: int64, description: Held by processes that no limit binds.}
                            refusal:
                              description: The latest allocation that did not fit the quota.
                              type: object
                              required: [count, sizeBytes, usedBytes]
                              properties:
                                count: {type: integer, format: int64, description: Of all refusals.}
                                sizeBytes: {type: integer, format: int64}
                                usedBytes: {type: integer, format: int64, description: What it held then.}
                                at: {type: string, format: date-time}
---
# Source: fairslice/templates/crds.yaml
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
---
# Source: fairslice/templates/crds.yaml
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


---
# Source: fairslice/templates/agent-rights.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: fairslice-agent
  labels:
    app.kubernetes.io/name: fairslice
rules:
  - {apiGroups: [""], resources: [pods], verbs: [list, watch]}
  - {apiGroups: [""], resources: [events], verbs: [create]}
  # The admission policy of the same name keeps these writes to the agent's own node.
  - {apiGroups: [""], resources: [nodes], verbs: [get, list, watch, patch]}
  - {apiGroups: [fairslice.io], resources: [gpunodes], verbs: [get, create, patch, update]}
  - {apiGroups: [fairslice.io], resources: [gpupods], verbs: [create, patch]}
  # Under either API: it looks for other drivers, and serves the claims that remain after a change.
  - {apiGroups: [resource.k8s.io], resources: [resourceslices], verbs: [list, watch, create, update, delete]}
  - {apiGroups: [resource.k8s.io], resources: [resourceclaims], verbs: [get]}
  # Nothing can narrow this to one node: an Eviction does not name it. Disruption budgets still hold.
  - {apiGroups: [""], resources: [pods/eviction], verbs: [create]}
---
# Source: fairslice/templates/controller-rights.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: fairslice-controller
  labels:
    app.kubernetes.io/name: fairslice
rules:
  - apiGroups: [admissionregistration.k8s.io]
    resources: [mutatingwebhookconfigurations, validatingwebhookconfigurations]
    resourceNames: [fairslice]
    verbs: [get, patch]
  - {apiGroups: [fairslice.io], resources: [gpunodes, pools], verbs: [list, watch]}
  - {apiGroups: [""], resources: [nodes], verbs: [list, watch]}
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
---
# Source: fairslice/templates/tenant-rights.yaml
# Whoever has the role view, edit or admin in a namespace can run `fairslice top`, `queue` and `explain` there.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: fairslice-view
  labels:
    app.kubernetes.io/name: fairslice
    rbac.authorization.k8s.io/aggregate-to-view: "true"
rules:
  # The last two belong to no namespace, so only a ClusterRoleBinding grants them.
  - {apiGroups: [fairslice.io], resources: [gpupods, poolviews, gpunodes, pools], verbs: [get, list, watch]}

---
# Source: fairslice/templates/agent-rights.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: fairslice-agent
  labels:
    app.kubernetes.io/name: fairslice
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: "fairslice-agent"}
subjects:
  - {kind: ServiceAccount, name: fairslice-agent, namespace: "fairslice"}
---
# Source: fairslice/templates/controller-rights.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: fairslice-controller
  labels:
    app.kubernetes.io/name: fairslice
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: "fairslice-controller"}
subjects:
  - {kind: ServiceAccount, name: fairslice-controller, namespace: "fairslice"}
---
# Source: fairslice/templates/controller-rights.yaml
# The cluster's own role, which follows what its version of the scheduler needs.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: fairslice-kube-scheduler
  labels:
    app.kubernetes.io/name: fairslice
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: "system:kube-scheduler"}
subjects:
  - {kind: ServiceAccount, name: fairslice-controller, namespace: "fairslice"}
---
# Source: fairslice/templates/controller-rights.yaml
# The cluster's own role, which follows what its version of the scheduler needs.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: fairslice-volume-scheduler
  labels:
    app.kubernetes.io/name: fairslice
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: "system:volume-scheduler"}
subjects:
  - {kind: ServiceAccount, name: fairslice-controller, namespace: "fairslice"}
---
# Source: fairslice/templates/controller-rights.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  namespace: "fairslice"
  name: fairslice-controller
  labels:
    app.kubernetes.io/name: fairslice
rules:
  - {apiGroups: [""], resources: [secrets], resourceNames: [fairslice-webhook], verbs: [get, update]}
  - {apiGroups: [""], resources: [pods], verbs: [create]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [list, watch]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [fairslice], verbs: [get, update]}
  - {apiGroups: [""], resources: [configmaps], resourceNames: [fairslice-profiles], verbs: [list, watch, patch]}
---
# Source: fairslice/templates/controller-rights.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  namespace: "fairslice"
  name: fairslice-controller
  labels:
    app.kubernetes.io/name: fairslice
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: "fairslice-controller"}
subjects:
  - {kind: ServiceAccount, name: fairslice-controller, namespace: "fairslice"}
---
# Source: fairslice/templates/webhooks.yaml
apiVersion: v1
kind: Service
metadata:
  namespace: "fairslice"
  name: fairslice-webhook
  labels:
    app.kubernetes.io/name: fairslice
spec:
  selector:
    app.kubernetes.io/name: fairslice
    app.kubernetes.io/component: controller
  ports:
    - {name: webhook, port: 443, targetPort: webhook}
---
# Source: fairslice/templates/agent.yaml
apiVersion: apps/v1
kind: DaemonSet
metadata:
  namespace: "fairslice"
  name: fairslice-agent
  labels:
    app.kubernetes.io/name: fairslice
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: fairslice
      app.kubernetes.io/component: agent
  updateStrategy:
    type: RollingUpdate
    # Two agents on one node would fight over its sockets. Tenants run on while there is none.
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  template:
    metadata:
      labels:
        app.kubernetes.io/name: fairslice
        app.kubernetes.io/component: agent
        sidecar.istio.io/inject: "false"
        admission.datadoghq.com/enabled: "false"
      annotations:
        checksum/config: "5cd9685c3bdf8a311c079475a77406b12cf89a5217534d37a1006c385c6cb09d"
        linkerd.io/inject: disabled
    spec:
      serviceAccountName: fairslice-agent
      # NVML names processes by their PIDs on the host.
      hostPID: true
      nodeSelector:
        kubernetes.io/os: linux
      priorityClassName: system-node-critical
      tolerations:
      - effect: NoSchedule
        key: nvidia.com/gpu
        operator: Exists
      containers:
        - name: agent
          image: "fairslice:0.1.0"
          imagePullPolicy: IfNotPresent
          args:
            - agent
            - --config=/etc/fairslice/config.yaml
            - "--state-dir=/var/lib/fairslice"
            - --metrics-address=0.0.0.0:9410
          env:
            - name: NODE_NAME
              valueFrom:
                fieldRef: {fieldPath: spec.nodeName}
            - name: POD_UID
              valueFrom:
                fieldRef: {fieldPath: metadata.uid}
            # NVIDIA's runtime then shows the agent every GPU, through NVML only. The self-test of loans needs CUDA too.
            - {name: NVIDIA_VISIBLE_DEVICES, value: all}
            - {name: NVIDIA_DRIVER_CAPABILITIES, value: utility}
          # So that its last words are in the pod's status, where `fairslice doctor` finds them.
          terminationMessagePolicy: FallbackToLogsOnError
          ports:
            - {name: metrics, containerPort: 9410}
          startupProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 1
            timeoutSeconds: 5
            failureThreshold: 120
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 10
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 2
            timeoutSeconds: 5
          resources:
            limits:
              memory: 1Gi
            requests:
              cpu: 100m
              memory: 256Mi
          securityContext:
            # The kubelet's sockets belong to root. Owning them takes no capability.
            runAsUser: 0
            privileged: true
            readOnlyRootFilesystem: true
          volumeMounts:
            - {name: config, mountPath: /etc/fairslice, readOnly: true}
            - {name: device-plugins, mountPath: /var/lib/kubelet/device-plugins}
            - {name: pod-resources, mountPath: /var/lib/kubelet/pod-resources, readOnly: true}
            # For DRA. After a change of `api`, the agent still serves the claims that run.
            - {name: plugins-registry, mountPath: /var/lib/kubelet/plugins_registry}
            # The agent hands these paths to the kubelet, so they are the same inside as on the node.
            - {name: state, mountPath: "/var/lib/fairslice"}
            # A driver container may mount its files later.
            - {name: host, mountPath: /host, readOnly: true, mountPropagation: HostToContainer}
            - {name: cdi, mountPath: /host/run/cdi}
      volumes:
        - name: config
          configMap: {name: fairslice-agent}
        # The kubelet keeps this one here, whatever its --root-dir.
        - name: device-plugins
          hostPath: {path: /var/lib/kubelet/device-plugins, type: Directory}
        - name: pod-resources
          hostPath: {path: "/var/lib/kubelet/pod-resources", type: Directory}
        - name: plugins-registry
          hostPath: {path: "/var/lib/kubelet/plugins_registry", type: DirectoryOrCreate}
        - name: state
          hostPath: {path: "/var/lib/fairslice", type: DirectoryOrCreate}
        - name: host
          hostPath: {path: /, type: Directory}
        - name: cdi
          hostPath: {path: /run/cdi, type: DirectoryOrCreate}

---
# Source: fairslice/templates/controller.yaml
apiVersion: apps/v1
kind: Deployment
metadata:
  namespace: "fairslice"
  name: fairslice-controller
  labels:
    app.kubernetes.io/name: fairslice
spec:
  replicas: 2
  selector:
    matchLabels:
      app.kubernetes.io/name: fairslice
      app.kubernetes.io/component: controller
  strategy:
    type: RollingUpdate
    # No GPU pod can be created while no replica answers the webhook.
    rollingUpdate: {maxSurge: 100%, maxUnavailable: 0}
  template:
    metadata:
      labels:
        app.kubernetes.io/name: fairslice
        app.kubernetes.io/component: controller
        sidecar.istio.io/inject: "false"
        admission.datadoghq.com/enabled: "false"
      annotations:
        linkerd.io/inject: disabled
        checksum/config: "6ea5212a38af9702a097d6fd6879d3de12e60d30fff049a66d82a142efec9a14"
        kubectl.kubernetes.io/default-container: controller
    spec:
      serviceAccountName: fairslice-controller
      priorityClassName: system-cluster-critical
      affinity:
        podAntiAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 100
              podAffinityTerm:
                topologyKey: kubernetes.io/hostname
                labelSelector:
                  matchLabels:
                    app.kubernetes.io/name: fairslice
                    app.kubernetes.io/component: controller
      containers:
        - name: controller
          image: "fairslice:0.1.0"
          imagePullPolicy: IfNotPresent
          args:
            - controller
            - --config=/etc/fairslice/config.yaml
            - --metrics-address=0.0.0.0:9411
            - --webhook-address=0.0.0.0:9443
            - --extender-address=127.0.0.1:9412
          env:
            - name: POD_NAMESPACE
              valueFrom:
                fieldRef: {fieldPath: metadata.namespace}
          ports:
            - {name: metrics, containerPort: 9411}
            - {name: webhook, containerPort: 9443}
          startupProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 1
            timeoutSeconds: 5
            failureThreshold: 120
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 10
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 2
            timeoutSeconds: 5
          lifecycle:
            # It goes on answering until the API server has learnt that it is leaving.
            preStop:
              sleep: {seconds: 3}
          resources:
            limits:
              memory: 2Gi
            requests:
              cpu: 100m
              memory: 256Mi
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            readOnlyRootFilesystem: true
            seccompProfile: {type: RuntimeDefault}
            runAsNonRoot: true
            runAsUser: 65532
          volumeMounts:
            - {name: config, mountPath: /etc/fairslice, readOnly: true}
            - {name: tmp, mountPath: /tmp}
        - name: scheduler
          image: "registry.k8s.io/kube-scheduler:v1.34.3"
          command: [kube-scheduler, --config=/etc/fairslice/scheduler.yaml, --secure-port=0]
          # The controller's health, on purpose: this container holds the Lease for both, and a pod whose
          # controller is dead must give it up.
          startupProbe:
            httpGet: {path: /healthz, port: 9411}
            periodSeconds: 1
            timeoutSeconds: 5
            failureThreshold: 120
          livenessProbe:
            httpGet: {path: /healthz, port: 9411}
            periodSeconds: 10
            timeoutSeconds: 5
          resources:
            limits:
              memory: 2Gi
            requests:
              cpu: 100m
              memory: 128Mi
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            readOnlyRootFilesystem: true
            seccompProfile: {type: RuntimeDefault}
            runAsNonRoot: true
            runAsUser: 65532
          volumeMounts:
            - {name: config, mountPath: /etc/fairslice, readOnly: true}
      volumes:
        - name: config
          configMap: {name: fairslice-controller}
        - name: tmp
          emptyDir: {medium: Memory, sizeLimit: 16Mi}
---
# Source: fairslice/templates/webhooks.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata:
  name: fairslice
  labels:
    app.kubernetes.io/name: fairslice
webhooks:
  - name: pods.fairslice.io
    admissionReviewVersions: [v1]
    clientConfig:
      service: {namespace: "fairslice", name: fairslice-webhook, path: /pods}
    sideEffects: None
    rules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [CREATE]}
    failurePolicy: Fail
    reinvocationPolicy: IfNeeded
    matchConditions:
      # An outage therefore blocks no other pod, and not the controller's own.
      - name: asks-for-a-gpu
        expression: >-
          (object.spec.?containers.orValue([]) + object.spec.?initContainers.orValue([])).exists(container,
            [container.?resources.?limits, container.?resources.?requests].exists(amounts,
              amounts.orValue({}).exists(key,
                key.startsWith('fairslice.io/'))))
          || object.metadata.?labels.orValue({}).exists(key,
            key.startsWith('fairslice.io/'))
          || object.metadata.?annotations.orValue({}).exists(key,
            key.startsWith('fairslice.io/'))
      # Its stand-ins never run.
      - name: not-by-the-controller
        expression: request.userInfo.username != 'system:serviceaccount:fairslice:fairslice-controller'
  - name: pod-updates.fairslice.io
    admissionReviewVersions: [v1]
    clientConfig:
      service: {namespace: "fairslice", name: fairslice-webhook, path: /pod-updates}
    sideEffects: None
    rules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods, pods/ephemeralcontainers], operations: [UPDATE]}
    # An outage must not keep anybody from changing a running pod.
    failurePolicy: Ignore
    timeoutSeconds: 5
    matchConditions:
      # An outage therefore blocks no other pod, and not the controller's own.
      - name: asks-for-a-gpu
        expression: >-
          (object.spec.?containers.orValue([]) + object.spec.?initContainers.orValue([])).exists(container,
            [container.?resources.?limits, container.?resources.?requests].exists(amounts,
              amounts.orValue({}).exists(key,
                key.startsWith('fairslice.io/'))))
          || object.metadata.?labels.orValue({}).exists(key,
            key.startsWith('fairslice.io/'))
          || object.metadata.?annotations.orValue({}).exists(key,
            key.startsWith('fairslice.io/'))
      # Its stand-ins never run.
      - name: not-by-the-controller
        expression: request.userInfo.username != 'system:serviceaccount:fairslice:fairslice-controller'
      - name: changes-the-request
        expression: object.spec != oldObject.spec || object.metadata.?annotations != oldObject.metadata.?annotations
---
# Source: fairslice/templates/webhooks.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingWebhookConfiguration
metadata:
  name: fairslice
  labels:
    app.kubernetes.io/name: fairslice
webhooks:
  - name: final-pods.fairslice.io
    admissionReviewVersions: [v1]
    clientConfig:
      service: {namespace: "fairslice", name: fairslice-webhook, path: /final-pods}
    sideEffects: None
    rules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [CREATE]}
    failurePolicy: Fail
    matchConditions:
      # An outage therefore blocks no other pod, and not the controller's own.
      - name: asks-for-a-gpu
        expression: >-
          (object.spec.?containers.orValue([]) + object.spec.?initContainers.orValue([])).exists(container,
            [container.?resources.?limits, container.?resources.?requests].exists(amounts,
              amounts.orValue({}).exists(key,
                key.startsWith('fairslice.io/'))))
          || object.metadata.?labels.orValue({}).exists(key,
            key.startsWith('fairslice.io/'))
          || object.metadata.?annotations.orValue({}).exists(key,
            key.startsWith('fairslice.io/'))
      # Its stand-ins never run.
      - name: not-by-the-controller
        expression: request.userInfo.username != 'system:serviceaccount:fairslice:fairslice-controller'
  - name: pools.fairslice.io
    admissionReviewVersions: [v1]
    clientConfig:
      service: {namespace: "fairslice", name: fairslice-webhook, path: /pools}
    sideEffects: None
    rules:
      - {apiGroups: [fairslice.io], apiVersions: ["*"], resources: [pools], operations: [CREATE, UPDATE]}
    failurePolicy: Fail

---
# Source: fairslice/templates/controller.yaml
# The scheduler would make this itself, but nobody would then delete it.
apiVersion: coordination.k8s.io/v1
kind: Lease
metadata:
  namespace: "fairslice"
  name: fairslice
  labels:
    app.kubernetes.io/name: fairslice
---
# Source: fairslice/templates/agent-rights.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: fairslice-agent
  labels:
    app.kubernetes.io/name: fairslice
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], resources: [nodes, nodes/status], operations: [UPDATE]}
      - {apiGroups: [resource.k8s.io], apiVersions: ["*"], resources: [resourceslices], operations: [CREATE, UPDATE, DELETE]}
      - {apiGroups: [fairslice.io], apiVersions: ["*"], resources: [gpunodes, gpupods], operations: [CREATE, UPDATE]}
  matchConditions:
    - name: by-an-agent
      expression: request.userInfo.username == 'system:serviceaccount:fairslice:fairslice-agent'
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
          && [variables.new, variables.old].all(side, side.?annotations.orValue({}).all(key,
            key.startsWith('fairslice.io/') || key == 'fairslice.io/api'
            || key in ['cluster-autoscaler.kubernetes.io/scale-down-disabled', 'karpenter.sh/do-not-disrupt']
            || variables.new.?annotations[?key] == variables.old.?annotations[?key]))
          && [variables.new, variables.old].all(side, side.?labels.orValue({}).all(key,
            key.startsWith('nvidia.com/gpu.') || key == 'fairslice.io/api'
            || variables.new.?labels[?key] == variables.old.?labels[?key])))
      message: >-
        on its Node, a fairslice agent may change only the labels nvidia.com/gpu.* and fairslice.io/api and the
        annotations fairslice.io/*, and keep autoscalers from it
      reason: Forbidden
---
# Source: fairslice/templates/controller-rights.yaml
# Agents obey a pod's plan. Unlike the webhook, this guard holds while the controller is down.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: fairslice-plan
  labels:
    app.kubernetes.io/name: fairslice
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
      expression: request.userInfo.username != 'system:serviceaccount:fairslice:fairslice-controller'
  variables:
    - name: new
      expression: object.metadata.?annotations.orValue({})
    - name: old
      expression: "oldObject == null ? {} : oldObject.metadata.?annotations.orValue({})"
  validations:
    - expression: variables.new[?'fairslice.io/plan'] == variables.old[?'fairslice.io/plan']
      message: only fairslice's controller may write the annotation fairslice.io/plan; leave it out, or as it is
      reason: Forbidden
    - expression: variables.new[?'fairslice.io/promise'] == variables.old[?'fairslice.io/promise']
      message: only fairslice's controller may write the annotation fairslice.io/promise; leave it out, or as it is
      reason: Forbidden
    - expression: variables.new[?'fairslice.io/granted'] == variables.old[?'fairslice.io/granted']
      message: only fairslice's controller may write the annotation fairslice.io/granted; leave it out, or as it is
      reason: Forbidden
    # The webhook writes this one, and the pools count by it.
    - expression: oldObject == null || variables.new[?'fairslice.io/claims'] == variables.old[?'fairslice.io/claims']
      message: the annotation fairslice.io/claims cannot be changed
      reason: Forbidden
---
# Source: fairslice/templates/agent-rights.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: fairslice-agent
  labels:
    app.kubernetes.io/name: fairslice
spec: {policyName: fairslice-agent, validationActions: [Deny]}

---
# Source: fairslice/templates/controller-rights.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: fairslice-plan
  labels:
    app.kubernetes.io/name: fairslice
spec: {policyName: fairslice-plan, validationActions: [Deny]}
