"""The controller's account of the cluster, and the extender's choices on it."""

import random
from dataclasses import replace
from datetime import UTC, datetime

import pytest

from fairslice.core.allocation.plans import PLAN, Plan
from fairslice.core.placement.model import Placement
from fairslice.core.placement.placer import Placer
from fairslice.core.reports.node_reports import GpuReport, Report, TenantReport
from fairslice.core.requests.pods import Container, Pod
from fairslice.core.scheduling.cache import Books
from fairslice.core.scheduling.cycle import Choice
from fairslice.core.scheduling.objects import Host, Workload
from fairslice.core.units import SECOND
from fairslice.kube.objects import read_workload
from tests.cluster.deciding import ours

NOW_S = 2_000_000_000


def report(name, *gpus, age_s=0):
    cards = [
        GpuReport(**{"uuid": f"{name}{n}", "model": "T4", "slices": 64, **each})
        for n, each in enumerate(gpus)
    ]
    return Report(reported_at=datetime.fromtimestamp(NOW_S - age_s, UTC), gpus=tuple(cards))


def add_node(books, name, *gpus, **options):
    books.set_host(name, Host(name, 64_000, 2**18, 10_000))
    books.set_report(name, report(name, *gpus, **options))
    return books


def waiting(books, uid, *sizes, **settings):
    containers = {f"c{n}": Container(size) for n, size in enumerate(sizes)}
    annotations = ours({key.replace("_", "-"): value for key, value in settings.items()})
    books.set_pod(uid, Workload(Pod("ns", uid, uid, containers, annotations)))
    return Choice(books, uid, NOW_S * SECOND)


def bound(books, choice, node):
    """The pod as the API server shows it after the bind."""
    workload, placements = books.pods[choice.uid], choice.place(node)
    plan = Plan(places=books.demand(choice.uid).places(placements))
    books.bind(choice.uid, placements, plan)
    return replace(workload, node=node, pod=replace(workload.pod, annotations={PLAN: plan.text()}))


def free(books):
    cluster = books.placer.cluster
    return {
        gpu.uuid: (cluster.free_slices[row, column], cluster.free_time_ppm[row, column])
        for column, node in enumerate(cluster.nodes)
        for row, gpu in enumerate(node.gpus if node else ())
    }


@pytest.fixture
def books():
    return Books(Placer())


@pytest.mark.parametrize("seed", range(5))
def test_a_new_controller_rebuilds_the_same_books_from_the_objects_in_any_order(books, seed):
    rng, names = random.Random(seed), ["a", "b", "c"]
    for name in names:
        add_node(books, name, {}, {"withheld_slices": 5}, {})
    for step in range(150):
        if books.pods and rng.random() < 0.3:
            books.set_pod(rng.choice(list(books.pods)), None)
        sizes = [rng.choice([2, 8, 20, 40]) for _ in range(rng.choice([1, 1, 2]))]
        choice = waiting(books, f"p{step}", *sizes, **rng.choice([{}, {"time_share": 0.3}, {"gpus": 2}]))
        if nodes := choice.nodes(names):
            books.set_pod(choice.uid, bound(books, choice, rng.choice(nodes)))
        assert min(min(each) for each in free(books).values()) >= 0

    rebuilt = Books(Placer())
    news = [
        (tell, key, value)
        for tell, known in [
            (rebuilt.set_pod, books.pods),
            (rebuilt.set_host, books.hosts),
            (rebuilt.set_report, books.reports),
        ]
        for key, value in known.items()
    ]
    for tell, key, value in rng.sample(news, len(news)):
        tell(key, value)
    assert len(books.placements) > 10
    assert free(rebuilt) == free(books)


def test_a_pod_keeps_its_place_while_it_terminates_and_loses_it_when_it_ends(books):
    running = bound(add_node(books, "a", {}), waiting(books, "p", 40), "a")
    books.set_pod("p", replace(running, leaving_since_s=1))
    assert waiting(books, "next", 40).nodes(["a"]) == []
    books.set_pod("p", replace(running, pod=replace(running.pod, ended=True)))
    assert waiting(books, "next", 40).nodes(["a"]) == ["a"]


def test_a_pod_deleted_in_the_middle_of_its_bind_leaves_nothing_booked(books):
    before = free(add_node(books, "a", {}))
    bound(books, waiting(books, "p", 40), "a")
    assert free(books) != before
    books.set_pod("p", None)
    assert free(books) == before


def test_the_nodes_word_on_where_a_container_is_overrules_the_plan(books):
    books.set_pod("p", bound(add_node(books, "a", {}, {}), waiting(books, "p", 40), "a"))
    assert books.placements["p"][0].gpus == ("a0",)
    tenant = TenantReport(pod_uid="p", container="c0", slices=40, time_share=0.5)
    books.set_report("a", report("a", {}, {"tenants": [tenant]}))
    assert {gpu: slices for gpu, (slices, _) in free(books).items()} == {"a0": 64, "a1": 24}


def test_a_held_place_is_for_its_pod_alone(books):
    owner, other = waiting(add_node(books, "a", {}), "owner", 40), waiting(books, "other", 40)
    books.hold("owner", owner.place("a"))
    assert (owner.nodes(["a"]), other.nodes(["a"]), other.place("a")) == (["a"], [], ())


def test_a_promised_pod_may_move_but_not_to_a_smaller_card(books):
    add_node(add_node(add_node(books, "home", {}), "same", {}), "small", {"slices": 32})
    choice = waiting(books, "p", 16)
    promised = replace(choice, promised=(Placement(books.demand("p").parts[0], "home", ("home0",)),))
    assert promised.nodes(["home", "same", "small"]) == ["home", "same"]


def test_containers_that_fit_only_one_at_a_time_are_told_so(books):
    choice = waiting(add_node(books, "a", {}), "p", 40, 40)
    assert choice.nodes(["a"]) == []
    assert "not for all together" in choice.reasons(["a"])["a"]


def test_all_nodes_with_one_lack_get_one_text_which_names_the_largest_piece(books):
    for name, taken in ("a", 60), ("b", 40), ("c", 50):
        bound(add_node(books, name, {}), waiting(books, name, taken), name)
    (text,) = set(waiting(books, "p", 40).reasons(["a", "b", "c"]).values())
    assert text.endswith("the largest free piece is 6Gi)")


def test_a_fresh_report_of_quiet_counts_for_more_than_an_old_one_of_idleness(books):
    add_node(add_node(books, "old", {"busy": 0}, age_s=3600), "fresh", {"busy": 0.3})
    assert waiting(books, "p", 8).scores(["old", "fresh"])["fresh"] == 10


def test_cpu_and_memory_are_counted_as_the_scheduler_does():
    def asking(cpu, **fields):
        return {"name": cpu, "resources": {"requests": {"cpu": cpu, "memory": "1G"}}, **fields}

    spec = {
        "initContainers": [asking("250m", restartPolicy="Always"), asking("2")],
        "containers": [asking("500m"), asking("1")],
        "overhead": {"cpu": "10m"},
    }
    workload = read_workload({"metadata": {"namespace": "n", "name": "p", "uid": "u"}, "spec": spec})
    assert (workload.cpu_milli, workload.host_memory_mib) == (2260, 2862)
