# A decode loop beside a steady trainer.
version: 1
seconds: 5
tenants:
  - {name: decoder, timeShare: 0.7, kernelUs: 35, bursts: {workMs: 5, pauseMs: 2}}
  - {name: trainer, timeShare: 0.3}
