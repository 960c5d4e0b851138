"""Claims through the real API server, webhook, scheduler and controller, on nodes that are only objects."""

import pytest

from fairslice.core.devices.gpus import Gpu
from fairslice.core.dra.devices import offer
from fairslice.core.units import GIB
from hack.cluster.agent import SLICES
from hack.cluster.waiting import wait_until
from tests.cluster.claims import DRIVER, booked, claim, claiming, request, template
from tests.cluster.deciding import deciding, gpu_node, plan_of, pod
from tests.core.pools.objects import pool

pytestmark = pytest.mark.cluster

ONLY_MEMBERS = {"key": "members", "effect": "NoSchedule"}


@pytest.fixture(scope="module")
def running(control_plane):
    with deciding(control_plane, dra=True) as cluster:
        yield cluster


@pytest.fixture
def plane(running):
    yield running
    print(running.logs(), running.kubectl("get", "pods,resourceclaims,events"))
    running.clear()
    running.delete_all("resourceclaims", "resourceclaimtemplates", "resourceslices")
    wait_until("all is gone", lambda: not (running.pods() or running.kubectl.list("resourceclaims")))
    assert "Traceback" not in running.logs()


def resource_slice(node, driver, devices):
    its_pool = {"name": node, "generation": 1, "resourceSliceCount": 1}
    spec = {"driver": driver, "nodeName": node, "pool": its_pool, "devices": devices}
    return {
        "apiVersion": "resource.k8s.io/v1",
        "kind": "ResourceSlice",
        "metadata": {"name": f"{node}-{driver}"},
        "spec": spec,
    }


def dra_node(name, gpus, lists_slices=False):
    node, report = gpu_node(name, gpus)
    node["metadata"]["labels"]["fairslice.io/api"] = report["status"]["api"] = "dra"
    node["status"]["capacity"][SLICES] = "0"
    if not lists_slices:
        del node["status"]["capacity"][SLICES]
    cards = [Gpu(each["uuid"], 0, 0, each["model"], 16 * GIB) for each in report["status"]["gpus"]]
    return [node, report, resource_slice(name, DRIVER, offer(cards, {}, padded=True))]


def test_a_mistake_in_a_claim_is_named_when_it_is_applied(plane):
    mistakes = {
        "in thousandths": request(time="0.2"),
        '"1000" for all': request(time="1"),
        "thousandths of": request(time="1001"),
        "unknown capacity": request(memroy="1Gi"),
        "give its unit": request(memory="4000"),
        "at most 16": request(count=17),
    }
    plane.create(template("halves", request("a", memory="1Gi"), request("b", memory="2Gi")))
    wait_until("the policy is in force", lambda: plane.refusal(claim("c", request(time="0.2"))))
    for phrase, each in mistakes.items():
        assert phrase in plane.refusal(template("t", each))
    assert "are timeLimit and" in plane.refusal(claim("c", request(), parameters={"timelimit": 0.3}))
    assert not plane.refusal(template("t", request(memory="1.5Gi", time="1000"), parameters={"timeLimit": 1}))
    assert not plane.refusal(claim("c", request(device_class="nic.example", time="0.2")))
    assert "claim halves: the requests of container main differ" in plane.refusal(
        claiming(pod("p"), "halves")
    )


def test_a_gang_of_claims_starts_whole_and_a_pod_with_limits_goes_where_it_can_run(plane):
    plane.add_nodes(dra_node("changing", 2, lists_slices=True), gpu_node("plugin", 4, taints=[ONLY_MEMBERS]))
    plane.create(template("pair", request(count=2, memory="12Gi")))
    gang = {"labels": {"gang": "g"}, "settings": {"gang-size": 2}, "tolerations": [ONLY_MEMBERS]}
    plane.create(
        *(claiming(pod(f"member-{n}", **gang), "pair") for n in range(2)), pod("plain", {"slices": 4})
    )
    plane.wait_for_condition("plain", "PodScheduled", "changing their GPUs to DRA")
    assert not (plane.bound() or booked(plane.kubectl))

    plane.add_nodes(dra_node("ready", 2))
    plane.wait_for_bound({"member": 2, "plain": 1})
    pods, found = plane.bound(), booked(plane.kubectl)
    assert pods["plain"]["spec"]["nodeName"] == "ready"
    assert "use a nodeSelector" in plane.refusal(pod("pinned", {"slices": 4}, nodeName="ready"))
    for name, item in pods.items():
        (place,) = plan_of(item)["places"]
        size = "1Gi" if name == "plain" else "12Gi"
        assert [each[:2] for each in found[name]] == [(gpu.lower(), size) for gpu in place["gpus"]]


def test_the_scheduler_allocates_another_drivers_claim_and_the_controller_still_chooses_the_gpu(plane):
    nics = {"apiVersion": "resource.k8s.io/v1", "kind": "DeviceClass", "metadata": {"name": "nic.example"}}
    nics["spec"] = {"selectors": [{"cel": {"expression": 'device.driver == "nic.example"'}}]}
    plane.add_nodes(dra_node("n", 2), [resource_slice("n", "nic.example", [{"name": "nic-0"}])])
    plane.kubectl.apply(nics, template("nic", request(device_class="nic.example")))
    plane.create(template("gpu", request(memory="2Gi")), claim("named", request(memory="15Gi")))
    plane.create(claiming(pod("first"), "named", key="resourceClaimName"))
    plane.wait_for_bound({"first": 1})
    plane.create(claiming(pod("both"), "gpu", "nic"))
    plane.wait_for_bound({"first": 1, "both": 1})

    both = plane.bound()["both"]
    assert booked(plane.kubectl)["both"] == [(plan_of(both)["places"][0]["gpus"][0].lower(), "2Gi", "125")]
    assert all("allocation" in each["status"] for each in plane.kubectl.list("resourceclaims"))
    refusal = plane.refusal(claiming(pod("second"), "named", key="resourceClaimName"))
    assert "claim named is for the pods first and second" in refusal
    plane.kubectl("delete", "deviceclass", "nic.example")


def test_pools_count_a_claim_that_they_did_not_allocate_and_queue_no_pod_behind_a_claim_in_use(plane):
    earlier = claiming(pod("earlier", nodeName="n"), "gone", key="resourceClaimName")
    plane.create(earlier, claim("named", request(memory="1Gi")))
    node, report, devices = dra_node("n", 2)
    tenant = {"podUid": plane.pods()["earlier"]["metadata"]["uid"], "slices": 64, "timeShare": 1}
    report["status"]["gpus"][0]["tenants"] = [tenant]
    plane.define(pool("team", namespaces=["default"], guarantee=0))
    replicas = [claiming(pod(f"replica-{n}"), "named", key="resourceClaimName") for n in range(2)]
    plane.create(*replicas)
    plane.add_nodes([node, report, devices])
    plane.wait_for_bound({"earlier": 1, "replica": 1})
    plane.create(pod("whole", {"slices": 64}))

    (waiting,) = {"replica-0", "replica-1"} - plane.bound().keys()
    plane.wait_for_condition(waiting, "fairslice.io/Admitted", "claim named is for the pods")
    plane.wait_for_condition("whole", "fairslice.io/Admitted", "NoRoom")
