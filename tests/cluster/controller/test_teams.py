"""Ordinary work of a few teams on a mixed fleet, with Kubernetes' own Job and Deployment controllers."""

import json
import sys
import time
from datetime import UTC, datetime
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml

from fairslice.core.explain.waiting import why_waiting
from fairslice.core.units import GIB
from fairslice.kube.queries import read_pod_state
from hack.cluster.control_plane import API_ADDRESS, CERTIFICATE, KEY
from hack.cluster.tools import CHECKOUT
from hack.cluster.waiting import wait_until
from tests.cluster.deciding import deciding, gpu_node, plan_of, pod
from tests.cluster.explaining import User
from tests.cluster.pods import Namespace
from tests.core.pools.objects import pool

pytestmark = pytest.mark.cluster

ADMITTED, IDLE = "fairslice.io/Admitted", "fairslice.io/Idle"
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
    running.kubectl("delete", "hpa,jobs,deployments,replicasets", "--all", "--wait=false")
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


def advised(plane, name, words):
    """Waits until `explain` says these words of the pod."""

    def says():
        cause = why_waiting(read_pod_state(plane.kubectl.get("pod", name), []))
        return words in f"{cause.summary} {cause.cure}"

    wait_until(f"{name} is told {words!r}", says, 30)


def again(plane, item):
    plane.kubectl("delete", "pod", item["metadata"]["name"])
    plane.create(item)


def starts(plane, name):
    wait_until(f"{name} is bound", lambda: name in plane.bound(), 30)


def change_pool(plane, name, **spec):
    plane.kubectl("patch", "pool", name, "--type=merge", f"--patch={json.dumps({'spec': spec})}")


def test_following_the_advice_about_a_pools_limits_starts_the_pod(plane):
    plane.add_nodes(gpu_node("small", 4), gpu_node("large", 1, "NVIDIA H100", 320))
    plane.define(pool("a", namespaces=["default"], guarantee=1, maximum=2, models={"H100": {"maximum": 0}}))
    firm = {"priorityClassName": "fairslice-normal"}
    plane.create(*(whole(name, "a", **firm) for name in ("first", "second", "third")))
    advised(plane, "second", "by the label fairslice.io/preemptible=true")
    plane.kubectl("label", "pod", "second", "fairslice.io/preemptible=true")
    starts(plane, "second")
    advised(plane, "third", "Wait for the pool's other work to end")
    plane.kubectl("delete", "pod", "first")
    starts(plane, "third")

    plane.create(whole("over", "a"), pod("large", {"gpu-memory": "70Gi"}))
    advised(plane, "over", "have its maximum raised")
    change_pool(plane, "a", maximum=4)
    starts(plane, "over")
    advised(plane, "large", "maximum of pool a for H100. End other work of the pool, have its maximum raised")
    change_pool(plane, "a", models={"H100": {"maximum": 1}})
    starts(plane, "large")


def test_following_the_advice_about_room_starts_the_pod(plane):
    plane.add_nodes(gpu_node("n", 2))
    plane.define(*TEAMS)
    cases = {
        "model": ({"settings": {"gpu-model": "H100"}}, "Ask for another gpu-model"),
        "selector": ({"nodeSelector": {"no": "node"}}, "Change what it asks of a node"),
        "gate": ({"schedulingGates": [{"name": "example.com/wait"}]}, "Whoever set them must remove them"),
    }
    plane.create(*(pod(name, {"slices": 4}, labels={"pool": "b"}, **odd) for name, (odd, _) in cases.items()))
    for name, (_, words) in cases.items():
        advised(plane, name, words)
        again(plane, pod(name, {"slices": 4}, labels={"pool": "b"}))
        starts(plane, name)
    plane.delete_all("pods")

    plane.create(*(pod(f"borrower-{number}", {"slices": 48}, labels={"pool": "b"}) for number in range(2)))
    plane.wait_for_bound({"borrower": 2})
    plane.create(
        pod("slow", {"slices": 4}, {"time-share": 0.9}, {"pool": "b"}),
        whole("low", "a", priorityClassName="fairslice-low"),
    )
    advised(plane, "slow", "a smaller time-share")
    again(plane, pod("slow", {"slices": 4}, {"time-share": 0.1}, {"pool": "b"}))
    starts(plane, "slow")
    advised(plane, "low", "create it again with no priorityClassName")
    again(plane, whole("low", "a"))
    starts(plane, "low")


def test_a_pod_gets_a_linked_pair_and_one_that_requires_it_waits_until_it_follows_the_advice(plane):
    nodes = gpu_node("n", 5)
    for at in (1, 3):
        nodes[1]["status"]["gpus"][at]["links"] = {"nvlinkGroup": 1}
    plane.add_nodes(nodes)
    plane.create(pod("first", {"gpu-memory": "16Gi"}, {"gpus": 2}))
    starts(plane, "first")
    assert sorted(plan_of(plane.pods()["first"])["places"][0]["gpus"]) == ["GPU-n-1", "GPU-n-3"]
    plane.create(pod("second", {"gpu-memory": "16Gi"}, {"gpus": 2, "nvlink": "required"}))
    advised(plane, "second", "remove fairslice.io/nvlink")
    plane.kubectl("annotate", "pod", "second", "fairslice.io/nvlink-")
    starts(plane, "second")


def test_following_the_advice_about_a_gang_starts_it(plane):
    plane.add_nodes(gpu_node("n", 1))

    def member(name, size):
        return pod(name, {"slices": 4}, {"gang-size": size}, {"gang": "g"})

    plane.create(member("rank-0", 2))
    advised(plane, "rank-0", "Create the other members")
    plane.create(member("rank-1", 3))
    advised(plane, "rank-1", "make them agree")
    plane.kubectl("annotate", "--overwrite", "pod", "rank-1", "fairslice.io/gang-size=2")
    plane.wait_for_bound({"rank": 2})


def test_a_tenant_sees_its_pool_its_place_and_what_would_start_and_nothing_of_other_teams(plane):
    plane.kubectl("create", "namespace", "secret")
    plane.kubectl.within("secret").apply(
        {"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": "default"}}
    )
    plane.add_nodes(gpu_node("n", 1))
    plane.define(
        pool("ours", namespaces=["default"], guarantee=0.125, maximum=1),
        pool("theirs", namespaces=["secret"], guarantee=1),
    )
    plane.create(pod("hidden", {"slices": 40}, namespace="secret"))
    starts(plane, "hidden")
    plane.create(pod("ahead", {"slices": 48}), pod("behind", {"slices": 32}))
    advised(plane, "behind", "Wait for its turn, or ask for less. `fairslice queue` shows")
    wait_until(
        "the view is current",
        lambda: [each["status"]["waiting"] for each in plane.kubectl.list("poolviews")] == [2],
    )

    tenant = User.viewer(plane.plane, Namespace(SimpleNamespace(kubectl=plane.kubectl, nodes=[]), "default"))
    found, text = tenant.ask("queue"), tenant.run("queue").stdout
    assert [(each["pod"], each["place"]) for each in found["waiting"]] == [("ahead", 1), ("behind", 2)]
    assert not any(word in text + json.dumps(found) for word in ("hidden", "secret", "theirs"))
    assert "up to 6Gi" in text and "forbidden" in tenant.run("queue", "-n", "secret").stderr
    (opening,) = found["pools"]["ours"]["can_start"]
    assert [opening[kind]["memory_bytes"] for kind in ("preemptible", "non_preemptible")] == [
        6 * GIB,
        2 * GIB,
    ]
    again(plane, pod("behind", {"gpu-memory": "6Gi"}))
    starts(plane, "behind")
    plane.delete_all("pools")
    wait_until(
        "the views go with their pools", lambda: not plane.kubectl.list("poolviews", "--all-namespaces")
    )


def test_an_idle_pod_is_warned_reprieved_when_it_works_and_evicted_when_it_does_not(plane):
    plane.add_nodes(nodes := gpu_node("n", 1))
    plane.define(pool("a", namespaces=["default"], idle={"after": "30m", "action": "Evict"}))
    plane.create(pod("notebook", {"slices": 32}))
    starts(plane, "notebook")

    def report(idle_s):
        tenant = {"podUid": plane.pods()["notebook"]["metadata"]["uid"], "container": "main", "slices": 32}
        gpus = [
            nodes[1]["status"]["gpus"][0] | {"tenants": [tenant | {"timeShare": 0.5, "idleSeconds": idle_s}]}
        ]
        change = {"status": {"gpus": gpus, "reportedAt": datetime.now(UTC).isoformat()}}
        plane.kubectl("patch", "gpunode", "n", "--type=merge", f"--patch={json.dumps(change)}")

    report(3000)
    plane.wait_for_condition("notebook", IDLE, "will evict it in 10m")
    assert "has not used its GPU for 50m" in plane.events("GPUIdle")[0]["message"]
    report(0)
    plane.wait_for_condition("notebook", IDLE, "WarningWithdrawn")
    report(3000)
    warning = plane.wait_for_condition("notebook", IDLE, "GPUIdle")
    earlier = {"status": {"conditions": [warning | {"lastTransitionTime": "2020-01-01T00:00:00Z"}]}}
    plane.kubectl("patch", "pod", "notebook", "--subresource=status", f"--patch={json.dumps(earlier)}")
    plane.wait_for_bound({})


@pytest.mark.in_full
def test_the_manuals_deployment_scales_on_its_share(plane):
    """The autoscaler is Kubernetes' own. tests/daemonset/test_rules.py runs the adapter's query."""
    examples, sandbox, port = CHECKOUT / "docs/examples", plane.plane.sandbox, 9800
    (rule,) = yaml.safe_load((examples / "scaling-adapter.yaml").read_text())["rules"]["custom"]
    deployment, autoscaler = yaml.safe_load_all((examples / "scaling.yaml").read_text())
    deployment["spec"]["template"]["spec"]["terminationGracePeriodSeconds"] = 0
    plane.add_nodes(gpu_node("n", 1))
    plane.kubectl.apply(deployment)
    gpus_of(plane, "embedder", 1)
    (name,) = plane.pods()
    plane.kubectl("patch", "pod", name, "--subresource=status", '--patch={"status": {"phase": "Running"}}')
    values = sandbox.write("/run/share-used.json", json.dumps([rule["name"]["as"], {name: 2}]))
    script = Path(__file__).with_name("metrics_adapter.py")
    adapter = sandbox.start(sys.executable, script, str(port), CERTIFICATE, KEY, values, name="adapter")
    metadata, group = {"name": "adapter"}, "custom.metrics.k8s.io"
    subset = {"addresses": [{"ip": API_ADDRESS}], "ports": [{"port": port}]}
    served = {
        "group": group,
        "version": "v1beta2",
        "groupPriorityMinimum": 100,
        "versionPriority": 100,
        "insecureSkipTLSVerify": True,
    }
    objects = [
        {"apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": {"ports": [{"port": 443}]}},
        {"apiVersion": "v1", "kind": "Endpoints", "metadata": metadata, "subsets": [subset]},
        {
            "apiVersion": "apiregistration.k8s.io/v1",
            "kind": "APIService",
            "metadata": {"name": f"v1beta2.{group}"},
            "spec": served | {"service": metadata | {"namespace": "default"}},
        },
    ]
    try:
        wait_until(
            "the adapter listens", lambda: sandbox.succeeds("bash", "-c", f"</dev/tcp/127.0.0.1/{port}")
        )
        plane.kubectl.apply(*objects)
        plane.kubectl("wait", "--for=condition=Available", f"apiservice/v1beta2.{group}")
        plane.kubectl.apply(autoscaler)
        plane.wait_for_bound({name.rpartition("-")[0]: 3})  # twice its share, at 70% each
    finally:
        plane.kubectl("delete", "--ignore-not-found", f"apiservice/v1beta2.{group}", "service/adapter")
        adapter.stop()
