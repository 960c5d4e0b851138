"""Pods that never run, by which an autoscaler learns of a need that it cannot see.

An autoscaler judges by nodes' totals, and asks no extender. To it, a pod fits wherever enough slices are
free, even if they lie on several GPUs or on one whose time is taken. A stand-in asks for the same, but on a
node that has no GPU pod yet.
"""

import json
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from fairslice.core.ecosystem import nvidia
from fairslice.core.placement.model import WHOLE_PPM, GpuType, Node, Request
from fairslice.core.requests.mutable_pod import NVIDIA_GPU
from fairslice.core.requests.request import GANG, GPU_POD, RESOURCE
from fairslice.core.scheduling import constraints
from fairslice.core.scheduling.cache import SchedulerCache
from fairslice.core.scheduling.objects import PodInfo

NO_SCHEDULER = "fairslice-stand-in"
_ZONE = "topology.kubernetes.io/zone"
# An autoscaler knows the first of a node that it has yet to make, and the second of one that it copies.
_KIND_LABELS = ("node.kubernetes.io/instance-type", nvidia.PRODUCT)

Spec = dict[str, Any]


def hidden_pods(
    cache: SchedulerCache, waiting: Sequence[PodInfo], offered: Mapping[str, Collection[str]]
) -> list[PodInfo]:
    """Those that an autoscaler would place on the nodes that there are. `offered` has the nodes that pass all
    the scheduler's own checks. If it cannot place a whole gang, it adds nodes by itself."""
    free = {
        name: count
        for name in cache.reports.keys() & cache.hosts
        if (count := cache.stated_free_slices(name))
    }
    hidden, seen_gangs = [], set()
    for each in waiting:
        names, needed = offered.get(each.uid, ()), each.stated_slices
        if node := next((name for name, count in free.items() if count >= needed and name in names), None):
            free[node] -= needed
            hidden.append(each)
        elif gang := each.pod.labels.get(GANG):
            seen_gangs.add((each.pod.namespace, gang))
    return [each for each in hidden if (each.pod.namespace, each.pod.labels.get(GANG)) not in seen_gangs]


def has_no_node(cache: SchedulerCache, workload: PodInfo) -> bool:
    """Whether no node could take it even if it were empty."""
    spec, parts = json.loads(workload.constraints), cache.demand(workload.uid).parts
    hosts = (cache.hosts[name] for name, node in cache.nodes.items() if _has_cards_for(parts, node))
    return not any(constraints.allows(spec, host.name, host.labels, host.taints) for host in hosts)


def for_room(cache: SchedulerCache, workload: PodInfo, offered: Collection[str]) -> Spec:
    parts = cache.demand(workload.uid).parts
    slices = sum(part.gpus * _least_slices(part, cache.cards) for part in parts)
    more = list(_not_of_unfit_kinds(cache, parts))
    zones = {cache.hosts[name].labels.get(_ZONE, "") for name in offered if name in cache.hosts}
    if workload.has_claims and zones and "" not in zones:  # its volumes may be in one zone
        more.append({"key": _ZONE, "operator": "In", "values": sorted(zones)})
    spec = _spec(workload, {RESOURCE: str(slices)}, more)
    apart = {
        "labelSelector": {"matchLabels": {GPU_POD: "true"}},
        "namespaceSelector": {},
        "topologyKey": "kubernetes.io/hostname",
    }
    spec["affinity"]["podAntiAffinity"] = {constraints.REQUIRED: [apart]}
    return spec


def for_empty_group(cache: SchedulerCache, workload: PodInfo, selector: Mapping[str, str]) -> Spec:
    """Of a group with no nodes, some autoscalers know only how many whole GPUs each would have."""
    parts = cache.demand(workload.uid).parts
    gpus = {NVIDIA_GPU: str(max(part.gpus for part in parts))}
    spec = _spec(workload, gpus, list(_not_of_unfit_kinds(cache, parts)))
    return spec | {"nodeSelector": {**spec["nodeSelector"], **selector}}


def _least_slices(part: Request, cards: Collection[GpuType]) -> int:
    """Its part of the time counts as memory, so that a new node gets no more stand-ins than it could
    serve."""
    sizes = [card.slices for card in cards if _would_do(part, card)]
    needs = (max(part.slices_on(size), part.time_ppm_on(size) * size // WHOLE_PPM) for size in sizes)
    return min(needs, default=part.slices)


def _would_do(part: Request, card: GpuType) -> bool:
    return part.accepts(card) and card.slices >= part.slices


def _has_cards_for(parts: Sequence[Request], node: Node) -> bool:
    return all(sum(_would_do(part, gpu.type) for gpu in node.gpus) >= part.gpus for part in parts)


def _not_of_unfit_kinds(cache: SchedulerCache, parts: Sequence[Request]) -> Iterator[Spec]:
    """Another node like those whose cards will not do would not help."""
    fits = {name: _has_cards_for(parts, node) for name, node in cache.nodes.items() if node.gpus}
    for key in _KIND_LABELS:
        fit, unfit = (
            {cache.hosts[n].labels.get(key, "") for n in fits if fits[n] is side} for side in (True, False)
        )
        if values := sorted(unfit - fit - {""}):
            yield {"key": key, "operator": "NotIn", "values": values}


def _spec(workload: PodInfo, gpus: Mapping[str, str], requirements: list[Spec]) -> Spec:
    allowed = json.loads(workload.constraints)
    terms = [
        term | {"matchExpressions": term.get("matchExpressions", []) + requirements}
        for term in allowed["terms"] or [{}] * bool(requirements)
    ]
    required = {constraints.REQUIRED: {"nodeSelectorTerms": terms}}
    requests = {"cpu": f"{workload.cpu_milli}m", "memory": f"{workload.host_memory_mib}Mi", **gpus}
    resources = {"requests": requests, "limits": dict(gpus)}
    return {
        "schedulerName": NO_SCHEDULER,
        "automountServiceAccountToken": False,
        "containers": [{"name": "stand-in", "image": "never-pulled", "resources": resources}],
        "nodeSelector": allowed["nodeSelector"],
        "tolerations": allowed["tolerations"],
        "affinity": {"nodeAffinity": required} if terms else {},
    }
