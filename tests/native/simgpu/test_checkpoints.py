"""The checkpoint calls: their states and errors are those of cuda.h."""

import ctypes
import os
import threading
import time
from pathlib import Path

import pynvml
from cuda.bindings import driver as cu

from fairslice.core.units import GIB, MIB, MS, SECOND
from fairslice.gpu.checkpoint import Checkpoints
from fairslice.sim.workload import Gpu
from tests.native.simgpu.children import in_child
from tests.native.simgpu.client import CONTEXT_BYTES, ok

OUT_OF_MEMORY, OPERATING_SYSTEM, ILLEGAL_STATE, NOT_READY, NOT_SUPPORTED = 2, 304, 401, 600, 801
RUNNING, LOCKED, CHECKPOINTED, FAILED = range(4)


def quick(machine):
    machine.set_checkpoint_costs(latency_ns=0, out_bytes_per_us=10**6, in_bytes_per_us=10**6, nvml_lag_ns=0)
    return Gpu()


def call(gpu, name, timeout_ms=0):
    arguments = (ctypes.c_uint32 * 16)(timeout_ms)
    return getattr(gpu.library, f"cuCheckpointProcess{name}")(os.getpid(), arguments)


def state(gpu):
    gpu.call("cuCheckpointProcessGetState", os.getpid(), ctypes.byref(found := ctypes.c_int()))
    return found.value


@in_child
def test_all_its_memory_goes_to_the_host_and_comes_back_whole(machine):
    gpu = quick(machine)
    address, read = gpu.allocate(GIB), ctypes.create_string_buffer(4)
    gpu.call("cuMemcpyHtoD_v2", ctypes.c_uint64(address), b"my data", ctypes.c_size_t(7))
    seen = []
    for name, wrong in (
        ("Lock", "Unlock"),
        ("Checkpoint", "Restore"),
        ("Restore", "Unlock"),
        ("Unlock", "Lock"),
    ):
        assert [call(gpu, wrong), call(gpu, name)] == [ILLEGAL_STATE, 0]
        process = machine.snapshot().process(os.getpid())
        seen.append((state(gpu), process.memory_bytes, process.host_bytes))
    held = GIB + CONTEXT_BYTES
    assert seen == [(LOCKED, held, 0), (CHECKPOINTED, 0, held), (LOCKED, held, 0), (RUNNING, held, 0)]
    gpu.call("cuMemcpyDtoH_v2", read, ctypes.c_uint64(address + 3), ctypes.c_size_t(4))
    assert read.raw == b"data"


@in_child
def test_a_lock_waits_for_queued_work_or_times_out_and_other_threads_then_block(machine):
    gpu = quick(machine)
    machine.advance_clock()
    gpu.launch(SECOND)
    assert (call(gpu, "Lock", 10), state(gpu)) == (NOT_READY, RUNNING)
    machine.advance_clock(2 * SECOND)
    assert call(gpu, "Lock", 10) == 0
    (other := threading.Thread(target=cu.cuDeviceGetCount)).start()
    other.join(0.1)
    assert other.is_alive()
    call(gpu, "Unlock")
    other.join()


@in_child
def test_a_copy_takes_at_least_its_time_and_nvml_lags(machine):
    gpu = quick(machine)
    gpu.allocate(GIB - CONTEXT_BYTES)
    machine.set_checkpoint_costs(latency_ns=20 * MS, out_bytes_per_us=GIB // 50_000, nvml_lag_ns=600 * SECOND)
    began_s = time.monotonic()
    Checkpoints(gpu.library).suspend()
    assert time.monotonic() - began_s >= 0.07
    pynvml.nvmlInit()
    (listed,) = pynvml.nvmlDeviceGetComputeRunningProcesses(pynvml.nvmlDeviceGetHandleByIndex(0))
    assert (listed.usedGpuMemory, machine.snapshot().used_bytes) == (GIB, 0)


@in_child
def test_the_copy_can_take_real_pages(machine):
    def resident_bytes():
        return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE")

    gpu = quick(machine)
    machine.set_checkpoint_costs(touches_pages=1)
    before = resident_bytes()
    Checkpoints(gpu.library).suspend()
    assert resident_bytes() - before >= CONTEXT_BYTES - MIB


@in_child
def test_managed_memory_refuses_a_checkpoint_and_the_process_runs_on(machine):
    gpu = quick(machine)
    address = ok(cu.cuMemAllocManaged(MIB, 1))
    assert [call(gpu, name) for name in ("Lock", "Checkpoint", "Unlock")] == [0, NOT_SUPPORTED, 0]
    ok(cu.cuMemFree(address))
    assert [call(gpu, name) for name in ("Lock", "Checkpoint")] == [0, 0]


def hold(size_bytes):
    global _gpu
    _gpu = Gpu()
    _gpu.call(
        "cuIpcGetMemHandle",
        handle := ctypes.create_string_buffer(64),
        ctypes.c_uint64(_gpu.allocate(size_bytes)),
    )
    return handle.raw


def calls(*names):
    return [call(_gpu, name) for name in names], state(_gpu)


def allocate(size_bytes, handle=None):
    global _gpu
    _gpu = Gpu()
    _gpu.allocate(size_bytes)
    if handle:
        opened = cu.CUipcMemHandle()
        ctypes.memmove(opened.getPtr(), handle, 64)
        ok(cu.cuIpcOpenMemHandle(opened, 1))


def test_a_restore_without_room_fails_for_good(machine, start):
    machine.set_checkpoint_costs(latency_ns=0, out_bytes_per_us=10**6)
    sleeper, other = start(), start()
    sleeper.call(allocate, 10 * GIB)
    sleeper.call(calls, "Lock", "Checkpoint")
    other.call(allocate, 10 * GIB)
    assert sleeper.call(calls, "Restore") == ([OUT_OF_MEMORY], FAILED)
    other.kill()
    assert sleeper.call(calls, "Restore") == ([OPERATING_SYSTEM], FAILED)
    assert machine.snapshot().failed_restores == 1


def test_an_exporter_is_refused_and_an_importer_is_saved_but_never_restored(machine, start):
    machine.set_checkpoint_costs(latency_ns=0, out_bytes_per_us=10**6)
    exporter, importer = start(), start()
    importer.call(allocate, MIB, exporter.call(hold, GIB))
    assert exporter.call(calls, "Lock", "Checkpoint") == ([0, NOT_SUPPORTED], LOCKED)
    assert importer.call(calls, "Lock", "Checkpoint", "Restore") == ([0, 0, OPERATING_SYSTEM], FAILED)
