"""A cluster that does what passes decide, and keeps nothing between them but its pods."""

import dataclasses
import itertools
from collections import Counter

from fairslice.core.placement.model import GpuCapacity, Node, Placement, Request
from fairslice.core.pools.decide import decide
from fairslice.core.pools.model import Gang, PoolPod, Settings, Snapshot
from fairslice.core.units import SECOND

CARD = 100  # slices, so that a size in slices reads as a percentage
LOW, FIRM = 50, 100


def node(name, gpus, slices=CARD, model="A", cpus=64):
    return Node(
        name, cpus * 1000, 1 << 20, tuple(GpuCapacity(f"{name}/{at}", model, slices) for at in range(gpus))
    )


def nodes(count, gpus, **more):
    return [node(f"n{index}", gpus, **more) for index in range(count)]


class Cluster:
    def __init__(self, pools, machines, **settings):
        self.pools, self.nodes = pools, list(machines)
        self.settings = Settings(**settings)
        self.now_ns = 10_000 * SECOND
        self.pods = {}
        self.more = {}  # further fields of the snapshot
        self.evicted = []
        self._numbers = itertools.count()

    def submit(self, pool, count=1, priority=LOW, slices=CARD, gpus=1, gang=None, parts=None, **fields):
        request = {name: fields.pop(name) for name in Request._fields if name in fields}
        parts = parts or (Request(gpus=gpus, slices=slices, **request),)
        gang = Gang(gang, count) if isinstance(gang, str) else gang
        keys = [f"{pool}-{next(self._numbers):04}" for _ in range(count)]
        for key in keys:
            self.pods[key] = PoolPod(key, pool, priority, self.now_ns, parts, gang=gang, **fields)
        return keys

    def run(self, pool, *gpus, ran_seconds=3600, **fields):
        """One bound pod on each of these GPUs."""
        keys = self.submit(pool, len(gpus), **fields)
        for key, uuid in zip(keys, gpus, strict=True):
            place = Placement(self.pods[key].parts[0], uuid.split("/")[0], (uuid,))
            self.change(key, placements=(place,), started_ns=self.now_ns - ran_seconds * SECOND)
        return keys

    def change(self, key, **fields):
        self.pods[key] = self.pods[key]._replace(**fields)

    def remove(self, *keys):
        for key in keys:
            del self.pods[key]

    def wait(self, seconds):
        self.now_ns += seconds * SECOND

    def snapshot(self):
        snapshot = Snapshot(self.now_ns, self.pools, self.nodes, list(self.pods.values()), self.settings)
        return dataclasses.replace(snapshot, **self.more)

    def decide(self):
        """A pass whose promises are stored, and no more."""
        decisions = decide(self.snapshot())
        self.more["owed_since_ns"] = decisions.owed_since_ns
        for key, promise in decisions.promises.items():
            self.change(key, promise=promise)
        return decisions

    def evict(self, key):
        self.change(key, leaving_since_ns=self.now_ns)
        self.evicted.append(self.pods[key])

    def bind(self, key):
        self.change(key, placements=self.pods[key].promise.placements, started_ns=self.now_ns)

    def step(self, seconds=1):
        """Those that were leaving are gone; then a pass, all of which is carried out."""
        self.remove(*[key for key, pod in self.pods.items() if pod.leaving_since_ns is not None])
        decisions = self.decide()
        for eviction in decisions.evictions:
            self.evict(eviction.victim)
        for key in decisions.ready:
            self.bind(key)
        self.wait(seconds)
        return decisions

    def settle(self):
        for _ in range(20):
            decisions = self.step()
            if not (decisions.promises or decisions.evictions or decisions.ready):
                return decisions
        raise AssertionError("the passes never come to rest")

    def bound(self, keys):
        return [key for key in keys if key in self.pods and self.pods[key].placements]

    def in_use(self, priority=None):
        """Slices by pool, as GPUs."""
        slices = Counter()
        for pod in self.pods.values():
            if pod.placements and priority in (None, pod.priority):
                slices[pod.pool] += sum(part.gpus * part.slices for part in pod.parts)
        return {pool: count / CARD for pool, count in slices.items()}


def victims(decisions):
    return sorted(eviction.victim for eviction in decisions.evictions)
