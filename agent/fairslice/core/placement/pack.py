"""`pack`: put a pod where it takes the least from the pods that are likely to follow it.

Free capacity has a worth, in GPUs, which a forecast takes from the pods already seen. The cost of a place is
the worth that the pod would destroy there. Nothing that fits is refused, and nothing is ever moved.
"""

from collections import Counter, deque

import numpy as np

from fairslice.core.placement.cluster import Cluster
from fairslice.core.placement.fit import Candidates
from fairslice.core.placement.forecast import Forecast
from fairslice.core.placement.model import WHOLE_MILLI, Floats, Ints, Request
from fairslice.core.placement.policy import Choices, cheapest_gpus, use_costs

REMEMBERED_PODS = 4096
PODS_PER_FORECAST = 512

# Above the weight of measured use, so that only a latency-sensitive pod opens a GPU just to find quiet.
EMPTY_GPU_WORTH = 0.05
# And this much more, times the part by which it is larger than the smallest card. A size is a smaller part of
# a larger card, which would otherwise always seem the cheaper to open. Any weight above 1 undoes that.
LARGE_CARD_WEIGHT = 1.25
# Times the square of the number of GPUs that have the same room: they all wait for the same few pods.
CROWDING_WEIGHT = 0.001
# Keeps pods that could go anywhere off the cards that others cannot do without.
SCARCITY_WEIGHT = 0.5
# Stranding by host memory, beside 1 for CPU, which is what runs out first on most GPU nodes.
HOST_MEMORY_WEIGHT = 0.3
# More serves large pods better when pods come and go, but packs a filling cluster less tightly.
LARGE_POD_WEIGHT = 0.3
# For each GPU that a node has. Unless small pods go to small nodes first, a large node that they have
# entered never empties again. It costs some packing, so it shrinks as large pods fall below this part of
# the demand.
NODE_SIZE_WEIGHT = 0.02
LARGE_POD_DEMAND = 0.15
# For each empty GPU of a node: of two nodes of one size, finish the fuller. The more of the demand large
# pods are, beyond the part above, the more it pays to let the emptier one drain.
EMPTY_NODE_WEIGHT = 0.002
DRAINING_WEIGHT = 0.04

# Pods that another scheduler places will take some of a node's free CPU. For each part of the reserved CPU
# that they hold already, so many parts of what is free are not counted on, up to a bound.
OTHERS_CPU_WEIGHT, MOST_CPU_FOR_OTHERS = 1.5, 0.7


class Pack:
    def __init__(self) -> None:
        self._recent: deque[Request] = deque(maxlen=REMEMBERED_PODS)
        self._seen = 0
        self._costs: _Costs | None = None

    def observe(self, request: Request) -> None:
        if request.gpus:
            self._recent.append(request)
            self._seen += 1
            # Also at each power of two, as the first few pods say the most.
            if self._seen % PODS_PER_FORECAST == 0 or self._seen.bit_count() == 1:
                self._costs = None

    def choose(self, candidates: Candidates, now_ns: int) -> Choices:
        costs = self._current_costs(candidates.cluster)
        gpu_costs = costs.of_gpus(candidates) + use_costs(candidates, now_ns)
        chosen_costs, positions = cheapest_gpus(candidates, gpu_costs)
        # Rounded, so that nodes which are alike tie whatever the order of the additions.
        return Choices((chosen_costs + costs.of_nodes(candidates, positions)).round(9), positions)

    def _current_costs(self, cluster: Cluster) -> "_Costs":
        if self._costs is None or not self._costs.forecast.describes(cluster):
            self._costs = _Costs(Forecast(cluster, Counter(self._recent)))
        return self._costs


class _Costs:
    def __init__(self, forecast: Forecast) -> None:
        self.forecast = forecast
        # Both tables are by type of card and by room.
        rooms = np.arange(WHOLE_MILLI + 1) / WHOLE_MILLI
        self._worth = forecast.room_worth + SCARCITY_WEIGHT * forecast.scarcity[:, None] * rooms
        self._worth[:, WHOLE_MILLI] += EMPTY_GPU_WORTH + LARGE_CARD_WEIGHT * forecast.largeness
        # A room that is mostly waste waits for no pod, so others like it do it no harm.
        self._crowding = CROWDING_WEIGHT * ((forecast.room_worth >= rooms / 2) & (rooms > 0) & (rooms < 1))
        self._size_weight = NODE_SIZE_WEIGHT * min(forecast.large_pods.demand / LARGE_POD_DEMAND, 1)
        beyond = forecast.large_pods.demand - LARGE_POD_DEMAND
        self._empty_weight = max(EMPTY_NODE_WEIGHT, DRAINING_WEIGHT * beyond)

    def of_gpus(self, candidates: Candidates) -> Floats:
        """For each GPU, the worth of its room less the worth of what the pod would leave."""
        room, room_after = candidates.room_milli, candidates.room_after_milli
        row_start = candidates.card_type * (WHOLE_MILLI + 1)
        now, after = row_start + room, row_start + room_after
        # As a GPU leaves or joins n that are alike, n squared falls by 2n - 1 or rises by 2n + 1.
        twice_alike = 2.0 * candidates.cluster.gpus_by_room
        lost = self._worth.take(now) - self._crowding.take(now) * (twice_alike.take(room) - 1)
        gained = self._worth.take(after) - self._crowding.take(after) * (twice_alike.take(room_after) + 1)
        costs: Floats = lost - gained
        return costs

    def of_nodes(self, candidates: Candidates, positions: Ints) -> Floats:
        """For each node, the GPUs that the pod would strand and the large pods that it would shut out."""
        cluster, request, columns = candidates.cluster, candidates.request, candidates.columns
        room, chosen = candidates.room_milli, (positions, np.arange(len(columns)))
        room_after = room.copy()
        room_after[chosen] = candidates.room_after_milli[chosen]

        # Each array holds the nodes as they are and then as they would be, to be weighed in one pass.
        rooms = np.concatenate((room, room_after), axis=1)
        free_gpus, empty_gpus = rooms.sum(axis=0) / WHOLE_MILLI, (rooms == WHOLE_MILLI).sum(axis=0)
        cpu_milli, memory_mib = cluster.free_cpu_milli[columns], cluster.free_host_memory_mib[columns]
        cpu_milli = np.concatenate((cpu_milli, cpu_milli - request.cpu_milli))
        memory_mib = np.concatenate((memory_mib, memory_mib - request.host_memory_mib))
        cpu_left = 1 - min(OTHERS_CPU_WEIGHT * cluster.others_part(), MOST_CPU_FOR_OTHERS)
        counted_milli: Floats = cpu_milli.astype(np.float64) * cpu_left
        waste_before, waste_after = (
            self.forecast.cpu.stranded_gpus(free_gpus, counted_milli)
            + HOST_MEMORY_WEIGHT * self.forecast.host_memory.stranded_gpus(free_gpus, memory_mib)
            - LARGE_POD_WEIGHT * self.forecast.large_pods.worth_gpus(empty_gpus, cpu_milli, memory_mib)
        ).reshape(2, -1)

        gpu_counts = (candidates.card_type >= 0).sum(axis=0)
        order = self._size_weight * gpu_counts + self._empty_weight * empty_gpus[: len(columns)]
        costs: Floats = waste_after - waste_before + order
        return costs
