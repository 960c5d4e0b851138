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
