"""Pools between the arrivals and the scheduler. Only pods that a pass has promised a place are placed."""

from collections.abc import Iterable, Mapping

from fairslice.core.placement.cluster import Cluster
from fairslice.core.placement.model import Placement, Request
from fairslice.core.pools.decide import Decider
from fairslice.core.pools.model import PoolLimits, PoolPod, Snapshot

BURST = 20  # arrivals to a pass
TEAMS = 4


class PoolGate:
    """The teams share the guarantees equally. All their work is preemptible and may borrow."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster, self._decider = cluster, Decider()
        self._nodes = [node for node in cluster.nodes if node]
        each_gpus = sum(len(node.gpus) for node in self._nodes) / TEAMS
        self._pools = {str(team): PoolLimits(None, each_gpus) for team in range(TEAMS)}
        self._bound: dict[int, PoolPod] = {}
        self._others: dict[int, Placement] = {}
        self._other_load: dict[str, Request] = {}

    def admit(self, burst: Mapping[int, Request]) -> None:
        """Holds the promised places in the cluster, each under its arrival's number."""
        waiting = [_pod(number, request) for number, request in burst.items() if request.gpus]
        snapshot = Snapshot(
            0, self._pools, self._nodes, [*self._bound.values(), *waiting], other_load=self._other_load
        )
        for key, promise in self._decider.decide(snapshot).promises.items():
            if promise:
                self._cluster.reserve(int(key), promise.placements[0])

    def bind(self, number: int, placement: Placement) -> None:
        if placement.gpus:
            self._bound[number] = _pod(number, placement.request)._replace(placements=(placement,))
        else:
            self._others[number] = placement
            self._add_load(placement, +1)

    def leave(self, numbers: Iterable[int]) -> None:
        for number in numbers:
            self._bound.pop(number, None)
            if placement := self._others.pop(number, None):
                self._add_load(placement, -1)

    def _add_load(self, placement: Placement, sign: int) -> None:
        load, request = self._other_load.get(placement.node, Request()), placement.request
        self._other_load[placement.node] = Request(
            load.cpu_milli + sign * request.cpu_milli, load.host_memory_mib + sign * request.host_memory_mib
        )


def _pod(number: int, request: Request) -> PoolPod:
    return PoolPod(str(number), str(number % TEAMS), 0, number, (request,))
