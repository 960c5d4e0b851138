# EKS with the AL2023 NVIDIA image. Give the node group the label below, and keep eksctl from adding NVIDIA's
# device plugin (--install-nvidia-plugin=false).
#
# To grow from zero, an autoscaler must be told a node's slices: four for each GiB of its GPUs, less a few.
# - Cluster Autoscaler: tag the group k8s.io/cluster-autoscaler/node-template/resources/fairslice.io/slices.
#   Label its nodes k8s.amazonaws.com/accelerator too, so that it waits for a new node's agent.
# - Karpenter: put fairslice.io/slices in the capacity of a NodeOverlay.
agent:
  nodeSelector:
    nvidia.com/gpu.present: "true"
