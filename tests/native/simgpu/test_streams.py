"""Streams that run side by side, and work that waits for the host or for another stream."""

import ctypes
import threading
import time

from cuda.bindings import driver as cu

from tests.native.simgpu.children import in_both_stream_modes, in_child
from tests.native.simgpu.client import (
    MS,
    US,
    elapsed_us,
    error,
    kernel,
    meet,
    new_flag,
    new_stream,
    ok,
    open_context,
    record,
    spin,
    synchronize,
    wait_for,
)

LONG_ENOUGH_S = 0.05  # for the driver's own thread to have done what it should not


def fill_the_card(duration_ns, stream):
    parameters = ((duration_ns,), (ctypes.c_uint64,))
    ok(cu.cuLaunchKernel(kernel(b"spin"), 100, 1, 1, 1024, 1, 1, 0, stream, parameters, 0))


def is_waiting(stream):
    time.sleep(LONG_ENOUGH_S)
    return error(cu.cuStreamQuery(stream)) == "NOT_READY"


def ends_us(machine, launch, streams):
    """When each stream finishes, if all are given a kernel at once."""
    machine.advance_clock()
    begin, ends = record(new_stream()), []
    for stream in streams:
        launch(stream)
        ends.append(record(stream))
    machine.advance_clock(1000 * MS)
    return [elapsed_us(begin, end) for end in ends]


@in_child
def test_narrow_kernels_of_two_streams_overlap_and_their_time_counts_once(machine):
    open_context()
    assert ends_us(machine, lambda s: spin(10 * MS, stream=s), [new_stream(), new_stream()]) == [10_010] * 2
    (process,) = machine.snapshot().processes
    assert (process.busy_ns, process.kernels_done, process.queued_ns) == (10_010 * US, 2, 0)


@in_child
def test_kernels_that_each_fill_the_card_slow_each_other(machine):
    open_context()
    assert ends_us(machine, lambda s: fill_the_card(10 * MS, s), [new_stream(), new_stream()]) == [21_000] * 2


@in_child
def test_a_ninth_busy_stream_shares_a_channel(machine):
    open_context()
    ends = ends_us(machine, lambda s: spin(10 * MS, stream=s), [new_stream() for _ in range(9)])
    assert ends == [10_070] * 8 + [20_070]


@in_child
def test_the_legacy_stream_and_blocking_streams_wait_for_each_other(machine):
    open_context()
    first, second = (ok(cu.cuStreamCreate(0)) for _ in range(2))
    assert ends_us(machine, lambda s: spin(MS, stream=s), [first, second, 0, first]) == [
        1001,
        1001,
        2001,
        3001,
    ]


@in_child
def test_a_stream_runs_nothing_until_the_event_that_it_waits_for(machine):
    open_context()
    machine.advance_clock()
    leader, follower = new_stream(), new_stream()
    spin(5 * MS, stream=leader)
    led = record(leader)
    ok(cu.cuStreamWaitEvent(follower, led, 0))
    spin(MS, stream=follower)
    followed = record(follower)
    machine.advance_clock(100 * MS)
    assert elapsed_us(led, followed) == 1000


@in_child
def test_waiting_for_another_cards_event_holds_the_stream_and_not_the_caller(machine):
    open_context(1)
    flag = new_flag()
    wait_for(flag)
    event = record()
    open_context(0)
    ok(cu.cuStreamWaitEvent(0, event, 0))
    assert is_waiting(0)
    flag.value = 1
    synchronize()


@in_both_stream_modes
def test_a_kernel_spins_until_the_host_releases_it_while_other_streams_work(machine):
    open_context()
    flag, side = new_flag(), new_stream()
    wait_for(flag, side)
    spin(MS, 3)
    ok(cu.cuStreamSynchronize(0))
    assert is_waiting(side)
    (process,) = machine.snapshot().processes
    assert process.kernels_done == 3
    assert process.stalled_ns >= LONG_ENOUGH_S * 1000 * MS

    flag.value = 1
    while machine.snapshot().processes[0].kernels_done < 4:  # with no further call of the program's
        time.sleep(0.001)


@in_child
def test_a_spinning_kernel_gives_up_at_its_time_out(machine):
    open_context()
    begin = record()
    wait_for(new_flag(), timeout_ns=20 * MS)
    end = record()
    synchronize()
    assert elapsed_us(begin, end) >= 20_000


@in_both_stream_modes
def test_another_stream_releases_a_kernel_by_writing_its_flag_or_by_meeting_it(machine):
    open_context()
    flag, gate, side = new_flag(), new_flag(), new_stream()
    wait_for(flag, side)
    meet(US, 1, stream=side)
    ok(
        cu.cuStreamWaitValue32(
            0, ctypes.addressof(gate), 7, cu.CUstreamWaitValue_flags.CU_STREAM_WAIT_VALUE_GEQ
        )
    )
    ok(cu.cuStreamWriteValue32(0, ctypes.addressof(flag), 5, 0))
    meet(US, 1)
    gate.value = 6
    assert is_waiting(side)
    gate.value = 8
    synchronize()
    assert flag.value == 5


@in_child
def test_a_stream_that_waits_for_a_value_leaves_the_card_idle(machine):
    open_context()
    ok(cu.cuStreamWaitValue32(0, ctypes.addressof(new_flag()), 1, 0))
    spin(MS)
    assert is_waiting(0)
    (process,) = machine.snapshot().processes
    assert (process.busy_ns, process.stalled_ns) == (0, 0)
    assert error(cu.cuStreamWaitValue32(0, ok(cu.cuMemAlloc(4)), 1, 0)) == "NOT_SUPPORTED"


@in_both_stream_modes
def test_a_host_function_runs_in_stream_order_and_holds_what_follows(machine):
    open_context()
    entered, may_return, kernels_before = threading.Event(), threading.Event(), []

    @ctypes.CFUNCTYPE(None, ctypes.c_void_p)
    def function(_):
        kernels_before.append(machine.snapshot().processes[0].kernels_done)
        entered.set()
        may_return.wait()

    spin(5 * MS)
    ok(cu.cuLaunchHostFunc(0, cu.CUhostFn(ctypes.cast(function, ctypes.c_void_p).value), 0))
    spin(US)
    entered.wait()
    assert is_waiting(0)
    may_return.set()
    synchronize()
    assert kernels_before == [1]
