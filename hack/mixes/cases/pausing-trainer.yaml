# A trainer that waits briefly for each batch, beside kernels or graphs of 50 ms.
version: 1
seconds: 8
tenants:
  - {name: trainer, timeShare: 0.8, bursts: {workMs: 30, pauseMs: 2}}
  - {name: long-kernels, timeShare: 0.2, kernelUs: 50000}
