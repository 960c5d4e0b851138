"""Ordinary work of a few teams on a mixed fleet, with Kubernetes' own Job and Deployment controllers."""

import json
import time

import pytest

from hack.cluster.waiting import wait_until
from tests.cluster.deciding import deciding, gpu_node, plan_of, pod
from tests.core.pools.objects import pool

pytestmark = pytest.mark.cluster

ADMITTED = "fairslice.io/Admitted"
TEAMS = [
    pool(name, namespaces=["default"], guarantee=gpus) for name, gpus in {"a": 2, "b": 1, "c": 1}.items()
]
PATIENT = {
    "apiVersion": "scheduling.k8s.io/v1",
    "kind": "PriorityClass",
    "metadata": {"name": "patient"},
    "value": 200,
    "preemptionPolicy": "Never",
}


@pytest.fixture(scope="module")
def running(control_plane):
    with deciding(control_plane, pools={"minimumRunSeconds": 0, "gangTimeoutSeconds": 3}) as cluster:
        cluster.kubectl.apply(PATIENT)
        yield cluster
        cluster.kubectl("delete", "priorityclass", "patient")


@pytest.fixture
def plane(running):
    yield running
    print(running.logs(), running.kubectl("get", "pools,pods,jobs"))
    running.kubectl("delete", "jobs,deployments,replicasets", "--all", "--wait=false")
    running.clear()
    wait_until("the pods are gone", lambda: not running.pods())
    assert "Traceback" not in running.logs()


def whole(name, team, **fields):
    return pod(name, {"slices": 64}, labels={"pool": team}, **fields)


def workload(kind, item, **spec):
    name = item["metadata"]["name"]
    metadata = {
        "labels": item["metadata"]["labels"] | {"app": name},
        "annotations": item["metadata"]["annotations"],
    }
    spec["template"] = {"metadata": metadata, "spec": item["spec"]}
    if kind == "Deployment":
        spec["selector"] = {"matchLabels": {"app": name}}
    version = "batch/v1" if kind == "Job" else "apps/v1"
    return {
        "apiVersion": version,
        "kind": kind,
        "metadata": {"name": name, "namespace": "default"},
        "spec": spec,
    }


def gpus_of(plane, app, count):
    def found():
        pods = [each for each in plane.bound().values() if each["metadata"]["labels"].get("app") == app]
        return [plan_of(each)["places"][0]["gpus"][0] for each in pods] if len(pods) == count else None

    return wait_until(f"{count} pods of {app} are bound", found, 20)


def test_work_with_no_class_takes_its_guarantee_back_and_the_preempted_job_loses_no_retry(plane):
    plane.add_nodes(gpu_node("n", 4))
    plane.define(*TEAMS)
    member = pod(
        "gang",
        {"slices": 32},
        {"gang-size": 8},
        {"pool": "b", "gang": "g"},
        priorityClassName="fairslice-low",
        restartPolicy="Never",
    )
    plane.create(workload("Job", member, parallelism=8, completions=8, backoffLimit=0))
    gpus_of(plane, "gang", 8)
    plane.create(
        whole("low", "a", priorityClassName="fairslice-low"),
        whole("patient", "c", priorityClassName="patient"),
    )
    for name in ("low", "patient"):
        plane.wait_for_condition(name, ADMITTED, "NoRoom")
    assert plane.events("Preempted") == []
    plane.kubectl("delete", "pods", "low", "patient")

    plane.create(whole("plain", "a"))
    plane.wait_for_bound({"plain": 1})
    plane.kubectl("delete", "pod", "plain")
    gpus_of(plane, "gang", 8)
    assert plane.kubectl.get("job", "gang")["status"].keys().isdisjoint({"failed", "conditions"})


def test_a_service_at_its_guarantee_rolls_and_its_replicas_keep_apart(plane):
    plane.add_nodes(gpu_node("x", 2), gpu_node("y", 1), gpu_node("z", 1))
    plane.define(pool("serving", namespaces=["default"], guarantee=0.75))
    server = pod(
        "llm", {"gpu-memory": "4Gi"}, {"latency-sensitive": "true"}, priorityClassName="fairslice-high"
    )
    plane.create(workload("Deployment", server, replicas=3))
    assert len(set(gpus_of(plane, "llm", 3))) == 3
    plane.kubectl("rollout", "restart", "deployment/llm")
    gpus_of(plane, "llm", 4)


@pytest.mark.parametrize("pools", [[], [pool("all", namespaces=["default"])]], ids=["no pools", "pools"])
def test_small_pods_leave_large_cards_empty_and_whole_gpus_are_of_any_size(plane, pools):
    for name in "xy":
        node, report = gpu_node(name, 3, slices=63)
        report["status"]["gpus"][0] |= {"model": "NVIDIA H100", "slices": 319}
        node["status"]["allocatable"]["fairslice.io/slices"] = "445"
        plane.add_nodes([node, report])
    if pools:
        plane.define(*pools)
    plane.create(*(pod(f"small-{number}", {"gpu-memory": "12Gi"}) for number in range(2)))
    plane.wait_for_bound({"small": 2})
    plane.create(*(pod(f"large-{number}", {"gpu-memory": "70Gi"}) for number in range(2)))
    plane.wait_for_bound({"small": 2, "large": 2})
    plane.delete_all("pods")
    plane.create(*(pod(f"whole-{number}", settings={"fraction": 1}) for number in range(6)))
    plane.wait_for_bound({"whole": 6})


def test_nobody_is_evicted_where_the_scheduler_would_refuse_the_pod(plane):
    plane.add_nodes(gpu_node("x", 1), gpu_node("y", 1))
    plane.define(*TEAMS, pool("d", namespaces=["default"]))
    low = {"priorityClassName": "fairslice-low"}
    plane.create(
        whole("dear", "d", nodeSelector={"host": "x"}, **low), whole("cheap", "d", nodeSelector={"host": "y"})
    )
    plane.wait_for_bound({"dear": 1, "cheap": 1})
    holder, owner = pod("holder", nodeName="y"), whole("owner", "a", priorityClassName="fairslice-normal")
    for each in (holder, owner):
        each["spec"]["containers"][0]["ports"] = [{"containerPort": 80, "hostPort": 8080}]
    plane.create(holder, owner)
    plane.wait_for_bound({"cheap": 1, "holder": 1, "owner": 1})


def test_a_gang_outlives_a_member_that_succeeded_and_was_deleted_and_a_change_of_leader(plane):
    plane.add_nodes(gpu_node("n", 3))
    plane.create(
        *(pod(f"rank-{number}", {"slices": 64}, {"gang-size": 3}, {"gang": "g"}) for number in range(3))
    )
    plane.wait_for_bound({"rank": 3})
    done = json.dumps({"status": {"phase": "Succeeded"}})
    plane.kubectl("patch", "pod", "rank-0", "--subresource=status", f"--patch={done}")
    plane.kubectl("delete", "pod", "rank-0")
    wait_until(
        "it is on record", lambda: all(plan_of(p).get("gangSucceeded") for p in plane.pods().values()), 20
    )
    plane.replicas[-1].kill()
    plane.end_term()
    plane.serve_from(plane.add_replica())
    wait_until("it leads", plane.replicas[-1].leads)
    time.sleep(6)  # time for a wrong eviction
    plane.wait_for_bound({"rank": 2})

    plane.kubectl("delete", "pod", "rank-1")
    plane.wait_for_bound({})


def test_a_namespace_joins_a_pool_when_it_is_labelled(plane):
    plane.add_nodes(gpu_node("n", 1))
    plane.define(pool("default", maximum=0), pool("vision", namespaceSelector={"matchLabels": {"team": "v"}}))
    plane.create(pod("p", {"slices": 4}))
    plane.wait_for_condition("p", ADMITTED, "OverMaximum")
    plane.kubectl("label", "namespace", "default", "team=v")
    try:
        plane.wait_for_bound({"p": 1})
        assert plan_of(plane.pods()["p"])["pool"] == "vision"
    finally:
        plane.kubectl("label", "namespace", "default", "team-")
