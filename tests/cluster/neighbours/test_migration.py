"""Pods of other systems under a real API server and scheduler. test_migrated_pods.py runs them."""

import json
import sys

import pytest
import yaml
from click.testing import CliRunner

from fairslice.cli import main
from fairslice.core.ecosystem.translation import SYSTEMS
from hack.cluster.control_plane import KUBECONFIG
from hack.cluster.waiting import wait_until
from tests.cluster.deciding import deciding, gpu_node, plan_of
from tests.core.ecosystem.workloads import (
    KAI_GROUP,
    VOLCANO_GROUP,
    kai_pod,
    nvidia,
    osmo_group,
    owner,
    pod,
    pod_group,
    pod_group_crd,
)
from tests.core.pools.objects import pool

pytestmark = pytest.mark.cluster

ADMITTED, SERVED_BY = "fairslice.io/Admitted", "fairslice.io/served-by"
CLASSES = [
    {
        "apiVersion": "scheduling.k8s.io/v1",
        "kind": "PriorityClass",
        "metadata": {"name": name},
        "value": value,
    }
    for name, value in {"corp-batch": 1000, "corp-prod": 100_000, "osmo-normal": 100}.items()
]
CRDS = [pod_group_crd(KAI_GROUP), pod_group_crd(VOLCANO_GROUP)]


@pytest.fixture(scope="module")
def running(control_plane):
    pools = {"minimumRunSeconds": 0, "preemptibleClasses": ["*-batch"]}
    with deciding(control_plane, translate=list(SYSTEMS), pools=pools, strandedSeconds=1) as cluster:
        cluster.kubectl.apply(*CRDS, *CLASSES)
        for name in ("team", "flows"):
            cluster.kubectl.apply({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name}})
            account = {"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": "default"}}
            cluster.kubectl.within(name).apply(account)
        cluster.kubectl("wait", "--for=condition=Established", "crd", "--all")
        yield cluster
        cluster.kubectl("delete", "--filename=-", stdin="\n".join(map(json.dumps, CRDS + CLASSES)))


@pytest.fixture
def plane(running):
    yield running
    print(running.logs(), running.kubectl("get", "pools,pods", "--all-namespaces"))
    running.delete_all("deployments", "replicasets")
    running.clear()
    assert "Traceback" not in running.logs()


def add_nodes(plane, *nodes):
    """Returns once the webhook knows of them."""
    plane.add_nodes(*nodes, gpu_node("last", 1, "Fresh", unschedulable=True))
    trial = pod(limits={"fairslice.io/slices": 4}, annotations={"fairslice.io/gpu-model": "Fresh"})
    wait_until("the webhook knows the nodes", lambda: "no node" not in plane.dry_run(trial)[1])


def nvidia_node(name, gpus):
    node, _ = gpu_node(name, 0)
    node["status"]["allocatable"] |= {"nvidia.com/gpu": str(gpus), "rdma/link": "1"}
    return [node]


def fairslice(plane, *arguments):
    return plane.plane.sandbox.run(
        sys.executable, "-m", "fairslice", *arguments, f"--kubeconfig={KUBECONFIG}"
    )


def deployment(item, labels=None):
    own = item["metadata"]["labels"] | {"app": "a"}
    template = {"metadata": {"labels": own}, "spec": item["spec"]}
    return owner("apps/v1", "Deployment", labels, selector={"matchLabels": own}, template=template)


def replicas(plane):
    return {name: each for name, each in plane.pods().items() if name.startswith("work-")}


def test_osmos_pods_replay_the_manuals_two_pools(plane):
    figures = {"A": {"guarantee": 30, "weight": 1, "maximum": 70}, "B": {"guarantee": 50, "weight": 3}}
    listed = {
        "node_sets": [{"pools": [{"name": name, "resources": {"gpu": gpu}} for name, gpu in figures.items()]}]
    }
    made = CliRunner().invoke(main, ["convert", "-", "-n", "flows"], input=json.dumps(listed))
    plane.define(*yaml.safe_load_all(made.stdout))

    def submit(name, priority, gpus):
        """In pods of five GPUs, each a workflow of its own."""
        groups = [osmo_group(f"{name}-{n}", name[0].upper(), priority, gpus=5) for n in range(gpus // 5)]
        for _, task in groups:
            task["metadata"]["name"] = task["metadata"]["name"].removesuffix("-0")
        plane.kubectl.within("flows").apply(*(group for group, _ in groups))
        plane.create(*(task for _, task in groups))

    submit("a-low", "low", 70)
    submit("b-low", "low", 70)
    plane.wait_for_condition("b-low-13", ADMITTED, "NoRoom")
    plane.add_nodes(*(gpu_node(f"n{number}", 10) for number in range(10)))
    plane.wait_for_bound({"a-low": 35 // 5, "b-low": 65 // 5})

    plane.delete_all("pods")
    submit("a-firm", "normal", 35)
    submit("a-low", "low", 45)
    plane.wait_for_condition("a-firm-6", ADMITTED, "OverGuarantee")
    plane.wait_for_condition("a-low-8", ADMITTED, "OverMaximum")
    plane.wait_for_bound({"a-firm": 30 // 5, "a-low": 40 // 5})

    plane.kubectl.within("flows")("delete", "pods", "a-firm-6", "a-low-8", "a-firm-5")
    submit("b-firm", "high", 35)
    submit("a-low-more", "low", 5)
    plane.wait_for_condition("a-low-more-0", ADMITTED, "NoRoom")
    plane.wait_for_bound({"a-firm": 5, "a-low": 8, "b-firm": 7})
    submit("b-firm-more", "normal", 5)
    submit("a-firm-more", "normal", 5)
    plane.wait_for_bound({"a-firm": 5, "a-low": 6, "b-firm": 7, "a-firm-more": 1, "b-firm-more": 1})


def test_a_pod_groups_members_start_together_or_not_at_all(plane):
    add_nodes(plane, gpu_node("n", 3))
    marks = {"annotations": {"scheduling.k8s.io/group-name": "v"}, "schedulerName": "volcano"}
    volcano = [pod(f"volcano-{number}", nvidia(gpu=1), **marks) for number in range(2)]
    assert "create that before its pods" in plane.refusal(volcano[0])
    plane.create(*osmo_group("osmo", "any", "low", tasks=2))
    plane.wait_for_bound({"osmo": 2})
    plane.create(pod_group(VOLCANO_GROUP, "v", minMember=2), *volcano)
    plane.wait_for_condition("volcano-1", ADMITTED, "NoRoom")
    plane.wait_for_bound({"osmo": 2})
    plane.add_nodes(gpu_node("m", 1))
    plane.wait_for_bound({"osmo": 2, "volcano": 2})


def test_the_top_owner_gives_the_queue_and_the_priority_and_an_unknown_owner_a_warning(plane):
    plane.define(pool("search", namespaces=["team"]), pool("other", namespaces=["team"]))
    item = kai_pod(labels={"kai.scheduler/queue": "other"})
    plane.create(deployment(item, {"kai.scheduler/queue": "search"}))
    (stored,) = wait_until("it has a pod", lambda: replicas(plane)).values()
    assert (stored["metadata"]["labels"]["fairslice.io/pool"], stored["spec"]["priority"]) == ("search", 125)

    item["metadata"]["ownerReferences"] = [
        {"apiVersion": "example.com/v1", "kind": "Sweep", "name": "s", "uid": "1"}
    ]
    plane.create(item)
    assert "Sweep s are not honoured" in " ".join(fairslice(plane, "explain", "-n", "team", "p").split())


def test_translated_pods_can_be_applied_again(plane):
    add_nodes(plane, gpu_node("n", 4))
    items = [
        pod("plain", nvidia(gpu=2), nodeSelector={"nvidia.com/gpu.product": "NVIDIA-T4"}),
        kai_pod("kai", labels={"priorityClassName": "corp-prod"}, priorityClassName="corp-batch"),
        kai_pod("cpu", gpus=0),
    ]
    team = plane.kubectl.within("team")
    team.apply(*items)
    wait_until("the GPU pods are bound", lambda: plane.bound().keys() >= {"plain", "kai"})
    before = {name: each["spec"] | {"nodeName": ""} for name, each in plane.pods().items()}
    assert (before["cpu"]["schedulerName"], before["kai"]["priority"]) == ("default-scheduler", 100_000)
    team.apply(*items)
    assert {name: each["spec"] | {"nodeName": ""} for name, each in plane.pods().items()} == before


def test_a_listed_class_or_a_label_decides_who_borrows_and_a_later_label_changes_nothing(plane):
    add_nodes(plane, gpu_node("n", 3))
    plane.define(pool("t", namespaces=["team"], guarantee=1), pool("f", namespaces=["flows"], guarantee=2))
    whole = nvidia(gpu=1)
    plane.create(*(pod(f"prod-{number}", whole, priorityClassName="corp-prod") for number in range(2)))
    plane.wait_for_condition("prod-1", ADMITTED, "OverGuarantee")
    assert "controller.config.pools.preemptibleClasses" in fairslice(plane, "explain", "-n", "team", "prod-1")
    plane.create(
        pod("batch", whole, priorityClassName="corp-batch"),
        pod("labelled", whole, labels={"fairslice.io/preemptible": "true"}, priorityClassName="corp-prod"),
    )
    plane.wait_for_bound({"prod": 1, "batch": 1, "labelled": 1})
    assert plan_of(plane.pods()["labelled"])["preemptible"] is True

    plane.kubectl.within("team")(
        "label", "--overwrite", "pods", "batch", "labelled", "fairslice.io/preemptible=false"
    )
    protected = {"kai.scheduler/preemptibility": "non-preemptible"}
    plane.create(kai_pod("owner", gpus=2, labels=protected, namespace="flows"))
    plane.wait_for_bound({"prod": 1, "owner": 1})


def test_while_nvidias_plugin_remains_a_plain_pod_goes_where_there_is_room_and_is_never_left_waiting(plane):
    add_nodes(plane, nvidia_node("theirs", 4), gpu_node("ours", 2))

    def side(item):
        stored, _ = plane.dry_run(item)
        is_ours = stored["spec"]["schedulerName"] == "fairslice"
        assert stored["metadata"]["labels"].get(SERVED_BY, "fairslice") == (
            "fairslice" if is_ours else "nvidia"
        )
        return "ours" if is_ours else "theirs"

    one, three = pod("one", nvidia(gpu=1)), pod("three", nvidia(gpu=3))
    assert (side(one), side(three)) == ("ours", "theirs")
    assert side(pod("pinned", nvidia(gpu=1), nodeSelector={"host": "theirs"})) == "theirs"
    large = pod("large", nvidia(gpu=1) | {"rdma/link": 1})
    assert side(large) == "theirs"
    plane.create(pod("first", nvidia(gpu=2)))
    plane.wait_for_bound({"first": 1})
    assert side(one) == "theirs"
    assert side(pod("pooled", nvidia(gpu=1), {"fairslice.io/time-limit": "0.5"})) == "ours"

    plane.create(pod("second", nvidia(gpu=4), nodeName="theirs"))
    wait_until("with no room anywhere, it waits for ours", lambda: side(one) == "ours")
    plane.create(one, deployment(one))
    (first,) = wait_until("it has a pod", lambda: replicas(plane))
    plane.wait_for_condition(first, "PodScheduled", "Unschedulable")
    plane.kubectl.within("team")("delete", "pod", "second")

    wait_until("both are told", lambda: len(plane.events("Stranded")) == 2)
    said = {each["involvedObject"]["name"]: each["message"] for each in plane.events("Stranded")}
    assert "create it again" in said["one"] and "for its ReplicaSet" in said[first]
    (second,) = wait_until("it is made again", lambda: replicas(plane)).values()
    assert (second["metadata"]["labels"][SERVED_BY], "one" in plane.pods()) == ("nvidia", True)


def test_convert_says_before_the_move_what_becomes_of_each_pod(plane):
    plane.plane.install({})  # so that nothing is translated, as before the move
    try:
        wait_until("it is left alone", lambda: not plane.refusal(pod(limits={"nvidia.com/gpu.shared": 1})))
        plane.create(
            *osmo_group("before", "any", "low", tasks=2),
            pod("numa", nvidia(gpu=1), {"nvidia.com/numa-bind": "true"}),
            pod("replica", {"nvidia.com/gpu.shared": 1}),
            pod("no-gpu"),
        )
        outcomes = json.loads(fairslice(plane, "convert", "--cluster", "-o", "json"))
        assert {each["workload"]: (each["system"], each["verdict"]) for each in outcomes} == {
            "Pod/before-0": ("kai", "unchanged"),
            "Pod/before-1": ("kai", "unchanged"),
            "Pod/numa": ("hami", "changed"),
            "Pod/replica": ("nvidia", "refused"),
        }
        assert "Pods: 0 unchanged, 1 changed, 1 refused." in fairslice(
            plane, "convert", "--cluster", "-n", "team"
        )
        told = " ".join(fairslice(plane, "explain", "-n", "flows", "before-0").split())
        assert "add kai to controller.config.translate" in told
    finally:
        plane.plane.install({"controller": {"config": {"translate": list(SYSTEMS)}}})
        plane.serve_from(plane.replicas[0])
    plane.kubectl.within("flows")("annotate", "pod", "before-0", "note=it can still be changed")
