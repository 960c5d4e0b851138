"""A pod that waits for room brings a node. The autoscaler is a model; the scheduler and the controller are
real."""

import pytest

from hack.cluster.waiting import wait_until
from tests.cluster.deciding import condition, deciding, gpu_node, pod
from tests.cluster.neighbours import autoscaler
from tests.core.pools.objects import pool

pytestmark = [pytest.mark.cluster, pytest.mark.slow]

GROUP = {"group": "gpus"}
PRODUCT = "nvidia.com/gpu.product"


@pytest.fixture(scope="module")
def running(control_plane):
    with deciding(control_plane, emptyGroupSelector=GROUP) as cluster:
        yield cluster


@pytest.fixture
def plane(running):
    yield running
    print(running.logs(), running.kubectl("get", "pods", "--all-namespaces"))
    running.clear()
    assert "Traceback" not in running.logs()


def node(name, model="T4", **differences):
    objects = gpu_node(name, 2, model, **differences)
    objects[0]["metadata"]["labels"] |= {PRODUCT: model, **GROUP}
    return objects


def to_add(plane, template):
    return autoscaler.nodes_to_add(plane.kubectl.list("nodes"), list(plane.pods().values()), template)


def stand_ins(plane):
    return [
        each for name, each in plane.pods().items() if "stand-in" in name and condition(each, "PodScheduled")
    ]


def test_a_fraction_brings_the_first_node_whichever_resource_the_template_has(plane):
    plane.create(pod("half", settings={"fraction": 0.5}))
    tagged, untagged = node("template")[0], node("template")[0]
    untagged["status"]["allocatable"] = {"cpu": "64", "memory": "256Gi", "nvidia.com/gpu": "2"}
    wait_until("either group grows", lambda: to_add(plane, tagged) == to_add(plane, untagged) == 1)

    plane.add_nodes(node("new"))
    plane.wait_for_bound({"half": 1})
    wait_until("the stand-in goes", lambda: not stand_ins(plane))


@pytest.mark.parametrize(
    ("limits", "settings", "pools"),
    [({"slices": 40}, {}, []), ({"slices": 4}, {"time-share": 0.7}, [pool("a", namespaces=["default"])])],
    ids=["fragmented", "short of time, in a pool"],
)
def test_a_pod_that_fits_only_a_nodes_total_brings_one_node(plane, limits, settings, pools):
    plane.add_nodes(node("old"))
    plane.create(*pools, *(pod(f"first-{number}", limits, settings) for number in range(2)))
    plane.wait_for_bound({"first": 2})
    plane.create(pod("late", limits, settings))
    template = node("template")[0]
    assert to_add(plane, template) == 0
    wait_until("it has a stand-in", lambda: stand_ins(plane))
    assert to_add(plane, template) == 1

    assert (
        autoscaler.nodes_to_add(
            [*plane.kubectl.list("nodes"), template], list(plane.pods().values()), template
        )
        == 0
    )

    plane.add_nodes(node("new"))
    plane.wait_for_bound({"first": 2, "late": 1})
    wait_until("the stand-in goes", lambda: not stand_ins(plane))


def test_no_node_comes_that_could_not_help(plane):
    plane.add_nodes(node("old"))
    plane.create(pool("a", namespaces=["default"], maximum=1))
    plane.create(pod("first", {"slices": 20}))
    plane.wait_for_bound({"first": 1})
    plane.create(pod("over-the-maximum", {"slices": 60}))
    plane.create(pod("other-model", {"slices": 4}, {"gpu-model": "H100"}))

    wait_until("one has a stand-in of each kind", lambda: len(stand_ins(plane)) == 2)
    assert all("other-model" in condition(each, "PodScheduled")["message"] for each in stand_ins(plane))
    assert (to_add(plane, node("template")[0]), to_add(plane, node("template", "H100")[0])) == (0, 1)
