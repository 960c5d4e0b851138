# A job that must wait for long kernels on one of its GPUs, and a bystander on the other.
version: 1
seconds: 6
tenants:
  - {name: job, timeShare: 0.5, gpus: [0, 1]}
  - {name: long-kernels, timeShare: 0.5, kernelUs: 50000}
  - {name: bystander, timeShare: 0.5, gpus: [1]}
