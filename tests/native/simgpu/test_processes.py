"""Many processes on one card, some of them forked, stopped, killed or in namespaces of their own."""

import collections
import ctypes
import os
import random
import shutil
import signal
import subprocess
import time
import unittest
from concurrent.futures import ThreadPoolExecutor

from cuda.bindings import driver as cu

from fairslice.core.units import GIB, MIB
from fairslice.sim.machine import Machine
from tests.native.simgpu.children import in_child
from tests.native.simgpu.client import (
    CONTEXT_BYTES,
    MS,
    US,
    allocate,
    error,
    held_mib,
    ok,
    open_context,
    record,
    spin,
    synchronize,
    tenants,
)


def require(*command):
    if not shutil.which(command[0]) or subprocess.run([*command, "true"], capture_output=True).returncode:
        raise unittest.SkipTest(f"`{' '.join(command)}` does not work here")


def churn(rounds):
    for _ in range(rounds):
        spin(US, 10)
        ok(cu.cuMemFreeAsync(ok(cu.cuMemAlloc(2 * MIB)), 0))
    synchronize()


def churn_in_threads(threads, rounds):
    with ThreadPoolExecutor(threads, initializer=open_context) as pool:
        list(pool.map(churn, [rounds] * threads))


def test_no_launch_or_byte_is_lost_among_racing_processes_and_threads(machine, start):
    children = tenants(start, 3)
    for child in children:
        child.send(churn_in_threads, 3, 500)
    for child in children:
        child.receive()
    snapshot = machine.snapshot()
    assert [process.kernels_done for process in snapshot.processes] == [15_000] * 3
    assert (snapshot.busy_ns, snapshot.used_bytes) == (45_000 * US, 3 * CONTEXT_BYTES)


def test_a_process_stopped_at_any_moment_holds_up_nobody_and_its_work_still_runs(machine, start):
    victim, neighbour = tenants(start, 2)
    victim.send(churn, 10**9)
    pauses = random.Random(0)
    for _ in range(200):
        time.sleep(pauses.uniform(0, 0.001))
        os.kill(victim.pid, signal.SIGSTOP)
        os.waitpid(victim.pid, os.WUNTRACED)
        neighbour.call(churn, 1)
        while (stopped := machine.snapshot().process(victim.pid)).queued_ns:
            time.sleep(0.001)
        assert stopped.busy_ns == stopped.kernels_done * US
        os.kill(victim.pid, signal.SIGCONT)
    assert stopped.kernels_done > 0

    victim.kill()
    snapshot = machine.snapshot()
    assert (snapshot.used_bytes, snapshot.process(neighbour.pid).kernels_done) == (CONTEXT_BYTES, 2000)


def test_a_process_that_uses_the_card_notices_a_dead_neighbour_by_itself(machine, start):
    machine.advance_clock()
    victim, survivor = tenants(start, 2)
    victim.call(spin, 1000 * MS)
    victim.kill()
    machine.advance_clock(10 * MS)
    survivor.call(spin, MS)
    machine.advance_clock(100 * MS)
    assert machine.snapshot().process(victim.pid).busy_ns == 10 * MS


@in_child
def test_a_forked_child_cannot_use_cuda_and_frees_nothing(machine):
    open_context()
    address = ok(cu.cuMemAlloc(GIB))
    if (pid := os.fork()) == 0:
        results = {error(cu.cuInit(0)), allocate(1), error(cu.cuMemFree(address))}
        ctypes.CDLL(None).exit(results != {"NOT_INITIALIZED"})  # with the libraries' destructors
    assert os.waitpid(pid, 0)[1] == 0
    assert held_mib(machine) == 1024


def fork_a_sleeper():
    if (pid := os.fork()) == 0:
        time.sleep(60)
        os._exit(0)
    return pid


def test_a_forked_child_does_not_keep_its_dead_parents_memory(machine, start):
    (parent,) = tenants(start, 1)
    orphan = parent.call(fork_a_sleeper)
    parent.kill()
    used_bytes = machine.snapshot().used_bytes
    os.kill(orphan, signal.SIGKILL)
    assert used_bytes == 0


@in_child
def test_closing_a_machine_does_not_end_the_callers_own_use_of_cuda(machine):
    open_context()
    Machine(machine.root).snapshot()
    assert machine.snapshot().process(os.getpid()).alive


def test_two_processes_that_are_both_pid_1_are_told_apart(machine, start):
    unshare = ["unshare", "--pid", "--fork", "--kill-child"]
    require(*unshare)
    children = [start(prefix=unshare) for _ in range(2)]
    for child in children:
        assert child.call(os.getpid) == 1
        child.call(open_context)
    pids = [process.pid for process in machine.snapshot().processes]
    assert len(set(pids)) == 2
    assert min(pids) > 1

    children[0].exit()
    assert [(p.pid, p.alive) for p in machine.snapshot().processes] == [(pids[0], False), (pids[1], True)]


def launch_and_poll(count):
    open_context()
    event = record()
    spin(US)
    os.getppid()  # marks the trace
    for _ in range(count):
        spin(1)
        ok(cu.cuEventRecord(event, 0))
        cu.cuEventQuery(event)
        ok(cu.cuStreamIsCapturing(0))
        ok(cu.cuCtxGetCurrent())
    os.getppid()


def test_launching_and_polling_make_no_system_call(start, tmp_path):
    trace = tmp_path / "trace"
    strace = ["strace", "-o", str(trace)]
    require(*strace)
    child = start(prefix=strace)
    child.call(launch_and_poll, 5000)
    child.exit()
    _, loop, _ = trace.read_text().split("getppid()")
    calls = collections.Counter(line.partition("(")[0] for line in loop.splitlines()[1:])
    del calls["clock_gettime"]  # a system call only where the clock source has no vDSO
    assert calls.total() < 20, calls  # Python's allocator may make a few
