"""What the controller remembers of a workload, and how that ranks the GPUs for its next pod."""

import asyncio
import contextlib
import json
import random
import time
from dataclasses import replace

import pytest

from fairslice.controller import profiles
from fairslice.controller.profiles import KEY, NAME, ProfileController
from fairslice.core.placement.placer import POLICIES, Placer
from fairslice.core.reports.node_reports import TenantReport
from fairslice.core.reports.profiles import Profile
from fairslice.core.scheduling.cache import SchedulerCache
from fairslice.core.scheduling.profile_store import (
    DAY_S,
    FORGET_AFTER_S,
    MAX_ENTRIES,
    MAX_KEY_LENGTH,
    ProfileStore,
)
from fairslice.kube.api import Api
from fairslice.kube.pods import read_family
from hack.harness.api_server import ApiServer
from tests.core.scheduling.test_cache import NOW_S, add_node, bound, free, report, waiting

HEAVY = Profile(category="saturating", demand=1, width=1)
LIGHT = Profile(category="light", demand=0.05, width=1)
NARROW = Profile(category="narrow", demand=1, width=0.2)


@pytest.fixture(params=POLICIES)
def cache(request):
    return SchedulerCache(Placer(POLICIES[request.param]()))


def replica(cache, uid, family, profile=None, sizes=(16,), **settings):
    if profile:
        cache.memory.learn("ns", family, "c0", profile, NOW_S)
    choice = waiting(cache, uid, *sizes, **settings)
    cache.set_pod(uid, replace(cache.pods[uid], pod=replace(cache.pods[uid].pod, family=family)))
    return choice


def tenant(uid, profile, busy=0.5):
    return TenantReport(pod_uid=uid, container="c0", slices=16, time_share=0.25, busy=busy, profile=profile)


def gpu_for(cache, profile, **settings):
    return replica(cache, "new", "Job/new", profile, **settings).place("a")[0].gpus[0]


@pytest.mark.parametrize(
    ("kind", "name", "family"),
    [
        ("ReplicaSet", "web-5d8f7c", "Deployment/web"),
        ("ReplicaSet", "web-other", "ReplicaSet/web-other"),
        ("StatefulSet", "db", "StatefulSet/db"),
        ("Job", "nightly-31556160", "CronJob/nightly"),
        ("Job", "train-20300131", "Job/train-20300131"),
        ("PyTorchJob", "ranks", "PyTorchJob/ranks"),
    ],
)
def test_a_workload_is_known_by_the_owner_that_outlasts_its_pods(kind, name, family):
    owners = [{"kind": "Other", "name": "x"}, {"kind": kind, "name": name, "controller": True}]
    assert read_family({"ownerReferences": owners, "labels": {"pod-template-hash": "5d8f7c"}}) == family


def test_a_pod_with_no_owner_is_known_alike_before_and_after_it_has_a_name():
    assert read_family({"name": "notebook"}) == "Pod/notebook"
    assert read_family({"generateName": "run-"}) == read_family({"generateName": "run-", "name": "run-x7"})


def test_a_profile_outlasts_its_pod_and_replicas_that_differ_do_not_overwrite_each_other(cache):
    teacher = ProfileController(add_node(add_node(cache, "a", {}), "b", {}), "fairslice")

    def hear(node, profile, now_s=NOW_S):
        cache.set_report(node, report(node, {"tenants": [tenant(f"on-{node}", profile)]}))
        teacher.learn_from(node, now_s)
        return cache.memory.recall("ns", "Deployment/web", "c0")

    assert hear("a", HEAVY) is None  # its pod has not been heard of
    for node in "ab":
        cache.set_pod(f"on-{node}", bound(cache, replica(cache, f"on-{node}", "Deployment/web"), node))
    assert [hear("a", HEAVY), hear("b", LIGHT), hear("a", HEAVY)] == [HEAVY, LIGHT, LIGHT]
    assert hear("a", NARROW) == hear("a", None) == NARROW
    assert cache.memory.recall("other", "Deployment/web", "c0") is None

    hear("a", NARROW, NOW_S + 2 * DAY_S)
    cache.set_pod("on-a", None)
    cache.memory.trim(NOW_S + DAY_S + FORGET_AFTER_S)
    assert hear("a", None) == NARROW
    cache.memory.trim(NOW_S + 2 * DAY_S + FORGET_AFTER_S)
    assert hear("a", None) is None


def test_a_full_memory_fits_a_config_map_and_one_namespace_cannot_empty_it_of_another():
    memory, longest = ProfileStore(), Profile(category="x" * 32, demand=0.123, width=0.123)
    memory.learn("quiet", "Job/old", "main", LIGHT, NOW_S - DAY_S)
    jobs = [f"Job/{n}".ljust(MAX_KEY_LENGTH - len("busy//main"), "x") for n in range(MAX_ENTRIES + 100)]
    for n, job in enumerate([*jobs, jobs[-1] + "x"]):
        memory.learn("busy", job, "main", longest, NOW_S + n)
    memory.trim(NOW_S + DAY_S)
    assert [job for job in jobs if memory.recall("busy", job, "main")] == jobs[101:]
    assert memory.recall("quiet", "Job/old", "main") == LIGHT
    assert len(memory.text()) < 2**20


@pytest.mark.parametrize("letter", ['"', "\x01", "é"])
def test_an_owners_name_counts_as_it_is_stored(letter):
    """Kubernetes lets a pod name any text as its owner."""
    memory = ProfileStore()
    for n in range(MAX_ENTRIES):
        for length in 280 // len(letter.encode()), 10:
            memory.learn("ns", f"Job/{n}{letter * length}", "main", HEAVY, NOW_S + length)
    memory.trim(NOW_S + DAY_S)
    assert MAX_ENTRIES * 100 < len(memory.text().encode()) < 2**20


def test_stored_entries_that_no_controller_would_write_are_not_kept():
    def entry(category="light", seen_at=NOW_S, **more):
        return {"profile": {"category": category, "demand": 0.05, "width": 1, **more}, "seenAt": seen_at}

    stored = {
        "ns/Job/sound/main": entry(slowdown=2),
        "ns/Job/wordy/main": entry(category="x" * 33),
        "ns/Job/future/main": entry(seen_at=NOW_S * 1000),
        "x" * (MAX_KEY_LENGTH + 1): entry(),
    }
    memory = ProfileStore()
    memory.merge(json.dumps({"version": 1, "workloads": stored}))
    memory.trim(NOW_S)
    assert json.loads(memory.text())["workloads"] == {"ns/Job/sound/main": entry()}


def test_of_two_replicas_memories_the_newer_entry_holds():
    first, second = ProfileStore(), ProfileStore()
    for memory, profile, ages_s in (first, HEAVY, (0, 1)), (second, LIGHT, (1, 0)):
        for job, age_s in zip("ab", ages_s, strict=True):
            memory.learn("ns", job, "main", profile, NOW_S - age_s)
    first.merge(second.text())
    second.merge(first.text())
    assert first.text() == second.text()
    assert [first.recall("ns", job, "main") for job in "ab"] == [HEAVY, LIGHT]


def test_only_a_leader_stores_and_the_next_controller_reads_it(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(profiles, "LOOK_INTERVAL_S", 0.01)
    monkeypatch.setattr(profiles, "WRITE_INTERVAL_S", 0.02)

    async def run(memory_of, leads, until):
        async with Api(server.kubeconfig) as api, asyncio.timeout(30):
            task = asyncio.create_task(ProfileController(memory_of, "fairslice").run(api, lambda: leads))
            while not until():
                await asyncio.sleep(0.01)
            await asyncio.sleep(0.1)  # several more rounds
            task.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                await task

    with ApiServer(tmp_path) as server:
        data = {KEY: "{damaged", "v2.json": "of a later release"}
        server.put("configmaps", {"metadata": {"namespace": "fairslice", "name": NAME}, "data": data})
        first, second = SchedulerCache(Placer()), SchedulerCache(Placer())
        first.memory.learn("ns", "Job/a", "main", HEAVY, int(time.time()))
        asyncio.run(run(first, False, lambda: "is damaged" in caplog.text))
        assert not server.requests["PATCH", "configmaps"]
        asyncio.run(run(first, True, lambda: server.requests["PATCH", "configmaps"]))

        writes = server.requests["PATCH", "configmaps"]
        asyncio.run(run(second, True, lambda: second.memory.recall("ns", "Job/a", "main") == HEAVY))
        assert server.requests["PATCH", "configmaps"] == writes
        assert server.objects("configmaps")[0]["data"] == data | {KEY: first.memory.text()}


@pytest.mark.parametrize("heavy_on", [0, 1])
def test_a_heavy_pod_avoids_a_heavy_tenant_which_looks_no_busier_than_a_light_one(cache, heavy_on):
    tenants = [tenant(str(n), HEAVY if n == heavy_on else LIGHT) for n in (0, 1)]
    add_node(cache, "a", *({"busy": 0.5, "tenants": [each]} for each in tenants))
    assert gpu_for(cache, None) == "a0"
    assert gpu_for(cache, HEAVY) == f"a{1 - heavy_on}"


def test_nodes_are_scored_by_the_same_rule_and_an_idle_tenant_counts_for_nothing(cache):
    add_node(cache, "a", {"tenants": [tenant("working", HEAVY)]})
    add_node(cache, "b", {"tenants": [tenant("unknown", None, busy=0.3)]})
    add_node(cache, "c", {"tenants": [tenant("idle", HEAVY, busy=0)]})
    scores = replica(cache, "new", "Job/new", HEAVY).scores(["a", "b", "c"])
    assert sorted(scores, key=scores.get) == ["a", "b", "c"]


def test_a_pod_counts_from_its_bind_until_it_is_measured_or_gone(cache):
    add_node(cache, "a", {}, {})
    cache.set_pod("known", bound(cache, replica(cache, "known", "Job/known", HEAVY), "a"))
    cache.set_pod("unknown", bound(cache, replica(cache, "unknown", "Job/unknown", gpus=2, sizes=(2,)), "a"))
    work = cache.placer.cluster.work
    assert work[:, 1].tolist() == [1, 0]
    cache.set_report("a", report("a", {"tenants": [tenant("known", None, busy=0.2)]}, {}))
    assert work[:, 1].tolist() == [1, 0]
    cache.set_report("a", report("a", {"tenants": [tenant("known", LIGHT)]}, {}))
    assert work[:, 1].tolist() == [0.05, 0]
    cache.set_report("a", report("a", {}, {}))
    cache.set_pod("known", None)
    assert work[:, 1].tolist() == [0, 0]


@pytest.mark.parametrize(
    ("sharing", "profile", "time_share", "expected"),
    [
        (("turns", "hybrid"), NARROW, 0.25, "a1"),
        (("turns", "mps"), NARROW, 0.25, "a1"),
        (("mps", "turns"), NARROW, 0.05, "a1"),  # its ceiling would be a quarter of its width
        (("mps", "turns"), HEAVY, 0.25, "a1"),
        (("turns", "hybrid"), HEAVY, 0.25, "a0"),  # a tie
    ],
)
def test_a_narrow_pod_goes_where_it_can_run_side_by_side(cache, sharing, profile, time_share, expected):
    add_node(cache, "a", *({"sharing": each} for each in sharing))
    assert gpu_for(cache, profile, time_share=time_share) == expected


def test_a_light_pod_leaves_quiet_to_others_unless_it_is_latency_sensitive(cache):
    add_node(cache, "a", {"busy": 0.9, "tenants": [tenant("other", None, busy=0.9)]}, {"busy": 0})
    assert [gpu_for(cache, None), gpu_for(cache, LIGHT)] == ["a1", "a0"]
    assert gpu_for(cache, LIGHT, latency_sensitive="true") == "a1"


def test_profiles_never_change_what_fits(cache):
    rng, names, blind = random.Random(1), ["a", "b", "c"], SchedulerCache(Placer())
    for name in names:
        for each in cache, blind:
            add_node(each, name, {"sharing": "hybrid"}, {"sharing": "mps"}, {})
    refused = 0
    for step in range(60):
        uid, sizes = str(step), (rng.choice([4, 16, 40]),)
        choice = replica(cache, uid, f"Job/{step}", rng.choice([HEAVY, LIGHT, NARROW]), sizes)
        nodes = choice.nodes(names)
        assert nodes == replica(blind, uid, "", None, sizes).nodes(names)
        refused += not nodes
        for node in nodes[:1]:
            pod = bound(cache, choice, node)
            cache.set_pod(uid, pod)
            blind.set_pod(uid, pod)
    assert 5 < refused < 55
    assert min(min(each) for each in free(cache).values()) >= 0


def test_a_profile_does_not_lead_one_container_to_the_room_that_the_others_need():
    cache = add_node(
        SchedulerCache(Placer(POLICIES["spread"]())), "a", {"slices": 32}, {"slices": 33, "busy": 1}
    )
    for profile in None, LIGHT:  # the second does not mind the busy GPU
        choice = replica(cache, "new", "Job/new", profile, sizes=(32, 17, 16), time_share=0.1)
        assert choice.nodes(["a"]) == ["a"]
        assert [each.gpus for each in choice.place("a")] == [("a0",), ("a1",), ("a1",)]
