# k3s, with NVIDIA's driver on each GPU node. Label those nodes yourself.
#
# To grow a group of nodes from zero, its autoscaler's template must have fairslice.io/slices.
agent:
  # Change this if k3s runs with --kubelet-arg=root-dir=FOLDER. k0s has /var/lib/k0s/kubelet.
  kubeletRoot: /var/lib/kubelet
  nodeSelector:
    nvidia.com/gpu.present: "true"
controller:
  config:
    runtimeClassName: nvidia # which k3s provides; it is needed only on a node whose injection is envvar
