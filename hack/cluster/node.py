"""One node: containerd and a kubelet."""

import json
from pathlib import Path

from hack.cluster import control_plane, images, tools
from hack.cluster.sandbox import Sandbox
from hack.cluster.waiting import wait_until

CONTAINERD_SOCKET = "/run/containerd/containerd.sock"
CTR = ("ctr", f"--address={CONTAINERD_SOCKET}", "--namespace=k8s.io")

CONTAINERD_CONFIG = f"""
version = 2
disabled_plugins = ["io.containerd.internal.v1.opt"]

[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{images.BASE}"
# The sandbox may have no cgroup controllers, and no right to lower an OOM score.
disable_cgroup = true
disable_apparmor = true
restrict_oom_score_adj = true
cni = {{ bin_dir = "{tools.CNI_PLUGINS}", conf_dir = "/run/node/cni" }}
"""

KUBELET_CONFIG = {
    "apiVersion": "kubelet.config.k8s.io/v1beta1",
    "kind": "KubeletConfiguration",
    "containerRuntimeEndpoint": f"unix://{CONTAINERD_SOCKET}",
    "volumePluginDir": "/var/lib/flex-volumes",
    # Only the sandbox can reach the kubelet's port.
    "authentication": {"anonymous": {"enabled": True}, "webhook": {"enabled": False}},
    "authorization": {"mode": "AlwaysAllow"},
    # The machine's cgroups, kernel settings, disk and DNS are not this kubelet's to manage.
    "featureGates": {"KubeletInUserNamespace": True},
    "cgroupDriver": "cgroupfs",
    "cgroupsPerQOS": False,
    "enforceNodeAllocatable": [],
    "failSwapOn": False,
    "oomScoreAdj": 0,
    "protectKernelDefaults": True,
    "makeIPTablesUtilChains": False,
    "localStorageCapacityIsolation": False,
    "evictionHard": {},
    "imageGCHighThresholdPercent": 100,
    "resolvConf": "",
    # Nothing answers there, but with no address every pod would get a Warning Event.
    "clusterDNS": ["127.0.0.1"],
    # Tests wait for a node's slices to change; by default the news takes up to 10 s.
    "nodeStatusUpdateFrequency": "2s",
}


class Node:
    """A node has a sandbox's file system and network to itself; only the control plane can share them."""

    def __init__(self, sandbox: Sandbox, number: int, address: str) -> None:
        self.sandbox = sandbox
        self.name = f"node-{number}"
        self._address = address
        self._pod_range = f"10.244.{number}.0/24"

    def start_runtime(self) -> None:
        addresses = {"type": "host-local", "subnet": self._pod_range, "routes": [{"dst": "0.0.0.0/0"}]}
        bridge = {"type": "bridge", "bridge": "pods0", "isGateway": True, "ipam": addresses}
        network = {"cniVersion": "1.0.0", "name": "pods", "plugins": [bridge]}
        self.sandbox.write("/run/node/cni/pods.conflist", json.dumps(network))
        config = self.sandbox.write("/run/node/containerd.toml", CONTAINERD_CONFIG)
        self.sandbox.start("containerd", f"--config={config}")

        def is_listening() -> bool:
            self.sandbox.check_daemons()
            return self.sandbox.path(CONTAINERD_SOCKET).exists()

        wait_until("containerd listens", is_listening)

    def load_images(self, archive: Path) -> None:
        self.sandbox.run(*CTR, "images", "import", archive)

    def signal_container(self, container_id: str, signal_name: str) -> None:
        """Signals a container's first process. The ID is as a pod's status gives it."""
        task = container_id.removeprefix("containerd://")
        self.sandbox.run(*CTR, "tasks", "kill", f"--signal={signal_name}", task)

    def start_kubelet(self) -> None:
        config = self.sandbox.write("/run/node/kubelet.json", json.dumps(KUBELET_CONFIG))
        self._kubelet = self.sandbox.start(
            "kubelet",
            f"--config={config}",
            f"--kubeconfig={control_plane.KUBECONFIG}",
            f"--hostname-override={self.name}",
            f"--node-ip={self._address}",
        )

    def stop_kubelet(self) -> None:
        """Containers keep running, as on any node."""
        self._kubelet.stop()
