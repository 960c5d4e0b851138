"""Turns with real processes. Exact shares are tested in virtual time, and measured by `make bench`."""

import os
import signal
import subprocess
import sys
import time

import pytest

from fairslice.core.units import GIB
from fairslice.sim.machine import Card
from hack.cluster.waiting import wait_until
from hack.harness.standalone import WORKLOAD
from tests.native import tools
from tests.splits import assert_limits, assert_split, assert_split_settles

pytestmark = pytest.mark.slow


def busy(node, flags, kernel_us=5000, *more):
    program = node.tenant(f"--memory 1Gi --gpu 0 {flags}", *WORKLOAD, f"--kernel-us={kernel_us}", *more)
    program.hear()
    return program


def parts(node, *programs, seconds=2, gpu=0):
    return node.measure(seconds, [[program.pid] for program in programs], gpu)


def see_split(node, programs, shares, gpu=0):
    assert_split_settles(lambda seconds: parts(node, *programs, seconds=seconds, gpu=gpu), shares, window_s=2)


def billed_over_real(node, program, name):
    """The program must be at rest, so that the two are read at the same point of its work."""
    really_s = node.machine.snapshot().process(program.pid).busy_ns / 1e9
    ratio = node.metric("container_gpu_seconds_total", container=name) / really_s
    print(f"billed {ratio:.3f} times {really_s:.2f} s")
    return ratio


@pytest.mark.alone
def test_shares_hold_where_the_bare_driver_would_split_evenly(node):
    programs = [
        busy(node, f"--time-share {share}", us) for share, us in ((0.1, 20_000), (0.2, 1000), (0.4, 5000))
    ]
    assert_split(parts(node, *programs, seconds=4), [1, 2, 4])


@pytest.mark.alone
def test_extra_processes_buy_nothing(node):
    lone = busy(node, "--time-share 0.3")
    command = " & ".join([" ".join([*WORKLOAD, "--kernel-us=5000", "--seconds=60"])] * 4)
    crowd = node.tenant("--memory 2Gi --gpu 0 --time-share 0.3", "sh", "-c", f"{command}; wait")
    pids = [crowd.hear()["pid"] for _ in range(4)]
    try:
        assert_split(node.measure(3, [[lone.pid], pids]), [1, 1])
    finally:
        for pid in pids:
            os.kill(pid, signal.SIGKILL)


def test_a_lone_tenant_borrows_the_gpu_until_its_owner_wakes(node):
    owner = busy(node, "--time-share 0.8")
    owner.send_signal(signal.SIGUSR1)
    borrower = busy(node, "--time-share 0.1")
    assert_limits(parts(node, borrower, seconds=1), [1])
    owner.send_signal(signal.SIGUSR1)
    assert_split(parts(node, owner, borrower), [0.8, 0.1])


@pytest.mark.alone
def test_a_limit_holds_on_an_idle_gpu_and_the_time_is_counted(node):
    capped = busy(node, "--time-limit 0.3 --name capped")
    assert_limits(parts(node, capped, seconds=3), [0.3])
    capped.send_signal(signal.SIGUSR1)
    wait_until("it rests", lambda: parts(node, capped, seconds=0.3) == [0], 20)
    assert 0.9 <= billed_over_real(node, capped, "capped") <= 1.25  # measured: 1.02
    assert node.metric("container_wait_seconds_total", container="capped") > 0.5


def test_the_time_of_a_tenant_that_is_alone_is_counted_too(node):
    alone = busy(node, "--name alone", 2000, "--seconds=1")
    alone.wait()
    assert 0.9 <= billed_over_real(node, alone, "alone") <= 1.25  # measured: 1.00


@pytest.mark.parametrize("misfortune", [signal.SIGSTOP, signal.SIGKILL])
def test_neighbours_go_on_when_a_tenant_stops_or_dies(node, misfortune):
    victim, neighbour = busy(node, "--time-share 0.8"), busy(node, "--time-share 0.1")
    victim.send_signal(misfortune)
    assert_limits(parts(node, neighbour, seconds=3), [1])
    if misfortune == signal.SIGSTOP:
        victim.send_signal(signal.SIGCONT)
        assert_split(parts(node, victim, neighbour), [0.8, 0.1])


@pytest.mark.parametrize("misfortune", [signal.SIGSTOP, signal.SIGKILL])
def test_without_an_arbiter_work_goes_on_and_a_limit_paces_itself(make_node, misfortune):
    node = make_node(Card(16 * GIB), Card(16 * GIB))
    node.start_agent()
    capped = busy(node, "--time-limit 0.3")
    others = [busy(node, f"--gpu 1 --time-share {share}") for share in (0.1, 0.7)]
    arbiter_pid = node.arbiter_pid()
    node.agent.send_signal(signal.SIGSTOP)
    os.waitid(os.P_PID, node.agent.pid, os.WSTOPPED)  # or it might yet replace the arbiter
    os.kill(arbiter_pid, misfortune)
    try:
        see_split(node, others, [1, 1], gpu=1)  # the driver slices time evenly
        assert_limits(parts(node, capped, seconds=3), [0.3])
    finally:
        os.kill(arbiter_pid, signal.SIGCONT)
        node.agent.send_signal(signal.SIGCONT)
    see_split(node, others, [0.1, 0.7], gpu=1)


def test_tenants_and_their_shares_outlive_the_agent(make_node):
    node = make_node()
    node.start_agent()
    small, large = busy(node, "--time-share 0.1 --name small"), busy(node, "--time-share 0.7")
    node.agent.kill()
    node.agent.wait()
    node.start_agent()
    see_split(node, [small, large], [0.1, 0.7])
    assert node.metric("container_time_share_ratio", container="small") == 0.1


def test_in_observe_mode_nothing_is_held_back_but_all_is_counted(make_node):
    node = make_node(enforcement="observe")
    node.start_agent()
    program = busy(node, "--time-limit 0.1 --name free", 5000, "--hold-mib=3000")
    assert_limits(parts(node, program, seconds=1), [1])
    assert node.metric("container_memory_used_bytes", container="free") > 3 * GIB
    wait_until("the overdraft is reported", lambda: "GPUMemoryOverQuota" in node.log_path.read_text(), 20)


LAUNCH_LOOP = """
import os
from fairslice.sim.workload import Gpu
gpu = Gpu()
for _ in range(200):
    gpu.launch(0)
    gpu.synchronize()
os.access("begin", 0)
for _ in range(20_000):
    gpu.launch(0)
os.access("end", 0)
"""


def test_a_sole_tenants_launches_make_no_system_call(node, tmp_path):
    trace = [tools.program("strace"), "-o", str(tmp_path / "calls"), sys.executable, "-c", LAUNCH_LOOP]
    subprocess.run(node.run_command("--memory 1Gi --gpu 0", *trace), check=True)
    lines = (tmp_path / "calls").read_text().splitlines()
    markers = [number for number, line in enumerate(lines) if '"begin"' in line or '"end"' in line]
    assert [lines[number].split('"')[1] for number in markers] == ["begin", "end"]
    calls = lines[markers[0] + 1 : markers[1]]
    # The interposer's own thread takes the same lock four times a second, and could collide with us.
    assert len(calls) <= 4
    assert all(call.startswith("futex") for call in calls)


RANK = """
import ctypes, itertools, sys
from fairslice.sim.workload import Gpu, say
gpu, job = Gpu(int(sys.argv[1])), int(sys.argv[2])
module, meet = ctypes.c_void_p(), ctypes.c_void_p()
gpu.call("cuModuleLoadData", ctypes.byref(module), b"meet")
gpu.call("cuModuleGetFunction", ctypes.byref(meet), module, b"meet")
say(pid=__import__("os").getpid())
for step in itertools.count():
    for _ in range(3):
        gpu.launch(1_000_000)
    values = ctypes.c_uint64(500_000), ctypes.c_uint64(job << 32 | step), ctypes.c_uint32(2)
    parameters = (ctypes.c_void_p * 3)(*map(ctypes.addressof, values))
    gpu.call("cuLaunchKernel", meet, 1, 1, 1, 1, 1, 1, 0, None, parameters, None)
"""


@pytest.mark.alone
def test_two_jobs_whose_ranks_wait_for_each_other_share_two_gpus_without_deadlock(node):
    jobs = []
    try:
        for job, share in enumerate((0.2, 0.6), 1):
            script = f'timeout 60 "$0" -c "$1" 0 {job} & timeout 60 "$0" -c "$1" 1 {job}; wait'
            ranks = node.tenant(
                f"--memory 1Gi --gpu 0,1 --time-share {share}", "sh", "-c", script, sys.executable, RANK
            )
            jobs.append([ranks.hear()["pid"], ranks.hear()["pid"]])
        time.sleep(0.5)
        for gpu in (0, 1):
            here = {process.pid for process in node.machine.snapshot(gpu).processes}
            received = node.measure(3, [here.intersection(pids) for pids in jobs], gpu)
            assert_split(received, [0.2, 0.6])
    finally:
        for pid in (pid for pids in jobs for pid in pids):
            os.kill(pid, signal.SIGKILL)
