"""One run: pods are offered one at a time, and one that fits nowhere is dropped and never tried again."""

import random
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from fairslice.core.placement.model import Bools, Floats, Node, Request
from fairslice.core.placement.placer import POLICIES, Placer
from fairslice.core.placement.policy import PlacementPolicy
from fairslice.sim.placement import workload
from fairslice.sim.placement.baselines import BestFit, Fgd
from fairslice.sim.placement.pools import BURST, PoolGate
from fairslice.sim.placement.scheduler import Scheduler, Scheduling
from fairslice.sim.placement.trace import capacity_milli, gpu_milli
from fairslice.sim.placement.workload import FILL_PERCENT, Arrival

POLICY_NAMES = (*POLICIES, "fgd", "best-fit")

Watcher = Callable[[Sequence[Arrival]], Iterable[Arrival]]


@dataclass(frozen=True)
class Churn:
    arrivals: int = 50_000
    load_percent: int = 100


@dataclass(frozen=True)
class Outcome:
    """One entry for each arrival, as things stood just after it. Percents are of all the cluster's GPUs."""

    arrived: Floats  # all that has been asked for, also by pods that were refused or have left
    allocated: Floats
    gpus: Floats  # the number that the pod asked for
    refused: Bools
    linked: Bools  # NVLink joins all the GPUs that it got

    def allocated_percent(self) -> dict[int, float]:
        """For each whole percent arrived, the mean allocation after the arrivals that round to it.

        A percent that no arrival rounds to, as on a small cluster, has the allocation that was then in force.
        """
        percents = np.arange(FILL_PERCENT + 1)
        rounded = np.rint(self.arrived)
        first, end = np.searchsorted(rounded, percents), np.searchsorted(rounded, percents, side="right")
        in_force = np.append(0.0, self.allocated)[first]
        means = [
            self.allocated[a:b].mean() if a < b else in_force[at]
            for at, (a, b) in enumerate(zip(first, end, strict=True))
        ]
        return dict(enumerate(map(float, means)))

    def steady_allocated_percent(self) -> float:
        """The mean over the second half of the arrivals, by when a cluster under churn has settled."""
        return float(self.allocated[len(self.allocated) // 2 :].mean())

    def first_refusal_percent(self) -> float | None:
        """How much had arrived when a pod that asks for GPUs was first refused."""
        refusals = self.arrived[self.refused & (self.gpus > 0)]
        return float(refusals[0]) if len(refusals) else None

    def refused_percent(self) -> dict[str, float]:
        """The part of the pods that was refused, for each kind of pod that came."""
        kinds = {"no_gpu": self.gpus == 0, "one_gpu": self.gpus == 1, "several_gpus": self.gpus > 1}
        return {kind: 100 * float(self.refused[of].mean()) for kind, of in kinds.items() if of.any()}


def replay(
    nodes: Sequence[Node],
    pods: Sequence[Request],
    policy: str = "pack",
    seed: int = 42,
    *,
    churn: Churn | None = None,
    scheduling: Scheduling = Scheduling.EXACT,
    watch: Watcher = iter,
) -> Outcome:
    """The seed fixes the arrivals and the order of the nodes, which breaks ties, alike for every policy."""
    rng, capacity = random.Random(seed), capacity_milli(nodes)
    if churn:
        arrivals = workload.churn(pods, capacity * churn.load_percent // 100, churn.arrivals, rng)
    else:
        arrivals = workload.fill(pods, capacity, rng)
    placer = Placer(_policy(policy, pods))
    for node in rng.sample(nodes, len(nodes)):
        placer.cluster.set_node(node)
    scheduler = Scheduler(placer, scheduling, rng)

    allocated_milli, refused = np.zeros(len(arrivals)), np.zeros(len(arrivals), bool)
    linked = np.zeros(len(arrivals), bool)
    groups = {(node.name, gpu.uuid): gpu.links.nvlink_group for node in nodes for gpu in node.gpus}
    total_milli, gate = 0, PoolGate(placer.cluster) if scheduling is Scheduling.POOLS else None
    for index, (request, leaving) in enumerate(watch(arrivals)):
        for left in filter(None, map(placer.cluster.release, leaving)):
            total_milli -= gpu_milli(left.request)
        if gate:
            gate.leave(leaving)
            if index % BURST == 0:
                gate.admit(
                    {at: each.request for at, each in enumerate(arrivals[index : index + BURST], index)}
                )
        is_admitted = not (gate and request.gpus) or placer.cluster.release(index) is not None
        if placement := scheduler.place(request, is_admitted):
            placer.cluster.reserve(index, placement, scheduler.leaves_to_default(request))
            if gate:
                gate.bind(index, placement)
            total_milli += gpu_milli(request)
            own_groups = {groups[placement.node, gpu] for gpu in placement.gpus}
            linked[index] = len(own_groups) == 1 and None not in own_groups
        allocated_milli[index], refused[index] = total_milli, placement is None

    arrived_milli = np.cumsum([gpu_milli(arrival.request) for arrival in arrivals])
    gpus = np.array([arrival.request.gpus for arrival in arrivals])
    return Outcome(100 * arrived_milli / capacity, 100 * allocated_milli / capacity, gpus, refused, linked)


def _policy(name: str, pods: Sequence[Request]) -> PlacementPolicy:
    if name == "fgd":
        return Fgd(pods)
    return BestFit() if name == "best-fit" else POLICIES[name]()
