"""One node: containerd and a kubelet."""

import json
import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from ipaddress import IPv4Address
from pathlib import Path

from hack.cluster import control_plane, images, tools
from hack.cluster.sandbox import Sandbox
from hack.cluster.waiting import wait_until

CONTAINERD_SOCKET = "/run/containerd/containerd.sock"
CTR = ("ctr", f"--address={CONTAINERD_SOCKET}", "--namespace=k8s.io")
# containerd listens before it has recovered its pods. A kubelet that starts meanwhile exits.
CRI_IS_READY = b"Start streaming server"
PODS_MOUNTS = ("/run/containerd/", "/run/netns", "/var/lib/kubelet/pods/")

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
    "featureGates": dict.fromkeys(("KubeletInUserNamespace", *control_plane.DRA_GATES), True),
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

    def __init__(self, sandbox: Sandbox, number: int) -> None:
        self.sandbox = sandbox
        self.name = f"node-{number}"
        self.address = str(IPv4Address(control_plane.API_ADDRESS) + number - 1)
        self.pod_range = f"10.244.{number}.0/24"
        self.has_cdi = True  # from the runtime's next start

    def power_on(self) -> None:
        self.start_runtime()
        self.start_kubelet()

    def power_off(self) -> None:
        """As a power cut would: no process gets a word in, and only what is under /var remains."""
        for name in ("kubelet", "containerd"):
            self.sandbox.daemons[name].stop("SIGKILL")

        def are_all_dead() -> bool:
            pids = self._containers_and_shims()
            for pid in pids:
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            return not pids

        wait_until("the containers are dead", are_all_dead)
        mounts = self.sandbox.run("findmnt", "--list", "--noheadings", "--output=TARGET").split()
        if volatile := [mount for mount in reversed(mounts) if mount.startswith(PODS_MOUNTS)]:
            self.sandbox.run("umount", "--no-mtab", "--lazy", *volatile)
        self.sandbox.run("rm", "-rf", "/run/containerd", "/run/netns", "/run/cdi")

    def _containers_and_shims(self) -> list[int]:
        """By their PIDs on the host. runc gives each container a cgroup beside that of the daemons."""
        found = []
        for listing in self.sandbox.cgroup.glob("*/cgroup.procs"):
            for pid in listing.read_text().split():
                with suppress(FileNotFoundError, ProcessLookupError):
                    is_runtime = Path(f"/proc/{pid}/comm").read_text().startswith(("containerd-shim", "runc"))
                    if is_runtime or listing.parent.name != "programs":
                        found.append(int(pid))
        return found

    def start_runtime(self) -> None:
        addresses = {"type": "host-local", "subnet": self.pod_range, "routes": [{"dst": "0.0.0.0/0"}]}
        bridge = {"type": "bridge", "bridge": "pods0", "isGateway": True, "ipam": addresses}
        network = {"cniVersion": "1.0.0", "name": "pods", "plugins": [bridge]}
        self.sandbox.write("/run/node/cni/pods.conflist", json.dumps(network))
        config = self.sandbox.write(
            "/run/node/containerd.toml", CONTAINERD_CONFIG + f"enable_cdi = {json.dumps(self.has_cdi)}\n"
        )
        log = self.sandbox.path("/var/log/containerd.log")
        earlier_bytes = log.stat().st_size if log.exists() else 0
        self.sandbox.start("containerd", f"--config={config}")

        def is_ready() -> bool:
            self.sandbox.check_daemons()
            return log.exists() and CRI_IS_READY in log.read_bytes()[earlier_bytes:]

        wait_until("containerd serves CRI", is_ready)

    def stop_runtime(self) -> None:
        """Containers keep running, under their shims."""
        self.sandbox.daemons["containerd"].stop()

    def restart_runtime(self) -> None:
        self.stop_runtime()
        self.start_runtime()

    def load_images(self, archive: Path) -> None:
        self.sandbox.run(*CTR, "images", "import", archive)
        loaded = self.sandbox.run(*CTR, "images", "list", "--quiet").split()
        for image, name in images.public_names().items():
            if image in loaded:
                self.name_image(image, name)

    def name_image(self, image: str, name: str) -> None:
        self.sandbox.run(*CTR, "images", "tag", "--force", image, name)

    def logs(self, namespace: str, pod: str, container: str) -> list[Path]:
        """The files of these containers' logs, of earlier runs too. Each name may hold wildcards."""
        return sorted(self.sandbox.path("/var/log/pods").glob(f"{namespace}_{pod}_*/{container}/*.log"))

    def signal_container(self, container_id: str, signal_name: str) -> None:
        """Signals a container's first process. The ID is as a pod's status gives it."""
        task = container_id.removeprefix("containerd://")
        self.sandbox.run(*CTR, "tasks", "kill", f"--signal={signal_name}", task)

    @contextmanager
    def frozen(self, container_id: str) -> Iterator[None]:
        """Through the container's cgroup, as for a checkpoint."""
        task = container_id.removeprefix("containerd://")
        self.sandbox.run(*CTR, "tasks", "pause", task)
        try:
            yield
        finally:
            self.sandbox.run(*CTR, "tasks", "resume", task)

    def start_kubelet(self) -> None:
        config = self.sandbox.write("/run/node/kubelet.json", json.dumps(KUBELET_CONFIG))
        self.sandbox.start(
            "kubelet",
            f"--config={config}",
            f"--kubeconfig={control_plane.KUBECONFIG}",
            f"--hostname-override={self.name}",
            f"--node-ip={self.address}",
        )

    def forget_device_plugins(self) -> None:
        """As its kubelet does by itself, five minutes after a plugin has gone."""
        self.stop_kubelet()
        self.sandbox.path("/var/lib/kubelet/device-plugins/kubelet_internal_checkpoint").unlink(
            missing_ok=True
        )
        self.start_kubelet()

    def stop_kubelet(self) -> None:
        """Containers keep running, as on any node."""
        self.sandbox.daemons["kubelet"].stop()
