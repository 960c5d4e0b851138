"""The whole cluster, from nothing to a node that accepts pods."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from hack.cluster import control_plane
from hack.cluster.kubectl import Kubectl, is_ready
from hack.cluster.node import Node
from hack.cluster.sandbox import Sandbox
from hack.cluster.waiting import wait_until


@dataclass(frozen=True)
class Cluster:
    sandbox: Sandbox
    node: Node
    kubectl: Kubectl

    def accepts_pods(self) -> bool:
        self.sandbox.check_daemons()
        nodes = self.kubectl.list("nodes")
        is_open = any(is_ready(node) and not node["spec"].get("taints") for node in nodes)
        return is_open and bool(self.kubectl.list("serviceaccounts"))


@contextmanager
def running_cluster(*image_archives: Path) -> Iterator[Cluster]:
    """There is no registry, so pods can use only the images in these archives."""
    with Sandbox() as sandbox:
        node = Node(sandbox, number=1, address=control_plane.API_ADDRESS)
        cluster = Cluster(sandbox, node, Kubectl(sandbox))
        try:
            control_plane.start(sandbox)
            node.start_runtime()
            node.start_kubelet()
            for archive in image_archives:
                node.load_images(archive)
            wait_until("the node accepts pods", cluster.accepts_pods)
        except TimeoutError as error:
            # The logs are about to vanish with the sandbox.
            error.add_note("\n".join(daemon.log_tail() for daemon in sandbox.daemons.values()))
            raise
        yield cluster
