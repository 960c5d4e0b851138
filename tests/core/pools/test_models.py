"""Guarantees and maximums for single models, on a fleet of two H100s and four T4s."""

import math
import random
from collections import Counter

import pytest

from fairslice.core.pools.model import ModelLimits, PoolLimits, WaitReason
from tests.core.pools.rig import FIRM, LOW, Cluster, node, victims

H100, T4 = frozenset({"NVIDIA H100"}), frozenset({"Tesla T4"})


def fleet(**pools):
    return Cluster(pools, [node("h", 2, model="NVIDIA H100"), node("t", 4, model="Tesla T4")])


def limits(gpus, parent=None, **models):
    return PoolLimits(parent, gpus, models={name: ModelLimits(*each) for name, each in models.items()})


def held(cluster, pool, priority=None):
    pods = (pod for pod in cluster.pods.values() if pod.pool == pool and priority in (None, pod.priority))
    return Counter(each.node for pod in pods for each in pod.placements)


def test_a_maximum_holds_on_its_model_alone_and_says_so():
    cluster = fleet(a=limits(0, H100=(0, 1)))
    cluster.submit("a", 6)
    cluster.settle()
    assert held(cluster, "a") == {"h": 1, "t": 4}
    last = cluster.submit("a", 30, models=H100)[-1]
    assert cluster.decide().waits[last].message.endswith("would exceed the maximum of pool a for H100")


def test_a_gang_is_split_over_models_to_stay_within_their_maximums():
    cluster = fleet(a=limits(0, H100=(0, 1), T4=(0, 2)))
    too_many = cluster.submit("a", 4, gang="four")
    assert cluster.decide().waits[too_many[0]].reason is WaitReason.MAXIMUM
    cluster.submit("a", 3, gang="three")
    cluster.settle()
    assert held(cluster, "a") == {"h": 1, "t": 2}


def test_a_guarantee_of_t4s_buys_no_h100_but_the_pool_may_borrow_one():
    cluster = fleet(a=limits(2, T4=(2, math.inf)))
    [firm], [low] = (cluster.submit("a", 1, priority, models=H100) for priority in (FIRM, LOW))
    decisions = cluster.settle()
    assert cluster.bound([firm, low]) == [low]
    assert decisions.waits[firm].reason is WaitReason.GUARANTEE
    assert decisions.statuses["a"].borrowed_gpus == 1
    assert [(pod.key, gpus) for pod, gpus in decisions.borrowed_gpus] == [(low, 1)]
    cluster.submit("a", 3, FIRM)
    cluster.settle()
    assert held(cluster, "a", FIRM) == {"t": 2}


def test_a_plain_guarantee_serves_any_card_that_is_not_guaranteed_to_another_pool():
    cluster = fleet(a=limits(1, H100=(1, math.inf)), plain=limits(3))
    cluster.submit("plain", 2, FIRM, models=H100)
    cluster.submit("plain", 1, FIRM, models=T4)
    (wait,) = cluster.settle().waits.values()
    assert (held(cluster, "plain"), wait.reason, wait.model) == (
        {"h": 1, "t": 1},
        WaitReason.GUARANTEE,
        "H100",
    )


@pytest.mark.parametrize("kind", [{"priority": FIRM}, {"evicts": True}], ids=["non-preemptible", "no class"])
def test_a_model_is_taken_back_even_from_a_plain_guarantee_and_whatever_else_its_owner_borrows(kind):
    cluster = fleet(a=limits(1, H100=(1, math.inf)), plain=limits(3))
    squatters = cluster.run("plain", "h/0", "h/1")
    cluster.run("a", "t/0", "t/1", "t/2")
    cluster.submit("a", 2, models=H100, **kind)
    cluster.settle()
    assert (held(cluster, "a")["h"], len(cluster.bound(squatters))) == (1, 1)


def test_what_a_models_guarantee_covers_is_kept_though_the_pool_borrows_elsewhere():
    cluster = fleet(a=limits(1, H100=(1, math.inf)), b=limits(4))
    cluster.run("a", "h/0", priority=0)
    [borrowed] = cluster.run("a", "t/0")
    cluster.run("b", "h/1", "t/1", "t/2", priority=FIRM)
    cluster.run("default", "t/3", ran_seconds=0)
    cluster.submit("b", 1, FIRM)
    assert victims(cluster.decide()) == [borrowed]


def test_firm_work_at_a_models_maximum_evicts_its_own_pools_work_on_that_model():
    cluster = fleet(a=limits(1, H100=(1, 1)))
    cluster.run("a", "t/0", priority=0)
    [own] = cluster.run("a", "h/0")
    cluster.submit("a", 1, FIRM, models=H100)
    cluster.settle()
    assert ([pod.key for pod in cluster.evicted], held(cluster, "a", FIRM)) == ([own], {"h": 1})


def test_children_with_plain_guarantees_share_their_parents_model():
    cluster = fleet(org=limits(2, H100=(2, 2)), x=limits(1, "org"), y=limits(1, "org"))
    for pool in "xy":
        cluster.submit(pool, 2, FIRM)
    cluster.settle()
    assert held(cluster, "x") == held(cluster, "y") == {"h": 1}


def test_a_card_whose_agent_is_away_still_counts_for_its_model():
    cluster = fleet(a=limits(0, H100=(0, 1)))
    [away] = cluster.run("a", "elsewhere/0")
    cluster.change(away, model="NVIDIA H100")
    cluster.submit("a", 1, models=H100)
    assert not cluster.decide().ready


@pytest.mark.parametrize("seed", range(20))
def test_in_any_history_maximums_hold_evictions_end_and_an_owner_gets_its_model(seed):
    draw = random.Random(seed)
    cluster = fleet(a=limits(1, H100=(1, 2)), b=limits(3, T4=(2, 3), H100=(0, 1)), c=limits(2))
    for _ in range(25):
        kind = draw.choice([{"priority": FIRM}, {"evicts": True}, {}])
        cluster.submit(draw.choice("bc"), models=draw.choice([H100, T4, frozenset()]), **kind)
        cluster.remove(*[key for key in cluster.pods if draw.random() < 0.1])
        gone = len(cluster.evicted)
        cluster.step(100)
        for pod in cluster.evicted[gone:]:
            cluster.submit(pod.pool, parts=pod.parts, evicts=pod.evicts)
        assert held(cluster, "b") <= Counter(h=1, t=3)
    owner = cluster.submit("a", 1, FIRM)
    for _ in range(20):
        gone = len(cluster.evicted)
        cluster.step(100)
        for pod in cluster.evicted[gone:]:
            cluster.submit(pod.pool, parts=pod.parts, evicts=pod.evicts)
    assert not cluster.step().evictions
    assert cluster.bound(owner) and held(cluster, "a") == {"h": 1}


@pytest.mark.parametrize("kind", [{"priority": FIRM}, {"evicts": True}], ids=["non-preemptible", "no class"])
def test_a_gang_that_needs_two_models_takes_both_back(kind):
    cluster = fleet(a=limits(4, H100=(2, math.inf), T4=(2, math.inf)))
    cluster.run("default", "h/0", "h/1", "t/0", "t/1", "t/2", "t/3")
    cluster.submit("a", 4, gang="g", **kind)
    cluster.settle()
    assert (held(cluster, "a"), len(cluster.evicted)) == ({"h": 2, "t": 2}, 4)


def test_a_child_takes_back_the_model_that_its_parent_is_guaranteed():
    cluster = fleet(org=limits(2, H100=(2, math.inf)), x=limits(2, "org"), plain=limits(4))
    cluster.run("plain", "h/0", "h/1")
    cluster.submit("x", 2, FIRM)
    cluster.settle()
    assert held(cluster, "x") == {"h": 2}


def test_each_member_of_a_gang_borrows_its_own_part():
    cluster = fleet(a=limits(0))
    members = cluster.run("a", "h/0", "t/0", gang="g")
    assert {pod.key: gpus for pod, gpus in cluster.decide().borrowed_gpus} == dict.fromkeys(members, 1)
