# Has NVIDIA's runtime give the GPUs, for images that rely on its forward compatibility libraries. The agent
# is then not privileged. Each node needs NVIDIA's container toolkit, and the cluster a RuntimeClass nvidia.
# Label the GPU nodes yourself. In mode node, pods must name the runtime class too.
#
# To grow a group of nodes from zero, its autoscaler's template must have fairslice.io/slices.
agent:
  config:
    injection: envvar
  runtimeClassName: nvidia
  nodeSelector:
    nvidia.com/gpu.present: "true"
controller:
  config:
    runtimeClassName: nvidia
