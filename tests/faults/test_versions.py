"""Releases follow each other under running containers. `formats/N` holds what version N of each format looks
like, as it was captured from the programs. Add a folder for a new version; never change an old one."""

import json
import os
import re
import shutil
import socket
from contextlib import closing
from pathlib import Path

import pytest

import fairslice
from fairslice.arbiter import wire
from fairslice.core.accounting.meter import Meter
from fairslice.core.allocation.granted import Granted
from fairslice.core.allocation.plans import PodPlan
from fairslice.core.devices.health import Fault
from fairslice.core.devices.maintenance import Maintenance
from fairslice.core.elastic.processes import Obstacle, ProcessMemory
from fairslice.core.placement.model import Request
from fairslice.core.requests.pods import Pod
from fairslice.core.scheduling.profile_store import ProfileStore, StoredProfiles
from fairslice.core.scheduling.promises import PROMISE, promise_text, stored_promise
from fairslice.core.shares import Share
from fairslice.core.tenants.elasticity import RIGID, Allowance
from fairslice.core.tenants.tenant import Owner
from fairslice.core.units import GIB, MIB, SECOND
from fairslice.files import config_files
from fairslice.node.config import AgentConfig
from fairslice.node.state.records import GpuRecord, LoanRecord, MpsRecord, TenantRecord, UsageRecord
from fairslice.node.state.store import Store
from fairslice.service.sockets import short_path
from hack.cluster.waiting import wait_until
from tests.arbiter.rig import Rig, ask

FIRST = Path(__file__).parent / "formats/1"
SECOND_FORMATS = FIRST.with_name("2")
GPU = "GPU-00000000-0000-0000-0000-000000000001"
PROTOCOL = {
    name: bytes.fromhex(text) for name, text in json.loads((FIRST / "protocol.json").read_text()).items()
}


@pytest.fixture
def store(tmp_path):
    return Store(shutil.copytree(FIRST / "state", tmp_path / "state"))


def includes(new, old):
    """Whether an earlier release, which ignores what it does not know, reads `old` in `new`."""
    if isinstance(old, dict):
        return all(key in new and includes(new[key], value) for key, value in old.items())
    if isinstance(old, list):
        return len(new) == len(old) and all(map(includes, new, old))
    return new == old


def test_a_state_folder_of_version_1_keeps_its_meaning(store):
    (tenant,) = store.load("enforce")
    assert (tenant.owner, tenant.quota_bytes) == (Owner("team", "server", "main", "uid-1"), {GPU: GIB})
    assert (tenant.share, tenant.intercepted) == (Share.of_time(0.05, 0.5), True)
    assert tenant.elasticity == RIGID

    gpus = store.read(GpuRecord)
    assert (gpus.faults, gpus.maintenance) == ({GPU: Fault("it reported Xid 48")}, Maintenance((1,)))
    meter = Meter()
    meter.restore(store.read(UsageRecord).totals, [tenant.name], 0)
    seconds = {account.pod: each.usage.gpu_ns / SECOND for account, each in meter.read([tenant]).items()}
    assert seconds == {"server": 3, "ended": 2}


@pytest.mark.parametrize("kind", [TenantRecord, GpuRecord, UsageRecord, MpsRecord])
def test_a_record_is_readable_after_a_rollback_and_after_a_later_release_has_added_to_it(kind):
    (path,) = FIRST.rglob(kind.FILE)
    record = kind.model_validate_json(path.read_bytes())
    assert includes(json.loads(record.model_dump_json()), json.loads(path.read_text()))

    named = ("faults", "indexes", "gpus")  # their keys are UUIDs, not fields

    def extended(value, key=""):
        if isinstance(value, dict):
            return {k: extended(v, k) for k, v in value.items()} | ({} if key in named else {"later": 1})
        return list(map(extended, value)) if isinstance(value, list) else value

    assert kind.model_validate_json(json.dumps(extended(json.loads(path.read_text())))) == record


def test_a_container_of_version_1_finds_its_files_as_they_were_and_where_its_reply_says(store):
    store.load("enforce")
    for old in (FIRST / "state/tenants/t").iterdir():
        # Its interposer skips the lines of its limits that it does not know.
        now = re.sub(rb"time-share-ppm \d+\n", b"", (store.folder("t") / old.name).read_bytes())
        assert old.name == TenantRecord.FILE or now == old.read_bytes()
    for source in json.loads((FIRST / "mounts.json").read_text()).values():
        assert Path(source.replace("/state/tenants/t", str(store.folder("t")))).exists()


def test_a_tenant_of_version_1_is_resized_in_a_file_that_its_interposer_and_its_agent_can_read(store):
    (tenant,) = store.load("enforce")
    store.write_tenant(grown := tenant.with_elasticity(resized_bytes=2 * GIB, revision=1))
    assert store.load("enforce") == [grown]
    old, new = (
        (folder / "t/record.json").read_text()
        for folder in (FIRST / "state/tenants", store.state_dir / "tenants")
    )
    assert includes(json.loads(new), json.loads(old))
    assert re.findall(r"^(?:gpu|mps).*", (store.folder("t") / "limits").read_text(), re.M) == [
        f"gpu {GPU} {2 * GIB}"
    ]


def test_what_elastic_memory_first_stored_is_read(tmp_path):
    store = Store(shutil.copytree(SECOND_FORMATS / "state", tmp_path / "state"))
    (tenant,) = store.load("enforce")
    assert (tenant.quota_bytes, tenant.elasticity.allowances) == (
        {GPU: 2 * GIB},
        (Allowance(GPU, 3 * GIB, 0, "suspended"),),
    )
    assert (store.folder("t") / "limits").read_text() == (
        SECOND_FORMATS / "state/tenants/t/limits"
    ).read_text()
    assert store.read(LoanRecord).gpus[GPU].speed.fixed_s == 0.3
    assert Granted.model_validate_json((SECOND_FORMATS / "granted.json").read_text()).slices == {"main": 8}
    messages = json.loads((SECOND_FORMATS / "protocol.json").read_text())
    assert wire.parse_hello(bytes.fromhex(messages["hello"])) == (False, 2)
    assert wire.parse(bytes.fromhex(messages["memory"])).is_of_memory
    assert wire.LIMITS.hex() == messages["limits"]


def test_a_configuration_and_a_plan_of_version_1_are_read():
    config = config_files.load(FIRST / "config.yaml", AgentConfig)
    assert (config.gpus.exclude, config.evict_after.gpu_fault_seconds, config.guests) == ((1,), 60, False)
    text = (FIRST / "plan.json").read_text()
    plan = PodPlan.model_validate_json(text)
    assert (plan.gpus_of("main"), plan.time_shares, plan.pool) == ({GPU}, {"main": 0.3}, "research")
    assert includes(json.loads(plan.text()), json.loads(text))


def test_a_promise_of_version_1_is_read():
    text = (FIRST / "promise.json").read_text()
    promise = stored_promise(Pod("team", "server", "uid-1", {}, {PROMISE: text}), [Request(gpus=1, slices=4)])
    assert [(each.node, each.gpus) for each in promise.placements] == [("node-1", (GPU,))]
    assert includes(json.loads(promise_text(promise)), json.loads(text))


def test_remembered_profiles_of_version_1_are_read():
    memory, stored, noted = (
        ProfileStore(),
        (FIRST / "profiles.json").read_text(),
        (FIRST / "profile.json").read_text(),
    )
    memory.merge(stored)
    recollection = StoredProfiles.of({"fairslice.io/profile": noted})
    assert memory.recall("team", "Deployment/web", "main") == recollection.containers["main"]
    assert includes(json.loads(memory.text()), json.loads(stored))
    assert includes(json.loads(recollection.text()), json.loads(noted))


def test_an_interposer_of_version_1_is_served_and_counted_by_todays_arbiter(tmp_path):
    with (
        closing(Rig(tmp_path)) as rig,
        rig.dial(rig.admit("old")) as old,
        os.fdopen(os.memfd_create(""), "wb", 0) as page,
    ):
        page.write(PROTOCOL["status"])
        socket.send_fds(old, [PROTOCOL["hello"]], [page.fileno()])
        old.send(PROTOCOL["ping"])
        assert {old.recv(100), old.recv(100)} >= {PROTOCOL["alive"]}
        usage = rig.usage("old")
        rig.ask("limits", name="old")
        old.send(PROTOCOL["ping"])
        assert old.recv(100) == PROTOCOL["alive"]  # and nothing of version 2, at which it would hang up
        ((process,),) = rig.ask("memory", names=["old"])
        assert ProcessMemory(*process).obstacle == Obstacle.VERSION_1
    assert (usage.used_bytes, usage.refusals, usage.refused_bytes) == (364 * MIB, 1, 4 * GIB)
    assert usage.dropped_connections == 0


def test_todays_interposer_tells_an_arbiter_of_version_1_what_it_expects(tmp_path):
    with closing(Rig(tmp_path)) as rig, socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        rig.ask("drop", name=rig.admit("new"))
        with short_path(rig.store.folder("new") / wire.SOCKET_NAME) as path:
            path.unlink(missing_ok=True)
            listener.bind(str(path))
        listener.listen()
        program = rig.puppet("new")
        ask(program, f"gpu.allocate({64 * MIB}), gpu.allocate({4 * GIB})")
        with listener.accept()[0] as connection:
            hello, (fd,), _, _ = socket.recv_fds(connection, 100, 1)
        with os.fdopen(fd, "rb") as page:
            assert page.read(len(PROTOCOL["status"])) == PROTOCOL["status"]
        # It ignores the serial of a hello, in which a later interposer says what else it speaks.
        assert hello[:4] + bytes(4) + hello[8:] == PROTOCOL["hello"]


@pytest.mark.slow
def test_an_upgrade_and_a_rollback_under_load_change_no_library_that_is_in_use(make_rig, tmp_path):
    def libraries():
        return {path.stat().st_ino for path in (rig.state_dir / "lib").iterdir()}

    def library_of(name):
        return (rig.folders[name] / "libfairslice.so").stat().st_ino

    def switch_to(*search_path):
        rig.stop_agent()
        rig.agent_environment["PYTHONPATH"] = os.pathsep.join([*map(str, search_path), checkout])
        rig.start_agent()

    release = shutil.copytree(Path(fairslice.__file__).parent, tmp_path / "fairslice")
    with (release / "_native/libfairslice.so").open("ab") as library:
        library.write(b"another build")
    rig = make_rig()
    checkout = rig.agent_environment["PYTHONPATH"]
    rig.start_agent()
    rig.pod("old", 8)
    programs, old = [rig.busy("old")], library_of("old")

    switch_to(tmp_path)
    rig.pod("new", 32)
    programs.append(rig.busy("new"))
    new = library_of("new")
    assert (library_of("old"), libraries()) == (old, {old, new})
    assert new != old
    assert rig.quota_bytes("old") == 2 * GIB  # as when its container restarts
    rig.see_split(programs, [0.2, 0.8])

    switch_to()
    rig.see_split(programs, [0.2, 0.8])
    assert (library_of("new"), rig.quota_bytes("new")) == (new, 8 * GIB)
    assert [program.poll() for program in programs] == [None, None]
    programs[1].end()
    rig.delete_pod("new")
    wait_until("the build that nobody uses goes", lambda: libraries() == {old})
