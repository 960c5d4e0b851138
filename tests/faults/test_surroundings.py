"""The API server, the disk and the clock fail, and other plugins want the same cards."""

import asyncio
import errno
from contextlib import contextmanager

import pytest

from fairslice.core.requests.request import RESOURCE
from fairslice.core.units import GIB
from fairslice.kube.api import Api, ApiError
from fairslice.kubelet.channel import KubeletError
from hack.cluster.waiting import wait_until
from hack.harness.api_server import ApiServer
from hack.harness.kubernetes_node import owner_of
from tests.faults.rig import SLICES

pytestmark = pytest.mark.slow


@contextmanager
def down(api):
    api.down()
    yield
    api.up()


@contextmanager
def silent(api):
    api.silent = True
    yield
    api.silent = False


@contextmanager
def overloaded(api):
    api.status = 429
    api.end_watches()
    yield
    api.status = None


@contextmanager
def forgetful(api):
    """What changes meanwhile is in no watch: the agent is told 410, and must list."""
    api.silent = True
    api.end_watches()
    yield
    api.compact()
    api.silent = False


@contextmanager
def with_new_token(api):
    api.rotate_token()
    api.end_watches()
    yield


@pytest.mark.parametrize("fault", [down, silent, overloaded, forgetful, with_new_token])
def test_pods_get_their_quotas_without_the_api_server_and_all_catches_up_after(rig, fault):
    rig.pod("old", time_limit=0.3)
    deleted = rig.pod("deleted")
    with fault(rig.api):
        rig.folders["new"] = rig.admit_pod("new", 4, {"time-limit": 0.2})
        assert (rig.quota_bytes("new"), rig.stored_limit("old")) == (GIB, 0.3)
        assert rig.get("/readyz")
        rig.annotate_pod("old", "time-limit", 0.4)
        rig.delete_pod("deleted")
    wait_until("settings apply", lambda: (rig.stored_limit("old"), rig.stored_limit("new")) == (0.4, 0.2))
    wait_until("the deleted pod is released", lambda: not deleted.exists())
    rig.see_event("GPUMemoryRefused", about="new")


def test_a_watch_that_falls_silent_for_good_is_given_up(tmp_path, monkeypatch):
    async def watch(server):
        async with Api(server.kubeconfig) as client:
            async for _ in client.watch("/api/v1/pods", resourceVersion=1):
                server.silent = True
                monkeypatch.setattr("fairslice.kube.api.QUIET_S", 0.1)

    with ApiServer(tmp_path) as server:
        for name in ("known", "last"):
            server.put("pods", {"metadata": {"namespace": "default", "name": name}})
        with pytest.raises(ApiError, match="did not answer in time"):
            asyncio.run(watch(server))


def test_a_full_disk_refuses_new_pods_and_stops_the_offer_while_settings_still_apply(rig):
    rig.pod("resident", time_limit=0.3)
    rig.conditions.set_disk(error=errno.ENOSPC)
    with pytest.raises(KubeletError, match="No space left"):
        rig.background.run(rig.kubelet.allocate(owner_of("new"), [f"{rig.machine.uuids[1]}::0"]))
    rig.see_offer(8, 0)
    rig.see_event("GPUStateNotWritable", "No space left")
    rig.annotate_pod("resident", "time-limit", 0.5)
    rig.see_metric("container_time_limit_ratio", 0.5, pod="resident")

    rig.conditions.set_disk()
    rig.see_offer(SLICES, SLICES)
    assert rig.stored_limit("resident") == 0.5
    assert list((rig.state_dir / "tenants").iterdir()) == [rig.folders["resident"]]


def test_one_file_that_cannot_be_written_takes_no_card_out_and_is_tried_again(rig):
    folder = rig.pod("blocked")
    (folder / ".limits.new").mkdir()
    rig.annotate_pod("blocked", "time-limit", 0.5)
    wait_until("it fails", lambda: ".limits.new" in rig.log_path.read_text())
    rig.pod("other")
    assert rig.offer() == [SLICES, SLICES]
    (folder / ".limits.new").rmdir()
    wait_until("it is stored", lambda: rig.stored_limit("blocked") == 0.5)


def test_an_agent_starts_on_a_read_only_disk_and_keeps_its_tenants(make_rig):
    rig = make_rig()
    rig.start_agent()
    rig.pod("resident", time_limit=0.3)
    rig.stop_agent()
    rig.conditions.set_disk(error=errno.EROFS)
    rig.start_agent()
    rig.see_offer(8)
    assert rig.metric("container_time_limit_ratio", pod="resident") == 0.3
    assert (rig.quota_bytes("resident"), rig.metric("agent_up", part="disk")) == (2 * GIB, 0)


def test_allocate_and_scrapes_do_not_wait_for_a_slow_disk_and_the_container_cannot_start_early(rig):
    rig.conditions.set_disk(delay_s=2)
    folder = rig.folders["patient"] = rig.admit_pod("patient", 4)
    assert rig.get("/metrics")
    assert not (folder / "ld.so.preload").exists()
    rig.conditions.set_disk()
    wait_until("its files are there", (folder / "ld.so.preload").exists)
    assert rig.quota_bytes("patient") == GIB


def admit_unheard_of(rig, name):
    """As for an init container whose pod the API server is slow to show: only the checkpoint has it."""
    folder = rig.background.run(rig.kubelet.admit(owner_of(name), 4, f"{name}-uid"))
    rig.background.call(rig.kubelet.held.update, {owner_of(name): []})
    return folder


def test_a_clock_that_jumps_releases_nobody_early_or_late_and_bills_nothing(rig):
    def billed_s():
        return rig.metric("pool_reserved_gpu_seconds_total") or 0

    rig.pod("idle", SLICES)
    before_s = billed_s()
    # However slow the machine is, no true time passes for the agent in here.
    with rig.uptime.stopped():
        early = admit_unheard_of(rig, "early")
        rig.conditions.set_clock_ahead(3600)
        witness = rig.pod("witness")
        rig.delete_pod("witness")
        wait_until("a pod that ended later is released", lambda: not witness.exists())
        assert early.exists()

        late = admit_unheard_of(rig, "late")
        rig.conditions.set_clock_ahead(0)
    wait_until("their own time is up", lambda: not (early.exists() or late.exists()))
    assert wait_until("it is billed", lambda: billed_s() - before_s) < 600


def test_a_card_that_another_plugin_offers_or_has_given_out_is_not_booked_again(rig):
    uuid, socket = rig.machine.uuids[1], rig.kubelet_root / "device-plugins/nvidia-gpu.sock"
    rig.kubelet.rivals = {"nvidia.com/gpu": [f"{uuid}::0", f"{uuid}::1"], "example.com/nic": ["0"]}
    socket.mkdir()
    rig.see_offer(SLICES, 0)
    rig.see_event("GPUOfferedTwice", "another plugin offers it as nvidia.com/gpu")

    rig.kubelet.foreign, rig.kubelet.rivals = {owner_of("theirs"): ("nvidia.com/gpu", [f"{uuid}::0"])}, {}
    socket.rmdir()
    wait_until("its pod is seen", lambda: "a pod still holds it" in rig.log_path.read_text())
    assert rig.offer() == [SLICES, 0]
    rig.kubelet.foreign = {}
    rig.see_offer(SLICES, SLICES)


def test_the_offer_returns_after_a_deleted_socket_a_broken_stream_or_a_plugin_of_the_same_name(rig):
    def registers_again(fault):
        before = rig.log_path.read_text().count("registered")
        fault()
        wait_until("it registers", lambda: rig.log_path.read_text().count("registered") > before)
        rig.see_offer(SLICES, SLICES)

    def impostor():
        rig.kubelet.rivals = {RESOURCE: ["not ours"]}
        (rig.kubelet_root / "device-plugins/impostor.sock").mkdir()
        rig.see_event("GPUOfferedTwice", "the same resource name")
        rig.kubelet.rivals = {}

    registers_again(impostor)
    registers_again((rig.kubelet_root / "device-plugins/fairslice.sock").unlink)
    registers_again(lambda: rig.background.run(rig.kubelet.drop_plugin()))


def test_a_second_agent_waits_for_the_first_to_end_and_then_takes_over(make_rig):
    rig = make_rig()
    rig.start_agent()
    first = rig.agent
    try:
        assert rig.spawn_agent().wait(90) == 2
        assert "another agent is using" in rig.log_path.read_text()
        rig.state_dir = rig.state_dir.with_name("other")
        rig.spawn_agent()
        rig.see_event("GPUOfferedTwice", "another fairslice agent")
        assert rig.admit_pod("early", 4).parents[1] != rig.state_dir
    finally:
        first.terminate()
        first.wait()
    wait_until("the second is ready", lambda: rig.get("/readyz") and rig.kubelet.offered)
    assert rig.admit_pod("late", 4).parents[1] == rig.state_dir


def test_a_pod_that_came_and_went_unseen_is_released_once_the_kubelet_forgets_it(rig):
    rig.pod("earlier")
    rig.create_pod("might-own-it", 4)
    brief, slow = admit_unheard_of(rig, "brief"), admit_unheard_of(rig, "slow")
    rig.background.call(rig.kubelet.held.pop, owner_of("brief"))
    rig.pod("later")
    wait_until("it is released", lambda: not brief.exists())
    rig.see_metric("agent_tenants", 3)
    assert slow.exists()
