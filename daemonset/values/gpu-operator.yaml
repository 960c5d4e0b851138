# NVIDIA's GPU Operator. Install it with devicePlugin.enabled=false. The defaults work too: this only keeps
# the agent off the nodes that have no GPU.
#
# For autoscaling, see the file of your cloud.
agent:
  nodeSelector:
    nvidia.com/gpu.present: "true"
