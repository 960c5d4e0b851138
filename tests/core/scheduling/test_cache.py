"""The controller's account of the cluster, and the extender's choices on it."""

import random
from dataclasses import replace
from datetime import UTC, datetime

import pytest

from fairslice.core.allocation.plans import PLAN, PodPlan
from fairslice.core.placement.model import Placement
from fairslice.core.placement.placer import Placer
from fairslice.core.reports.node_reports import GpuReport, NodeReport, TenantReport
from fairslice.core.requests.pods import Container, Pod
from fairslice.core.scheduling.cache import SchedulerCache
from fairslice.core.scheduling.cycle import SchedulingCycle
from fairslice.core.scheduling.objects import NodeInfo, PodInfo
from fairslice.core.units import SECOND
from fairslice.kube.objects import read_pod_info
from tests.cluster.deciding import ours

NOW_S = 2_000_000_000


def report(name, *gpus, age_s=0):
    cards = [
        GpuReport(**{"uuid": f"{name}{n}", "model": "T4", "slices": 64, **each})
        for n, each in enumerate(gpus)
    ]
    return NodeReport(reported_at=datetime.fromtimestamp(NOW_S - age_s, UTC), gpus=tuple(cards))


def add_node(cache, name, *gpus, **options):
    cache.set_host(name, NodeInfo(name, 64_000, 2**18, 10_000))
    cache.set_report(name, report(name, *gpus, **options))
    return cache


def waiting(cache, uid, *sizes, **settings):
    containers = {f"c{n}": Container(size) for n, size in enumerate(sizes)}
    annotations = ours({key.replace("_", "-"): value for key, value in settings.items()})
    cache.set_pod(uid, PodInfo(Pod("ns", uid, uid, containers, annotations)))
    return SchedulingCycle(cache, uid, NOW_S * SECOND)


def bound(cache, choice, node):
    """The pod as the API server shows it after the bind."""
    workload, placements = cache.pods[choice.uid], choice.place(node)
    plan = PodPlan(places=cache.demand(choice.uid).places(placements))
    cache.bind(choice.uid, placements, plan)
    return replace(workload, node=node, pod=replace(workload.pod, annotations={PLAN: plan.text()}))


def free(cache):
    cluster = cache.placer.cluster
    return {
        gpu.uuid: (cluster.free_slices[row, column], cluster.free_time_ppm[row, column])
        for column, node in enumerate(cluster.nodes)
        for row, gpu in enumerate(node.gpus if node else ())
    }


@pytest.fixture
def cache():
    return SchedulerCache(Placer())


@pytest.mark.parametrize("seed", range(5))
def test_a_new_controller_rebuilds_the_same_books_from_the_objects_in_any_order(cache, seed):
    rng, names = random.Random(seed), ["a", "b", "c"]
    for name in names:
        add_node(cache, name, {}, {"withheld_slices": 5}, {})
    for step in range(150):
        if cache.pods and rng.random() < 0.3:
            cache.set_pod(rng.choice(list(cache.pods)), None)
        sizes = [rng.choice([2, 8, 20, 40]) for _ in range(rng.choice([1, 1, 2]))]
        choice = waiting(cache, f"p{step}", *sizes, **rng.choice([{}, {"time_share": 0.3}, {"gpus": 2}]))
        if nodes := choice.nodes(names):
            cache.set_pod(choice.uid, bound(cache, choice, rng.choice(nodes)))
        assert min(min(each) for each in free(cache).values()) >= 0

    rebuilt = SchedulerCache(Placer())
    news = [
        (tell, key, value)
        for tell, known in [
            (rebuilt.set_pod, cache.pods),
            (rebuilt.set_host, cache.hosts),
            (rebuilt.set_report, cache.reports),
        ]
        for key, value in known.items()
    ]
    for tell, key, value in rng.sample(news, len(news)):
        tell(key, value)
    assert len(cache.placements) > 10
    assert free(rebuilt) == free(cache)


def test_a_pod_keeps_its_place_while_it_terminates_and_loses_it_when_it_ends(cache):
    running = bound(add_node(cache, "a", {}), waiting(cache, "p", 40), "a")
    cache.set_pod("p", replace(running, leaving_since_s=1))
    assert waiting(cache, "next", 40).nodes(["a"]) == []
    cache.set_pod("p", replace(running, pod=replace(running.pod, ended=True)))
    assert waiting(cache, "next", 40).nodes(["a"]) == ["a"]


def test_a_pod_deleted_in_the_middle_of_its_bind_leaves_nothing_booked(cache):
    before = free(add_node(cache, "a", {}))
    bound(cache, waiting(cache, "p", 40), "a")
    assert free(cache) != before
    cache.set_pod("p", None)
    assert free(cache) == before


def test_the_nodes_word_on_where_a_container_is_overrules_the_plan(cache):
    cache.set_pod("p", bound(add_node(cache, "a", {}, {}), waiting(cache, "p", 40), "a"))
    assert cache.placements["p"][0].gpus == ("a0",)
    tenant = TenantReport(pod_uid="p", container="c0", slices=40, time_share=0.5)
    cache.set_report("a", report("a", {}, {"tenants": [tenant]}))
    assert {gpu: slices for gpu, (slices, _) in free(cache).items()} == {"a0": 64, "a1": 24}


def test_a_held_place_is_for_its_pod_alone(cache):
    owner, other = waiting(add_node(cache, "a", {}), "owner", 40), waiting(cache, "other", 40)
    cache.hold("owner", owner.place("a"))
    assert (owner.nodes(["a"]), other.nodes(["a"]), other.place("a")) == (["a"], [], ())


def test_a_promised_pod_may_move_but_not_to_a_smaller_card(cache):
    add_node(add_node(add_node(cache, "home", {}), "same", {}), "small", {"slices": 32})
    choice = waiting(cache, "p", 16)
    promised = replace(choice, promised=(Placement(cache.demand("p").parts[0], "home", ("home0",)),))
    assert promised.nodes(["home", "same", "small"]) == ["home", "same"]


def test_containers_that_fit_only_one_at_a_time_are_told_so(cache):
    choice = waiting(add_node(cache, "a", {}), "p", 40, 40)
    assert choice.nodes(["a"]) == []
    assert "not for all together" in choice.reasons(["a"])["a"]


def test_all_nodes_with_one_lack_get_one_text_which_names_the_largest_piece(cache):
    for name, taken in ("a", 60), ("b", 40), ("c", 50):
        bound(add_node(cache, name, {}), waiting(cache, name, taken), name)
    (text,) = set(waiting(cache, "p", 40).reasons(["a", "b", "c"]).values())
    assert text.endswith("the largest free piece is 6Gi)")


def test_a_fresh_report_of_quiet_counts_for_more_than_an_old_one_of_idleness(cache):
    add_node(add_node(cache, "old", {"busy": 0}, age_s=3600), "fresh", {"busy": 0.3})
    assert waiting(cache, "p", 8).scores(["old", "fresh"])["fresh"] == 10


def test_cpu_and_memory_are_counted_as_the_scheduler_does():
    def asking(cpu, **fields):
        return {"name": cpu, "resources": {"requests": {"cpu": cpu, "memory": "1G"}}, **fields}

    spec = {
        "initContainers": [asking("250m", restartPolicy="Always"), asking("2")],
        "containers": [asking("500m"), asking("1")],
        "overhead": {"cpu": "10m"},
    }
    workload = read_pod_info({"metadata": {"namespace": "n", "name": "p", "uid": "u"}, "spec": spec})
    assert (workload.cpu_milli, workload.host_memory_mib) == (2260, 2862)
