"""While some nodes still run NVIDIA's plugin: which kind of node a plain request for GPUs goes to.

A pod's limits cannot change, and the two kinds offer different resources. So the webhook chooses by the room
that there is, and a pod for which that turns out wrong has to be made again.
"""

import contextlib
import json
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from fairslice.core.ecosystem import nvidia
from fairslice.core.errors import InputError
from fairslice.core.pools.model import WaitReason
from fairslice.core.requests.mutable_pod import DEFAULT_SCHEDULER, NVIDIA_GPU, MutablePod
from fairslice.core.requests.pods import peak
from fairslice.core.requests.request import PREFIX, SERVED_BY
from fairslice.core.requests.selectors import Json
from fairslice.core.scheduling import constraints
from fairslice.core.scheduling.cache import SchedulerCache
from fairslice.core.scheduling.objects import NodeInfo, PodInfo

Side = Literal["fairslice", "nvidia"]
MOST_WAITING_PODS = 500  # that are counted against the room


class Ask(NamedTuple):
    resource: str
    amount: int  # 0 for HKube's part of a GPU, which only names a node
    pod: PodInfo
    node: str = ""


def is_plain(draft: MutablePod) -> bool:
    """Whether it has none of our keys, which only our nodes could honour."""
    keys = [*draft.labels, *draft.annotations, *(key for each in draft.limits.values() for key in each)]
    return not any(key.startswith(PREFIX) and key != SERVED_BY for key in keys)


def ask_of(draft: MutablePod, pod: PodInfo) -> Ask:
    counts = {name: nvidia.requested(draft, name) for name in draft.limits}
    resource = next((key for each in counts.values() for key in each), NVIDIA_GPU)
    count = peak((each.get(resource, 0), draft.kinds[name]) for name, each in counts.items())
    return Ask(resource, count, pod, draft.node)


def has_nvidia_nodes(cache: SchedulerCache) -> bool:
    others = (host for name, host in cache.hosts.items() if name not in cache.injections)
    return any(count and nvidia.is_resource(key) for host in others for key, count in host.devices.items())


class Room:
    """The whole GPUs of each node at one moment. `tolerations` are those that the webhook adds."""

    def __init__(self, cache: SchedulerCache, tolerations: Sequence[Json]) -> None:
        self._cache, self._tolerations = cache, tolerations
        self._allowed: dict[tuple[Side, str], list[str]] = {}
        self._whole = {
            name: [gpu for gpu in report.gpus if gpu.healthy and gpu.slices and gpu.part == 1]
            for name, report in cache.reports.items()
            if name in cache.injections
        }
        self._taken, self._cpu_milli, self._memory_mib = Counter[str](), Counter[str](), Counter[str]()
        for each in cache.pods.values():
            if each.node and not each.pod.ended:
                self._book(each.node, 0 if each.node in self._whole else each.nvidia_gpus, each)
        in_use = {(p.node, gpu) for each in cache.placements.values() for p in each for gpu in p.gpus}
        self._taken.update(node for node, _ in in_use if node in self._whole)

    def choose(self, ask: Ask) -> Side | None:
        """None if no node of NVIDIA's could ever run it. Pods that already wait come first."""
        if not self._holds("nvidia", ask):
            return None
        for _, side, earlier in self._waiting():
            self._take(side, earlier)
        if self._free("fairslice", ask):
            return "fairslice"
        return "nvidia" if self._free("nvidia", ask) or not self._holds("fairslice", ask) else "fairslice"

    def stranded(self) -> Iterator[tuple[PodInfo, Side]]:
        """Each pod that waits for one kind of node, and would now be sent to the other; and that other."""
        left = [(pod, side, ask) for pod, side, ask in self._waiting() if not self._take(side, ask)]
        for pod, side, ask in left:
            other: Side = "nvidia" if side == "fairslice" else "fairslice"
            if self._take(other, ask) or (self._holds(other, ask) and not self._holds(side, ask)):
                yield pod, other

    def _waiting(self) -> Iterator[tuple[PodInfo, Side, Ask]]:
        cache = self._cache
        waiting = [
            each
            for each in cache.pods.values()
            if (each.nvidia_gpus and each.scheduler == DEFAULT_SCHEDULER)
            or (each.ours and SERVED_BY in each.pod.labels)
            if not (each.node or each.uid in cache.placements or each.pod.ended or each.leaving_since_s)
            and (not each.told or each.told[0] in (WaitReason.ROOM.value, "Admitted"))
        ]
        for each in sorted(waiting, key=lambda each: (each.created_s, each.pod.name))[:MOST_WAITING_PODS]:
            if each.nvidia_gpus:
                yield each, "nvidia", Ask(NVIDIA_GPU, each.nvidia_gpus, each)
                continue
            with contextlib.suppress(InputError):
                count = sum(part.gpus for part in cache.demand(each.uid).parts)
                yield each, "fairslice", Ask(NVIDIA_GPU, count, each)

    def _take(self, side: Side, ask: Ask) -> bool:
        if node := self._free(side, ask):
            self._book(node, ask.amount, ask.pod)
        return bool(node)

    def _book(self, node: str, gpus: int, pod: PodInfo) -> None:
        self._taken[node] += gpus
        self._cpu_milli[node] += pod.cpu_milli
        self._memory_mib[node] += pod.host_memory_mib

    def _free(self, side: Side, ask: Ask) -> str | None:
        for host, gpus in self._large_enough(side, ask):
            if (
                gpus - self._taken[host.name] >= ask.amount
                and host.cpu_milli - self._cpu_milli[host.name] >= ask.pod.cpu_milli
                and host.host_memory_mib - self._memory_mib[host.name] >= ask.pod.host_memory_mib
            ):
                return host.name
        return None

    def _holds(self, side: Side, ask: Ask) -> bool:
        return any(self._large_enough(side, ask))

    def _large_enough(self, side: Side, ask: Ask) -> Iterator[tuple[NodeInfo, int]]:
        """Each node that could run it if it were empty, with its GPUs."""
        pod = ask.pod
        if (side, pod.constraints) not in self._allowed:
            self._allowed[side, pod.constraints] = list(self._nodes(side, json.loads(pod.constraints)))
        for node in self._allowed[side, pod.constraints]:
            host = self._cache.hosts[node]
            if side == "nvidia":
                gpus = host.devices.get(ask.resource, 0)
            else:
                gpus = len(self._whole[node]) if ask.resource == NVIDIA_GPU else 0
            has_the_rest = (
                host.cpu_milli >= pod.cpu_milli
                and host.host_memory_mib >= pod.host_memory_mib
                and all(map(host.devices.get, pod.other_devices))
            )
            if gpus >= max(ask.amount, 1) and has_the_rest and ask.node in ("", node):
                yield host, gpus

    def _nodes(self, side: Side, spec: Json) -> Iterator[str]:
        if side == "fairslice":
            spec = {**spec, "tolerations": [*spec["tolerations"], *self._tolerations]}
        for name, host in self._cache.hosts.items():
            if (name in self._whole) != (side == "fairslice"):
                continue
            # A selector on the product becomes a choice of model where the label is absent.
            gpus = self._whole.get(name)
            product = {nvidia.PRODUCT: nvidia.product_label(gpus[0].model)} if gpus else {}
            if constraints.allows(spec, name, {**product, **host.labels}, host.taints):
                yield name
