"""What Placement should say of each node: its GPUs, and how much of them each project holds."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from fairslice.core.placement.model import WHOLE_MILLI
from fairslice.core.reports.node_reports import GpuReport
from fairslice.core.scheduling.cache import SchedulerCache
from fairslice.core.units import MIB, SLICE_BYTES

_CUSTOM = "CUSTOM_FAIRSLICE_"
GPU_MILLI, MEMORY_MIB = RESOURCE_CLASSES = _CUSTOM + "GPU_MILLI", _CUSTOM + "GPU_MEMORY_MB"
MODEL_TRAIT = _CUSTOM + "MODEL_"

Amounts = Mapping[str, int]  # by resource class; none is 0


class ProviderInventory(NamedTuple):
    """Placement refuses allocations above (total - reserved) * allocation_ratio."""

    total: int
    reserved: int
    allocation_ratio: float


class Provider(NamedTuple):
    inventories: Mapping[str, ProviderInventory]  # by resource class
    traits: frozenset[str]
    allocations: Mapping[str, Amounts]  # by project


def providers(cache: SchedulerCache, projects: Mapping[str, str]) -> dict[str, Provider]:
    """By node. `projects` is by namespace."""
    cards = {(node, gpu.uuid): gpu for node, report in cache.reports.items() for gpu in report.gpus}
    held = defaultdict[str, dict[str | None, Counter[str]]](lambda: defaultdict(Counter))
    for uid, placements in cache.placements.items():
        if (workload := cache.pods.get(uid)) and workload.node:
            for request, node, uuids in placements:
                for card in (cards.get((node, gpu)) for gpu in uuids):
                    if card and card.slices:
                        amounts = _amounts(request.milli_on(card.slices) * card.part, request.slices)
                        held[node][projects.get(workload.pod.namespace)] += amounts
    return {
        node: _provider(gpus, held[node])
        for node, report in cache.reports.items()
        if (gpus := [gpu for gpu in report.gpus if gpu.slices])
    }


def _provider(gpus: list[GpuReport], held: Mapping[str | None, Counter[str]]) -> Provider:
    """What is out of service, or held for no project, is reserved: it must not look free."""
    allocations = {project: dict(amounts) for project, amounts in held.items() if project and amounts}
    totals, closed = _whole(gpus), _whole([gpu for gpu in gpus if not gpu.healthy]) + Counter(held.get(None))
    inventories = {}
    for kind, total in totals.items():
        # Pods run on, on a card that is out of service. And each is charged the larger of its parts of memory
        # and of time, so the charges on one card can add up to two. Placement must take both as they are.
        used = sum(amounts.get(kind, 0) for amounts in allocations.values())
        reserved, ratio = max(0, min(closed[kind], total - used)), max(1, math.ceil(used / total))
        inventories[kind] = ProviderInventory(total, reserved, ratio)
    models = {re.sub("[^A-Z0-9]+", "_", gpu.model.upper()).strip("_")[:200] for gpu in gpus}
    return Provider(inventories, frozenset(MODEL_TRAIT + model for model in models), allocations)


def _whole(gpus: list[GpuReport]) -> Counter[str]:
    return _amounts(sum(gpu.part for gpu in gpus) * WHOLE_MILLI, sum(gpu.slices for gpu in gpus))


def _amounts(milli: float, slices: int) -> Counter[str]:
    return Counter({GPU_MILLI: round(milli), MEMORY_MIB: slices * SLICE_BYTES // MIB})
