"""The real agent as a DRA driver, given allocations that no scheduler should write, and through faults."""

import shutil
import time

import pytest

from fairslice.core.units import GIB, SLICE_BYTES
from fairslice.kubelet.channel import KubeletError
from hack.cluster.waiting import wait_until
from hack.harness import claims
from hack.harness.kubernetes_node import NAMESPACE, NODE_NAME
from tests.faults.rig import SLICES

pytestmark = pytest.mark.slow


@pytest.fixture
def rig(make_rig):
    rig = make_rig(2, api="dra", probationSeconds=1)
    rig.start_agent()
    return rig


def prepare(rig, claim):
    return rig.background.run(rig.dra.prepare(claim))


def changed(rig, claim, **status):
    return rig.api.put("resourceclaims", {"metadata": claim["metadata"], "status": status})


def test_prepare_refuses_by_name_what_it_cannot_hold_and_answers_the_same_each_time(rig):
    first, second = rig.machine.uuids
    claim = rig.create_claim("first", {first: 40})
    rig.folders["first"] = prepare(rig, claim)
    assert prepare(rig, claim) == rig.folders["first"]

    with pytest.raises(KubeletError, match=r"claim-\d+: it books 6Gi of GPU 0, where only 5.75Gi is free"):
        prepare(rig, rig.create_claim("too-much", {second: 24, first: 24}))
    shared = rig.create_claim("shared", {second: 4})
    pods = [*shared["status"]["reservedFor"], {"resource": "pods", "name": "other", "uid": "other"}]
    with pytest.raises(KubeletError, match="is for the pods shared and other"):
        prepare(rig, changed(rig, shared, reservedFor=pods))
    with pytest.raises(KubeletError, match="it has been deleted"):
        prepare(rig, {"metadata": claim["metadata"] | {"uid": "an earlier one"}})
    unnamed = rig.create_claim("unnamed", {second: 4})
    rig.api.put(
        "pods",
        {"metadata": {"namespace": NAMESPACE, "name": "unnamed"}, "spec": {"containers": [{"name": "main"}]}},
    )
    rig.annotate_node("cordon", "1")
    rig.see_offer(SLICES, 0)
    with pytest.raises(KubeletError, match="no container names it"):
        prepare(rig, unnamed)
    with pytest.raises(KubeletError, match="GPU 1 is out"):
        prepare(rig, rig.create_claim("late", {second: 4}))

    assert (rig.metric("agent_tenants"), len(list(rig.cdi_dir.iterdir()))) == (1, 1)
    for name in list(rig.claims):
        rig.delete_pod(name)
    rig.see_metric("agent_tenants", 0)
    wait_until("nothing is left", lambda: not (any(rig.cdi_dir.iterdir()) or rig.dra.to_unprepare))


def test_a_second_pod_on_a_claim_is_told_and_then_takes_it_over(rig):
    rig.pod("first")
    (pod,) = rig.api.objects("pods")
    rig.api.put("pods", {"metadata": {"namespace": NAMESPACE, "name": "second"}, "spec": pod["spec"]})
    rig.see_event("GPUClaimShared", "is for the pods first and second", about="second")

    rig.api.remove("pods", "first", NAMESPACE)
    rig.see_metric("container_memory_limit_bytes", 2 * GIB, pod="second")


def test_a_claim_that_is_allocated_anew_never_leaves_its_next_pod_on_the_old_gpu(rig):
    def succeed(old, new, gpu):
        rig.api.remove("pods", old, NAMESPACE)
        pod = rig.api.put("pods", {"metadata": {"namespace": NAMESPACE, "name": new}, "spec": spec})
        return rig.api.put("resourceclaims", claims.allocated_claim(pod, {gpu: 8}))

    first, second = rig.machine.uuids
    rig.pod("a")
    spec = rig.api.objects("pods")[0]["spec"]
    assert second in (prepare(rig, succeed("a", "b", second)) / "limits").read_text()

    rig.api.put("resourceclaims", {"metadata": rig.claims["a"]["metadata"], "status": {"allocation": None}})
    succeed("b", "c", first)  # the kubelet takes the claim for prepared
    rig.see_event("GPUEviction", "with other GPUs", about="c")
    wait_until("it is evicted", lambda: not rig.api.objects("pods"))


def test_a_whole_gpu_stays_promised_while_the_processes_of_a_deleted_pod_run(rig):
    rig.pod("whole", SLICES)
    program = rig.busy("whole")
    rig.see_samples()
    rig.api.remove("pods", "whole", NAMESPACE)
    time.sleep(2.5)  # the hurried agent keeps an idle claim for 1 s
    assert rig.metric("agent_tenants") == 1
    program.end()
    rig.see_metric("agent_tenants", 0)


def test_a_claim_outlasts_lost_records_a_reboot_and_an_api_server_that_is_down(rig):
    folder = rig.pod("kept", 8, time_limit=0.25)
    rig.pod("rebuilt", 12)
    program = rig.busy("kept")
    rig.kill_agent()
    (folder / "record.json").write_text("{")
    shutil.rmtree(rig.folders["rebuilt"])
    rig.start_agent()
    rig.see_metric("container_memory_limit_bytes", 2 * GIB, pod="kept")
    rig.see_event("GPUStateRebuilt", about="rebuilt")
    assert (rig.quota_bytes("rebuilt"), rig.stored_limit("kept"), program.poll()) == (
        12 * SLICE_BYTES,
        0.25,
        None,
    )

    rig.kill_agent()
    rig.api.down()
    shutil.rmtree(rig.cdi_dir)
    rig.start_agent()
    wait_until("the CDI files are back", lambda: len(list(rig.cdi_dir.glob("*.json"))) == 2)
    assert rig.dra.resolve(f"fairslice.io/claim={rig.claims['kept']['metadata']['uid']}-0") == folder


def test_no_gpu_is_on_offer_through_both_apis_while_a_node_changes_over_and_back(make_rig):
    def restart(**settings):
        rig.kill_agent()
        rig.configure(**settings)
        rig.start_agent()

    def healthy():
        return sum(rig.kubelet.offered.values())

    rig = make_rig(2)
    rig.start_agent()
    rig.pod("old")
    old = rig.busy("old")

    restart(api="dra")
    wait_until("only the old pod's slices are left", lambda: healthy() == 8)
    assert claims.offered_slices(rig.api) == {rig.machine.uuids[1]: SLICES}
    rig.pod("new")
    new = rig.busy("new")
    assert old.poll() is None
    old.end()
    rig.delete_pod("old")
    rig.see_offer(SLICES, SLICES)
    wait_until("the plugin has gone", lambda: not rig.kubelet.offered)

    restart()
    wait_until("the slice has gone", lambda: not rig.api.objects("resourceslices"))
    assert (rig.offer(), new.poll()) == ([SLICES, 0], None)
    wait_until("the driver serves the claim that remains", lambda: rig.dra.has_driver)
    with pytest.raises(KubeletError, match="no longer uses DRA"):
        prepare(rig, refused := rig.create_claim("late", {rig.machine.uuids[1]: 4}))
    new.end()
    rig.delete_pod("new")
    rig.see_offer(SLICES, SLICES)
    time.sleep(1)
    rig.background.run(rig.dra.call("NodeUnprepareResources", refused))

    device = {"name": "gpu-0", "attributes": {"uuid": {"string": rig.machine.uuids[0]}}}
    spec = {"driver": "gpu.nvidia.com", "nodeName": NODE_NAME, "pool": {"generation": 1}, "devices": [device]}
    rig.api.put("resourceslices", {"metadata": {"name": "theirs"}, "spec": spec})
    rig.see_offer(0, SLICES)
    rig.see_event("GPUOfferedTwice", "gpu.nvidia.com")
