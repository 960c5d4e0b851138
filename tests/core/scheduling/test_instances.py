"""A MIG instance is a device of its own, and only a part of a GPU."""

from collections import Counter

import pytest

from fairslice.core.placement.model import GpuType
from fairslice.core.placement.placer import Placer
from fairslice.core.pools.capacity import FreeCapacity
from fairslice.core.pools.model import PoolLimits
from fairslice.core.scheduling.cache import SchedulerCache
from tests.core.pools.rig import FIRM, Cluster
from tests.core.scheduling.test_admission import A10, draft, parts
from tests.core.scheduling.test_cache import add_node

SEVENTH = {"model": "A100 MIG 1g.10gb", "slices": 38, "part": 1 / 7}


@pytest.fixture
def nodes():
    return list(add_node(SchedulerCache(Placer()), "n", *[SEVENTH] * 14).nodes.values())


@pytest.mark.parametrize("size", [{"slices": 38}, {"slices": 2, "time_ppm": 1_000_000}])
def test_seven_sevenths_cost_a_pool_one_gpu(nodes, size):
    assert FreeCapacity(nodes).capacity_ppm == pytest.approx(2_000_000, abs=14)
    cluster = Cluster({"a": PoolLimits(None, 1, 1, 1)}, nodes)
    pods = cluster.submit("a", 14, FIRM, **size)
    cluster.settle()
    assert len(cluster.bound(pods)) == 7


def test_a_pod_of_two_gpus_gets_no_instances(nodes):
    cluster = Cluster({"a": PoolLimits(None, 2, 1, 2)}, nodes)
    pods = cluster.submit("a", slices=4, gpus=2)
    cluster.settle()
    assert not cluster.bound(pods)


def test_a_fraction_is_of_a_whole_card_and_a_model_can_name_a_profile():
    instance = GpuType("A100 MIG 1g.10gb", 38, 142_857)
    cards = Counter({A10: 1, instance: 7})
    (half,) = parts(draft({"fraction": 0.5}), cards=cards)
    assert (half.slices, half.accepts(instance)) == (44, False)
    (named,) = parts(draft({"gpu-model": "1g.10gb"}, main={"gpu-memory": "1Gi"}), cards=cards)
    assert [named.accepts(card) for card in cards] == [False, True]
