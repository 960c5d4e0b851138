"""Pools under a real API server and scheduler, with real evictions. Most pods are one whole GPU."""

import json
import time

import pytest

from hack.cluster.waiting import wait_until
from tests.cluster.deciding import CARD_SLICES, condition, deciding, gpu_node, plan_of, pod
from tests.core.pools.objects import pool

pytestmark = pytest.mark.cluster

ADMITTED, PROMISE = "fairslice.io/Admitted", "fairslice.io/promise"
A = pool("a", namespaces=["a"], guarantee=30, weight=1, maximum=70)
B = pool("b", namespaces=["b"], guarantee=50, weight=3)


@pytest.fixture(scope="module")
def running(control_plane):
    with deciding(control_plane, pools={"minimumRunSeconds": 0}) as cluster:
        for name in "ab":
            cluster.kubectl.apply({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name}})
            account = {"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": "default"}}
            cluster.kubectl.within(name).apply(account)
        yield cluster


@pytest.fixture
def plane(running):
    yield running
    print(running.logs(), running.kubectl("get", "pools,pods", "--all-namespaces"))
    running.clear()
    assert "Traceback" not in running.logs()


def hundred_gpus(plane):
    plane.add_nodes(*(gpu_node(f"n{number}", 10) for number in range(10)))


def work(name, count, slices=CARD_SLICES, **fields):
    """`a-firm` is non-preemptible work of pool a, and `a-low` is preemptible."""
    priority = "fairslice-normal" if "firm" in name else "fairslice-low"
    fields |= {"namespace": name[0], "priorityClassName": priority}
    return [pod(f"{name}-{number}", {"slices": slices}, **fields) for number in range(count)]


def gang(name, count, size=None, **fields):
    return work(name, count, labels={"gang": name}, settings={"gang-size": size or count}, **fields)


def evicted(plane):
    return sorted(event["involvedObject"]["name"].rpartition("-")[0] for event in plane.events("Preempted"))


def assert_evicted(plane, expected):
    wait_until("the Events are written", lambda: len(evicted(plane)) >= len(expected))
    assert evicted(plane) == expected


def fives(name, gpus):
    """Pods of five GPUs each, which spare the test four in five."""
    return work(name, gpus // 5, 5 * CARD_SLICES)


@pytest.mark.parametrize(
    ("name", "firm", "most", "limit"), [("a", 30, 70, "OverMaximum"), ("b", 50, 100, "NoRoom")]
)
def test_a_pool_alone_stops_at_its_guarantee_for_firm_work_and_at_its_maximum_for_all(
    plane, name, firm, most, limit
):
    hundred_gpus(plane)
    plane.define(A, B)
    plane.create(*fives(f"{name}-firm", 55), *fives(f"{name}-low", 55))

    plane.wait_for_bound({f"{name}-firm": firm // 5, f"{name}-low": (most - firm) // 5})
    plane.wait_for_condition(f"{name}-firm-10", ADMITTED, "OverGuarantee: number")
    assert condition(plane.pods()[f"{name}-firm-10"], "PodScheduled")["reason"] == "SchedulingGated"
    plane.wait_for_condition(f"{name}-low-10", ADMITTED, limit)
    row = list(map(str, (name, firm, most, most - firm, 0, 22 - most // 5)))
    wait_until(
        "kubectl shows it", lambda: plane.kubectl("get", "pool", name, "--no-headers").split()[:6] == row
    )


def test_two_pools_that_both_want_everything_get_their_guarantees_and_the_rest_by_weight(plane):
    plane.define(A, B)
    plane.create(*fives("a-low", 100), *fives("b-low", 100))
    plane.wait_for_condition("b-low-19", ADMITTED, "NoRoom")
    hundred_gpus(plane)

    plane.wait_for_bound({"a-low": 35 // 5, "b-low": 65 // 5})
    plans = [plan_of(each) for each in plane.bound().values()]
    assert {plan["pool"]: plan["poolWeight"] for plan in plans} == {"a": 1, "b": 3}
    plane.create(*work("b-low-last", 1))
    plane.wait_for_condition("b-low-last-0", ADMITTED, "NoRoom: number 8 in its pool's queue")
    unschedulable = plane.wait_for_condition("b-low-last-0", "PodScheduled", "the largest free piece is 0Mi")
    assert unschedulable["reason"] == "Unschedulable"

    plane.kubectl("patch", "pool", "b", "--type=merge", '--patch={"spec": {"weight": 7}}')
    wait_until(
        "the weight reaches the plans",
        lambda: {plan_of(p)["poolWeight"] for p in plane.bound().values()} == {1, 7},
    )


@pytest.mark.parametrize(
    ("a_firm", "b_firm", "asker", "asked"),
    [(30, 30, "b", 4), (25, 35, "a", 5), pytest.param(25, 35, "b", 5, marks=pytest.mark.in_full)],
)
def test_firm_work_takes_its_room_from_preemptible_work_and_preemptible_work_waits(
    plane, a_firm, b_firm, asker, asked
):
    hundred_gpus(plane)
    plane.define(A, B)
    plane.create(*fives("a-firm", a_firm), *fives("b-firm", b_firm), *work("a-low", 40))
    state = {"a-firm": a_firm // 5, "a-low": 40, "b-firm": b_firm // 5}
    plane.wait_for_bound(state)

    plane.create(*work("a-low-more", 5))
    plane.wait_for_condition("a-low-more-4", ADMITTED, "number 5")
    assert (len(plane.pods()), evicted(plane)) == (sum(state.values()) + 5, [])

    plane.create(*work(f"{asker}-firm-more", asked))
    plane.wait_for_bound(state | {f"{asker}-firm-more": asked, "a-low": 40 - asked})
    assert_evicted(plane, ["a-low"] * asked)
    why = (
        f"for pod {asker}/{asker}-firm-more-0 of pool {asker} (priority 100): work within its pool's "
        "guarantee"
    )
    assert any(why in event["message"] for event in plane.events("Preempted"))


def test_a_leader_killed_mid_preemption_evicts_nobody_twice_and_the_room_goes_to_its_pod(plane):
    plane.add_nodes(gpu_node("n", 3))
    plane.define(pool("a", namespaces=["a"]), pool("b", namespaces=["b"], guarantee=3))
    plane.create(*work("a-low", 3, terminationGracePeriodSeconds=300))
    plane.wait_for_bound({"a-low": 3})

    def leaving():
        return [name for name, each in plane.pods().items() if "deletionTimestamp" in each["metadata"]]

    plane.create(*work("b-firm", 1))
    (victim,) = wait_until("a victim has its grace period", leaving)
    assert plane.pods()[victim]["metadata"]["deletionGracePeriodSeconds"] == 300
    plane.replicas[-1].kill()
    plane.end_term()
    plane.serve_from(plane.add_replica())
    plane.create(*work("a-low-more", 1))
    plane.wait_for_condition("a-low-more-0", ADMITTED, "NoRoom")
    assert leaving() == [victim]

    plane.kubectl.within("a")("delete", "pod", victim, "--force")
    plane.wait_for_bound({"a-low": 2, "b-firm": 1})
    assert leaving() == []


def test_a_disruption_budget_is_respected_and_nearly_finished_work_is_spared(plane):
    plane.add_nodes(gpu_node("n", 3))
    plane.define(pool("a", namespaces=["a"]), pool("b", namespaces=["b"], guarantee=3))
    guarded, done = (
        work("a-guarded", 1, labels={"app/x": "x"}),
        work("a-done", 1, settings={"progress": 0.95}),
    )
    plane.create(*guarded, *work("a-fresh", 1), *done)
    plane.kubectl.within("a")("create", "poddisruptionbudget", "x", "--selector=app/x=x", "--min-available=1")
    plane.wait_for_bound({"a-guarded": 1, "a-fresh": 1, "a-done": 1})

    plane.create(*work("b-firm", 1))
    plane.wait_for_bound({"a-guarded": 1, "a-done": 1, "b-firm": 1})
    plane.create(*work("b-firm-more", 2))
    plane.wait_for_bound({"a-guarded": 1, "b-firm": 1, "b-firm-more": 1})
    plane.wait_for_condition("b-firm-more-1", ADMITTED, "NoRoom")


def test_no_room_is_made_where_the_pod_could_not_go(plane):
    plane.add_nodes(gpu_node("x", 1), gpu_node("y", 1))
    plane.define(pool("a", namespaces=["a"]), pool("b", namespaces=["b"], guarantee=2))
    plane.create(
        *work("a-x", 1, nodeSelector={"host": "x"}, settings={"progress": 0.99}),
        *work("a-y", 1, nodeSelector={"host": "y"}),
    )
    plane.wait_for_bound({"a-x": 1, "a-y": 1})

    plane.create(*work("b-firm", 1, nodeSelector={"host": "x"}))
    plane.wait_for_bound({"a-y": 1, "b-firm": 1})


def test_two_gangs_start_whole_and_one_after_the_other_with_no_pool_defined(plane):
    plane.add_nodes(gpu_node("x", 2), gpu_node("y", 2))
    first, second = gang("a-one", 3), gang("a-two", 3)
    plane.create(*first[:2], *second[:2])
    plane.wait_for_condition("a-two-1", ADMITTED, "GangIncomplete")
    assert plane.bound() == {}

    plane.create(first[2], second[2])
    plane.wait_for_bound({"a-one": 3})
    plane.kubectl.within("a")("delete", "pods", "--selector=fairslice.io/gang=a-one")
    plane.wait_for_bound({"a-two": 3})


def test_a_gang_binds_none_while_one_member_cannot_and_a_new_leader_completes_it(plane):
    plane.add_nodes(gpu_node("n", 3))
    members = gang("a-gang", 3)
    members[2]["spec"]["affinity"] = {
        "podAffinity": {
            "requiredDuringSchedulingIgnoredDuringExecution": [
                {"topologyKey": "host", "labelSelector": {"matchLabels": {"app/x": "friend"}}}
            ]
        }
    }
    plane.create(*members)
    plane.wait_for_condition("a-gang-2", "PodScheduled", "affinity")
    promises = {name: each["metadata"]["annotations"][PROMISE] for name, each in plane.pods().items()}
    time.sleep(1)  # time for a wrong bind
    assert plane.bound() == {}

    plane.replicas[-1].kill()
    plane.end_term()
    plane.serve_from(plane.add_replica())
    plane.create(
        pod("friend", labels={"app/x": "friend"}, namespace="a", nodeName="n"), *work("a-small", 1, 4)
    )
    plane.wait_for_bound({"a-gang": 3, "friend": 1})
    for name, promise in promises.items():
        assert json.loads(promise)["node"] == plane.bound()[name]["spec"]["nodeName"]


def test_a_gang_is_preempted_whole(plane):
    plane.add_nodes(gpu_node("x", 2), gpu_node("y", 1))
    plane.define(pool("a", namespaces=["a"]), pool("b", namespaces=["b"], guarantee=1))
    plane.create(*gang("a-gang", 3))
    plane.wait_for_bound({"a-gang": 3})

    plane.create(*work("b-firm", 1))
    plane.wait_for_bound({"b-firm": 1})
    assert_evicted(plane, ["a-gang"] * 3)


def test_a_tenant_cannot_go_round_its_pool(plane):
    plane.define(A, B)
    tries = {
        "does not name namespace a": work("a-low", 1, labels={"pool": "b"}),
        "would go round pools": work("a-low", 1, nodeName="n0"),
        "schedulerName 'other' would go round": work("a-low", 1, schedulerName="other"),
    }
    for cause, (tried,) in tries.items():
        assert cause in plane.refusal(tried)


def test_a_pod_whose_owner_lifts_the_gate_still_waits_for_its_pool(plane):
    plane.add_nodes(gpu_node("n", 2))
    plane.define(pool("a", namespaces=["a"], maximum=1))
    plane.create(*work("a-low", 2))
    plane.wait_for_condition("a-low-1", ADMITTED, "OverMaximum")

    lift = '--patch=[{"op": "remove", "path": "/spec/schedulingGates"}]'
    plane.kubectl.within("a")("patch", "pod", "a-low-1", "--type=json", lift)
    plane.wait_for_condition("a-low-1", "PodScheduled", "exceed the maximum of pool a")
    plane.kubectl("delete", "pool", "a")
    plane.wait_for_bound({"a-low": 2})


def test_the_cluster_refuses_a_mistaken_pool_and_tells_of_guarantees_that_it_cannot_keep(plane):
    plane.add_nodes(gpu_node("n", 2))
    plane.define(pool("a", guarantee=3, parent="b"))
    mistakes = {
        "did you mean 'maximum'": pool("c", maximun=3),
        "spec.maximum": pool("c", guarantee=5, maximum=3),
        "makes a cycle of parents": pool("b", parent="a"),
    }
    for cause, mistaken in mistakes.items():
        assert cause in plane.refusal(mistaken)
    wait_until(
        "it is told", lambda: condition(plane.kubectl.get("pool", "a"), "GuaranteeFits")["status"] == "False"
    )
    assert "there are 2 GPUs" in condition(plane.kubectl.get("pool", "a"), "GuaranteeFits")["message"]


def test_a_mistake_that_gets_past_the_webhook_leaves_the_pools_accepted_spec_in_force(plane):
    plane.add_nodes(gpu_node("n", 3))
    plane.define(pool("a", namespaces=["a"], maximum=1))
    plane.plane.unroute_webhooks()
    wait_until("the webhook is passed by", lambda: not plane.refusal(pool("c", maximun=3)))
    plane.kubectl("patch", "pool", "a", "--type=merge", '--patch={"spec": {"maximum": null, "maximun": 3}}')
    plane.replicas[-1].kill()
    plane.end_term()
    plane.serve_from(plane.add_replica())
    plane.create(*work("a-low", 2))

    plane.wait_for_condition("a-low-1", ADMITTED, "OverMaximum")
    assert "last accepted" in wait_until("an Event says so", lambda: plane.events("Invalid"))[0]["message"]
