# Two tenants whose streams overlap, each alone on a GPU.
version: 1
seconds: 3
tenants:
  - {name: eight, timeShare: 0.5, streams: 8, width: 0.1, kernelUs: 500, bursts: {workMs: 4, pauseMs: 5}}
  - {name: thirty-two, timeShare: 0.5, gpus: [1], streams: 32, width: 0.03, bursts: {workMs: 32, pauseMs: 10}}
