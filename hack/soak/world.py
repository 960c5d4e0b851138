"""The node under soak and its pods.

GPU 0 has two canaries that compete, and the rogue that tenants' faults happen to. GPU 1 has a canary with a
time limit. GPU 2 is the one that breaks. GPU 3 has two borrowers that do not fit it together, and a pod that
is resized. Other pods come and go wherever the agent puts them.
"""

import contextlib
import itertools
import os
import shutil
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from random import Random

from fairslice.core.allocation.slices import gpu_of
from fairslice.core.requests.memory import LIMIT, RESIZE
from fairslice.core.requests.request import PREFIX
from fairslice.core.units import GIB, MS, SLICE_BYTES
from fairslice.kubelet.channel import KubeletError
from fairslice.node.state import store
from fairslice.sim.machine import Card
from hack.bench.systems import build_load
from hack.cluster.waiting import wait_until
from hack.harness.kubernetes_node import NAMESPACE, KubernetesNode, owner_of
from hack.harness.notebook import NOTEBOOK
from hack.harness.standalone import Program
from hack.soak.agent import Conditions

CARDS, CARD_SLICES = [Card(16 * GIB)] * 4, 63
FRAIL, LENDING = 2, 3
BORROWED_MIB = 6656
BORROWER_SLICES, GROWER_SLICES, GROWN_SLICES = 8, 20, 23
RESIDENT_SLICES = 8
CAP = 0.2
MOST_VISITORS = 6
ELASTIC = {"gpus": [LENDING], "hostMemory": "64Gi", "idleSeconds": 0.5}
GREED = "greed_mib=64"
LIBRARY = Path("fairslice/_native") / store.LIBRARY  # in a release


@dataclass(eq=False)
class Pod:
    name: str
    folder: Path
    gpu: int
    quota_bytes: int
    time_limit: float
    shapes: list[str]  # of its processes
    programs: list[Program] = field(default_factory=list)


class World(KubernetesNode):
    """`package` is the fairslice to run. It is copied, twice, as two releases with different libraries."""

    def __init__(self, folder: Path, package: Path, seed: int, api: str = "device-plugin") -> None:
        super().__init__(folder, CARDS, probationSeconds=1, api=api, elastic=ELASTIC)
        self.machine.set_checkpoint_costs(
            latency_ns=10 * MS, out_bytes_per_us=10**5, in_bytes_per_us=10**5, nvml_lag_ns=100 * MS
        )
        self.dra.call_timeout_s = 3  # a pod that waits for a silent API server would hold up the faults
        self.kubelet.confirms = False  # as on a node with no loans, where containers start unconfirmed
        self.kubelet.avoided_gpu = self.machine.uuids[LENDING]  # so that loans and growth always fit
        self.chance = Random(seed)
        self.conditions = Conditions(folder / "conditions")
        self.pods: dict[str, Pod] = {}
        self.visitors: list[Pod] = []
        self.admitted = self.refused = 0
        self.admitting = True
        self.lost_gpu: int | None = None  # its pods may end
        self._load = str(build_load(self, folder))
        self._names = (f"visitor-{number % 20}" for number in itertools.count())  # names are used again
        self._releases = itertools.cycle([_release(package, folder / name) for name in ("old", "new")])
        self.agent_command = [sys.executable, "-m", "hack.soak.agent", str(folder / "conditions")]
        self.agent_environment.pop("PYTHONDONTWRITEBYTECODE", None)  # it starts hundreds of times
        self.change_release()

    def change_release(self) -> None:
        """For the next start of the agent."""
        paths = next(self._releases), Path(__file__).parents[2]
        self.library = paths[0] / LIBRARY
        self.agent_environment["PYTHONPATH"] = os.pathsep.join(map(str, paths))

    def populate(self) -> None:
        self.start_agent()
        self.small = self._settle("small", 0, 0.03, f"kernel_us=5000 depth=20 {GREED}")
        self.large = self._settle("large", 0, 0.12, f"kernel_us=2000 depth=50 {GREED}")
        self.rogue = self._settle("rogue", 0, 0.02, f"kernel_us=3000 depth=10 {GREED}")
        self.capped = self._settle("capped", 1, 0.1, f"kernel_us=5000 depth=10 {GREED}", CAP)
        limit = {LIMIT: "8Gi"}
        self.borrowers = [
            self._settle_notebook(f"borrower-{n}", BORROWER_SLICES, 8 * GIB, limit) for n in (0, 1)
        ]
        self.grower = self._settle_notebook("grower", GROWER_SLICES, GROWN_SLICES * SLICE_BYTES, {})

    def _settle_notebook(
        self, name: str, slice_count: int, most_bytes: int, settings: Mapping[str, str]
    ) -> Pod:
        folder = self.admit_pod(name, slice_count, settings, self.machine.uuids[LENDING])
        if settings:
            wait_until("it may borrow", lambda: "rehearsal 1" in (folder / "limits").read_text())
            wait_until("it loads the other build", lambda: "elastic" in (folder / store.PRELOAD).read_text())
        pod = self.pods[name] = Pod(name, folder, LENDING, most_bytes, 1, [])
        self.start_container(pod)
        return pod

    def resize(self, slice_count: int) -> None:
        annotations = {PREFIX + RESIZE: f"{slice_count * 256}Mi"}
        self.api.put(
            "pods", {"metadata": {"namespace": NAMESPACE, "name": "grower", "annotations": annotations}}
        )

    def _settle(self, name: str, gpu: int, share: float, shape: str, limit: float = 1) -> Pod:
        settings = {"time-share": share, "time-limit": limit}
        folder = self.admit_pod(name, RESIDENT_SLICES, settings, self.machine.uuids[gpu])
        return self._run(name, folder, limit, [shape])

    def churn(self) -> None:
        """A pod comes or goes. While the node cannot admit it, it is refused."""
        if self.chance.randrange(MOST_VISITORS) < len(self.visitors):
            self.delete(self.chance.choice(self.visitors))
        elif self.admitting:
            self.add_visitor()

    def add_visitor(self) -> None:
        name, limit = (
            next(name for name in self._names if name not in self.pods),
            self.chance.randint(5, 15) / 100,
        )
        shapes = [f"kernel_us={self.chance.choice([200, 2000])} gap_us=20000 depth=4 {GREED}"]
        shapes[:0] = ["kernel_us=1000 gap_us=50000"] * self.chance.randrange(2)
        try:
            folder = self.admit_pod(
                name, self.chance.randint(4, 16), {"time-share": 0.01, "time-limit": limit}
            )
        except KubeletError:
            self.refused += 1
            self.delete_pod(name)
        else:
            self.admitted += 1
            self.visitors.append(self._run(name, folder, limit, shapes))

    def _run(self, name: str, folder: Path, limit: float, shapes: list[str]) -> Pod:
        ids = self.kubelet.held[owner_of(name)]
        gpu = self.machine.uuids.index(gpu_of(ids[0]))
        pod = self.pods[name] = Pod(name, folder, gpu, len(ids) * SLICE_BYTES, limit, shapes)
        self.start_container(pod)
        return pod

    def start_container(self, pod: Pod) -> None:
        """As with a kubelet, a later start uses the first reply to Allocate again."""
        self.stop_container(pod)
        wait_until("its mounts are there", (pod.folder / store.PRELOAD).exists)
        if pod.gpu == LENDING:
            pod.programs.append(self.container(pod.folder, self.machine.uuids[LENDING], *NOTEBOOK))
        for shape in pod.shapes:
            pod.programs.append(self.start_load(pod, shape))

    def start_load(self, pod: Pod, shape: str) -> Program:
        program = self.container(pod.folder, self.machine.uuids[pod.gpu], self._load, *shape.split())
        with contextlib.suppress(EOFError):  # the checks will see that it has ended
            program.hear()
        return program

    def start_on_host(self, gpu: int, shape: str) -> Program:
        program = self.bare(self._load, *shape.split(), CUDA_VISIBLE_DEVICES=self.machine.uuids[gpu])
        program.hear()
        return program

    def stop_container(self, pod: Pod) -> None:
        while pod.programs:
            pod.programs.pop().end()

    def delete(self, visitor: Pod) -> None:
        self.stop_container(visitor)
        self.visitors.remove(self.pods.pop(visitor.name))
        self.delete_pod(visitor.name)


def _release(package: Path, folder: Path) -> Path:
    shutil.copytree(package, folder / "fairslice")
    with (folder / LIBRARY).open("ab") as library:
        library.write(folder.name.encode())  # the loader ignores it, and the agent sees another build
    return folder
