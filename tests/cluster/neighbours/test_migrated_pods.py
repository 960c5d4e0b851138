"""From each system's own kind of manifest to a quota that holds, on a real node with two cards of 63
slices."""

import json

import pytest

from fairslice.core.ecosystem.translation import SYSTEMS
from hack.cluster.waiting import wait_until
from tests.cluster import pods
from tests.cluster.deciding import gpu_node
from tests.cluster.pods import filled
from tests.core.ecosystem.workloads import KAI_GROUP, hkube_pod, nvidia, osmo_group, owner, pod, pod_group_crd
from tests.core.pools.objects import pool

pytestmark = [pytest.mark.cluster, pytest.mark.usefixtures("agent")]


@pytest.fixture(scope="module")
def agent(agent_on):
    controller = {"replicas": 1, "config": {"translate": list(SYSTEMS), "strandedSeconds": 1}}
    return agent_on("2x16Gi", mode="controller", values={"controller": controller})


@pytest.fixture
def arms(cluster, namespace):
    """A Pool, and the CRD that stays when KAI goes."""
    objects = pool("arms", namespaces=[namespace.name], guarantee=2), pod_group_crd(KAI_GROUP)
    cluster.kubectl.apply(*objects)
    cluster.kubectl("wait", "--for=condition=Established", "crd", "--all")
    wait_until("the controller knows the pool", lambda: "status" in cluster.kubectl.get("pool", "arms"))
    yield
    cluster.kubectl("delete", "--filename=-", stdin="\n".join(map(json.dumps, objects)))


def runnable(item, **spec):
    """Its GPU container fills its quota."""
    item["metadata"].pop("namespace")
    item["spec"] |= pods.pod("")["spec"] | {"containers": item["spec"]["containers"]} | spec
    for each in item["spec"]["containers"]:
        steps = "fill wait" if "resources" in each else "wait"
        each |= pods.container(0, steps, each["name"]) | {"resources": each.get("resources", {})}
    return item


def made_by(api_version, kind, template, labels=None, **spec):
    template = {"metadata": template["metadata"] | {"labels": {"app": "a"}}, "spec": template["spec"]}
    item = owner(api_version, kind, labels, template=template, **spec)
    del item["metadata"]["namespace"]
    return item


@pytest.mark.usefixtures("arms")
def test_parts_of_a_gpu_from_kai_hkube_and_hami(namespace):
    kai = runnable(
        pod(annotations={"gpu-fraction": "0.25"}, schedulerName="kai-scheduler"), restartPolicy="Always"
    )
    selector = {"matchLabels": {"app": "a"}}
    namespace.kubectl.apply(
        made_by("apps/v1", "Deployment", kai, {"kai.scheduler/queue": "arms"}, selector=selector)
    )
    namespace.start(
        runnable(hkube_pod("example", gpu=1, queue="arms", memory_mib=512, fraction=0.5)),
        runnable(hkube_pod("part", gpu=0.25)),
        runnable(pod("hami", nvidia(gpu=1, gpumem=3000, gpucores=20))),
    )
    assert namespace.report("example", "algorunner") == filled(2)
    assert namespace.report("part", "algorunner") == filled(15)
    assert namespace.report("hami") == filled(12)
    (replica,) = namespace.kubectl.list("pods", "--selector=app=a")
    assert (namespace.report(replica["metadata"]["name"]), replica["spec"]["priority"]) == (filled(15), 125)
    namespace.kubectl("delete", "deployment", "work")


@pytest.mark.usefixtures("arms")
def test_osmos_gang_gets_a_whole_gpu_for_each_task(namespace):
    group, *tasks = osmo_group("grasp", "arms", "normal", tasks=2, namespace=namespace.name)
    namespace.kubectl.apply(group)
    namespace.start(*map(runnable, tasks))
    plans = [
        json.loads(each["metadata"]["annotations"]["fairslice.io/plan"])
        for each in namespace.kubectl.list("pods")
    ]
    assert [(plan["pool"], plan["gangSize"]) for plan in plans] == [("arms", 2)] * 2
    assert len({gpu for plan in plans for gpu in plan["places"][0]["gpus"]}) == 2
    for name in ("grasp-0", "grasp-1"):
        assert namespace.report(name)["allocated_mib"] >= filled(63)["allocated_mib"]


def test_a_job_that_waits_for_the_last_node_with_nvidias_plugin_moves_over_and_loses_no_retry(
    cluster, namespace
):
    namespace.start(runnable(hkube_pod("both", gpu=2)))
    node, _ = gpu_node("theirs", 0)
    node["status"]["allocatable"] |= {"nvidia.com/gpu": "1", "pods": "0"}
    cluster.kubectl.apply(node)
    try:
        plain = runnable(pod(limits=nvidia(gpu=1)), tolerations=[{"operator": "Exists"}])
        dry_run = "create", "--dry-run=server", "--output=json", "--filename=-"
        wait_until("it is known", lambda: "served-by" in namespace.kubectl(*dry_run, stdin=json.dumps(plain)))
        namespace.kubectl.apply(made_by("batch/v1", "Job", plain, backoffLimit=0))
        (first,) = wait_until("it has a pod", lambda: namespace.kubectl.list("pods", "--selector=app=a"))
        assert first["metadata"]["labels"]["fairslice.io/served-by"] == "nvidia"
    finally:
        cluster.kubectl("delete", "node", "theirs")
    namespace.delete("both")

    (second,) = wait_until("its successor runs", namespace.undisturbed)
    assert namespace.report(second)["allocated_mib"] >= filled(63)["allocated_mib"]
    assert namespace.warned("Stranded") == {first["metadata"]["name"]}
    assert "failed" not in namespace.kubectl.get("job", "work")["status"]
    namespace.kubectl("delete", "job", "work")
