"""fairslice on the test cluster: the chart, with simulated GPUs."""

import json
import shutil
import sys
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path

from kubernetes.utils import parse_quantity

from fairslice.core.requests.request import DRIVER
from fairslice.sim.machine import Card, Machine
from hack.cluster import driver_container, helm
from hack.cluster.cluster import Cluster
from hack.cluster.kubectl import Object, is_ready
from hack.cluster.node import Node
from hack.cluster.sandbox import CommandError
from hack.cluster.waiting import wait_until

SLICES = "fairslice.io/slices"
TICKET = "fairslice.io/ticket"
STATE_DIR = "/var/lib/fairslice"  # on the node
DRIVER_ROOT = f"{STATE_DIR}/simgpu"

CREATE_MACHINE = """
import json, sys
from fairslice.sim.machine import Card, Machine
Machine.create(sys.argv[1], [Card(**fields) for fields in json.load(sys.stdin)], sys.argv[2])
"""


@dataclass(frozen=True)
class Setup:
    """How an installation differs from the chart's defaults."""

    # Each node's. Text is for `--simulate`. Cards are put on the node beforehand, as a real driver would be.
    cards: str | Sequence[Card]
    config: helm.Values = field(default_factory=dict)  # the agent's
    mode: str = "node"
    values: helm.Values = field(default_factory=dict)  # any others
    # The cards, as text, get their driver as from the GPU Operator, and the chart is told nothing of them.
    by_operator: bool = False

    def all_values(self) -> helm.Values:
        gpus: helm.Values = (
            {}
            if self.by_operator
            else {"simulate": self.cards}
            if isinstance(self.cards, str)
            else {"config": {"injection": "host-paths", "driverRoot": DRIVER_ROOT}}
        )
        agent = helm.merged({"config": dict(self.config)}, gpus)
        return helm.merged({"mode": self.mode, "agent": agent}, self.values)


def logs(cluster: Cluster) -> dict[str, str]:
    """Of all fairslice's containers. Read from the nodes' disks, so that it works with a kubelet down."""
    found = {}
    for node in cluster.nodes:
        for file in node.logs(helm.NAMESPACE, "*", "*"):
            with suppress(FileNotFoundError):
                found[f"{node.name}: {'/'.join(file.parts[-3:])}"] = file.read_text()
    return found


class Agent:
    """The DaemonSet's pod on one node, by default the first. Installing and stopping act on every node."""

    def __init__(self, cluster: Cluster, node: Node | None = None) -> None:
        self._cluster = cluster
        self.node = node or cluster.node
        self.kubectl = cluster.kubectl.within(helm.NAMESPACE)
        self.state_dir: Path = self.node.sandbox.path(STATE_DIR)
        self.setup: Setup | None = None  # as last installed
        self._installed_on: list[Node] = []

    def on(self, node: Node) -> "Agent":
        return Agent(self._cluster, node)

    def ensure(self, setup: Setup) -> None:
        """Installs from a clean slate, unless this very setup is on all the nodes."""
        if setup != self.setup or not set(self._cluster.nodes) <= set(self._installed_on):
            if self.setup:
                self.stop()
            self.erase_state()
            self.install(setup)

    def install(self, setup: Setup) -> None:
        """Returns once every node makes its offer and the controller, if there is one, is in service."""
        self.setup, self._installed_on = setup, list(self._cluster.nodes)
        if setup.by_operator:
            for node in self._cluster.nodes:
                self.on(node).install_driver(str(setup.cards))
        elif not isinstance(setup.cards, str):
            cards = json.dumps([asdict(card) for card in setup.cards])
            for node in self._cluster.nodes:
                node.sandbox.run(sys.executable, "-c", CREATE_MACHINE, DRIVER_ROOT, node.name, stdin=cards)
        self._cluster.helm.install(setup.all_values())
        for node in self._cluster.nodes:
            self.on(node).wait_until_serving()
        if setup.mode != "node":
            self.wait_for_controller()

    def install_driver(self, cards: str, version: str = driver_container.VERSION) -> None:
        words = driver_container.ROOT, self.node.name, version, cards
        self.node.sandbox.run(sys.executable, driver_container.__file__, *words)

    def machine(self) -> Machine:
        operators = self.node.sandbox.path(driver_container.ROOT)
        return Machine(operators if operators.exists() else self.state_dir / "simgpu")

    def stop(self) -> None:
        """Deletes the DaemonSet. Returns once no node offers anything."""
        self.kubectl("delete", "daemonset", "--all")
        for agent in map(self.on, self._cluster.nodes):
            wait_until("the agent's pod is gone", agent._has_no_pod)
            if agent.offered_devices():  # the kubelet would wait 30 s
                self.kubectl("delete", "resourceslices", f"--field-selector=spec.nodeName={agent.node.name}")
            wait_until("its offer is gone", agent.is_gone)

    def remove(self) -> None:
        """Uninstalls the chart, if it is there, and erases the nodes' state."""
        self._cluster.helm("uninstall", helm.RELEASE, "--ignore-not-found")
        self.kubectl("delete", "--ignore-not-found", "crd/pools.fairslice.io", "configmap/fairslice-profiles")
        self.stop()
        self.erase_state()
        self.setup = None

    def _has_no_pod(self) -> bool:
        return not self._pods()

    def is_gone(self) -> bool:
        return self._has_no_pod() and not self._offers_anything()

    def erase_state(self) -> None:
        for node in self._cluster.nodes:
            for folder in (STATE_DIR, driver_container.ROOT, "/run/cdi"):
                with suppress(FileNotFoundError):
                    shutil.rmtree(node.sandbox.path(folder))

    def wait_until_serving(self) -> None:
        def is_serving() -> bool:
            pods = [pod for pod in self._pods() if "deletionTimestamp" not in pod["metadata"]]
            return any(map(is_ready, pods)) and self._offers_anything()

        self._wait_until("the agent is ready and the node makes its offer", is_serving)

    def wait_for_controller(self) -> None:
        """Until only ready replicas of the latest kind are left, and the webhook answers."""

        def is_in_service() -> bool:
            deployment = self.kubectl.get("deployment", "fairslice-controller")
            status, wanted = deployment["status"], deployment["spec"]["replicas"]
            counts = {status.get(key) for key in ("replicas", "updatedReplicas", "readyReplicas")}
            if counts != {wanted} or status["observedGeneration"] != deployment["metadata"]["generation"]:
                return False
            pods = self.kubectl.list("pods", "--selector=app.kubernetes.io/component=controller")
            if len(pods) != wanted:  # one that is ending still answers on the API server's open connection
                return False
            trial = ["run", "trial", "--image=none", "--annotations=fairslice.io/time-limit=1"]
            try:
                self.kubectl(*trial, "--dry-run=server")
            except CommandError as error:
                return "denied the request" in str(error)  # a refusal is an answer too
            return True

        self._wait_until("the controller is in service", is_in_service)

    def _wait_until(self, what: str, condition: Callable[[], bool]) -> None:
        try:
            wait_until(what, condition, timeout_s=150)
        except TimeoutError as error:
            tails = (f"--- {name}\n{log[-3000:]}" for name, log in logs(self._cluster).items())
            error.add_note("\n".join([self.kubectl("get", "pods,events"), *tails]))
            raise

    def _allocatable(self) -> Counter[str]:
        amounts = self.kubectl.get("node", self.node.name)["status"]["allocatable"]
        return Counter({name: int(parse_quantity(amount)) for name, amount in amounts.items()})

    def _offers_anything(self) -> bool:
        amounts = self._allocatable()
        return amounts[SLICES] + amounts[TICKET] > 0 or bool(self.offered_devices())

    def offered_devices(self) -> list[Object]:
        """Through DRA, but for those that only pad the slice."""
        query = f"fieldSelector=spec.nodeName={self.node.name},spec.driver={DRIVER}"
        found = json.loads(self.kubectl.read(f"/apis/resource.k8s.io/v1/resourceslices?{query}") or "{}")
        return [
            each
            for item in found.get("items", ())
            for each in item["spec"]["devices"]
            if "attributes" in each
        ]

    def offered_slices(self) -> int:
        return self._allocatable()[SLICES]

    def _pods(self) -> list[Object]:
        selectors = [
            "--selector=app.kubernetes.io/component=agent",
            f"--field-selector=spec.nodeName={self.node.name}",
        ]
        return self.kubectl.list("pods", *selectors)

    def pod(self) -> Object:
        (pod,) = self._pods()
        return pod

    def log(self) -> str:
        return "".join(file.read_text() for file in self.node.logs(helm.NAMESPACE, "*", "agent"))

    def scrape(self) -> str:
        name = self.pod()["metadata"]["name"]
        return self.kubectl("get", f"--raw=/api/v1/namespaces/fairslice/pods/{name}:9410/proxy/metrics")
