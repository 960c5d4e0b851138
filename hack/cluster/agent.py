"""fairslice on the test cluster: the published manifest, with the local image and simulated GPUs."""

import shutil
from pathlib import Path

import yaml

from hack.cluster import images, tools
from hack.cluster.cluster import Cluster
from hack.cluster.kubectl import Object, is_ready
from hack.cluster.waiting import wait_until

MANIFEST = tools.CHECKOUT / "daemonset/fairslice.yaml"
SLICES = "fairslice.io/slices"


def manifest(cards: str) -> list[Object]:
    objects: list[Object] = list(yaml.safe_load_all(MANIFEST.read_text()))
    (daemonset,) = (each for each in objects if each["kind"] == "DaemonSet")
    (container,) = daemonset["spec"]["template"]["spec"]["containers"]
    container["image"] = images.AGENT
    container["args"].append(f"--simulate={cards}")
    return objects


class Agent:
    """The DaemonSet's pod on the cluster's node."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self.kubectl = cluster.kubectl.within("fairslice")
        self.state_dir: Path = cluster.node.sandbox.path("/var/lib/fairslice")
        self.cards: str | None = None  # as last installed

    def install(self, cards: str) -> None:
        """`cards` is as for `--simulate`. Returns once the node offers their slices."""
        self.cards = cards
        self.kubectl.apply(*manifest(cards))
        self.wait_until_serving()

    def stop(self) -> None:
        """Deletes the DaemonSet. Returns once the node offers no slices."""
        self.kubectl("delete", "daemonset", "--all")
        wait_until("the agent's pod is gone", lambda: not self.kubectl.list("pods"))
        wait_until("the node offers no slices", lambda: self.offered_slices() == 0)

    def erase_state(self) -> None:
        shutil.rmtree(self.state_dir)

    def wait_until_serving(self) -> None:
        def is_serving() -> bool:
            pods = [pod for pod in self.kubectl.list("pods") if "deletionTimestamp" not in pod["metadata"]]
            return any(map(is_ready, pods)) and self.offered_slices() > 0

        try:
            wait_until("the agent is ready and the node offers slices", is_serving)
        except TimeoutError as error:
            error.add_note(self.kubectl("describe", "pods") + self.log())
            raise

    def offered_slices(self) -> int:
        node = self.kubectl.get("node", self._cluster.node.name)
        return int(node["status"]["allocatable"].get(SLICES, 0))

    def pod(self) -> Object:
        (pod,) = self.kubectl.list("pods")
        return pod

    def log(self) -> str:
        """Read from the node's disk, so that it works with the kubelet down and covers earlier containers."""
        files = self._cluster.node.sandbox.path("/var/log/pods").glob("fairslice_*/agent/*.log")
        return "".join(file.read_text() for file in sorted(files))

    def scrape(self) -> str:
        name = self.pod()["metadata"]["name"]
        return self.kubectl("get", f"--raw=/api/v1/namespaces/fairslice/pods/{name}:9410/proxy/metrics")
