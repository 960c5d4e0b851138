"""What becomes of a held place between passes."""

import itertools

from fairslice.core.pools.model import PoolLimits, WaitReason
from tests.core.pools.rig import FIRM, Cluster, nodes, victims

POOLS = {"owner": PoolLimits(None, 4), "other": PoolLimits(None, 4), "a": PoolLimits()}


def preempting(gpus=1):
    """A full cluster in which a firm pod has just been promised the place of the first borrower."""
    cluster = Cluster(POOLS, nodes(gpus, 1))
    borrowers = cluster.run("a", *(f"n{index}/0" for index in range(gpus)))
    (taker,) = cluster.submit("owner", priority=FIRM)
    assert victims(cluster.decide()) == borrowers[:1]
    return cluster, taker, borrowers


def test_an_eviction_is_asked_for_again_until_the_victim_leaves_and_nothing_is_rewritten():
    cluster, _, borrowers = preempting(2)
    cluster.wait(5)
    again = cluster.decide()
    assert (victims(again), again.promises) == (borrowers[:1], {})
    cluster.evict(borrowers[0])
    leaving = cluster.decide()
    assert (leaving.evictions, leaving.promises, leaving.ready) == ([], {}, set())


def test_the_room_goes_to_the_pod_that_it_was_made_for():
    cluster, taker, borrowers = preempting()
    rivals = cluster.submit("other", priority=125) + cluster.submit("a")
    for key in rivals:
        cluster.change(key, created_ns=0)
    cluster.remove(*borrowers)
    assert cluster.decide().ready == cluster.decide().ready == {taker}


def test_a_promise_counts_against_its_pool():
    cluster = Cluster({"a": PoolLimits(maximum_gpus=1)}, nodes(1, 2))
    first = cluster.submit("a")
    cluster.decide()
    cluster.submit("a", priority=75)
    assert cluster.decide().ready == set(first)


def test_room_that_is_being_left_is_used_before_anybody_is_evicted():
    cluster = Cluster(POOLS, nodes(1, 2))
    _, (leaving,) = cluster.run("a", "n0/0", priority=0), cluster.run("a", "n0/1")
    cluster.evict(leaving)
    (taker,) = cluster.submit("owner", priority=FIRM)
    decisions = cluster.decide()
    assert (decisions.evictions, decisions.promises[taker].placements[0].gpus) == ([], ("n0/1",))


def test_a_victim_has_its_grace_period_and_one_that_never_goes_is_given_up():
    cluster, _, borrowers = preempting(2)
    cluster.evict(borrowers[0])
    cluster.wait(600)
    assert victims(cluster.decide()) == []
    cluster.wait(1)
    assert victims(cluster.decide()) == borrowers[1:]


def test_a_victim_is_spared_if_another_place_comes_free_first():
    cluster, taker, borrowers = preempting(2)
    cluster.remove(borrowers[1])
    decisions = cluster.decide()
    assert (decisions.evictions, decisions.ready) == ([], {taker})


def test_a_victim_is_spared_if_its_taker_is_deleted():
    cluster, taker, _ = preempting()
    cluster.remove(taker)
    assert cluster.decide().evictions == []


def test_a_promise_is_withdrawn_when_its_guarantee_goes():
    cluster, taker, _ = preempting()
    cluster.pools = POOLS | {"owner": PoolLimits()}
    decisions = cluster.decide()
    assert (decisions.evictions, decisions.promises) == ([], {taker: None})


def test_a_promise_moves_at_once_when_its_node_or_its_victim_is_ruled_out():
    cluster, taker, borrowers = preempting(4)
    cluster.change(taker, nodes=frozenset({"n1", "n2", "n3"}))
    assert victims(cluster.decide()) == [borrowers[1]]
    cluster.nodes[1] = nodes(2, 0)[1]
    assert victims(cluster.decide()) == [borrowers[2]]
    cluster.change(borrowers[2], budgets=("none",))
    assert victims(cluster.decide()) == [borrowers[3]]


def test_after_an_eviction_is_refused_for_the_time_out_another_victim_is_tried():
    cluster, taker, borrowers = preempting(2)
    cluster.wait(120)
    lapsed = cluster.decide()
    assert (lapsed.evictions, lapsed.waits[taker].reason) == ([], WaitReason.RESTING)
    cluster.wait(60)
    assert victims(cluster.decide()) == borrowers[1:]


def test_a_pod_that_never_binds_gives_its_room_up_and_rests_twice_as_long_each_time():
    cluster = Cluster(POOLS, nodes(1, 1))
    (unacceptable,) = cluster.submit("a")
    is_ready = []
    for _ in range(16):
        is_ready.append(unacceptable in cluster.decide().ready)
        cluster.wait(60)
    assert [len(list(minutes)) for _, minutes in itertools.groupby(is_ready)] == [2, 1, 2, 2, 2, 4, 2, 1]
    other = cluster.submit("a")
    assert cluster.decide().ready == set(other)


def test_of_two_promises_of_one_place_the_older_stands():
    cluster = Cluster(POOLS, nodes(1, 1))
    (older,) = cluster.submit("a")
    promise = cluster.decide().promises[older]
    cluster.wait(1)
    (younger,) = cluster.submit("a", promise=promise._replace(since_ns=cluster.now_ns))
    decisions = cluster.decide()
    assert (decisions.ready, decisions.promises) == ({older}, {younger: None})
