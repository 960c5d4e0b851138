# controller: fairslice places pods on GPUs, and runs pools.
# node:       the agent alone. Right for one GPU a node, or one size of request.
# kai:        KAI Scheduler places pods; fairslice enforces and measures.
mode: controller

image:
  repository: fairslice
  tag: "" # the chart's appVersion
  pullPolicy: IfNotPresent
  pullSecrets: [] # names of Secrets

agent:
  # Simulated GPUs for each node, such as 2x16Gi, in place of a driver.
  simulate: ""
  # The agent's configuration file: see docs/reference/configuration.md. The chart adds what a key needs:
  # the right to evict for evictAfter, the mounts for driverRoot and cgroupRoot, privilege for mig,
  # and a DaemonSet of daemons for mps and hybrid.
  config:
    # It must match the node's container runtime: the wrong one leaves containers with no GPU.
    injection: envvar
  # On the node, and not mounted noexec. Running pods refer to it, so drain the nodes before a change.
  stateDir: /var/lib/fairslice
  # The kubelet's --root-dir.
  kubeletRoot: /var/lib/kubelet
  # Needed where NVIDIA's runtime is not the default.
  runtimeClassName: ""
  # Needed where no runtime hands the agent the GPUs' device files, where NVIDIA's runtime ignores
  # NVIDIA_VISIBLE_DEVICES in unprivileged containers, and under SELinux.
  privileged: false
  # Set this unless every node has GPUs, as in {nvidia.com/gpu.present: "true"}. An agent with no driver
  # waits for one and is never ready, so `helm --wait` times out and upgrades stall.
  nodeSelector: {}
  affinity: {}
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
  priorityClassName: system-node-critical
  # Nodes that are upgraded at once: a number, or a percentage.
  maxUnavailable: 1
  # A CPU limit is refused: a throttled arbiter would leave the GPU idle between turns.
  resources:
    requests: {cpu: 100m, memory: 256Mi}
    limits: {memory: 1Gi}

controller:
  # The controller's configuration file: see docs/reference/configuration.md.
  config: {}
  # With config.openstack: the Secret that holds clouds.yaml. See docs/how-to/connect-openstack.md.
  openstackSecret: fairslice-openstack
  replicas: 2
  nodeSelector: {}
  tolerations: []
  priorityClassName: system-cluster-critical
  resources:
    requests: {cpu: 100m, memory: 256Mi}
    limits: {memory: 2Gi}

# The stock kube-scheduler, which runs in the controller's pod.
scheduler:
  image:
    repository: registry.k8s.io/kube-scheduler
    tag: "" # the cluster's version; set it when rendering with no cluster to ask
  resources:
    requests: {cpu: 100m, memory: 128Mi}
    limits: {memory: 2Gi}

# For the Prometheus Operator.
monitoring:
  podMonitor: false
  rules: false
  dashboard: false # a ConfigMap for Grafana's sidecar
  labels: {} # those by which your Prometheus selects such objects

# A ResourceQuota for the two system priority classes, without which GKE admits them only to kube-system.
criticalPodQuota: false
# A SecurityContextConstraints for the agent, and SELinux labels on its state folder.
openshift: false
