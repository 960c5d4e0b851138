"""One quota over all of a tenant's processes, however they come and go."""

import ctypes
import multiprocessing
import os
import platform
import signal
import subprocess
import sys

import pytest
from cuda.bindings import driver as cu

from fairslice.core.units import GIB, MIB
from tests.native.interposer.rig import HANG_S, QUOTA_BYTES, ROOM_BYTES, charged_bytes, forked, in_tenant
from tests.native.simgpu.client import CONTEXT_BYTES, allocate, error, ok, open_context

SYS_CLONE = {"x86_64": 56, "aarch64": 220}
OWN_PID_NAMESPACE = ("unshare", "--user", "--map-root-user", "--pid", "--fork", "--kill-child")


def hold(size_bytes):
    open_context()
    assert allocate(size_bytes) == "SUCCESS"
    return charged_bytes()


def race(barrier, rounds):
    open_context()
    verdicts = []
    for _ in range(rounds):
        barrier.wait(HANG_S)
        reply = cu.cuMemAlloc(GIB)
        barrier.wait(HANG_S)
        verdicts.append(error(reply))
        if verdicts[-1] == "SUCCESS":
            ok(cu.cuMemFree(reply[1]))
    return verdicts


@in_tenant
def test_of_two_processes_that_race_for_the_last_room_exactly_one_wins(machine):
    barrier = multiprocessing.Barrier(2)
    machine.set_allocation_delay(0.0002)
    try:
        verdicts = [result() for result in [forked(race, barrier, 1000) for _ in range(2)]]
    finally:
        machine.set_allocation_delay(0)
    assert all(sorted(pair) == ["OUT_OF_MEMORY", "SUCCESS"] for pair in zip(*verdicts, strict=True))


@in_tenant
def test_each_of_a_sequence_of_processes_finds_the_whole_quota_free(machine):
    for _ in range(5):
        assert forked(hold, ROOM_BYTES)() == QUOTA_BYTES


def test_a_stopped_process_keeps_its_charge_and_a_killed_one_is_refunded(admit):
    tenant = admit("--memory 2Gi")
    survivor, victim = tenant.first, tenant.process()
    victim.call(hold, GIB)
    assert survivor.call(hold, 2 * MIB) == 2 * CONTEXT_BYTES + GIB + 2 * MIB
    os.kill(victim.pid, signal.SIGSTOP)
    assert survivor.call(allocate, GIB) == "OUT_OF_MEMORY"

    os.kill(victim.pid, signal.SIGKILL)
    os.waitid(os.P_PID, victim.pid, os.WEXITED | os.WNOWAIT)  # it stays a zombie
    assert survivor.call(allocate, GIB) == "SUCCESS"
    assert survivor.call(charged_bytes) == CONTEXT_BYTES + GIB + 2 * MIB


@in_tenant
def test_a_child_that_exits_leaves_its_parents_charge_alone(machine):
    before = hold(GIB)
    libc = ctypes.PyDLL(None)
    raw_clone = SYS_CLONE[platform.machine()], signal.SIGCHLD, 0, 0, 0, 0  # it runs no fork handlers
    for spawn in (os.fork, lambda: libc.syscall(*raw_clone)):
        if (pid := spawn()) == 0:
            libc.exit(0)  # with the exit handlers that it inherited
        assert os.waitpid(pid, 0)[1] == 0
        assert charged_bytes() == before
    newcomer = "from tests.native.interposer.test_processes import hold; print(hold(2 << 20))"
    seen = subprocess.run([sys.executable, "-c", newcomer], check=True, capture_output=True).stdout
    assert int(seen) == before + CONTEXT_BYTES + 2 * MIB
    assert charged_bytes() == before


def become_a_fresh_program():
    os.execv(sys.executable, [sys.executable, "-c", "print(flush=True); input()"])


def test_a_process_that_execs_is_refunded(admit):
    tenant = admit("--memory 2Gi")
    changeling = tenant.process()
    changeling.call(hold, GIB)
    changeling.send(become_a_fresh_program)
    changeling.process.stdout.readline()
    assert tenant.first.call(hold, ROOM_BYTES) == QUOTA_BYTES


def test_processes_with_the_same_pid_are_told_apart(admit):
    if subprocess.run([*OWN_PID_NAMESPACE, "true"], capture_output=True).returncode:
        pytest.skip("this machine allows no user namespaces")
    tenant = admit("--memory 2Gi")
    first, second = (tenant.process(prefix=OWN_PID_NAMESPACE) for _ in range(2))
    assert first.call(os.getpid) == second.call(os.getpid)
    first.call(hold, 512 * MIB)
    assert second.call(hold, 256 * MIB) == 2 * CONTEXT_BYTES + 768 * MIB
    first.exit()
    assert second.call(charged_bytes) == CONTEXT_BYTES + 256 * MIB
