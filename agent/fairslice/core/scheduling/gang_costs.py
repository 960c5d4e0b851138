"""Keeps a gang's members close: on one node, else in one NVLink domain, else in one zone."""

from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from fairslice.core.placement.fit import Candidates
from fairslice.core.placement.model import WHOLE_MILLI, Floats

# In GPUs, as a policy's costs are: for a node, a domain or a zone that could hold none of the gang.
WEIGHT = 2.0
ZONE_LABEL = "topology.kubernetes.io/zone"


class Mates(NamedTuple):
    """The other members of a pod's gang."""

    by_node: Mapping[str, int]  # where they are bound, or have a place held
    zone_label: str


def copies(candidates: Candidates) -> Floats:
    """For each node, about how many such pods fit."""
    cluster, request, columns = candidates.cluster, candidates.request, candidates.columns
    taken_milli = np.clip(candidates.room_milli - candidates.room_after_milli, 1, WHOLE_MILLI)
    by_gpus = (np.maximum(candidates.room_milli // taken_milli, 1) * candidates.gpu_fits).sum(axis=0) // max(
        request.gpus, 1
    )
    by_cpu = cluster.free_cpu_milli[columns] // max(request.cpu_milli, 1)
    by_memory = cluster.free_host_memory_mib[columns] // max(request.host_memory_mib, 1)
    found: Floats = np.minimum(np.minimum(by_cpu, by_memory), by_gpus if request.gpus else np.inf)
    return found


def costs_apart(
    names: Sequence[str], fitting: Floats, mates: Mates, area_of: Callable[[str], Hashable]
) -> Floats:
    """The less of the gang a node's area holds or could hold, the more. A node of no area is one by
    itself."""
    areas, size = [area_of(name) or (name,) for name in names], sum(mates.by_node.values()) + 1
    present, room = Counter[Hashable](), Counter[Hashable]()
    for name, count in mates.by_node.items():
        present[area_of(name) or (name,)] += count
    for area, count in zip(areas, fitting.tolist(), strict=True):
        room[area] += int(count)
    here, free = (np.array([each[area] for area in areas]) for each in (present, room))
    costs: Floats = WEIGHT * (1 - np.minimum(here + free, size) / size) + (1 - here / size)
    return costs
