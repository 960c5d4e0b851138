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
  # mounts for driverRoot and cgroupRoot, privilege for mig, and a DaemonSet of daemons for mps and hybrid.
  config:
    # With auto the agent is privileged, finds the node's driver, and tries how GPUs can reach containers.
    injection: auto
  # On the node, and not mounted noexec. Running pods refer to it, so drain the nodes before a change.
  stateDir: /var/lib/fairslice
  # The kubelet's --root-dir.
  kubeletRoot: /var/lib/kubelet
  # For another injection than auto, where NVIDIA's runtime is not the default.
  runtimeClassName: ""
  # For another injection than auto: needed where no runtime hands the agent the GPUs' device files, where
  # NVIDIA's runtime ignores NVIDIA_VISIBLE_DEVICES in unprivileged containers, and under SELinux.
  privileged: false
  # On a node with no GPU the agent idles. To spare its requests there, add a label that only GPU nodes have.
  nodeSelector: {kubernetes.io/os: linux}
  affinity: {}
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
  priorityClassName: system-node-critical
  # Nodes that are upgraded at once: a number, or a percentage.
  maxUnavailable: 1
  # A CPU limit is refused: a throttled arbiter would leave the GPU idle between turns.
  resources:
    requests: {cpu: 100m, memory: 256Mi}
    limits: {memory: 1Gi} # with config.elastic.gpus, 1Gi becomes 3Gi
  # Other settings for some nodes. Each key of `groups` is a value of the node label `groupLabel`, and holds
  # any of the settings above.
  groupLabel: ""
  groups: {}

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
    tag: "" # the cluster's version, which `helm template` takes from --kube-version
  resources:
    requests: {cpu: 100m, memory: 128Mi}
    limits: {memory: 2Gi}

# For the Prometheus Operator.
monitoring:
  podMonitor: false
  rules: false
  dashboard: false # a ConfigMap for Grafana's sidecar
  labels: {} # those by which your Prometheus selects such objects
  kaiNamespace: "" # beneath KAI: that of its own Prometheus, which then gets our series

# The metrics name every tenant's pods, so only these may read them.
networkPolicy:
  enabled: true
  metricsNamespaces:
    [monitoring, prometheus, observability, kube-system, gmp-system, cattle-monitoring-system,
     openshift-monitoring, openshift-user-workload-monitoring]
  metricsFrom: [] # more of a NetworkPolicy's peers, such as an ipBlock

# For Argo CD, which renders with no cluster to ask but runs hooks. Never apply such output with kubectl.
alwaysRenderUninstallHook: false
# A ResourceQuota for the two system priority classes, without which GKE admits them only to kube-system.
criticalPodQuota: false
# A SecurityContextConstraints for the agent, and SELinux labels on its state folder.
openshift: false
