# An eager program whose neighbour sleeps.
version: 1
seconds: 3
tenants:
  - {name: eager, timeShare: 0.5, kernelUs: 50, gapUs: 250}
  - {name: sleeper, timeShare: 0.5, requests: {workMs: 1, perSecond: 0.01}}
