"""Placing by NVLink, PCIe and NUMA: in the extender, in the pools, and on a node with no controller."""

import itertools
import random

import pytest

from fairslice.core.allocation import slices
from fairslice.core.devices.links import Links, groups_of
from fairslice.core.placement.fit import Lack
from fairslice.core.placement.model import GpuCapacity, Node, Placement, Request
from fairslice.core.placement.placer import POLICIES, Placer
from fairslice.core.pools.model import PoolLimits
from tests.core.pools.rig import FIRM, Cluster, victims


def machine(name, gpus, group_size=0):
    def links(at):
        return Links(nvlink_group=at // group_size * group_size if group_size else None, numa_node=at // 4)

    return Node(
        name,
        64_000,
        1 << 20,
        tuple(GpuCapacity(f"{name}/{at}", "A", 100, links=links(at)) for at in range(gpus)),
    )


def placer_with(*nodes, taken=(), policy="pack"):
    placer = Placer(POLICIES[policy]())
    for each in nodes:
        placer.cluster.set_node(each)
    for gpu in taken:
        placer.cluster.reserve(gpu, Placement(Request(slices=100), gpu.split("/")[0], (gpu,)))
    return placer


def best(placer, gpus, **fields):
    found = placer.rank(Request(gpus=gpus, slices=100, **fields), 0).best()
    return found and sorted(found.gpus)


def test_a_mesh_is_cut_into_groups_that_are_joined_each_to_each():
    assert groups_of(range(9), lambda a, b: a // 4 == b // 4 or b - a == 4) == {
        at: at // 4 * 4 for at in range(8)
    }


@pytest.mark.parametrize("policy", POLICIES)
def test_it_takes_a_linked_set_on_any_node_and_else_the_closest(policy):
    nodes = machine("plain", 2), machine("n", 8, 2)
    assert best(placer_with(*nodes, taken=["n/0", "n/3", "n/4"], policy=policy), 2) == ["n/6", "n/7"]
    broken = placer_with(nodes[1], taken=["n/0", "n/2", "n/3", "n/5", "n/6"], policy=policy)
    assert best(broken, 2) == ["n/4", "n/7"]
    assert best(broken, 2, needs_nvlink=True) is None
    assert broken.refusals(Request(gpus=2, slices=100, needs_nvlink=True), ["n"])["n"].lack is Lack.LINKS


def test_more_gpus_than_a_group_has_are_whole_groups_and_a_large_group_is_spared():
    assert best(placer_with(machine("n", 8, 2), taken=["n/0", "n/5"]), 4) == ["n/2", "n/3", "n/6", "n/7"]
    assert best(placer_with(machine("n", 8, 4), taken=["n/4"]), 2) == ["n/5", "n/6"]


@pytest.mark.parametrize("policy", POLICIES)
def test_a_small_pod_breaks_no_pair_while_a_broken_one_has_an_empty_gpu(policy):
    assert best(placer_with(machine("n", 8, 2), taken=["n/4"], policy=policy), 1) == ["n/5"]


@pytest.mark.parametrize("seed", range(30))
def test_a_linked_set_is_found_by_all_three_whenever_there_is_one(seed):
    draw = random.Random(seed)
    node, count = machine("n", 8, draw.choice([2, 4, 8])), draw.choice([2, 2, 3, 4])
    links = {gpu.uuid: gpu.links for gpu in node.gpus}
    taken = draw.sample(list(links), draw.randint(0, 8 - count))
    free = [gpu for gpu in links if gpu not in taken]

    def is_linked(gpus):
        return bool(gpus) and len({links[gpu].nvlink_group for gpu in gpus}) == 1

    cluster = Cluster({"a": PoolLimits()}, [node])
    cluster.run("default", *taken)
    [key] = cluster.submit("a", gpus=count, needs_nvlink=True)
    promise = cluster.decide().promises.get(key)
    ids = [each for gpu in free for each in slices.slice_ids(gpu, 100)]
    choices = [
        best(placer_with(node, taken=taken), count),
        best(placer_with(node, taken=taken), count, needs_nvlink=True),
        promise and promise.placements[0].gpus,
        slices.count_by_gpu(slices.choose(ids, [], 100 * count, dict.fromkeys(links, 100), links)),
    ]
    assert list(map(is_linked, choices)) == [any(map(is_linked, itertools.combinations(free, count)))] * 4


def test_room_for_a_pod_that_needs_nvlink_is_made_within_one_group():
    cluster = Cluster({"a": PoolLimits(None, 2)}, [machine("n", 4, 2)])
    cluster.run("default", "n/0", priority=60)
    [cheaper] = cluster.run("default", "n/3")
    cluster.submit("a", 1, FIRM, gpus=2, needs_nvlink=True)
    assert victims(cluster.decide()) == [cheaper]
