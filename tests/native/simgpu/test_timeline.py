"""The round robin, streams and events. The machine's clock is held, so every figure is exact."""

import ctypes
import time
from concurrent.futures import ThreadPoolExecutor

from cuda.bindings import driver as cu

from tests.native.simgpu.children import in_both_stream_modes, in_child
from tests.native.simgpu.client import (
    MS,
    US,
    elapsed_us,
    error,
    in_thread,
    kernel,
    ok,
    open_context,
    record,
    spin,
    tenants,
)

events = []


def mark():
    events.append(record())


def time_between_marks_us():
    return elapsed_us(*events)


def test_processes_take_slices_of_2_ms_with_25_us_between_whatever_their_kernels(machine, start):
    machine.advance_clock()
    for child, kernel_ns in zip(tenants(start, 3), [50 * MS, MS, 100 * US], strict=True):
        child.call(spin, kernel_ns, 1000)

    machine.advance_clock(10 * 3 * 2025 * US + MS)

    snapshot = machine.snapshot()
    assert snapshot.busy_ns == 61 * MS
    assert [process.busy_ns for process in snapshot.processes] == [21 * MS, 20 * MS, 20 * MS]
    assert [process.kernels_done for process in snapshot.processes] == [0, 20, 200]
    assert [process.longest_wait_ns for process in snapshot.processes] == [4075 * US] * 3
    assert snapshot.processes[2].queued_ns == 80 * MS


def test_the_gpu_leaves_an_empty_queue_and_elapsed_time_includes_a_neighbours_slice(machine, start):
    machine.advance_clock()
    timed, neighbour = tenants(start, 2)
    timed.call(mark)
    timed.call(spin, 3 * MS)
    timed.call(mark)
    neighbour.call(spin, 500 * US)

    machine.advance_clock(1000 * MS)
    machine.snapshot()  # so that another process than the timed one replays the timeline

    assert timed.call(time_between_marks_us) == 2000 + 25 + 500 + 25 + 1000


def test_a_killed_process_loses_its_queue_and_its_neighbour_gets_the_time(machine, start):
    machine.advance_clock()
    victim, survivor = tenants(start, 2)
    victim.call(spin, 1000 * MS)
    survivor.call(spin, 1000 * MS)
    machine.advance_clock(MS)

    victim.kill()
    machine.snapshot()
    machine.advance_clock(10 * MS)

    snapshot = machine.snapshot()
    dead = snapshot.process(victim.pid)
    assert (dead.alive, dead.busy_ns, dead.queued_ns) == (False, MS, 0)
    assert snapshot.process(survivor.pid).busy_ns == 10 * MS - 25 * US


def test_a_process_that_exits_drops_its_queue_even_if_nobody_is_looking(machine, start):
    machine.advance_clock()
    (child,) = tenants(start, 1)
    child.call(spin, 1000 * MS)
    machine.advance_clock(MS)
    child.exit()
    machine.advance_clock(100 * MS)
    assert machine.snapshot().busy_ns == MS


def test_the_timeline_goes_on_after_the_clock_restarts(machine, start):
    machine.advance_clock(10**15)
    (child,) = tenants(start, 1)
    machine.release_clock()
    machine.advance_clock()
    child.call(spin, 5 * MS)
    machine.advance_clock(3 * MS)
    assert machine.snapshot().busy_ns == 3 * MS


@in_both_stream_modes
def test_every_launch_call_queues_work_and_a_lone_process_pays_no_switch(machine):
    open_context()
    machine.advance_clock()
    module = ok(cu.cuModuleLoadData(b"any image"))
    config = cu.CUlaunchConfig()
    config.gridDimX = config.gridDimY = config.gridDimZ = 1
    config.blockDimX = config.blockDimY = config.blockDimZ = 1
    three_ms = ((3 * MS,), (ctypes.c_uint64,))

    begin = record()
    spin(3 * MS)
    in_mid_slice = record()
    ok(cu.cuLaunchKernelEx(config, ok(cu.cuModuleGetFunction(module, b"spin_more")), three_ms, 0))
    ok(cu.cuLaunchCooperativeKernel(kernel(b"spin"), 1, 1, 1, 1, 1, 1, 0, 0, three_ms))
    ok(cu.cuLaunchKernel(kernel(b"saxpy"), 1, 1, 1, 1, 1, 1, 0, 0, three_ms, 0))
    end = record()

    machine.advance_clock(9002 * US - 1)
    assert error(cu.cuEventQuery(end)) == error(cu.cuStreamQuery(0)) == "NOT_READY"
    assert error(cu.cuEventElapsedTime(begin, end)) == "NOT_READY"
    machine.advance_clock(1)
    ok(cu.cuStreamQuery(0))
    assert in_thread(lambda: elapsed_us(begin, end)) == 9002
    assert elapsed_us(begin, in_mid_slice) == 3000


@in_child
def test_a_launch_blocks_behind_1024_others_and_old_events_keep_their_times(machine):
    open_context()
    machine.advance_clock()
    begin = record()
    spin(MS)
    first = record()
    spin(MS, 1023)

    with ThreadPoolExecutor(1, initializer=open_context) as pool:
        launch = pool.submit(spin, MS)
        time.sleep(0.05)
        assert not launch.done()
        machine.advance_clock(MS)
        launch.result()

    machine.advance_clock(2000 * MS)
    assert machine.snapshot().processes[0].kernels_done == 1025
    assert elapsed_us(begin, first) == 1000


@in_child
def test_streams_wait_only_for_what_they_depend_on(machine):
    open_context()
    machine.advance_clock()
    busy, idle, follower = (ok(cu.cuStreamCreate(cu.CUstream_flags.CU_STREAM_NON_BLOCKING)) for _ in range(3))
    spin(MS, stream=busy)
    ok(cu.cuStreamWaitEvent(follower, record(busy), 0))
    assert [error(cu.cuStreamQuery(s)) for s in (idle, 0, follower)] == ["SUCCESS", "SUCCESS", "NOT_READY"]

    spin(MS, stream=ok(cu.cuStreamCreate(0)))
    assert error(cu.cuStreamQuery(0)) == "NOT_READY"


def stream_0_as_another_thread_sees_it():
    open_context()
    spin(10_000 * MS)
    return in_thread(lambda: error(cu.cuStreamQuery(0)))


def test_stream_0_is_private_to_a_thread_only_in_the_twins(start, per_thread):
    child = start(CUDA_PYTHON_CUDA_PER_THREAD_DEFAULT_STREAM=str(int(per_thread)))
    assert child.call(stream_0_as_another_thread_sees_it) == ("SUCCESS" if per_thread else "NOT_READY")


@in_both_stream_modes
def test_waits_last_until_the_work_is_done_and_sleep_meanwhile(machine):
    open_context()
    address = ok(cu.cuMemAlloc(64))
    waits = [
        cu.cuCtxSynchronize,
        lambda: cu.cuStreamSynchronize(0),
        lambda: cu.cuEventSynchronize(record()),
        lambda: cu.cuMemcpyDtoH(bytearray(64), address, 64),
        lambda: cu.cuMemFree(address),
    ]
    kernel(b"spin")
    cpu_before_s = time.thread_time()
    for wait in waits:
        spin(40 * MS)
        ok(wait())
        assert machine.snapshot().processes[0].queued_ns == 0
    assert time.thread_time() - cpu_before_s < 0.1


@in_both_stream_modes
def test_copies_and_sets_take_time_and_must_stay_inside_an_allocation(machine):
    open_context()
    machine.advance_clock()
    size = 1_000_000
    address = ok(cu.cuMemAlloc(size))
    ok(cu.cuMemcpyHtoDAsync(address, bytes(size), size, 0))
    ok(cu.cuMemsetD32(address, 7, size // 4))
    assert error(cu.cuMemsetD8Async(address, 7, size + 1, 0)) == "INVALID_VALUE"

    machine.advance_clock(MS)
    (process,) = machine.snapshot().processes
    assert (process.busy_ns, process.kernels_done) == ((2 + 40) * US + (2 + 1) * US, 0)
