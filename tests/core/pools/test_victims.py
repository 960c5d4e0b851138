"""Who is evicted."""

import pytest

from fairslice.core.placement.model import Request
from fairslice.core.pools.model import Eviction, EvictionCause, Gang, PoolLimits, WaitReason
from fairslice.core.pools.serving import MOST_PREEMPTING_PODS
from fairslice.core.units import SECOND
from tests.core.pools.rig import FIRM, Cluster, node, nodes, victims

POOLS = {"owner": PoolLimits(None, 4), "a": PoolLimits(), "b": PoolLimits()}


def two_gpus():
    return Cluster(POOLS, nodes(1, 2))


def victims_for(cluster, pool="owner", **fields):
    cluster.submit(pool, priority=FIRM, **fields)
    return victims(cluster.decide())


def test_an_eviction_says_who_takes_the_room_and_why():
    cluster = Cluster(POOLS, nodes(1, 1))
    (victim,), (taker,) = cluster.run("a", "n0/0"), cluster.submit("owner", priority=FIRM)
    assert cluster.decide().evictions == [Eviction(victim, EvictionCause.ROOM, taker)]


def test_the_pool_furthest_above_its_fair_share_loses_first_whatever_its_pods_claim():
    cluster = Cluster(POOLS, nodes(1, 8))
    cluster.run("a", *(f"n0/{at}" for at in range(6)), priority=99, progress=1.0)
    cluster.run("b", "n0/6", "n0/7", priority=0, checkpoint_ns=cluster.now_ns)
    cluster.submit("owner", 4, FIRM)
    cluster.settle()
    assert cluster.in_use() == {"owner": 4, "a": 2, "b": 2}


def test_a_pool_below_its_fair_share_keeps_its_own_preemptible_work():
    cluster = Cluster(POOLS, nodes(1, 4))
    cluster.run("owner", "n0/0", priority=0)
    borrowed = cluster.run("a", "n0/1", "n0/2", "n0/3")
    assert victims_for(cluster) == borrowed[:1]


def test_nobody_outside_takes_what_a_pool_holds_within_its_guarantee():
    cluster = Cluster({"owner": PoolLimits(None, 2), "a": PoolLimits(None, 2)}, nodes(2, 2))
    cluster.run("a", "n0/0", "n1/0")
    assert victims_for(cluster, gpus=2) == []


def test_a_pool_is_not_taken_below_its_guarantee_for_the_sake_of_one_place():
    cluster = Cluster(
        {"owner": PoolLimits(None, 1), "a": PoolLimits(None, 0.5)}, nodes(1, 1) + nodes(3, 1, model="B")[1:]
    )
    cluster.run("a", *["n0/0"] * 4, slices=25)
    assert victims_for(cluster, models=frozenset("A")) == []


def test_a_parents_guarantee_covers_what_one_child_borrows_from_another():
    pools = {
        "lab": PoolLimits(None, 2),
        "x": PoolLimits("lab", 1),
        "y": PoolLimits("lab", 1),
        "owner": PoolLimits(None, 2),
    }
    cluster = Cluster(pools, [node("n0", 2), node("n1", 2, model="B")])
    borrowed = cluster.run("x", "n0/0", "n0/1")
    assert victims_for(cluster, models=frozenset("A")) == []
    assert victims_for(cluster, "y", models=frozenset("A")) == borrowed[:1]


def test_firm_work_stays_even_above_a_guarantee_that_has_shrunk():
    cluster = two_gpus()
    cluster.run("a", "n0/0", "n0/1", priority=FIRM)
    assert victims_for(cluster) == []


def test_firm_work_beyond_its_guarantee_evicts_nothing():
    cluster = two_gpus()
    cluster.run("a", "n0/0", "n0/1")
    assert victims_for(cluster, "b") == []


@pytest.mark.parametrize(
    ("spared", "evicted"),
    [
        ({"priority": 50, "ran_seconds": 100}, {"priority": 10, "progress": 1.0}),
        ({"ran_seconds": 100, "progress": 0.95}, {"progress": 0.5}),
        ({}, {"ran_seconds": 100}),
        ({"ran_seconds": 100}, {"checkpoint_ns": 9_990 * SECOND}),
        ({"ran_seconds": 59, "priority": 0}, {}),
        ({"budgets": ("none",), "priority": 0}, {"budgets": ("one",)}),
        ({"budgets": ("one", "other"), "priority": 0}, {}),
    ],
    ids=["priority", "nearly finished", "work lost", "checkpoint", "minimum run", "budget", "two budgets"],
)
def test_within_a_pool_the_victim_that_costs_least_goes(spared, evicted):
    cluster = two_gpus()
    cluster.more["budgets"] = {"none": 0, "one": 1, "other": 1}
    cluster.run("a", "n0/0", **spared)
    expected = cluster.run("a", "n0/1", **evicted)
    assert victims_for(cluster) == expected


def test_nearly_finished_work_goes_if_no_other_will_do():
    cluster = Cluster(POOLS, nodes(1, 1))
    only = cluster.run("a", "n0/0", progress=1.0)
    assert victims_for(cluster) == only


def test_a_pod_is_evicted_once_it_has_had_its_minimum_run_time():
    cluster = Cluster(POOLS, nodes(1, 1))
    young = cluster.run("a", "n0/0", ran_seconds=59)
    assert victims_for(cluster) == []
    cluster.wait(1)
    assert victims(cluster.decide()) == young


def test_a_budget_is_spent_only_once():
    cluster = two_gpus()
    cluster.more["budgets"] = {"one": 1}
    cluster.run("a", "n0/0", "n0/1", budgets=("one",))
    assert victims_for(cluster, gpus=2) == []
    assert len(victims_for(cluster, count=2)) == 1
    assert len(victims(cluster.decide())) == 1, "an eviction that is promised has spent it"


@pytest.mark.parametrize("budgets", [("none",), ("none", "other")])
def test_a_budget_keeps_borrowed_gpus_from_their_owner_only_for_a_while(budgets):
    cluster = Cluster(POOLS, nodes(1, 1), budget_patience_ns=300 * SECOND)
    cluster.more["budgets"] = {"none": 0, "other": 5}
    (borrower,) = cluster.run("a", "n0/0", budgets=budgets)
    taker = cluster.submit("owner", priority=FIRM)
    cluster.wait(3600)  # as behind its own pool's other work, which does not count
    cluster.decide()
    cluster.wait(299)
    assert not cluster.decide().evictions
    cluster.wait(1)
    for _ in range(2):  # the promise is made, and then honoured
        assert [(each.victim, each.despite_budgets) for each in cluster.decide().evictions] == [
            (borrower, True)
        ]
    cluster.settle()
    assert cluster.bound(taker)


def test_overdue_work_still_prefers_a_victim_with_no_budget_and_obeys_its_own_pools():
    cluster = two_gpus()
    cluster.more["budgets"] = {"none": 0}
    cluster.run("a", "n0/0", budgets=("none",), priority=0)
    unguarded = cluster.run("a", "n0/1")
    cluster.more["owed_since_ns"] = dict.fromkeys(cluster.submit("owner", priority=FIRM), 0)
    assert victims(cluster.decide()) == unguarded

    own = Cluster(POOLS, nodes(1, 1))
    own.more["budgets"] = {"none": 0}
    own.run("owner", "n0/0", budgets=("none",))
    own.more["owed_since_ns"] = dict.fromkeys(own.submit("owner", priority=FIRM), 0)
    assert not own.decide().evictions


def test_a_fraction_evicts_only_what_it_needs_of_a_large_card():
    cluster = Cluster(POOLS, nodes(1, 1, slices=400))
    cluster.run("a", *["n0/0"] * 4, slices=100)
    assert len(victims_for(cluster, slices=7, fraction_ppm=500_000)) == 2


def test_one_victim_is_preferred_to_many_anywhere_in_the_cluster():
    cluster = Cluster(POOLS, nodes(30, 1))
    for index in range(29):
        cluster.run("a", *[f"n{index}/0"] * 4, slices=25, ran_seconds=100)
    whole = cluster.run("a", "n29/0")
    assert victims_for(cluster) == whole


def test_victims_free_a_place_on_one_gpu_and_not_scraps_of_several():
    cluster = two_gpus()
    cluster.run("owner", "n0/0", slices=60, priority=FIRM), cluster.run("a", "n0/0", slices=40, priority=0)
    (
        cluster.run("a", "n0/1", slices=10, ran_seconds=100),
        cluster.run("owner", "n0/1", slices=10, priority=FIRM),
    )
    both = cluster.run("a", "n0/1", "n0/1", slices=40)
    assert victims_for(cluster, slices=70) == both


def test_nothing_is_evicted_if_no_victims_would_free_a_place():
    cluster = two_gpus()
    (
        cluster.run("owner", "n0/0", "n0/1", slices=50, priority=FIRM),
        cluster.run("a", "n0/0", "n0/1", slices=50),
    )
    assert victims_for(cluster, slices=60) == []


@pytest.mark.parametrize(
    "scarce", [{"cpu_milli": 40_000}, {"host_memory_mib": 600_000}, {"time_ppm": 900_000}]
)
def test_a_pod_is_evicted_for_whatever_is_lacking(scarce):
    cluster = Cluster(POOLS, nodes(1, 1))
    cluster.run("a", "n0/0", slices=5, ran_seconds=100)
    hog = cluster.run("a", "n0/0", slices=5, **scarce)
    assert victims_for(cluster, slices=5, **scarce) == hog


def test_the_load_of_other_pods_is_not_room():
    cluster = Cluster(POOLS, nodes(2, 1))
    cluster.more["other_load"] = {"n0": Request(cpu_milli=60_000)}
    elsewhere = cluster.run("a", "n1/0")
    assert victims_for(cluster, cpu_milli=8_000) == elsewhere


def test_victims_are_only_on_nodes_that_the_pod_may_use():
    cluster = Cluster(POOLS, nodes(3, 1))
    _, there = cluster.run("a", "n0/0", priority=0), cluster.run("a", "n1/0")
    assert victims_for(cluster, nodes=frozenset({"n1"})) == there


def test_each_container_of_a_pod_gets_its_own_room_on_one_node():
    cluster = Cluster(POOLS, nodes(2, 2))
    cluster.run("owner", "n0/0", priority=FIRM), cluster.run("a", "n0/1", priority=0)
    both = cluster.run("a", "n1/0", "n1/1")
    assert victims_for(cluster, parts=(Request(slices=60), Request(slices=70))) == both


def test_small_pods_share_the_room_of_one_victim():
    cluster = two_gpus()
    cluster.run("a", "n0/0", "n0/1")
    asked = cluster.submit("owner", 4, FIRM, slices=25)
    cluster.settle()
    assert (len(cluster.evicted), cluster.bound(asked)) == (1, asked)


def test_a_victim_is_spared_if_a_gang_that_goes_for_a_later_pod_frees_room_for_both():
    cluster = Cluster(POOLS, nodes(1, 2))
    cluster.run("a", "n0/0", slices=50)
    gang = cluster.run("a", "n0/0", "n0/1", slices=50, gang="g")
    cluster.run("a", "n0/1", slices=20, priority=FIRM, time_ppm=0)
    cluster.submit("owner", priority=125, slices=50)
    assert victims_for(cluster, slices=80) == victims(cluster.decide()) == gang


def test_a_gang_is_preempted_whole_and_a_lone_pod_before_it():
    cluster = Cluster(POOLS, nodes(3, 1))
    gang, lone = cluster.run("a", "n0/0", "n1/0", gang="g", ran_seconds=100), cluster.run("a", "n2/0")
    assert victims_for(cluster) == lone
    assert victims_for(cluster) == gang + lone


@pytest.mark.parametrize("shield", [{"priority": FIRM}, {"ran_seconds": 0}])
def test_a_firm_or_fresh_member_does_not_shield_its_gang(shield):
    cluster = two_gpus()
    borrowed = cluster.run("a", "n0/0", gang=Gang("g", 2))
    member = cluster.run("a", "n0/1", gang=Gang("g", 2), **shield)
    assert victims_for(cluster) == borrowed + (member if "ran_seconds" in shield else [])


def test_a_pass_makes_room_for_only_so_many_pods_and_the_next_goes_on():
    count = MOST_PREEMPTING_PODS + 10
    cluster = Cluster({"owner": PoolLimits(None, count)}, nodes(count, 1))
    cluster.run("default", *(f"n{index}/0" for index in range(count)))
    cluster.submit("owner", count, FIRM)
    assert len(cluster.decide().evictions) == MOST_PREEMPTING_PODS
    assert {wait.reason for wait in cluster.decide().waits.values()} == {WaitReason.VICTIMS}


def test_work_with_no_class_takes_back_its_guarantee_and_no_more():
    cluster = Cluster({"owner": PoolLimits(None, 2), "a": PoolLimits(None, 1)}, nodes(1, 4))
    cluster.run("a", *(f"n0/{at}" for at in range(4)), evicts=True)
    cluster.submit("owner", 3, priority=0, evicts=True)
    cluster.settle()
    assert (cluster.in_use(), len(cluster.evicted)) == ({"owner": 2, "a": 2}, 2)


def test_work_with_no_class_takes_nothing_from_its_own_pool():
    cluster = Cluster(POOLS, nodes(1, 1))
    cluster.run("owner", "n0/0", priority=-1)
    cluster.submit("owner", priority=0, evicts=True)
    assert victims(cluster.decide()) == []


def test_the_extra_pod_of_a_rollout_borrows_until_the_guarantee_has_room_for_it():
    cluster = Cluster({"a": PoolLimits(None, 1), "owner": PoolLimits(None, 2)}, nodes(1, 2))
    (old,) = cluster.run("a", "n0/0", priority=FIRM)
    (new,) = cluster.submit("a", priority=FIRM, may_borrow=True)
    cluster.settle()
    assert cluster.bound([new]) == [new]
    cluster.wait(3600)
    cluster.pools = {"a": PoolLimits(None, 1), "owner": PoolLimits(None, 1)}
    (taker,) = cluster.submit("owner", priority=FIRM)
    assert victims(cluster.decide()) == [new]

    cluster.remove(old, taker)
    cluster.run("a", "n0/0", priority=99)
    cluster.submit("owner", priority=FIRM)
    assert new not in victims(cluster.decide()) != []


def test_patience_with_a_budget_runs_for_the_whole_of_a_long_queue_at_once():
    cluster = Cluster({"a": PoolLimits(None, 40)}, nodes(40, 1))
    cluster.run("default", *(f"n{number}/0" for number in range(40)), budgets=("none-allowed",))
    cluster.more["budgets"] = {"none-allowed": 0}
    cluster.submit("a", 40, FIRM)
    assert not cluster.decide().evictions
    cluster.wait(600)
    assert len(cluster.decide().evictions) == 40
