"""Gangs, and large work among small."""

import pytest

from fairslice.core.pools.model import Eviction, EvictionCause, Gang, PoolLimits, WaitReason
from fairslice.core.units import SECOND
from tests.core.pools.rig import FIRM, LOW, Cluster, nodes, victims

POOLS = {"a": PoolLimits(None, 4), "b": PoolLimits(None, 4)}
with_and_without_pools = pytest.mark.parametrize("pools", [POOLS, {}], ids=["pools", "no pool"])


def reasons(decisions):
    return {wait.reason for wait in decisions.waits.values()}


@with_and_without_pools
def test_a_gang_starts_only_when_all_are_there_and_all_fit(pools):
    cluster = Cluster(pools, nodes(3, 1))
    blocker = cluster.run("b", "n0/0")
    gang = cluster.submit("a", 2, gang=Gang("g", 3))
    assert reasons(cluster.decide()) == {WaitReason.GANG_INCOMPLETE}
    gang += cluster.submit("a", gang=Gang("g", 3))
    decisions = cluster.decide()
    assert (reasons(decisions), decisions.promises) == ({WaitReason.ROOM}, {})
    cluster.remove(*blocker)
    assert cluster.decide().ready == set(gang)


@with_and_without_pools
def test_of_two_gangs_that_do_not_both_fit_one_runs_and_then_the_other(pools):
    cluster = Cluster(pools, nodes(2, 2))
    pairs = [
        cluster.submit("a", gang=Gang("x", 3)) + cluster.submit("b", gang=Gang("y", 3)) for _ in range(3)
    ]
    first, second = map(list, zip(*pairs, strict=True))
    cluster.wait(3600), cluster.settle()
    assert cluster.bound(first + second) == first
    cluster.remove(*first), cluster.settle()
    assert cluster.bound(second) == second


def test_a_member_that_needs_no_gpu_starts_with_the_rest():
    cluster = Cluster(POOLS, nodes(1, 2))
    gang = cluster.submit("a", gpus=0, slices=0, cpu_milli=1000, gang=Gang("g", 3))
    gang += cluster.submit("a", 2, gang=Gang("g", 3))
    assert cluster.decide().ready == set(gang)


@pytest.mark.parametrize("odd", [{"pool": "b"}, {"priority": FIRM}, {"gang": Gang("g", 1)}])
def test_a_gang_whose_members_disagree_does_not_start(odd):
    cluster = Cluster(POOLS, nodes(1, 4))
    member = {"pool": "a", "gang": Gang("g", 2)}
    cluster.submit(**member), cluster.submit(**member | odd)
    decisions = cluster.decide()
    assert (decisions.ready, reasons(decisions)) == (set(), {WaitReason.GANG_MISMATCH})


def test_members_beyond_the_size_join_once_the_gang_runs():
    cluster = Cluster(POOLS, nodes(1, 3))
    members = cluster.submit("a", 4, gang=Gang("g", 2))
    assert cluster.step().ready == set(members[:2])
    assert cluster.step().ready == {members[2]}


def test_a_firm_gang_evicts_for_all_its_members_or_for_none():
    cluster = Cluster(POOLS, nodes(4, 1))
    blocker, borrowed = (
        cluster.run("b", "n0/0", priority=FIRM),
        cluster.run("default", "n1/0", "n2/0", "n3/0"),
    )
    cluster.submit("a", 4, FIRM, gang="g")
    assert victims(cluster.decide()) == []
    cluster.remove(*blocker)
    assert victims(cluster.decide()) == borrowed


def test_no_member_is_ready_until_the_last_victim_has_gone():
    cluster = Cluster(POOLS, nodes(2, 1))
    quick, slow = cluster.run("default", "n0/0", "n1/0")
    gang = cluster.submit("a", 2, FIRM, gang="g")
    cluster.decide(), cluster.remove(quick), cluster.evict(slow)
    assert not cluster.decide().ready
    cluster.remove(slow)
    assert cluster.decide().ready == set(gang)


def test_promises_that_were_stored_for_only_some_members_are_made_whole():
    cluster = Cluster(POOLS, nodes(4, 1))
    cluster.run("default", "n0/0", "n1/0", "n2/0", "n3/0")
    gang = cluster.submit("a", 2, FIRM, gang="g")
    cluster.decide(), cluster.change(gang[1], promise=None), cluster.settle()
    assert (cluster.bound(gang), len(cluster.evicted)) == (gang, 2)


def test_a_gang_that_was_half_bound_is_completed():
    cluster = Cluster(POOLS, nodes(2, 1))
    gang = cluster.submit("a", 2, gang="g")
    cluster.decide(), cluster.bind(gang[0]), cluster.submit("b", priority=FIRM)
    decisions = cluster.decide()
    assert (decisions.ready, decisions.promises) == ({gang[1]}, {})


def test_a_gang_that_was_half_evicted_is_finished_off_although_the_room_is_made():
    cluster = Cluster(POOLS, nodes(2, 1))
    gang = cluster.run("default", "n0/0", "n1/0", gang="g")
    (taker,) = cluster.submit("a", priority=FIRM, nodes=frozenset({"n0"}))
    cluster.decide(), cluster.remove(gang[0])
    decisions = cluster.decide()
    assert (decisions.ready, victims(decisions)) == ({taker}, gang[1:])


@with_and_without_pools
@pytest.mark.parametrize("priority", [LOW, FIRM])
def test_a_gang_that_stays_partial_is_evicted_after_the_time_out(pools, priority):
    cluster = Cluster(pools, nodes(3, 1))
    dead, *survivors = cluster.run("a", "n0/0", "n1/0", "n2/0", gang="g", priority=priority)
    cluster.remove(dead), cluster.decide(), cluster.wait(119)
    assert victims(cluster.decide()) == []
    cluster.wait(1)
    assert cluster.decide().evictions == [
        Eviction(key, EvictionCause.PARTIAL_GANG, None) for key in survivors
    ]


def test_a_replacement_goes_first_in_its_pool_and_stops_the_clock():
    cluster = Cluster(POOLS, nodes(2, 1))
    dead, survivor = cluster.run("a", "n0/0", "n1/0", gang="g")
    cluster.remove(dead), cluster.decide(), cluster.submit("a", priority=75), cluster.wait(100)
    replacement = cluster.submit("a", gang=Gang("g", 2))
    cluster.settle(), cluster.wait(3600), cluster.settle()
    assert (cluster.bound(replacement), cluster.evicted, cluster.pods[survivor].promise) == (
        replacement,
        [],
        None,
    )


def test_members_that_have_succeeded_do_not_make_the_rest_partial():
    cluster = Cluster(POOLS, nodes(1, 1))
    cluster.run("a", "n0/0", gang=Gang("g", 3))
    cluster.more["succeeded"] = {"g": 2}
    cluster.decide(), cluster.wait(3600)
    assert victims(cluster.decide()) == []


def test_an_earlier_run_under_the_same_name_does_not_let_a_part_start():
    cluster = Cluster(POOLS, nodes(1, 3))
    cluster.more["succeeded"] = {"g": 3}
    cluster.submit("a", gang=Gang("g", 3))
    assert reasons(cluster.decide()) == {WaitReason.GANG_INCOMPLETE}


def minutes_until_bound(cluster, large, small, gpus=4, job_minutes=7):
    """Keep small pods coming, at staggered times, until the large work is bound."""
    cluster.submit(**small), cluster.step(60)
    for _ in range(gpus * 100 // small.get("slices", 100)):
        cluster.submit(**small), cluster.step(20)
    keys = cluster.submit(**large)
    for minute in range(90):
        began_by_ns = cluster.now_ns - job_minutes * 60 * SECOND
        ended = [key for key, pod in cluster.pods.items() if pod.placements and pod.started_ns <= began_by_ns]
        cluster.remove(*ended[:1]), cluster.submit(**small), cluster.step(30), cluster.remove(*ended[1:2])
        cluster.submit(**small), cluster.step(30)
        if cluster.bound(keys) == keys:
            return minute
    return None


@pytest.mark.parametrize(
    ("pools", "large", "small"),
    [
        (POOLS, {"pool": "a", "count": 4, "gang": "g"}, {"pool": "a"}),
        (POOLS, {"pool": "a", "count": 4, "gang": "g"}, {"pool": "b"}),
        (POOLS, {"pool": "a", "gpus": 2}, {"pool": "b", "slices": 50}),
        ({"a": PoolLimits(maximum_gpus=3)}, {"pool": "a", "count": 3, "gang": "g"}, {"pool": "a"}),
        (
            {"a": PoolLimits(None, 3)},
            {"pool": "a", "count": 3, "gang": "g", "priority": FIRM},
            {"pool": "a", "priority": FIRM},
        ),
    ],
    ids=["own pool", "other pool", "lone pod", "at the maximum", "at the guarantee"],
)
def test_small_pods_do_not_starve_large_work(pools, large, small):
    assert minutes_until_bound(Cluster(pools, nodes(2, 2)), large, small) <= 3 * 7
    endlessly_patient = Cluster(pools, nodes(2, 2), patience_ns=10**6 * SECOND)
    assert minutes_until_bound(endlessly_patient, large, small) is None


@with_and_without_pools
def test_the_room_that_is_kept_is_reported_for_the_extender(pools):
    cluster = Cluster(pools, nodes(3, 1))
    cluster.submit("a", 2, gang="g"), cluster.wait(600)
    cluster.run("b", "n0/0", ran_seconds=10), cluster.run("b", "n1/0", ran_seconds=10, slices=20)
    assert sorted(place.node for place in cluster.decide().kept) == ["n1", "n2"]


def test_no_room_is_kept_beside_work_that_does_not_end():
    cluster = Cluster(POOLS, nodes(2, 1))
    cluster.run("b", "n0/0"), cluster.submit("a", 2, gang="g"), cluster.wait(600)
    small = cluster.submit("a")
    assert cluster.decide().ready == set(small)


def test_no_room_is_kept_for_a_gang_that_other_pools_guarantees_leave_no_room_for():
    cluster = Cluster({"b": PoolLimits(None, 1)}, nodes(2, 1))
    cluster.submit("default", 2, gang="g"), cluster.wait(600)
    small = cluster.submit("b", 2)
    assert cluster.decide().ready == set(small)


def test_firm_work_takes_room_that_is_kept_and_evicts_nobody():
    cluster = Cluster(POOLS, nodes(2, 1))
    cluster.submit("a", 2, FIRM, gang="g"), cluster.wait(600), cluster.run("default", "n0/0", ran_seconds=10)
    firm = cluster.submit("b", priority=FIRM)
    assert cluster.step().kept
    cluster.settle()
    assert (cluster.bound(firm), cluster.evicted) == (firm, [])
