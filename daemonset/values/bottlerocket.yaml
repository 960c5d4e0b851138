# Bottlerocket's NVIDIA variants, whose runtime ignores NVIDIA_VISIBLE_DEVICES in unprivileged containers.
# Give the nodes the label below, and these settings; the first stops the built-in device plugin:
#
#   [settings.kubelet-device-plugins.nvidia]
#   enabled = false
#   device-list-strategy = "volume-mounts"
#
# For autoscaling, see eks.yaml.
agent:
  config:
    injection: volume-mounts
  # SELinux keeps other containers from the kubelet's sockets.
  privileged: true
  nodeSelector:
    nvidia.com/gpu.present: "true"
