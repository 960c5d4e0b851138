"""Guarantees, weights and maximums."""

import math
import random

import pytest

from fairslice.core.pools import serving
from fairslice.core.pools.decide import decide
from fairslice.core.pools.model import EvictionCause, PoolLimits, Wait, WaitReason
from fairslice.core.shares import Share, divide
from fairslice.core.units import SECOND
from tests.core.pools.rig import FIRM, LOW, Cluster, node, nodes

A_AND_B = {"a": PoolLimits(None, 30, 1, 70), "b": PoolLimits(None, 50, 3)}
HOUR = 3600 * SECOND


def hundred_gpus(pools=A_AND_B, **settings):
    return Cluster(pools, nodes(25, 4), **settings)


def running(a_firm, a_preemptible, b_firm):
    cluster = hundred_gpus()
    cluster.submit("a", a_firm, FIRM), cluster.submit("a", a_preemptible), cluster.submit("b", b_firm, FIRM)
    cluster.settle()
    assert sum(cluster.in_use().values()) == 100
    cluster.wait(3600)
    return cluster


@pytest.mark.parametrize(("pool", "firm", "total"), [("a", 30, 70), ("b", 50, 100)])
def test_a_pool_alone_fills_its_guarantee_with_firm_work_and_borrows_up_to_its_maximum(pool, firm, total):
    cluster = hundred_gpus()
    cluster.submit(pool, 150, FIRM), cluster.submit(pool, 150)
    cluster.settle()
    assert (cluster.in_use(FIRM), cluster.in_use()) == ({pool: firm}, {pool: total})


@pytest.mark.parametrize("slices", [100, 25])
def test_two_pools_that_want_everything_get_their_guarantees_and_the_rest_by_weight(slices):
    cluster = hundred_gpus()
    cluster.submit("a", 500, slices=slices), cluster.submit("b", 500, slices=slices)
    cluster.settle()
    assert cluster.in_use() == {"a": 35, "b": 65}


@pytest.mark.parametrize(
    ("state", "asker", "count"), [((30, 40, 30), "b", 4), ((25, 40, 35), "a", 5), ((25, 40, 35), "b", 5)]
)
def test_firm_work_within_its_guarantee_evicts_just_enough_of_what_is_borrowed(state, asker, count):
    cluster = running(*state)
    asked = cluster.submit(asker, count, FIRM)
    cluster.settle()
    assert [(pod.pool, pod.priority) for pod in cluster.evicted] == [("a", LOW)] * count
    assert cluster.bound(asked) == asked


def test_preemptible_work_waits_and_evicts_nothing():
    cluster = running(25, 40, 35)
    asked = cluster.submit("a", 5)
    decisions = cluster.settle()
    assert not cluster.evicted
    assert decisions.waits == {key: Wait(WaitReason.ROOM, "a", place) for place, key in enumerate(asked, 1)}


def test_a_pool_at_its_maximum_gives_up_its_own_work_even_beside_idle_gpus():
    cluster = hundred_gpus()
    cluster.submit("a", 70)
    cluster.settle(), cluster.wait(3600)
    asked = cluster.submit("a", 2, FIRM)
    assert [eviction.cause for eviction in cluster.step().evictions] == [EvictionCause.MAXIMUM] * 2
    assert not cluster.decide().ready, "the victims still run, so it would pass the maximum"
    cluster.settle()
    assert (cluster.bound(asked), cluster.in_use()) == (asked, {"a": 70})


def test_a_pool_that_borrowed_everything_yields_as_its_pods_end():
    cluster = hundred_gpus()
    first = cluster.submit("b", 300)[:100]
    cluster.settle()
    cluster.submit("a", 300)
    for at in range(0, 100, 5):
        cluster.remove(*first[at : at + 5]), cluster.step(30)
    assert (cluster.in_use(), cluster.evicted) == ({"a": 35, "b": 65}, [])


def test_taking_turns_hands_out_what_divide_computes():
    pools = {
        "a": PoolLimits(None, 10, 1, 12),
        "b": PoolLimits(None, 0, 2),
        "c": PoolLimits(None, 25, 5),
        "d": PoolLimits(None, 30),
    }
    cluster = hundred_gpus(pools)
    wanted = {"a": 100, "b": 100, "c": 100, "d": 7}
    for pool, gpus in wanted.items():
        cluster.submit(pool, gpus * 4, slices=25)
    statuses = cluster.settle().statuses
    shares = {
        name: Share(terms.guarantee_gpus, terms.weight, min(terms.maximum_gpus, wanted[name]))
        for name, terms in pools.items()
    }
    assert cluster.in_use() == pytest.approx(divide(shares, 100), abs=0.25)
    assert {name: statuses[name].fair_share_gpus for name in pools} == pytest.approx(divide(shares, 100))


def test_guarantees_above_the_capacity_shrink_in_proportion():
    cluster = Cluster(A_AND_B, nodes(10, 4))
    cluster.submit("a", 100, FIRM), cluster.submit("b", 100, FIRM)
    cluster.settle()
    assert cluster.in_use() == {"a": 15, "b": 25}


NESTED = {
    "lab": PoolLimits(None, 40, 1, 80),
    "vision": PoolLimits("lab", 10, 3),
    "speech": PoolLimits("lab", 20, 1),
    "serving": PoolLimits(None, 40, 1),
}


def test_a_parent_competes_as_one_and_its_children_divide_what_it_gets():
    cluster = hundred_gpus(NESTED)
    for pool in ("vision", "speech", "serving"):
        cluster.submit(pool, 100)
    statuses = cluster.settle().statuses
    assert cluster.in_use() == {"vision": 25, "speech": 25, "serving": 50}
    assert (statuses["lab"].in_use_gpus, statuses["lab"].waiting) == (50, 150)


def test_a_parents_maximum_binds_its_children_together():
    cluster = hundred_gpus(NESTED)
    cluster.submit("vision", 60), cluster.submit("speech", 60)
    waits = cluster.settle().waits
    assert sum(cluster.in_use().values()) == 80
    assert {(wait.reason, wait.pool) for wait in waits.values()} == {(WaitReason.MAXIMUM, "lab")}


def test_a_parents_own_firm_work_leaves_its_childrens_guarantees_alone():
    cluster = hundred_gpus(NESTED)
    cluster.submit("lab", 40, FIRM)
    cluster.settle()
    assert cluster.in_use() == {"lab": 10}


def test_a_parents_weight_is_divided_among_its_children_for_the_nodes():
    statuses = hundred_gpus(NESTED).decide().statuses
    weights = {name: statuses[name].node_weight for name in ("vision", "speech", "serving")}
    assert weights == {"vision": 0.75, "speech": 0.25, "serving": 1}


def test_work_of_an_unknown_pool_is_in_the_default_one_which_has_no_guarantee():
    cluster = hundred_gpus()
    (firm,), _ = cluster.submit("deleted", 1, FIRM), cluster.submit("deleted", 2)
    decisions = cluster.settle()
    assert decisions.waits == {firm: Wait(WaitReason.GUARANTEE, "default", 1)}
    assert decisions.statuses["default"].borrowed_gpus == 2


def test_with_no_pool_nothing_is_held_back_or_evicted():
    cluster = Cluster({}, nodes(1, 1))
    cluster.run("default", "n0/0")
    asked = cluster.submit("default", 3, FIRM)
    decisions = cluster.decide()
    assert (decisions.ready, decisions.evictions, decisions.promises) == (set(asked), [], {})


def test_a_container_is_charged_the_larger_of_its_memory_and_its_time():
    cluster = hundred_gpus({"a": PoolLimits(maximum_gpus=2)})
    asked = cluster.submit("a", 10, slices=10, time_ppm=500_000)
    assert cluster.settle().statuses["a"].in_use_gpus == 2
    assert len(cluster.bound(asked)) == 4


def test_pools_take_turns_by_their_dominant_share():
    cluster = Cluster({"a": PoolLimits(), "b": PoolLimits()}, nodes(1, 5))
    # Pool a is charged 2 GPUs, but holds only 1.1 of memory and 1.1 of time. Pool b holds 1.5 of each.
    (
        cluster.run("a", "n0/0", slices=100, time_ppm=100_000),
        cluster.run("a", "n0/1", slices=10, time_ppm=1_000_000),
    )
    cluster.run("b", "n0/2"), cluster.run("b", "n0/3", slices=50)
    _, from_a = cluster.submit("b"), cluster.submit("a")
    assert cluster.decide().ready == set(from_a)


def test_a_pool_near_its_limit_gets_the_card_on_which_the_pod_costs_less():
    cluster = Cluster(
        {"a": PoolLimits(maximum_gpus=0.5)}, [node("small", 1, slices=50), node("large", 1, slices=200)]
    )
    asked = cluster.submit("a", 3, slices=50)
    cluster.settle()
    assert [cluster.pods[key].placements[0].node for key in cluster.bound(asked)] == ["large", "large"]


def test_pods_on_a_gpu_that_is_out_of_service_still_count_against_their_pool():
    cluster = Cluster({"a": PoolLimits(maximum_gpus=1)}, nodes(1, 2))
    cluster.run("a", "n0/failed", "gone/0", slices=50)
    (asked,) = cluster.submit("a", slices=10)
    assert cluster.decide().waits[asked].reason is WaitReason.MAXIMUM


def test_only_as_much_waits_for_room_as_the_pool_could_start():
    cluster = Cluster({"a": PoolLimits(maximum_gpus=3)}, nodes(1, 1))
    asked = cluster.submit("a", 5)
    waits = cluster.settle().waits
    assert [waits[key].only_for_room for key in asked[1:]] == [True, True, False, False]
    assert waits[asked[2]].message == "number 2 in its pool's queue: no node has room for it"


def test_a_pod_waits_for_room_in_a_cluster_with_no_nodes():
    cluster = Cluster({"a": PoolLimits(None, 4)}, [])
    asked = cluster.submit("a", 1, FIRM) + cluster.submit("a", 2, gang="g")
    cluster.wait(3600)
    waits = cluster.decide().waits
    assert all(waits[key].only_for_room for key in asked)


def test_a_queue_goes_by_priority_and_then_by_age():
    cluster = Cluster({"a": PoolLimits(None, 1)}, [])
    old = cluster.submit("a")
    cluster.wait(1)
    young, higher, firm = (
        cluster.submit("a"),
        cluster.submit("a", priority=75),
        cluster.submit("a", priority=FIRM),
    )
    waits = cluster.decide().waits
    assert sorted(waits, key=lambda key: waits[key].place) == firm + higher + old + young


def test_a_standing_gives_the_figures_of_kubectl_get_pools():
    cluster = running(25, 40, 35)
    cluster.submit("a", 3)
    cluster.more["busy_gpus"] = {"a": 12.5}
    statuses = cluster.decide().statuses
    assert statuses["a"][:8] == (30, 70, 65, 65, 35, 12.5, 3, 1)
    assert statuses["b"][:8] == (50, math.inf, 35, 35, 0, 0, 0, 3)


def test_measured_use_fades_by_half_in_a_half_life():
    cluster = hundred_gpus(NESTED, usage_half_life_ns=HOUR)
    past = {"measured_gpus": {"vision": 8, "lab": 8}, "measured_at_ns": cluster.now_ns - HOUR}
    cluster.more = past | {"busy_gpus": {"speech": 2}}
    statuses = cluster.decide().statuses
    assert [statuses[name].measured_gpus for name in ("vision", "speech", "lab")] == [4, 1, 5]


@pytest.mark.parametrize(
    ("half_life_ns", "measured", "expected"),
    [(None, 100, 50), (HOUR, 20, 50), (HOUR, 50, 40), (HOUR, 1000, 21)],
    ids=[
        "off",
        "within the guarantee",
        "one portion of the surplus halves the weight",
        "the guarantee stays",
    ],
)
def test_measured_use_lowers_a_claim_on_the_surplus_only(half_life_ns, measured, expected):
    cluster = hundred_gpus(
        {"a": PoolLimits(None, 20), "b": PoolLimits(None, 20)}, usage_half_life_ns=half_life_ns
    )
    cluster.more = {"measured_gpus": {"a": measured}, "measured_at_ns": cluster.now_ns}
    cluster.submit("a", 100), cluster.submit("b", 100)
    cluster.step()
    assert cluster.in_use() == {"a": expected, "b": 100 - expected}


@pytest.mark.parametrize("seed", range(10))
def test_skipping_the_hopeless_in_a_long_queue_changes_no_decision(seed, monkeypatch):
    draw = random.Random(seed)
    cluster = Cluster({"a": PoolLimits(None, 3, maximum_gpus=draw.choice([7, math.inf]))}, nodes(4, 2))
    cluster.run("default", "n0/0", "n1/0", "n2/0", slices=60)
    for _ in range(200):
        cluster.submit(
            "a", 1, draw.choice([0, 50, 100]), slices=draw.randrange(5, 101, 5), gpus=draw.choice([1, 2, 3])
        )
    quick = decide(cluster.snapshot())
    monkeypatch.setattr(serving, "ALWAYS_TRIED", 10**6)
    thorough = decide(cluster.snapshot())
    assert (quick.promises, quick.waits, quick.evictions) == (
        thorough.promises,
        thorough.waits,
        thorough.evictions,
    )


def test_a_pass_starts_only_so_many_pods_and_the_next_goes_on():
    cluster = Cluster({"a": PoolLimits(None, 50)}, nodes(10, 5), most_starting_pods=30)
    cluster.submit("a", 50, 100)
    first = cluster.step()
    assert (len(first.ready), first.first_for_room, len(cluster.step().ready)) == (30, [], 20)
