"""The controller's passes over the pools, between the objects that it follows and what it would write."""

import asyncio
import random
import threading
import time
from dataclasses import replace
from datetime import UTC, datetime
from types import SimpleNamespace

import pytest

from fairslice.controller import cluster_cache as view_module
from fairslice.controller import pools as pools_module
from fairslice.controller.cluster_cache import ClusterCache
from fairslice.controller.decision_applier import DecisionApplier
from fairslice.controller.extender import Extender
from fairslice.controller.pool_status import status_writes
from fairslice.controller.pools import PoolController
from fairslice.controller.snapshots import Snapshots
from fairslice.core.accounting.bills import Loans, Payer
from fairslice.core.devices.links import Links
from fairslice.core.placement.placer import POLICIES, Placer
from fairslice.core.pool_specs.policy import read_policy
from fairslice.core.pool_specs.stored import read_stored
from fairslice.core.pools.model import Settings, WaitReason
from fairslice.core.pools.serving import SHOWN_UNSCHEDULABLE
from fairslice.core.reports.node_reports import TenantReport
from fairslice.core.requests.request import GANG, POOL
from fairslice.core.scheduling.cache import SchedulerCache
from fairslice.core.scheduling.cycle import SchedulingCycle
from fairslice.core.scheduling.gang_costs import ZONE_LABEL
from fairslice.core.scheduling.objects import NodeInfo
from fairslice.core.units import SECOND
from fairslice.kube.api import Api
from fairslice.kube.objects import read_pod_info
from hack.harness.api_server import ApiServer
from tests.cluster.deciding import pod
from tests.core.pools.objects import pool
from tests.core.scheduling.test_cache import add_node, bound, report


class Rig:
    def __init__(self, *pools):
        self.cache = SchedulerCache(Placer())
        self.view = ClusterCache(self.cache)
        self.view.policy, _ = read_policy(pools)
        self.pools = PoolController(self.view, Settings(minimum_run_ns=0, patience_ns=2**62), Loans(60))
        self.extender = Extender(self, self.cache, self.pools, lambda: True)
        self.applier = DecisionApplier(self, self.view, self.pools, self.extender)
        self.created, self.patches = [], []  # it is also their API server

    async def create(self, path, body):
        self.created.append(body)

    async def patch(self, path, body):
        self.patches.append(body)

    def add(self, name, slices=64, **fields):
        item = pod(name, {"slices": slices}, **{"namespace": name[0], "schedulerName": "fairslice", **fields})
        item["metadata"]["uid"] = name
        self.cache.set_pod(name, read_pod_info(item))

    def run_on(self, node, name, **changes):
        self.add(name)
        self.cache.set_pod(
            name, replace(bound(self.cache, SchedulingCycle(self.cache, name, 0), node), **changes)
        )

    def decide(self, after_s=0):
        asyncio.run(self.pools.make_pass(time.time_ns() + after_s * SECOND))
        return self.pools.decisions

    def choice(self, name):
        return SchedulingCycle(self.cache, name, 0, self.pools.promised(self.cache.pods[name]))


A, B = pool("a", namespaces=["a"]), pool("b", namespaces=["b"], guarantee=1)


def test_withheld_slices_are_promised_to_nobody():
    rig = Rig(A)
    add_node(rig.cache, "n", {"withheld_slices": 32})
    rig.add("a-large", 48)
    rig.add("a-small", 32)
    assert rig.decide().ready == {"a-small"}


def test_a_promised_card_that_has_just_failed_is_not_bound_to():
    rig = Rig(A)
    add_node(rig.cache, "n", {})
    rig.add("a-pod")
    rig.decide()
    assert rig.choice("a-pod").place("n")
    rig.cache.set_report("n", report("n", {"healthy": False}))
    assert (rig.choice("a-pod").nodes(["n"]), rig.choice("a-pod").place("n")) == ([], ())


def test_a_promise_of_a_mig_instance_is_not_spent_on_a_dearer_card():
    rig = Rig(pool("a", namespaces=["a"], maximum=0.2))
    add_node(add_node(rig.cache, "mig", {"slices": 40, "part": 0.14, "model": "1g"}), "whole", {})
    rig.add("a-pod", 40)
    rig.decide()
    assert rig.choice("a-pod").nodes(["mig", "whole"]) == ["mig"]


def test_a_pod_cannot_keep_a_borrowed_gpu_by_leaving_slowly():
    rig = Rig(A, B)
    add_node(rig.cache, "n", {})
    rig.run_on("n", "a-slow", leaving_since_s=time.time() - 3600, grace_s=10**6)
    rig.add("b-firm", priority=100)
    assert [each.victim for each in rig.decide().evictions] == ["a-slow"]


def test_no_more_is_evicted_on_a_node_that_the_scheduler_has_refused(monkeypatch):
    monkeypatch.setattr(pools_module, "BELIEVE_REFUSAL_S", -1)
    rig = Rig(A, B)
    add_node(rig.cache, "n", {})
    rig.add("b-firm", priority=100)
    assert rig.decide().ready == {"b-firm"}
    rig.pools.note_offer("b-firm", frozenset({"elsewhere"}))
    rig.decide()
    rig.run_on("n", "a-low")

    assert rig.decide(after_s=3600).evictions == []
    rig.pools.update_offer("b-firm", frozenset({"n"}))
    assert [each.victim for each in rig.decide(after_s=3601).evictions] == ["a-low"]


def test_a_running_pod_joins_its_namespaces_new_pool_but_cannot_relabel_itself():
    rig = Rig(A, pool("default", namespaces=["c"]), pool("x", namespaces=["c"], maximum=0))
    add_node(rig.cache, "n", {}, {})
    rig.run_on("n", "a-old")
    rig.run_on("n", "c-sly")
    sly = rig.cache.pods["c-sly"]
    rig.cache.set_pod("c-sly", replace(sly, pod=replace(sly.pod, labels={POOL: "x"})))
    rig.decide()
    assert {name: each.pool for name, each in rig.pools.pods.items()} == {"a-old": "a", "c-sly": "default"}


def test_a_node_that_is_tainted_and_then_freed_is_followed():
    rig = Rig(A)
    host = add_node(rig.cache, "n", {}).hosts["n"]
    rig.cache.set_host("n", replace(host, taints=({"key": "k", "effect": "NoSchedule"},)))
    rig.add("a-pod")
    assert rig.decide().waits["a-pod"].reason is WaitReason.ROOM
    rig.cache.set_host("n", NodeInfo("n", host.cpu_milli, host.host_memory_mib, host.slices))
    assert rig.decide().ready == {"a-pod"}


def test_an_autoscaler_is_shown_the_first_pods_that_wait_for_room_whatever_is_ahead_of_them():
    rig = Rig(A)
    for number in range(SHOWN_UNSCHEDULABLE + 5):
        for name, priority in ("firm", 100), ("low", 0):
            rig.add(f"a-{name}-{number}", priority=priority, schedulingGates=[{"name": POOL}])
    rig.decide()
    ungated = [uid for uid, (_, ungate), _ in rig.applier._promises_and_gates() if ungate]
    assert len(ungated) == SHOWN_UNSCHEDULABLE and all("low" in uid for uid in ungated)


def test_a_broken_gang_that_is_deleted_leaves_nothing_to_write_and_an_empty_label_is_no_gang():
    rig = Rig()
    rig.add("a-broken", labels={GANG: "g"})
    rig.decide()
    assert "needs both" in rig.pools.snapshots.invalid["a-broken"]
    rig.cache.set_pod("a-broken", None)
    rig.add("a-plain", labels={GANG: ""})
    rig.decide()
    assert rig.applier._outdated_notes() == []
    assert rig.pools.promised(rig.cache.pods["a-plain"]) == ()


def test_a_pod_with_no_gpu_that_has_left_its_gang_is_let_through_the_gate():
    rig = Rig()
    add_node(rig.cache, "n", {})
    rig.add("a-launcher", containers=[{"name": "main"}], schedulingGates=[{"name": POOL}])
    rig.decide()
    assert [(uid, ungate) for uid, (_, ungate), _ in rig.applier._promises_and_gates()] == [
        ("a-launcher", True)
    ]


@pytest.fixture
def during_a_pass(monkeypatch):
    """Runs `meanwhile` on the event loop, after the snapshot is taken and before anything is decided."""
    go_on, decide = threading.Event(), pools_module._decide

    async def run(rig, meanwhile):
        go_on.clear()
        monkeypatch.setattr(pools_module, "_decide", lambda *given: go_on.wait(60) and decide(*given))
        passing = asyncio.create_task(rig.pools.make_pass(time.time_ns()))
        await asyncio.sleep(0)
        try:
            result = meanwhile()
            for _ in range(10):
                await asyncio.sleep(0)
            assert not passing.done()
            rig.was_done_meanwhile = result and result.done()
        finally:
            go_on.set()
        await passing
        return result and await result

    return lambda rig, meanwhile: asyncio.run(run(rig, meanwhile))


def binding(rig, name, node):
    asked = {"PodUID": name, "PodName": name, "PodNamespace": name[0], "Node": node}
    return lambda: asyncio.create_task(rig.extender._bind(asked))


def two_nodes_and_a_promise():
    """The pod is promised one node, and the other is returned."""
    rig = Rig(A)
    add_node(add_node(rig.cache, "m", {}), "n", {})
    rig.add("a-first")
    return rig, "n" if rig.decide().promises["a-first"].placements[0].node == "m" else "m"


def test_a_bind_does_not_wait_for_a_pass_and_its_place_is_not_given_out_again(during_a_pass):
    rig, other = two_nodes_and_a_promise()
    rig.add("a-second")
    assert during_a_pass(rig, binding(rig, "a-first", other)) == {}
    assert rig.was_done_meanwhile
    assert rig.pools.promise_text("a-second") is None and "a-second" not in rig.pools.decisions.ready
    assert rig.decide().promises["a-second"].placements[0].node != other


def test_a_pass_whose_gang_was_overtaken_is_made_again_while_binds_wait(during_a_pass):
    rig, other = two_nodes_and_a_promise()
    for name in "a-0", "a-1":
        rig.add(name, 16, labels={GANG: "g"}, settings={"gang-size": 2})
    during_a_pass(rig, binding(rig, "a-first", other))
    assert rig.pools.decisions.ready == {"a-first"}
    during_a_pass(rig, lambda: asyncio.create_task(rig.pools.until_it_may_book()))
    assert not rig.was_done_meanwhile
    assert rig.pools.decisions.ready == {"a-0", "a-1"}
    assert rig.choice("a-0").home == rig.choice("a-1").home != other


def test_a_place_is_not_given_away_while_its_pod_binds_there(during_a_pass, monkeypatch):
    monkeypatch.setattr(pools_module, "BELIEVE_REFUSAL_S", -1)
    rig, other = two_nodes_and_a_promise()
    home = rig.choice("a-first").home
    rig.pools.note_offer("a-first", frozenset({other}))  # so the next pass moves its promise
    rig.add("a-second")
    assert during_a_pass(rig, binding(rig, "a-first", home)) == {}
    rig.decide()
    assert rig.choice("a-second").home == other


def test_an_eviction_is_dropped_if_its_taker_has_left_its_gang_since_the_last_pass():
    rig = Rig(A, B)
    add_node(rig.cache, "n", {})
    rig.run_on("n", "a-low")
    for stored in False, True:
        for name in "b-0", "b-1":
            promise = {"promise": rig.pools.promise_text(name)} if stored else {}
            rig.add(name, 32, priority=100, labels={GANG: "g"}, settings={"gang-size": 2, **promise})
        (eviction,) = rig.decide().evictions
    rig.cache.set_pod(eviction.taker, None)
    assert rig.pools.snapshots.catch_up(0, 100)  # for a pass that is then overtaken
    assert not list(rig.applier._evictions())


def test_a_pod_is_idle_no_longer_once_its_node_has_fallen_silent():
    rig = Rig(pool("a", namespaces=["a"], idle={"after": "1m", "action": "Evict"}))
    add_node(rig.cache, "n", {})
    rig.run_on("n", "a-idle")
    tenant = TenantReport(pod_uid="a-idle", container="main", slices=64, time_share=1, idle_seconds=9999)
    fresh = report("n", {"tenants": (tenant,)}).model_copy(update={"reported_at": datetime.now(UTC)})
    rig.cache.set_report("n", fresh)
    assert [list(rig.decide(after_s).idle) for after_s in (0, 200)] == [["a-idle"], []]


@pytest.mark.parametrize(("policy", "nodes"), [("pack", 1), ("spread", 3)])
def test_a_gang_follows_the_placement_policy(policy, nodes):
    rig, names = Rig(), ["a-0", "a-1", "a-2"]
    rig.cache.placer.policy = POLICIES[policy]()
    for node in "xyz":
        add_node(rig.cache, node, {})
    for name in names:
        rig.add(name, 16, labels={GANG: "g"}, settings={"gang-size": 3})
    rig.decide()
    asked = [{"Pod": {"metadata": {"uid": name}}, "NodeNames": list("xyz")} for name in names]
    chosen = [node for each in asked for node in asyncio.run(rig.extender._filter(each))["NodeNames"]]
    assert (len(chosen), len(set(chosen))) == (3, nodes)
    assert not rig.decide().promises
    assert [rig.choice(name).home for name in names] == chosen


def nodes_of_a_gang(rig, size):
    names = [f"a-{number}" for number in range(size)]
    for name in names:
        rig.add(name, labels={GANG: "g"}, settings={"gang-size": size})
    rig.decide()
    asked = [{"Pod": {"metadata": {"uid": name}}, "NodeNames": list(rig.cache.nodes)} for name in names]
    return sorted(node for each in asked for node in asyncio.run(rig.extender._filter(each))["NodeNames"])


def test_a_gang_takes_one_node_though_smaller_ones_would_be_filled_first():
    rig = Rig()
    for node, gpus in {"s": 1, "t": 1, "u": 2, "whole": 3}.items():
        add_node(rig.cache, node, *[{}] * gpus)
    assert nodes_of_a_gang(rig, 3) == ["whole"] * 3


@pytest.mark.parametrize("area", ["domain", "zone"])
def test_a_gang_that_fits_no_node_keeps_to_one_nvlink_domain_or_zone(area):
    rig = Rig()
    for node in "a1", "b1", "c1", "b2", "c2", "c3":
        add_node(rig.cache, node, {"links": Links(nvlink_domain=node[0] if area == "domain" else None)})
        labels = {ZONE_LABEL: node[0]} if area == "zone" else {}
        rig.cache.set_host(node, replace(rig.cache.hosts[node], labels=labels))
    assert nodes_of_a_gang(rig, 3) == ["c1", "c2", "c3"]


def test_a_promise_of_one_model_is_not_spent_on_another_that_the_pool_may_not_have():
    rig = Rig(pool("a", namespaces=["a"], models={"H100": {"maximum": 0}}))
    add_node(add_node(rig.cache, "dear", {"model": "NVIDIA H100", "slices": 320}), "cheap", {})
    rig.add("a-pod", 16)
    rig.decide()
    assert rig.extender._choice("a-pod").nodes(["dear", "cheap"]) == ["cheap"]


@pytest.mark.parametrize("seed", range(5))
def test_a_snapshot_that_follows_changes_equals_one_that_is_taken_anew(seed):
    rig, draw = Rig(A, B), random.Random(seed)
    for node in "xyz":
        add_node(rig.cache, node, {}, {})
    for _ in range(60):
        name = f"{draw.choice('ab')}-{draw.randrange(6)}"
        rig.cache.set_pod(name, None)
        if draw.random() < 0.8:
            limits = {"resources": {"requests": {"cpu": "1"}}}
            other = (
                {"containers": [{"name": "main", **limits}], "nodeName": "x"} if draw.random() < 0.2 else {}
            )
            rig.add(name, 16, **other)
            each = replace(rig.cache.pods[name], owner=draw.choice("12"), owner_kind="ReplicaSet")
            rig.cache.set_pod(name, replace(each, pod=replace(each.pod, family="Deployment/d")))
            if not other and draw.random() < 0.5:
                rig.cache.set_pod(
                    name, bound(rig.cache, SchedulingCycle(rig.cache, name, 0), draw.choice("xyz"))
                )
        if draw.random() < 0.2:
            taints = ({"key": "k", "effect": "NoSchedule"},) * draw.randrange(2)
            rig.cache.set_host("y", replace(rig.cache.hosts["y"], taints=taints))
        rig.decide()
        taken = []
        for snapshots in rig.pools.snapshots, Snapshots(rig.view, rig.pools.settings, rig.pools._promises):
            assert snapshots.catch_up(0, 1000)
            taken.append((replace(snapshots.take(0), pods=()), snapshots.pods, snapshots.namespaces))
        assert taken[0] == taken[1]


@pytest.mark.parametrize("gone", ["a-low", "b-firm"])
def test_nobody_is_evicted_if_victim_or_taker_goes_during_a_pass(during_a_pass, gone):
    rig = Rig(A, B)
    add_node(rig.cache, "n", {})
    rig.run_on("n", "a-low")
    rig.add("b-firm", priority=100)
    rig.decide()
    rig.add("b-firm", priority=100, settings={"promise": rig.pools.promise_text("b-firm")})
    assert len(list(rig.applier._evictions())) == 1

    during_a_pass(rig, lambda: rig.cache.set_pod(gone, None))
    assert rig.pools.decisions.evictions and not list(rig.applier._evictions())
    rig.applier.catch_up(may_act=True)


def test_a_pass_that_began_before_a_change_of_leader_is_dropped(during_a_pass):
    rig = Rig(A)
    add_node(rig.cache, "n", {})
    rig.add("a-pod")
    during_a_pass(rig, rig.pools.start_afresh)
    assert (rig.pools.has_decided, rig.pools.promise_text("a-pod")) == (False, None)


def test_a_scrape_during_a_pass_does_not_bill_its_time_twice(monkeypatch):
    rig, clock, decide = (
        Rig(A),
        SimpleNamespace(monotonic=lambda: 0, time_ns=time.time_ns),
        pools_module._decide,
    )
    add_node(rig.cache, "n", {})
    rig.run_on("n", "a-low")
    rig.pools.loans.change([(payer := Payer("a", "a", "T4", "Pod/a-low"), 1)], 0)

    def decide_slowly(*given):
        clock.monotonic = lambda: 10
        rig.pools.loans.show(10)
        return decide(*given)

    async def one_pass():
        running = asyncio.create_task(rig.pools.run(lambda: True, lambda: running.cancel()))
        await asyncio.wait([running])

    monkeypatch.setattr(pools_module, "time", clock)
    monkeypatch.setattr(pools_module, "_decide", decide_slowly)
    rig.view.changed.set()
    asyncio.run(one_pass())
    assert rig.pools.loans.show(1000)[payer] == {"borrowed": 1000}


def test_an_invalid_pool_keeps_its_accepted_spec_on_every_replica_and_holds_up_no_other():
    rig, stored = Rig(), {}

    def follow(view):
        for name, each in stored.items():
            view.pools._put(name, each)
        view._read_policy()
        return {name: each.usual.maximum.size for name, each in view.policy.pools.items()}

    def write(name, **spec):
        stored[name] = stored.get(name, {}) | pool(name, **spec) | {"metadata": {"name": name, "uid": name}}
        follow(rig.view)
        for target, _, send in status_writes(rig, rig.view, {}):
            asyncio.run(send())
            stored[target] = stored[target] | {
                "status": stored[target].get("status", {}) | rig.patches[-1]["status"]
            }
        return stored[name]["status"]["conditions"][0]["message"]

    assert write("a", maximum=1) == write("b", maximum=2) == ""
    assert (
        write("a", maximun=5)
        == "its last accepted spec holds; spec.maximun: unknown key; did you mean 'maximum'?"
    )
    assert write("c", maximun=5).startswith("it is left out")
    write("b", maximum=3)
    assert follow(rig.view) == follow(ClusterCache(SchedulerCache(Placer()))) == {"a": 1, "b": 3}
    assert (write("a", maximum=5), follow(rig.view)) == ("", {"a": 5, "b": 3})

    # Another leader may have accepted a spec that this replica never saw.
    stored["c"] = stored["c"] | {"status": stored["a"]["status"]}
    assert follow(rig.view)["c"] == 5


def test_a_new_leader_keeps_the_condition_synced_until_it_has_asked_keystone():
    rig, outage = Rig(A), [("KeystoneUnavailable", "no answer")]
    rig.view.pools.items["a"] = stored = A | {"metadata": {"name": "a", "uid": "a"}}

    def written():
        for *_, write in status_writes(rig, rig.view, {}):
            asyncio.run(write())
        stored.update(*rig.patches[-1:])
        return {each["type"]: each["reason"] for each in stored["status"]["conditions"]}.get("Synced")

    rig.view.sync_problems = {"a": outage}
    assert written() == "KeystoneUnavailable"
    rig.view.sync_problems, rig.view.awaits_keystone = {}, True
    assert (written(), len(rig.patches)) == ("KeystoneUnavailable", 1)
    rig.view.awaits_keystone = False
    assert written() is None


def test_the_policy_is_read_once_for_a_listing_of_pools_and_not_for_a_status(tmp_path, monkeypatch):
    view, readings = ClusterCache(SchedulerCache(Placer())), []
    monkeypatch.setattr(view_module, "read_stored", lambda pools: readings.append(1) or read_stored(pools))

    async def follow(server):
        async with Api(server.kubeconfig) as api, asyncio.timeout(60):
            following = asyncio.create_task(view.pools.run(api))
            await view.changed.wait()
            assert (len(view.policy.pools), len(readings)) == (20, 1)
            view.changed.clear()
            server.put("pools", pool("p0") | {"status": {"waiting": 1}})
            server.remove("pools", "p1")
            await view.changed.wait()
            assert (len(view.policy.pools), len(readings)) == (19, 2)
            following.cancel()

    with ApiServer(tmp_path) as server:
        for number in range(20):
            server.put("pools", pool(f"p{number}"))
        asyncio.run(follow(server))


@pytest.mark.parametrize("amount", ["1e402", "1e2000000000", "9223372036854775807", "1n"])
def test_no_quantity_that_the_api_server_takes_breaks_a_pass(amount):
    rig = Rig(A)
    add_node(rig.cache, "n", {})
    resources = {"requests": {"cpu": amount, "memory": amount}, "limits": {"fairslice.io/slices": amount}}
    for name, spec in ("a-bound", {"nodeName": "n"}), ("a-waiting", {}):
        rig.add(name, containers=[{"name": "main", "resources": resources}], **spec)
    assert rig.decide().evictions == []
    assert "a-bound" in rig.cache.placements
