# GKE Standard. Give each GPU node pool the label below, which turns GKE's own device plugin off. Install the
# driver with Google's nvidia-driver-installer DaemonSet (gpu-driver-version=disabled).
#
# For autoscaling the node pools need nothing more. GKE cannot be told the slices of an empty one, so the
# controller asks it for a whole GPU there.
agent:
  # Container-Optimized OS mounts /var noexec.
  stateDir: /home/kubernetes/bin/fairslice
  nodeSelector:
    gke-no-default-nvidia-gpu-device-plugin: "true"
controller:
  config:
    emptyGroupSelector:
      gke-no-default-nvidia-gpu-device-plugin: "true"
criticalPodQuota: true
