"""Cards fail, NVML hangs, and an administrator works on the node."""

import json
import os
import shutil
import signal

import pynvml
import pytest

from fairslice._proto.deviceplugin_pb2 import Empty
from fairslice._proto.deviceplugin_pb2_grpc import DevicePluginStub
from fairslice.core.units import GIB
from fairslice.kubelet.channel import KubeletError, dial
from fairslice.kubelet.plugin import SOCKET_NAME
from fairslice.sim.machine import Card, Machine
from hack.cluster.waiting import wait_until
from hack.harness.kubernetes_node import owner_of
from tests.faults.rig import SLICES

pytestmark = pytest.mark.slow


def test_a_storm_of_programs_xids_is_counted_and_leaves_the_card_in_service(rig):
    for xid in (13, 31) * 25:
        rig.machine.raise_xid(1, xid)
    rig.see_metric("gpu_xids_total", 25, xid="31")
    assert rig.offer() == [SLICES, SLICES]
    assert rig.metric("gpu_out_of_service") is None


def test_a_hardware_fault_takes_one_card_out_and_evicts_its_pods_and_lasts_until_a_repair(make_rig):
    rig = make_rig(4, probationSeconds=1, evictAfter={"gpuFaultSeconds": 1})
    rig.machine.fail_nvml(2, "nvmlDeviceGetFieldValues", pynvml.NVML_ERROR_NOT_SUPPORTED)  # an older driver
    rig.start_agent()
    rig.pod("spared", SLICES), rig.pod("struck", 8)
    assert (rig.gpu("spared"), rig.gpu("struck")) == (0, 1)

    rig.machine.raise_xid(1, 48)
    rig.machine.raise_xid(2, 79)
    rig.see_event("GPUUnhealthy", "Xid 48", about="struck")
    rig.see_event("GPUUnhealthy", "Xid 79")
    wait_until(
        "it is evicted", lambda: [p["metadata"]["name"] for p in rig.api.objects("pods")] == ["spared"]
    )
    rig.see_offer(SLICES, 0, 0, SLICES)

    rig.kill_agent()
    rig.machine.set_ecc_errors(3, 2)  # while nobody listens
    rig.start_agent()
    assert rig.offer() == [SLICES, 0, 0, 0]
    rig.see_event("GPUUnhealthy", "uncorrectable memory errors")

    for gpu in (1, 2, 3):
        rig.machine.repair(gpu)
    rig.see_offer(SLICES, SLICES, 0, SLICES)
    rig.see_samples()
    assert rig.offer()[2] == 0  # its driver cannot show that it was reset
    rig.annotate_node("cordon", "2")
    wait_until("the cordon is stored", lambda: '"cordoned":[2]' in (rig.state_dir / "gpus.json").read_text())
    rig.annotate_node("cordon", None)
    rig.see_offer(*[SLICES] * 4)
    assert rig.events("GPUUnhealthy", "spared") == []


def test_with_one_of_eight_cards_lost_and_the_rest_renumbered_all_else_stays_as_it_was(make_rig):
    rig = make_rig(8, gpus={"exclude": [7]})
    rig.start_agent()
    ids = set(rig.kubelet.offered)
    rig.pod("stranded", 8)
    rig.machine.set_lost(0, True)
    rig.see_event("GPUUnhealthy", "does not answer", about="stranded")
    # Its pod's request still counts against the node, so its slices must too.
    rig.see_offer(8, *[SLICES] * 6, 0)

    rig.kill_agent()
    (rig.machine.root / "dev/nvidia0").unlink()
    rig.start_agent()
    assert (set(rig.kubelet.offered), rig.offer()) == (ids, [8, *[SLICES] * 6, 0])
    assert rig.metric("gpu_info", index="1", gpu=rig.machine.uuids[1]) == 1
    rig.pod("new", 8)
    assert rig.gpu("new") != 0
    assert [pod["metadata"]["name"] for pod in rig.api.objects("pods")] == ["stranded", "new"]


def test_a_cordoned_card_keeps_its_pods_and_takes_no_more(rig):
    rig.pod("resident", 8)
    program = rig.busy("resident")
    rig.annotate_node("cordon", rig.machine.uuids[0].upper())
    rig.see_offer(8, SLICES)
    rig.pod("newcomer", 8)
    assert rig.gpu("newcomer") == 1
    with pytest.raises(KubeletError, match="GPU 0 is out: it is named in the node's annotation"):
        rig.background.run(rig.kubelet.allocate(owner_of("forced"), [f"{rig.machine.uuids[0]}::40"]))

    rig.annotate_node("cordon", "0,9")
    rig.see_event("InvalidGPUSettings", "names GPU '9', which this node does not offer")
    rig.annotate_node("cordon", "the first")
    rig.see_event("InvalidGPUSettings", "fairslice.io/cordon is 'the first'")
    assert (rig.offer(), program.poll()) == ([8, SLICES], None)
    program.end()
    rig.delete_pod("resident")
    rig.see_offer(0, SLICES)
    rig.annotate_node("cordon", None)
    rig.see_offer(SLICES, SLICES)


def test_the_agent_lets_go_of_the_driver_for_an_upgrade_even_across_its_own_restart(make_rig):
    rig = make_rig(driverRoot=None)
    rig.agent_environment |= rig.machine.environment()  # as NVIDIA's runtime gives it NVML
    rig.start_agent()
    assert not rig.machine.unload_driver()
    rig.annotate_node("release-driver", "true")
    rig.see_event("GPUDriverReleased")
    rig.see_offer(0)
    wait_until("it is stored", lambda: '"release_driver":true' in (rig.state_dir / "gpus.json").read_text())

    rig.kill_agent()
    rig.api.down()
    rig.start_agent()
    assert rig.machine.unload_driver()

    rig.api.up()
    rig.annotate_node("release-driver", None)
    rig.see_event("GPUDriverMissing", "Driver Not Loaded")
    assert (rig.offer(), rig.get("/readyz")) == ([0], None)
    rig.machine.load_driver("625.10")
    rig.see_offer(SLICES)
    assert rig.metric("agent_info", driver_version="625.10") == 1
    assert rig.events("GPUUnhealthy") == []

    # If its container is left with the old driver's NVML, only a new container helps.
    rig.annotate_node("release-driver", "true")
    wait_until("the driver unloads", rig.machine.unload_driver)
    rig.machine.load_driver("630.05", mismatched=True)
    rig.annotate_node("release-driver", None)
    assert rig.agent.wait(90) == 2
    assert "the driver has changed version" in rig.log_path.read_text()


def test_after_a_reboot_the_agent_waits_for_a_late_driver_and_a_faulty_card_must_pass_again(make_rig):
    rig = make_rig(3, probationSeconds=1)
    cause = {"cause": "it reported Xid 79", "traceless": True}
    faults = dict.fromkeys(rig.machine.uuids[1:], cause)
    rig.state_dir.mkdir()
    (rig.state_dir / "gpus.json").write_text(
        json.dumps({"version": 1, "boot_id": "before", "faults": faults})
    )
    rig.machine.fail_nvml(1, "nvmlDeviceGetFieldValues", pynvml.NVML_ERROR_NOT_SUPPORTED)
    rig.machine.raise_xid(2, 64)
    libraries = rig.machine.library_dir.rename(rig.machine.root / "not-yet")

    rig.spawn_agent()
    rig.see_event("GPUDriverMissing", "no NVIDIA driver in")
    assert (rig.get("/healthz"), rig.get("/readyz")) == ("ok\n", None)
    libraries.rename(rig.machine.library_dir)
    rig.see_offer(SLICES, SLICES, 0)
    rig.pod("first")
    assert rig.quota_bytes("first") == 2 * GIB


def test_a_card_that_replaces_a_faulty_one_has_its_index_and_none_of_its_faults(make_rig):
    rig = make_rig()
    rig.start_agent()
    rig.machine.raise_xid(0, 79)
    rig.see_offer(0)
    record_path, old = rig.state_dir / "gpus.json", rig.machine.uuids[0]
    wait_until("the fault is stored", lambda: "Xid 79" in record_path.read_text())
    rig.kill_agent()
    record_path.write_text(json.dumps(json.loads(record_path.read_text()) | {"boot_id": "before"}))
    shutil.rmtree(rig.machine.root)
    rig.machine = Machine.create(rig.machine.root, [Card(16 * GIB)], host="another card")

    rig.start_agent()
    rig.see_offer(SLICES)
    assert rig.metric("gpu_info", index="0", gpu=rig.machine.uuids[0]) == 1
    assert old not in rig.get("/metrics") + "".join(rig.kubelet.offered)


def test_with_nvml_hung_from_before_its_start_the_agent_registers_admits_and_arbitrates(make_rig):
    rig = make_rig()
    rig.start_agent()
    rig.machine.set_nvml_delay(600)
    rig.see_event("NVMLNotAnswering")
    stuck = rig.children()["sampler"]
    rig.kill_agent()
    rig.start_agent()

    assert rig.offer() == [SLICES]
    rig.pod("small", 8), rig.pod("large", 32)
    rig.see_split([rig.busy("small"), rig.busy("large")], [0.2, 0.8])
    assert (rig.metric("agent_up", part="nvml"), rig.metric("gpu_memory_used_bytes")) == (0, None)
    wait_until("the first agent has left no process", lambda: not _lives(stuck))
    rig.machine.set_nvml_delay(0)
    rig.see_metric("agent_up", 1, part="nvml")


def _lives(pid):
    try:
        return bool(os.listdir(f"/proc/{pid}/fd"))  # noqa: PTH208
    except OSError:
        return False


def test_when_nvml_crashes_or_refuses_every_call_readings_are_unknown_and_the_card_stays(rig):
    os.kill(rig.children()["sampler"], signal.SIGSEGV)
    wait_until("it is replaced", lambda: "the process that reads NVML has ended" in rig.log_path.read_text())
    rig.machine.set_reading(0, "celsius", 61)
    rig.see_metric("gpu_temperature_celsius", 61, gpu=rig.machine.uuids[0])
    rig.machine.set_reading(0, "celsius", None)

    rig.machine.fail_nvml(1, "all", pynvml.NVML_ERROR_UNKNOWN)
    rig.see_metric("gpu_memory_used_bytes", None, gpu=rig.machine.uuids[1])
    rig.see_samples()
    assert rig.offer() == [SLICES, SLICES]
    rig.machine.fail_nvml(1, "all", 0)
    rig.see_metric("gpu_memory_used_bytes", 0, gpu=rig.machine.uuids[1])


def test_known_cards_that_a_new_sampler_cannot_read_stay_and_only_a_lost_one_is_unhealthy(make_rig):
    rig = make_rig(4)
    rig.start_agent()
    rig.kill_agent()
    rig.machine.fail_nvml(1, "nvmlDeviceGetUUID", pynvml.NVML_ERROR_UNKNOWN)
    rig.machine.fail_nvml(2, "memory", pynvml.NVML_ERROR_UNKNOWN)
    rig.machine.fail_nvml(3, "memory", pynvml.NVML_ERROR_GPU_IS_LOST)
    rig.start_agent()
    rig.see_samples(1)
    assert rig.offer() == [SLICES, SLICES, SLICES, 0]
    rig.see_event("GPUUnhealthy", "GPU 3")


def test_a_hot_card_is_reported_to_its_pods_and_a_power_cap_is_not(rig):
    rig.pod("slowed", 8)
    rig.machine.set_slowdown(1, pynvml.nvmlClocksEventReasonSwPowerCap)
    rig.machine.set_slowdown(0, pynvml.nvmlClocksEventReasonHwThermalSlowdown)
    rig.see_event("GPUSlowdown", "(thermal)", about="slowed")
    rig.see_samples()
    assert [message[:5] for message in rig.events("GPUSlowdown")] == ["GPU 0"]
    assert rig.offer() == [SLICES, SLICES]
    for gpu in (0, 1):
        rig.machine.set_slowdown(gpu, 0)


def test_a_pod_planned_for_a_gpu_that_is_then_excluded_lands_on_no_other(make_rig):
    rig = make_rig(2, mode="controller", gpus={"exclude": [1]})
    rig.start_agent()
    plan = json.dumps({"places": [{"containers": ["main"], "gpus": [rig.machine.uuids[1]], "slices": 8}]})
    with pytest.raises(KubeletError, match="is no longer offered"):
        rig.admit_pod("planned", 8, {"plan": plan})


def test_a_container_on_a_gpu_that_is_then_excluded_is_told(make_rig):
    rig = make_rig(2)
    rig.start_agent()
    rig.pod("p")
    gpu = rig.gpu("p")
    rig.kill_agent()
    rig.configure(gpus={"exclude": [gpu]})
    rig.start_agent()
    rig.see_event("GPUWithdrawn", "delete the pod", about="p")


def test_a_container_whose_device_file_now_means_another_gpu_cannot_start_and_is_evicted(make_rig):
    rig = make_rig(2)
    rig.start_agent()
    folder = rig.pod("p")
    rig.stop_agent()
    record = json.loads((folder / "record.json").read_text())
    (minor,) = record["tenant"]["minors"]
    record["tenant"]["minors"] = [minor + 1]  # as it was before the driver was loaded again
    (folder / "record.json").write_text(json.dumps(record))
    rig.start_agent()
    wait_until("no mount can be made", lambda: not (folder / "guard").exists())
    wait_until("it is evicted", lambda: not rig.api.objects("pods"))


@pytest.mark.parametrize(("hints", "expected"), [(False, set()), (True, {0})])
def test_the_kubelet_is_told_of_numa_nodes_only_if_that_is_asked_for(make_rig, hints, expected):
    async def listed():
        async with dial(rig.kubelet_root / "device-plugins" / SOCKET_NAME) as channel:
            return await DevicePluginStub(channel).ListAndWatch(Empty()).read()

    rig = make_rig(numaHints=hints)
    rig.start_agent()
    assert {
        node.id for each in rig.background.run(listed()).devices for node in each.topology.nodes
    } == expected
