"""The chart's defaults but for `api: dra`, with a real kubelet, runtime and driver container."""

import dataclasses
import json
import time

import pytest

from hack.cluster import images
from hack.cluster.agent import SLICES
from hack.cluster.waiting import wait_until
from tests import manual
from tests.cluster.claims import booked, claiming, request, template
from tests.cluster.explaining import User
from tests.cluster.observe import Ledger, assert_metric_becomes
from tests.cluster.pods import MIB, PROGRAM, container, filled, pod
from tests.cluster.restarts import replace, restart_kubelet
from tests.core.pools.objects import pool

pytestmark = [pytest.mark.cluster, pytest.mark.slow]


@pytest.fixture(scope="module")
def agent(cluster, installer, agent_on):
    def lists_slices():
        return SLICES in cluster.kubectl.get("node", cluster.node.name)["status"]["capacity"]

    if installer.setup:
        installer.stop()
    if lists_slices():
        cluster.node.forget_device_plugins()
    values = {"controller": {"replicas": 1, "config": {"pools": {"minimumRunSeconds": 0}}}}
    agent = agent_on("1x16Gi", by_operator=True, mode="controller", config={"api": "dra"}, values=values)
    wait_until("the node has only DRA", lambda: not lists_slices() and agent.offered_devices())
    return agent


@pytest.fixture(autouse=True)
def _controller_is_back(agent):
    """A kubelet that restarts takes its pods for unready at first."""
    agent.wait_for_controller()


def test_the_tutorials_pods_share_a_gpu_by_claims_beside_a_pod_with_limits(cluster, agent, namespace):
    (block,) = (each for each in manual.blocks("yaml") if each.heading == "1. Write a template")
    namespace.kubectl.apply(*block.documents(), template("large", request(memory="8Gi", time="600")))
    small = claiming(pod("small", container(0, "fill spin")), "small")
    plain = pod("plain", container(0, "libraries fill wait", image=images.PRELOADING))
    plain["spec"]["containers"][0]["resources"]["limits"] = {"fairslice.io/gpu-memory": "1Gi"}
    plain["spec"]["initContainers"] = [container(8, "fill", name="init")]
    namespace.start(small, claiming(pod("large", container(0, "fill spin")), "large"), plain)

    assert [namespace.report(name) for name in ("small", "large")] == [filled(16), filled(32)]
    assert [namespace.report("plain", "init"), namespace.report("plain", number=1)] == [filled(8), filled(4)]
    assert {"libfairslice.so", "of-the-image.so"} <= set(namespace.report("plain")["loaded"])
    assert {name: [each[1:] for each in own] for name, own in booked(namespace.kubectl).items()} == {
        "small": [("4Gi", "200")],
        "large": [("8Gi", "600")],
        "plain": [("2Gi", "126"), ("0", "0")],
    }
    Ledger(agent, namespace).assert_split({"small": 0.25, "large": 0.75})
    limits = {"small": 4096 * MIB, "large": 8192 * MIB, "plain": 1024 * MIB}
    assert_metric_becomes(agent, namespace, "memory_limit_bytes", limits)
    found = User.viewer(cluster, namespace).is_told("small", "OutOfMemory FairContention")
    assert list(found["suggestions"][0]["request"]) == ["capacity.requests.memory"]
    for _ in range(2):
        namespace.kubectl("apply", "--filename=-", stdin=json.dumps(small))

    ids = namespace.container_ids()
    namespace.delete("large")
    namespace.annotate("small", "time-limit", 0.3)
    replace(agent)
    restart_kubelet(cluster)
    agent.wait_until_serving()
    Ledger(agent, namespace).assert_limits({"small": 0.3})
    assert namespace.container_ids().items() == ids.items() - {("large", ids["large"])}

    namespace.delete()
    wait_until("the claims have gone", lambda: not namespace.kubectl.list("resourceclaims"))
    assert not list(agent.node.sandbox.path("/run/cdi").glob("*claim*"))


def test_a_pool_takes_its_guarantee_back_from_a_borrower_that_holds_a_claim(cluster, agent, namespace):
    def of_pool(name, team, steps):
        item = claiming(pod(name, container(0, steps)), "whole")
        item["metadata"]["labels"] = {"fairslice.io/pool": team}
        return item

    cluster.kubectl.apply(
        *(pool(n, namespaces=[namespace.name], guarantee=g) for n, g in (("a", 1), ("b", 0)))
    )
    try:
        wait_until("the pools are known", lambda: all("status" in p for p in cluster.kubectl.list("pools")))
        namespace.kubectl.apply(template("whole", request()))
        namespace.start(of_pool("borrower", "b", "hold=8192 wait"))
        namespace.report("borrower")
        namespace.start(of_pool("owner", "a", "hold=15000"))

        assert namespace.warned("Preempted") == {"borrower"}
        wait_until("it ends", lambda: namespace.kubectl.get("pod", "owner")["status"]["phase"] == "Succeeded")
        last = pod("last", container(63, "hold=15000"))
        last["metadata"]["labels"] = {"fairslice.io/pool": "a"}
        namespace.start(last)
        wait_until("it ends", lambda: namespace.kubectl.get("pod", "last")["status"]["phase"] == "Succeeded")
        wait_until("nothing is booked", lambda: not booked(namespace.kubectl))
    finally:
        cluster.kubectl("delete", "pools", "a", "b")


@pytest.mark.in_full
def test_the_doctor_tries_a_claim_and_a_runtime_with_cdi_off_stops_the_offer(cluster, agent):
    troubles, passed = User.administrator(cluster).troubles()
    assert not {name for name, each in troubles.items() if each["verdict"] == "fail"}
    assert passed >= {"cdi", "quota", "time-limit", "bystander"}

    cluster.node.has_cdi = False
    try:
        cluster.node.restart_runtime()
        wait_until("nothing is on offer", lambda: not agent.offered_devices())
        assert "api: dra needs CDI" in agent.log()
    finally:
        cluster.node.has_cdi = True
        cluster.node.restart_runtime()
    wait_until("the offer is back", agent.offered_devices)


@pytest.mark.in_full
def test_pods_come_back_from_a_power_cut_with_their_resized_quotas(cluster, agent, namespace):
    namespace.kubectl.apply(template("small", request(memory="1Gi"), parameters={"timeLimit": 0.3}))
    namespace.start(
        claiming(pod("claimed", container(0, "fill spin"), restartPolicy="Always"), "small"),
        pod("plain", container(8, "fill wait"), restartPolicy="Always"),
    )
    assert [namespace.report(name) for name in ("claimed", "plain")] == [filled(4), filled(8)]
    for name in "claimed", "plain":
        assert User.administrator(cluster).run("resize", name, "3Gi", "-n", namespace.name).returncode == 0
    before = namespace.container_ids()
    cluster.node.power_off()
    cluster.node.power_on()
    wait_until("both run again", lambda: len(namespace.container_ids().items() - before.items()) == 2, 240)

    assert [namespace.report(name, number=1) for name in ("claimed", "plain")] == [filled(12)] * 2
    Ledger(agent, namespace).assert_limits({"claimed": 0.3})


@pytest.mark.in_full
def test_pods_of_both_kinds_outlast_a_change_back_to_the_plugin(cluster, agent, namespace):
    namespace.kubectl.apply(template("small", request(memory="1Gi")))
    namespace.start(
        claiming(pod("claimed", container(0, "wait")), "small"), pod("plain", container(8, "wait"))
    )
    before = namespace.container_ids()
    agent.setup = dataclasses.replace(agent.setup, config={})
    cluster.helm.install(agent.setup.all_values())
    wait_until("it has changed", lambda: cluster.kubectl.list("gpunodes")[0]["status"]["api"] != "dra")
    restart_kubelet(cluster)
    time.sleep(5)  # for the kubelet to admit its pods again, or fail them
    agent.wait_for_controller()
    namespace.kubectl.apply(pod("new", container(4, "fill wait")))
    namespace.warning("new", "0/1 nodes")

    assert (namespace.container_ids(), namespace.undisturbed()) == (before, {"claimed", "plain"})
    assert [namespace.execute(name, *PROGRAM, "fill") for name in before] == [filled(4), filled(8)]
    namespace.delete("claimed", "plain")
    assert namespace.report("new") == filled(4)
