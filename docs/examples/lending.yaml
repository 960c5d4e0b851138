version: 1
elastic:
  gpus: all
  # The simulated GPU uses no real memory, so pretend that this machine has room for the copies.
  hostMemory: 256Gi
