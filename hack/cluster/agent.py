"""fairslice on the test cluster: the published manifest, with the local image and simulated GPUs."""

import json
import shutil
import sys
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path

import yaml

from fairslice.sim.machine import Card
from hack.cluster import images, tools
from hack.cluster.cluster import Cluster
from hack.cluster.kubectl import Object, is_ready
from hack.cluster.waiting import wait_until

MANIFESTS = tools.CHECKOUT / "daemonset"
SLICES = "fairslice.io/slices"
DRIVER_ROOT = "/var/lib/fairslice/simgpu"  # on the node

CREATE_MACHINE = """
import json, sys
from fairslice.sim.machine import Card, Machine
Machine.create(sys.argv[1], [Card(**fields) for fields in json.load(sys.stdin)])
"""


def published(name: str) -> list[Object]:
    return list(yaml.safe_load_all((MANIFESTS / name).read_text()))


@dataclass(frozen=True)
class Setup:
    """How an installation differs from the published manifest."""

    # Text is for `--simulate`. Cards are put on the node beforehand, as a real driver would be.
    cards: str | Sequence[Card]
    config: Mapping[str, object] = field(default_factory=dict)
    patches: Sequence[str] = ()  # of the DaemonSet, under daemonset/


class Agent:
    """The DaemonSet's pod on the cluster's node."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self.kubectl = cluster.kubectl.within("fairslice")
        self.state_dir: Path = cluster.node.sandbox.path("/var/lib/fairslice")
        self.setup: Setup | None = None  # as last installed

    def install(self, setup: Setup) -> None:
        """Returns once the node offers the cards' slices."""
        self.setup = setup
        objects = {each["kind"]: each for each in published("fairslice.yaml")}
        (container,) = objects["DaemonSet"]["spec"]["template"]["spec"]["containers"]
        container["image"] = images.AGENT
        files = objects["ConfigMap"]["data"]
        config = {**yaml.safe_load(files["config.yaml"]), **setup.config}
        if isinstance(setup.cards, str):
            container["args"].append(f"--simulate={setup.cards}")
        else:
            self._install_driver(setup.cards)
            config |= {"injection": "host-paths", "driverRoot": DRIVER_ROOT}
        files["config.yaml"] = yaml.safe_dump(config)
        for name in setup.patches:
            objects["DaemonSet"] = self.kubectl.patched(objects["DaemonSet"], (MANIFESTS / name).read_text())
        self.kubectl.apply(*objects.values())
        self.wait_until_serving()

    def _install_driver(self, cards: Sequence[Card]) -> None:
        fields = json.dumps([asdict(card) for card in cards])
        self._cluster.node.sandbox.run(sys.executable, "-c", CREATE_MACHINE, DRIVER_ROOT, stdin=fields)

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
