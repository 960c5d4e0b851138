"""`fairslice uninstall`, with the rights of the chart's hook. test_lifecycle.py has Helm run it."""

import json
import sys

import pytest

from fairslice.kube.api import PAGE_SIZE
from hack.cluster import helm
from hack.cluster.sandbox import CommandError
from hack.cluster.waiting import wait_until

pytestmark = [pytest.mark.cluster, pytest.mark.slow]


@pytest.fixture(scope="module")
def uninstall(control_plane):
    rendered = helm.render({"alwaysRenderUninstallHook": True}, "--show-only=templates/uninstall.yaml")
    hook = [each for each in rendered if each["kind"] != "Job"]
    control_plane.kubectl.apply(*hook)
    command = [sys.executable, "-m", "fairslice", "uninstall", "-o", "json"]
    kubeconfig = control_plane.kubeconfig("fairslice-uninstall")
    return lambda: json.loads(control_plane.sandbox.run(*command, f"--kubeconfig={kubeconfig}"))


@pytest.fixture
def kubectl(control_plane):
    """With fairslice as good as removed."""
    kubectl = control_plane.kubectl.within("leftovers")
    kubectl("create", "namespace", "leftovers")
    wait_until("it has its account", lambda: kubectl.list("serviceaccounts"))
    kubectl("delete", "clusterrole", "fairslice-agent")
    yield kubectl
    kubectl("delete", "--raw=/api/v1/namespaces/leftovers/pods?gracePeriodSeconds=0")
    kubectl("delete", "node", "gpus")
    control_plane.install({})


def pod(name, scheduler="another", limits=None, **spec):
    containers = [{"name": "main", "image": "none", "resources": {"limits": limits or {}}}]
    spec = {"containers": containers, "schedulerName": scheduler, **spec}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": spec}


def test_it_refuses_while_fairslice_is_installed(uninstall):
    with pytest.raises(CommandError, match=r"status 2\n.*still installed"):
        uninstall()


def test_it_removes_what_is_ours_and_nothing_else_and_can_be_repeated(kubectl, uninstall):
    set_by_us = {"nvidia.com/gpu.count": "2", "nvidia.com/gpu.product": "A"}
    others_labels = {"nvidia.com/gpu.product": "A-SHARED", "nvidia.com/gpu.present": "true"}
    metadata = {
        "name": "gpus",
        "labels": set_by_us | others_labels,
        "annotations": {"fairslice.io/labels": json.dumps(set_by_us), "note": "kept"},
    }
    amounts = {"pods": "1", "fairslice.io/slices": "0", "fairslice.io/ticket": "0"}
    node = {"apiVersion": "v1", "kind": "Node", "metadata": metadata, "status": {"capacity": amounts}}
    kubectl("create", "--filename=-", stdin=json.dumps(node))
    gates = [{"name": "fairslice.io/pool"}, {"name": "example.com/other"}]
    kubectl.apply(
        *(pod(f"bystander-{number}") for number in range(PAGE_SIZE)),
        pod("bound", "fairslice", nodeName="gpus"),
        pod("gated", "fairslice", schedulingGates=gates),
        pod("ticketed", limits={"fairslice.io/ticket": 1}),
        pod("waiting", "fairslice"),
    )
    stuck = {"gated", "ticketed", "waiting"}

    first = uninstall()

    assert "gpus" in first["cleaned_nodes"]
    assert {f"leftovers/{name}" for name in stuck} <= set(first["ended_pods"])
    pods = {each["metadata"]["name"]: each for each in kubectl.list("pods")}
    assert {name for name, each in pods.items() if each["status"]["phase"] != "Pending"} == stuck
    assert {pods[name]["status"]["reason"] for name in stuck} == {"FairsliceRemoved"}
    assert pods["gated"]["spec"]["schedulingGates"] == gates[1:]
    node = kubectl.get("node", "gpus")
    assert node["metadata"]["labels"] == others_labels
    assert node["metadata"]["annotations"]["note"] == "kept"
    assert "fairslice" not in json.dumps(node)
    assert uninstall() == {"version": 1, "cleaned_nodes": [], "ended_pods": []}
