"""The real agent in its Kubernetes mode, on a simulated machine, with stand-ins for kubelet and API server.

A container is a process that preloads the library from the folder that the Allocate reply would mount.
"""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from pathlib import Path

from fairslice.core.requests.request import PREFIX, RESOURCE
from fairslice.core.tenants.tenant import Owner
from fairslice.node.state import store
from fairslice.sim.kubelet import Kubelet
from fairslice.sim.machine import Card
from hack.cluster.waiting import wait_until
from hack.harness.api_server import ApiServer
from hack.harness.background import Background
from hack.harness.standalone import Node, Program

NODE_NAME, NAMESPACE, CONTAINER = "stand-in", "default", "main"


def owner_of(pod: str) -> Owner:
    return Owner(NAMESPACE, pod, CONTAINER)


class KubernetesNode(Node):
    """`folder` must be short, as the kubelet's sockets are under it."""

    def __init__(self, folder: Path, cards: Sequence[Card], **settings: object) -> None:
        self.kubelet_root = folder / "k"
        super().__init__(folder, cards, **settings)
        self._stack = ExitStack()
        self.api = self._stack.enter_context(ApiServer(folder))
        self.api.put("nodes", {"metadata": {"name": NODE_NAME}})
        self.background = self._stack.enter_context(closing(Background()))
        self.kubelet = Kubelet(self.kubelet_root)
        self.start_kubelet()
        self._stack.callback(self.stop_kubelet)
        self.agent_options = [f"--kubeconfig={self.api.kubeconfig}"]
        self.agent_environment["NODE_NAME"] = NODE_NAME

    def __exit__(self, *_: object) -> None:
        with self._stack:
            super().__exit__()

    def configure(self, **settings: object) -> None:
        super().configure(kubeletRoot=str(self.kubelet_root), **settings)

    def start_agent(self) -> None:
        super().start_agent()
        wait_until("the kubelet has the slices", lambda: self.kubelet.offered)

    def start_kubelet(self) -> None:
        self.background.run(self.kubelet.start())

    def stop_kubelet(self) -> None:
        self.background.run(self.kubelet.stop())

    def create_pod(self, name: str, slice_count: int, settings: Mapping[str, object] = {}) -> str:
        """Returns its UID. `settings` are its annotations, without our prefix."""
        annotations = {PREFIX + key: str(value) for key, value in settings.items()}
        container = {"name": CONTAINER, "resources": {"limits": {RESOURCE: str(slice_count)}}}
        pod = self.api.put(
            "pods",
            {
                "metadata": {"namespace": NAMESPACE, "name": name, "annotations": annotations},
                "spec": {"nodeName": NODE_NAME, "containers": [container]},
            },
        )
        return str(pod["metadata"]["uid"])

    def admit_pod(self, name: str, slice_count: int, settings: Mapping[str, object] = {}) -> Path:
        """Returns its tenant's folder, or raises KubeletError and leaves the pod to be deleted."""
        uid = self.create_pod(name, slice_count, settings)
        return self.background.run(self.kubelet.admit(owner_of(name), slice_count, uid))

    def delete_pod(self, name: str) -> None:
        self.background.call(self.kubelet.held.pop, owner_of(name), None)
        self.api.remove("pods", name, NAMESPACE)

    def container(self, folder: Path, gpu: str, *command: str) -> Program:
        return self.bare(*command, LD_PRELOAD=str(folder / store.LIBRARY), CUDA_VISIBLE_DEVICES=gpu)
