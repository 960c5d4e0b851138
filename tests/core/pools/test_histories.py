"""What holds in every history. Each pass sees only the pods, as a leader that has just taken over would."""

import itertools
import os
from collections import Counter

import pytest

from fairslice.core.placement.model import Placement
from fairslice.core.pools.decide import decide
from fairslice.core.pools.model import EvictionCause, PoolLimits, WaitReason
from tests.core.pools.history import SETTINGS, STEP_SECONDS, TIMEOUT_SECONDS, History, is_staying
from tests.core.pools.rig import FIRM, Cluster, nodes

SEEDS = range(int(os.environ.get("FAIRSLICE_TEST_HISTORIES", "20")))
STEPS = 50


def check_limits(history):
    assert not history.excesses((pod, pod.placements) for pod in history.pods.values())


def check_every_waiting_pod_is_answered(pods, decisions):
    assert sorted([*decisions.ready, *decisions.waits]) == sorted(
        key for key in pods if not pods[key].placements
    )


def check_gangs_move_whole(history, pods, decisions):
    evicted = [eviction.victim for eviction in decisions.evictions]
    assert len(evicted) == len(set(evicted))
    for gang in {pods[key].gang for key in [*evicted, *decisions.ready]} - {None}:
        members = {key for key, pod in pods.items() if pod.gang == gang}
        staying = {key for key in members if is_staying(pods[key])}
        if members & set(evicted):
            assert members & set(evicted) == staying
            assert not members & decisions.ready
        else:
            assert (
                len(staying | members & decisions.ready) + history.more["succeeded"][gang.name] >= gang.size
            )


def check_evictions(history, pods, decisions, partial):
    """Each is for work that may evict, of preemptible work that has had its time, and is needed."""
    evicted = {eviction.victim for eviction in decisions.evictions if eviction.taker}
    promises = {
        key: decisions.promises.get(key, pod.promise) for key, pod in pods.items() if not pod.placements
    }
    outcome = [(pods[key], promise.placements) for key, promise in promises.items() if promise]
    outcome += [(pod, pod.placements) for key, pod in pods.items() if is_staying(pod) and key not in evicted]
    assert not history.excesses(outcome)

    passed_ns = history.now_ns - STEP_SECONDS * 10**9
    stuck_before_ns = passed_ns - SETTINGS["longest_grace_ns"]
    outcome += [
        (pod, pod.placements)
        for pod in pods.values()
        if (pod.leaving_since_ns or passed_ns) < stuck_before_ns
    ]
    for key, cause, taker, _ in decisions.evictions:
        victim = pods[key]
        if cause is EvictionCause.PARTIAL_GANG:
            assert victim.gang in partial
            continue
        assert victim.priority < FIRM and pods[taker].evicts is not False
        assert pods[taker].priority >= FIRM or (pods[taker].evicts and victim.pool != pods[taker].pool)
        assert key in promises[taker].victims or victim.gang
        if victim.gang not in partial:
            job = [
                pods[each]
                for each in evicted
                if each == key or (victim.gang and pods[each].gang == victim.gang)
            ]
            assert passed_ns - min(pod.started_ns for pod in job) >= SETTINGS["minimum_run_ns"]
            assert history.excesses(outcome + [(pod, pod.placements) for pod in job]), f"{key} goes in vain"
    whole = [key for key in evicted if pods[key].budgets and pods[key].gang not in partial]
    assert len(whole) <= history.more["budgets"]["budget"]


def check_nothing_owed_is_withheld(history, decisions):
    """At rest no lone pod waits that would fit; if it is firm, once its pool's preemptible work is gone."""
    for key, wait in decisions.waits.items():
        pod = history.pods[key]
        if pod.gang or len(pod.parts) > 1 or wait.reason is WaitReason.BEHIND or decisions.kept:
            continue
        if pod.pool == "lab" and pod.priority >= FIRM:
            continue  # the reckoning does not know that a parent leaves its children's guarantees alone
        staying = [
            (other, other.placements)
            for other in history.pods.values()
            if pod.evicts is False
            or not (other.pool == pod.pool and other.priority < FIRM <= pod.priority and not other.budgets)
        ]
        (part,) = pod.parts
        for node in history.nodes:
            usable = [gpu.uuid for gpu in node.gpus if gpu.model in (part.models or {gpu.model})]
            for uuids in itertools.combinations(usable, part.gpus):
                if pod.nodes is None or node.name in pod.nodes:
                    assert history.excesses([*staying, (pod, [Placement(part, node.name, uuids)])]), key


def checked_pass(history):
    partial = history.partial_gangs()
    pods, decisions = history.control()
    check_limits(history)
    check_every_waiting_pod_is_answered(pods, decisions)
    check_gangs_move_whole(history, pods, decisions)
    check_evictions(history, pods, decisions, partial)
    return decisions


@pytest.mark.slow
@pytest.mark.parametrize("faults", [False, True], ids=["calm", "faults"])
@pytest.mark.parametrize("seed", SEEDS)
def test_limits_hold_evictions_are_needed_and_end_and_no_gang_stays_partial(seed, faults):
    history, partial_steps = History(seed, faults), Counter()
    for _ in range(STEPS):
        history.happen()
        checked_pass(history)
        partial_steps = Counter({gang: partial_steps[gang] + 1 for gang in history.partial_gangs()})
        assert faults or max(partial_steps.values(), default=0) * STEP_SECONDS <= 4 * TIMEOUT_SECONDS

    # Nothing more happens, but that whatever is evicted comes back and asks again.
    history.faults, history.unevictable, history.unacceptable = False, set(), set()
    quiet_steps = 0
    for _ in range(200):
        decisions = checked_pass(history)
        is_busy = {wait.reason for wait in decisions.waits.values()} & {
            WaitReason.VICTIMS,
            WaitReason.RESTING,
        }
        is_busy = is_busy or any(pod.leaving_since_ns for pod in history.pods.values())
        quiet_steps = 0 if is_busy or decisions.promises or decisions.evictions else quiet_steps + 1
        if quiet_steps * STEP_SECONDS > TIMEOUT_SECONDS:
            break
    else:
        pytest.fail("evictions do not end")
    assert not history.partial_gangs()
    check_nothing_owed_is_withheld(history, decisions)


@pytest.mark.parametrize("seed", range(5))
def test_a_pass_does_not_depend_on_the_order_of_the_pods(seed):
    history = History(seed, faults=True)
    for _ in range(30):
        history.happen()
        expected = decide(history.snapshot())
        history.pods = dict(history.draw.sample(list(history.pods.items()), len(history.pods)))
        found = decide(history.snapshot())
        assert (found.promises, found.waits) == (expected.promises, expected.waits)
        history.control()


def preempting_for_a_gang_and_a_pod():
    cluster = Cluster({"a": PoolLimits(None, 4)}, nodes(3, 2))
    cluster.run("default", "n0/0", "n1/0", gang="old", priority=0)
    cluster.run("default", "n0/1", "n1/1", "n2/0", "n2/1")
    return cluster, cluster.submit("a", 3, FIRM, gang="new") + cluster.submit("a", 1, FIRM)


def test_a_leader_that_dies_after_any_write_loses_and_doubles_nothing():
    undisturbed, asked = preempting_for_a_gang_and_a_pod()
    undisturbed.settle()
    for writes in itertools.count():
        cluster, _ = preempting_for_a_gang_and_a_pod()
        left = writes
        while left and cluster.bound(asked) != asked:
            cluster.remove(*[pod.key for pod in cluster.evicted if pod.key in cluster.pods])
            decisions = decide(cluster.snapshot())
            plan = [(cluster.change, key, {"promise": each}) for key, each in decisions.promises.items()]
            plan += [(cluster.evict, each.victim, {}) for each in decisions.evictions]
            plan += [(cluster.bind, key, {}) for key in sorted(decisions.ready)]
            for write, key, fields in plan[:left]:
                write(key, **fields)
            left -= len(plan[:left])
        cluster.settle()
        assert cluster.bound(asked) == asked
        assert sorted(pod.key for pod in cluster.evicted) == sorted(pod.key for pod in undisturbed.evicted)
        if left:
            break
    assert writes > 16, "four promises, four evictions, four promises made ready and four binds"
