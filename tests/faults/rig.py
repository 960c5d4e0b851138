"""The real agent between stand-ins for the kubelet and the API server, and what its users can see."""

import sys
from collections import Counter
from pathlib import Path

from fairslice.core.allocation.slices import gpu_of
from fairslice.core.requests.request import PREFIX
from fairslice.core.units import GIB
from fairslice.sim.machine import Card
from hack.cluster.waiting import wait_until
from hack.harness.kubernetes_node import NODE_NAME, KubernetesNode, owner_of
from hack.harness.standalone import WORKLOAD
from hack.soak.agent import Conditions
from tests.faults.uptime import Uptime
from tests.splits import assert_split_settles

SLICES = 63  # of each card


class Rig(KubernetesNode):
    def __init__(self, folder, card_count=1, **settings):
        super().__init__(folder, [Card(16 * GIB)] * card_count, **settings)
        self.folders = {}
        self.conditions = Conditions(folder / "conditions")
        self.uptime = Uptime(folder / "uptime")
        self.agent_command = [sys.executable, "-m", "tests.faults.hurried", str(folder / "conditions")]
        self.agent_environment["PYTHONPATH"] = str(Path(__file__).parents[2])
        self.agent_environment.pop("PYTHONDONTWRITEBYTECODE", None)  # it starts dozens of times

    def kill_agent(self):
        self.agent.kill()
        self.agent.wait()
        wait_until("the kubelet misses it", lambda: not self.kubelet.offered)

    def pod(self, name, slices=8, **settings):
        """Admits it, and waits until its settings apply."""
        settings = {key.replace("_", "-"): value for key, value in settings.items()}
        self.folders[name] = self.admit_pod(name, slices, settings)
        wait_until(f"{name} is known", lambda: self.metric("container_memory_limit_bytes", pod=name))
        if limit := settings.get("time-limit"):
            wait_until("its limit is stored", lambda: self.stored_limit(name) == limit)
        return self.folders[name]

    def stored_limit(self, name):
        """What the pod's processes hold themselves to with no arbiter."""
        words = (self.folders[name] / "limits").read_text().split()
        return int(words[words.index("time-limit-ppm") + 1]) / 1e6

    def gpu(self, name):
        return self.machine.uuids.index(gpu_of(self.kubelet.held[owner_of(name)][0]))

    def start(self, name, *command):
        return self.container(self.folders[name], self.machine.uuids[self.gpu(name)], *command)

    def busy(self, name):
        program = self.start(name, *WORKLOAD, "--kernel-us=5000")
        program.hear()
        return program

    def quota_bytes(self, name):
        """The size of the GPU, to a process that starts in the pod now and takes all that it can."""
        program = self.start(name, *WORKLOAD, "--fill-mib=64")
        said = program.hear()
        program.wait()
        assert said["allocated_bytes"] < said["total_bytes"]
        return said["total_bytes"]

    def offer(self):
        """Healthy slices on each card."""
        counts = Counter(gpu_of(each) for each, healthy in self.offered.items() if healthy)
        return [counts[uuid] for uuid in self.machine.uuids]

    def see_offer(self, *counts):
        wait_until(f"the offer is {counts}", lambda: self.offered and self.offer() == list(counts))

    def events(self, reason, about=NODE_NAME):
        events = self.api.objects("events")
        return [e["message"] for e in events if (e["reason"], e["involvedObject"]["name"]) == (reason, about)]

    def see_event(self, reason, phrase="", about=NODE_NAME):
        wait_until(
            f"{about} has {reason}", lambda: any(phrase in each for each in self.events(reason, about))
        )

    def see_metric(self, name, value, **labels):
        wait_until(f"{name} is {value}", lambda: self.metric(name, **labels) == value)

    def annotate_node(self, key, value):
        self.api.put("nodes", {"metadata": {"name": NODE_NAME, "annotations": {PREFIX + key: value}}})

    def annotate_pod(self, name, key, value):
        metadata = {"namespace": owner_of(name).namespace, "name": name}
        self.api.put("pods", {"metadata": metadata | {"annotations": {PREFIX + key: str(value)}}})

    def see_samples(self, count=3):
        """Waits until the agent has heard this often from NVML, by an Xid that blames only a program."""
        for _ in range(count):
            seen = self.metric("gpu_xids_total", xid="43") or 0
            self.machine.raise_xid(0, 43)
            wait_until(
                "the Xid is counted", lambda seen=seen: (self.metric("gpu_xids_total", xid="43") or 0) > seen
            )

    def see_split(self, programs, shares):
        pids = [[program.pid] for program in programs]
        assert_split_settles(lambda seconds: self.measure(seconds, pids), shares, window_s=2)
