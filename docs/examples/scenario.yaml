version: 1
seconds: 10
tenants:
  - name: batch
    timeShare: 0.1
    kernelUs: 20000
  - name: eager
    timeShare: 0.2
    kernelUs: 100
    gapUs: 250
  - name: trainer
    timeShare: 0.4
    depth: 20
    active: [[0, 3], [6, 10]]
  - name: server
    timeShare: 0.3
    latencySensitive: true
    requests: {workMs: 5, perSecond: 20}
