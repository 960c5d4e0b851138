"""GPUs shared under MPS: the agent, its daemon, the interposer and the arbiter together."""

import os
import signal
import sys
import tempfile
import time
from pathlib import Path

import pytest

from fairslice.core.units import GIB, MIB
from fairslice.node.mps.supervisor import INTERVAL_S
from fairslice.node.state.mps_paths import pipes_of
from fairslice.sim.machine import Card
from hack.cluster.waiting import wait_until
from hack.harness.standalone import FAIRSLICE, WORKLOAD, Node
from tests.native.simgpu.daemon import Control
from tests.node.monitors.test_enforcement import ask, logged, puppet
from tests.splits import assert_limits

pytestmark = pytest.mark.slow

MULTIPROCESSOR_COUNT, MPS_ENABLED = 16, 133
ATTRIBUTE = "(gpu.call('cuDeviceGetAttribute', ctypes.byref(v := ctypes.c_int()), {}, 0), v.value)[1]"
CANARY = """
from fairslice.doctor.cluster import inside
from fairslice.sim.workload import say
inside.WINDOW_S = 0.5
say(**{finding.name: finding.verdict for finding in inside.canary()})
"""


@pytest.fixture
def node():
    """GPU 0 runs under MPS and GPU 1 does not. The folder is short, as sockets are under it."""
    with (
        tempfile.TemporaryDirectory() as folder,
        Node(Path(folder), [Card(16 * GIB)] * 2, mps=[0]) as node,
    ):
        node.control = Control(node.machine, pipes_of(node.state_dir, node.machine.uuids[0]))
        try:
            yield node
        finally:
            node.end_programs()
            node.stop_agent()
            node.control.run("quit")


def pool_status(program):
    return [ask(program, ATTRIBUTE.format(name)) for name in (MPS_ENABLED, MULTIPROCESSOR_COUNT)]


def works(program):
    return ask(program, "gpu.launch(1000) or gpu.synchronize() or True")


def canary(node):
    """The doctor's verdicts."""
    program = node.tenant("--gpu 0 --memory 1Gi --time-limit 0.2", sys.executable, "-c", CANARY)
    verdicts = program.hear()
    program.end()
    return verdicts


def daemon_pid(node):
    return int(
        (
            Path(node.control.environment["CUDA_MPS_PIPE_DIRECTORY"]) / "nvidia-cuda-mps-control.pid"
        ).read_text()
    )


def test_each_tenant_gets_its_ceiling_and_memory_whatever_its_environment_and_takes_no_turns(node):
    node.start_agent()
    greedy = {
        "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE": "100",
        "CUDA_MPS_PINNED_DEVICE_MEM_LIMIT": "0=16G",
        "CUDA_MPS_PIPE_DIRECTORY": str(node.state_dir / "nowhere"),
    }
    programs = [
        puppet(node, "--gpu 0 --memory 2Gi --time-share 0.25 --name small", **greedy),
        puppet(node, "--gpu 0 --memory 2Gi --time-share 0.6"),
        puppet(node, "--gpu 1 --memory 2Gi --time-share 0.25"),
    ]
    assert list(map(pool_status, programs)) == [[1, 25], [1, 60], [0, 100]]
    getenv = "(f := ctypes.CDLL(None).getenv, setattr(f, 'restype', ctypes.c_char_p), f(b'{}').decode())[2]"
    limit = ask(programs[0], getenv.format("CUDA_MPS_PINNED_DEVICE_MEM_LIMIT"))
    assert limit == "0=2048M"
    assert ask(programs[0], f"gpu.fill({2 * MIB})") == 2 * GIB - 300 * MIB
    # The driver counts a module at once, so it refuses what the interposer still allows.
    assert ask(programs[1], f"load({GIB}) or gpu.allocate({GIB})") is None

    assert canary(node) == {"quota": "pass", "mps": "pass", "time-limit": "skip"}

    for program in programs[:2]:
        ask(program, "gpu.launch(10**12, multiprocessors=100)")
    speeds = node.measure(0.2, [[program.pid] for program in programs[:2]])
    assert speeds == pytest.approx([0.25 / 1.06, 0.6 / 1.025], abs=0.01)
    assert node.metric("container_wait_seconds_total") == 0

    assert [sample.value for sample in node.samples("gpu_slices")] == [61, 63]
    assert node.metric("gpu_withheld_slices") == 0
    assert "GPUProcessNotEnforced" not in node.log_path.read_text()
    assert "GPUMemoryShort" not in node.log_path.read_text()


def test_under_the_hybrid_a_client_has_no_ceiling_and_keeps_its_limits(node):
    node.configure(hybrid=[0])
    node.start_agent()
    wait_until("MPS is up", lambda: node.metric("agent_up", part="mps") == 1)
    assert [sample.labels["sharing"] for sample in node.samples("gpu_info")] == ["hybrid", "turns"]
    assert [sample.value for sample in node.samples("gpu_slices")] == [61, 63]
    program = puppet(node, "--gpu 0 --memory 2Gi --time-share 0.25", CUDA_MPS_PIPE_DIRECTORY="/nonexistent")
    assert pool_status(program) == [1, 100]
    assert ask(program, f"gpu.fill({2 * MIB})") == 2 * GIB - 300 * MIB
    assert canary(node) == {"quota": "pass", "mps": "pass", "time-limit": "pass"}
    assert "MPSMissed" not in node.log_path.read_text()


def test_clients_outlive_the_agent_and_a_daemon_that_dies_is_replaced(node):
    node.start_agent()
    first, daemon = puppet(node, "--gpu 0 --memory 2Gi --time-limit 0.1"), daemon_pid(node)
    ask(first, "gpu.launch(5 * 10**7, multiprocessors=100) or gpu.synchronize()")  # it takes 0.5 s
    charged_s = wait_until("it is charged", lambda: node.metric("container_gpu_seconds_total"))
    assert 0.045 < charged_s < 0.25
    node.stop_agent()
    assert works(first)
    node.start_agent()
    assert works(first)
    assert daemon_pid(node) == daemon

    os.kill(daemon, signal.SIGKILL)
    wait_until("there is a new server", lambda: node.control.run("get_server_list").stdout.strip().isdigit())
    assert pool_status(puppet(node, "--gpu 0 --memory 2Gi --time-share 0.5")) == [1, 50]

    node.end_programs()
    node.stop_agent()
    assert node.control.run("get_server_list").returncode == 1


@pytest.mark.alone
def test_a_tenant_that_misses_the_daemon_is_reported_and_held_to_its_share_and_quota(node):
    program = node.machine.root / "bin/nvidia-cuda-mps-control"
    hidden = program.rename(program.with_name("hidden"))
    try:
        node.spawn_agent()
        wait_until("it admits", lambda: node.tenant("--gpu 0 --memory 1Gi", "true").wait() == 0)
        flags = ["--kernel-us=1000", "--multiprocessors=100", "--fill-mib=2"]
        late = node.tenant("--gpu 0 --memory 2Gi --time-share 0.2 --name late", *WORKLOAD, *flags)
        assert late.hear()["allocated_bytes"] == 2 * GIB - 300 * MIB
        late.hear()
        logged(node, "MPSMissed: container late has processes (1) that take turns")
        assert_limits(node.measure(3, [[late.pid]]), [0.2])
        assert canary(node) == {"quota": "pass", "mps": "fail", "time-limit": "pass"}
        logged(node, "nvidia-cuda-mps-control is missing")
        assert node.metric("agent_up", part="mps") == 0
    finally:
        hidden.rename(program)
    wait_until("MPS is up", lambda: node.metric("agent_up", part="mps") == 1)
    assert pool_status(puppet(node, "--gpu 0 --memory 2Gi --time-share 0.5")) == [1, 50]


def test_the_daemon_serves_only_parts_of_one_gpu_and_leaves_a_faulty_one_after_its_clients(node):
    node.start_agent()
    for flags in ("--gpu 0 --memory 15616Mi", "--gpu 0,1 --memory 1Gi --name spread"):
        program = puppet(node, flags)
        assert pool_status(program) == [0, 100]
        if "spread" in flags:
            logged(node, "do not run under MPS: that serves only containers with one GPU")
        program.end()

    client = puppet(node, "--gpu 0 --memory 1Gi")
    assert pool_status(client)[0] == 1
    node.machine.raise_xid(0, 48)
    wait_until("it is no longer wanted", lambda: "false" in (node.state_dir / "mps.json").read_text())
    time.sleep(1.5 * INTERVAL_S)
    assert works(client)
    client.end()
    wait_until("the daemon has gone", lambda: node.control.run("get_server_list").returncode == 1)
    assert node.machine.snapshot(0).used_bytes == 0


def test_a_keeper_of_its_own_serves_the_agent_and_tells_it_of_a_clients_fatal_fault(node):
    node.agent_options.append("--external-mps")
    node.bare(*FAIRSLICE, "mps", f"--state-dir={node.state_dir}")
    node.start_agent()
    wait_until("MPS is up", lambda: node.metric("agent_up", part="mps") == 1)
    assert "started the MPS daemon" not in node.log_path.read_text()
    culprit = puppet(node, "--gpu 0 --memory 2Gi")
    ask(culprit, "gpu.call('cuModuleLoadData', ctypes.byref(m := ctypes.c_void_p()), b'image')")
    ask(culprit, "gpu.call('cuModuleGetFunction', ctypes.byref(gpu.kernel), m, b'trap') or gpu.launch(1)")
    logged(node, "MPSUnavailable: MPS fails on GPU 0")
    assert "a client's fatal fault" in node.log_path.read_text()
    culprit.end()
    wait_until("MPS is up", lambda: node.metric("agent_up", part="mps") == 1)


# Given any options but those that it knows, NVIDIA's program of drivers 535 and 550 becomes a client.
OTHER_CONTROL = """#!/bin/sh
case "$*" in
"" | -d) exec {real} "$@" ;;
"-d {multiuser}") exec {real} -d -multiuser-server ;;
esac
echo Cannot find MPS control daemon process
exit 1
"""
AS_NOBODY = f"""
import ctypes, os
from fairslice.sim.workload import Gpu, say
os.setuid(65534)
gpu = Gpu()
gpu.launch(1000)
gpu.synchronize()
say(client={ATTRIBUTE.format(MPS_ENABLED)}, total_bytes=gpu.memory()[1])
input()
"""


@pytest.mark.skipif(os.geteuid() != 0, reason="only root's daemon can serve other users")
@pytest.mark.timeout(90)
@pytest.mark.parametrize("multiuser", ["-multiuser-server", "-M", "none"])
def test_the_daemon_starts_with_the_options_that_it_has_and_no_user_waits_for_another(node, multiuser):
    program = node.machine.root / "bin/nvidia-cuda-mps-control"
    real = program.rename(program.with_name("real"))
    program.write_text(OTHER_CONTROL.format(real=real, multiuser=multiuser))
    for path in (program, node.state_dir.parent):
        path.chmod(0o755)
    node.start_agent()
    assert node.metric("agent_up", part="mps") == 1, node.log_path.read_text()
    first = puppet(node, "--gpu 0 --memory 2Gi --time-share 0.5")
    assert pool_status(first) == [1, 50]

    other = node.tenant("--gpu 0 --memory 1Gi --name other", sys.executable, "-c", AS_NOBODY)

    assert other.hear() == {"client": multiuser != "none", "total_bytes": GIB}
    assert works(first)
    if multiuser == "none":
        logged(node, "MPSSingleUser: MPS on GPU 0")
        logged(node, "MPSMissed: container other")
    assert node.log_path.read_text().count("MPSSingleUser:") == (multiuser == "none")
