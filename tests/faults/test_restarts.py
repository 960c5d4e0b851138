"""The agent is killed or frozen, its records are lost, and so are the kubelet's."""

import json
import shutil
import signal
import time

import pytest

from fairslice.core.requests.request import RESOURCE
from fairslice.core.tenants.tenant import Owner
from fairslice.core.units import GIB, MIB
from fairslice.kubelet.channel import KubeletError
from hack.cluster.waiting import wait_until
from hack.harness.kubernetes_node import NAMESPACE, owner_of
from hack.harness.standalone import WORKLOAD
from tests.faults.rig import SLICES

pytestmark = pytest.mark.slow


@pytest.mark.timeout(1800)
def test_work_quotas_and_shares_outlast_a_killed_or_frozen_agent_and_nobody_saves_up(make_rig, in_full):
    rig = make_rig()
    rig.start_agent()
    rig.pod("small", 8), rig.pod("large", 32)
    small, large = rig.busy("small"), rig.busy("large")
    for _ in range(100 if in_full else 1):
        rig.kill_agent()
        assert rig.quota_bytes("small") == 2 * GIB
        rig.start_agent()
        rig.see_split([small, large], [0.2, 0.8])

    # Had it saved up its fifth of this time, it would have the GPU to itself while we look.
    small.send_signal(signal.SIGUSR1)
    rig.agent.send_signal(signal.SIGSTOP)
    time.sleep(60 if in_full else 2)
    rig.agent.send_signal(signal.SIGCONT)
    small.send_signal(signal.SIGUSR1)
    woken, other = rig.measure(0.5, [[small.pid], [large.pid]])
    assert woken <= other
    rig.see_split([small, large], [0.2, 0.8])
    assert (small.poll(), large.poll()) == (None, None)


def test_counters_go_on_where_a_killed_agent_left_them_and_include_the_time_without_one(make_rig):
    rig = make_rig()
    rig.start_agent()
    rig.pod("worker")
    rig.quota_bytes("worker")
    rig.see_event("GPUMemoryRefused", about="worker")
    program = rig.busy("worker")

    def counted_s():
        return rig.metric("container_gpu_seconds_total", pod="worker")

    shown_s = wait_until("time is counted", lambda: (seconds := counted_s()) > 1 and seconds)
    rig.kill_agent()
    rig.start_agent()
    assert counted_s() >= shown_s

    program.send_signal(signal.SIGUSR1)
    wait_until("it rests", lambda: rig.measure(0.1, [[program.pid]]) == [0])
    really_s = rig.machine.snapshot().process(program.pid).busy_ns / 1e9
    wait_until("all its time is counted once", lambda: counted_s() == pytest.approx(really_s, rel=0.2), 30)
    assert rig.metric("container_memory_refusals_total", pod="worker") == 1
    assert len(rig.events("GPUMemoryRefused", "worker")) == 1


def test_damaged_and_missing_records_are_rebuilt_from_the_kubelet_and_no_limit_lapses(make_rig):
    rig = make_rig()
    rig.start_agent()
    names = ("sound", "cut", "later", "wiped", "over")
    sound, cut, later, wiped, over = (rig.pod(name, 4, time_limit=0.3) for name in names)
    running = rig.busy("cut")
    rig.kill_agent()
    (cut / "record.json").write_bytes((cut / "record.json").read_bytes()[:40])
    (later / "record.json").write_text('{"version": 2, "occupant": []}')
    (over / "record.json").write_text("")
    rig.delete_pod("over")
    shutil.rmtree(wiped)
    (wiped / "ld.so.preload").mkdir(
        parents=True
    )  # as the runtime leaves it when the container fails to start
    for name in ("gpus.json", "usage.json"):
        (rig.state_dir / name).write_bytes(bytes(100))

    rig.api.down()
    rig.start_agent()
    assert rig.metric("agent_tenants") >= 3
    assert rig.stored_limit("cut") == rig.stored_limit("later") == 0.3
    assert not (wiped / "ld.so.preload").is_file()

    rig.api.up()
    for name in names[:-1]:
        rig.see_metric("container_time_limit_ratio", 0.3, pod=name)
    rig.see_event("GPUStateRebuilt", "restart the container", about="wiped")
    wait_until(
        "only the ended pod's folder goes", lambda: set(sound.parent.iterdir()) == {sound, cut, later, wiped}
    )
    assert (wiped / "ld.so.preload").read_text() == (sound / "ld.so.preload").read_text()
    assert rig.quota_bytes("wiped") == GIB
    rig.see_metric("container_memory_used_bytes", 300 * MIB, pod="cut")
    assert running.poll() is None


def test_a_standalone_tenant_whose_record_is_damaged_keeps_its_memory_until_it_ends(make_node):
    node = make_node()
    node.start_agent()
    program = node.tenant("--memory 10Gi --time-limit 0.3", *WORKLOAD, "--kernel-us=5000")
    program.hear()
    node.stop_agent()
    (record,) = node.state_dir.glob("tenants/*/record.json")
    record.write_text("{")
    node.start_agent()

    assert node.metric("container_time_limit_ratio", container="recovered") == 0.3
    assert node.tenant("--memory 10Gi", "true").wait() == 2
    program.end()
    assert node.tenant("--memory 10Gi", "true").wait() == 0


def test_a_folder_that_is_deleted_under_a_running_agent_is_written_again(rig):
    folder = rig.pod("robbed", 4, time_limit=0.3)
    folder.rename(rig.state_dir / "stolen")
    rig.see_event("GPUStateRebuilt", about="robbed")
    wait_until("it is whole", (folder / "ld.so.preload").exists)
    assert (rig.quota_bytes("robbed"), rig.stored_limit("robbed")) == (GIB, 0.3)


def test_after_a_lost_checkpoint_no_slice_is_given_twice_and_a_restarted_container_keeps_its_settings(rig):
    first = rig.pod("restarts", 8, time_limit=0.3)
    rig.pod("idle", 8)
    held = rig.background.call(dict, rig.kubelet.held)
    rig.background.call(rig.kubelet.held.update, {owner: [] for owner in held})

    rig.pod("new", 8)
    assert set(rig.kubelet.held[owner_of("new")]).isdisjoint(each for ids in held.values() for each in ids)

    rig.folders["restarts"] = rig.admit_pod("restarts", 8, {"time-limit": 0.3})
    wait_until("the new tenant has the pod's limit", lambda: rig.stored_limit("restarts") == 0.3)
    wait_until("the old one is released", lambda: not first.exists())
    rig.see_metric("container_memory_limit_bytes", 2 * GIB, pod="restarts")


def test_a_process_that_outlives_its_pod_keeps_its_slices_and_its_bill_until_it_ends(make_rig):
    rig = make_rig()
    rig.start_agent()
    forced, gone = rig.pod("forced", 40), rig.pod("gone", 8)
    lingering = rig.start("forced", *WORKLOAD, "--fill-mib=64", "--seconds=300")
    held_bytes = lingering.hear()["allocated_bytes"] + 300 * MIB
    its_slices = rig.kubelet.held[owner_of("forced")]
    rig.kill_agent()
    rig.delete_pod("forced"), rig.delete_pod("gone")
    rig.start_agent()

    with pytest.raises(KubeletError, match="still in use by an earlier container's processes"):
        rig.background.run(rig.kubelet.allocate(owner_of("next"), its_slices))
    rig.see_offer(SLICES - 40)
    rig.see_metric("container_memory_used_bytes", held_bytes, pod="forced")
    wait_until("the other is released", lambda: not gone.exists())

    lingering.end()
    rig.see_offer(SLICES)
    wait_until("it is released too", lambda: not forced.exists())


def test_a_finished_init_container_keeps_its_files_and_loses_its_gauges(rig):
    def put(**parts):
        return rig.api.put("pods", {"metadata": {"namespace": NAMESPACE, "name": "staged"}, **parts})

    uid = rig.create_pod("staged", 0)
    put(spec={"initContainers": [{"name": "init", "resources": {"limits": {RESOURCE: "4"}}}]})
    owner = Owner(NAMESPACE, "staged", "init")
    folder = rig.background.run(rig.kubelet.admit(owner, 4, uid))
    rig.see_metric("container_memory_limit_bytes", GIB, container="init")

    put(status={"initContainerStatuses": [{"name": "init", "state": {"terminated": {"exitCode": 0}}}]})
    rig.background.call(rig.kubelet.held.pop, owner)
    rig.see_metric("container_time_share_ratio", None, container="init")
    assert rig.metric("container_gpu_seconds_total", container="init") == 0
    assert json.loads((folder / "record.json").read_text())["tenant"]["owner"]["pod_uid"] == uid
