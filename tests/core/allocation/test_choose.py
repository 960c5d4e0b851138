"""One node's GPUs are chosen in plain Python, and a whole cluster's with NumPy. The two must agree."""

import random

import numpy as np
import pytest

from fairslice.core.allocation.choose import choose_gpus
from fairslice.core.placement.cluster import Cluster
from fairslice.core.placement.fit import find_candidates
from fairslice.core.placement.model import NEVER, Placement
from fairslice.core.placement.policy import cheapest_gpus
from fairslice.core.pools.capacity import BOTH, FreeCapacity
from tests.core.placement.builders import node, pod


def test_the_cheapest_gpus_that_fit_are_chosen_and_among_equals_the_fullest():
    free, needed = [(8, 5), (4, 5), (6, 5), (3, 9), (9, 1)], [(4, 2)] * 5
    assert choose_gpus(free, needed, 2) == [1, 2]
    assert choose_gpus(free, needed, 2, costs=[0, 1, 1, 0, 0]) == [0, 1]
    assert choose_gpus(free, needed, 4) is None


@pytest.mark.parametrize("seed", range(40))
def test_the_pools_and_the_extender_see_the_same_free_capacity_and_choose_the_same_gpus(seed):
    chance = random.Random(seed)

    def request(gpus):
        return pod(chance.randint(1, 12), gpus, chance.choice((None, 0.1, 0.6)))

    nodes = [
        node(name, *chance.choices((16, 24), k=chance.randint(2, 4)), model=chance.choice("AAB"))
        for name in "abcdef"
    ]
    cluster, capacity = Cluster(), FreeCapacity(nodes)
    for each in nodes:
        cluster.set_node(each)
    for key in range(12):
        host = chance.choice(nodes)
        placement = Placement(request(1), host.name, (chance.choice(host.gpus).uuid,))
        cluster.reserve(key, placement)
        capacity.book(capacity.reservation((placement,)).claims, BOTH, 1)

    wanted = request(chance.randint(1, 2))._replace(models=frozenset(chance.choice(("", "A"))))
    times_ppm = [
        wanted.time_ppm_on(each.slices) if wanted.accepts(each) else NEVER for each in capacity.cards
    ]
    costs = [chance.random() for _ in range(len(cluster.card_type))]
    one_by_one = {}
    for machine in capacity.machines:
        gpus = list(machine.gpus.values())
        free, needed = (
            [gpu.free_at_once() for gpu in gpus],
            [(wanted.slices, times_ppm[g.card]) for g in gpus],
        )
        if chosen := choose_gpus(free, needed, wanted.gpus, costs):
            one_by_one[machine.name] = chosen

    candidates = find_candidates(cluster, wanted)
    positions = cheapest_gpus(candidates, np.array(costs)[:, None]).positions
    assert dict(zip(cluster.names(candidates.columns), positions.T.tolist(), strict=True)) == one_by_one
