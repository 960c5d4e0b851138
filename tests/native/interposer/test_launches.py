"""Every way to put work on the multiprocessors is gated. A time limit shows it, since it needs no rival."""

import ctypes
import os
import re
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from cuda.bindings import driver as cu

from fairslice.core.units import GIB, MIB
from tests.native.interposer.allocators import captured
from tests.native.interposer.hook_table import HOOKS
from tests.native.interposer.launchers import Launchers, device_launch
from tests.native.interposer.rig import Tenant, accounted_mib, forked
from tests.native.simgpu.client import (
    MS,
    US,
    allocate,
    error,
    in_thread,
    ok,
    open_context,
    spin,
    synchronize,
    try_spin,
)

LIMIT = 0.2
HELD = 0.6  # work that is not gated keeps the card busy all the time
SYMBOLS = [hook.symbol for hook in HOOKS if re.match("cu(Launch|GraphLaunch|Memset|Memcpy)", hook.symbol)]


@pytest.fixture(scope="module")
def limited(host):
    tenant = Tenant(host, f"--memory 4Gi --gpu 0 --time-share {LIMIT} --time-limit {LIMIT}")
    yield tenant
    tenant.end()


def busy_part(machine, work):
    """The part of the time that the work takes in which the card runs it."""
    first = machine.snapshot()
    work()
    synchronize()
    last = machine.snapshot()
    busy_ns = last.process(os.getpid()).busy_ns - first.process(os.getpid()).busy_ns
    assert busy_ns > 0
    return busy_ns / (last.now_ns - first.now_ns)


def busy_part_by_symbol(machine, symbols):
    open_context()
    launchers = Launchers()
    spin(MS, 30)  # uses up what the tenant has saved by resting
    synchronize()
    return {
        symbol: busy_part(machine, lambda symbol=symbol: [launchers.launch(symbol) for _ in range(16)])
        for symbol in symbols
    }


@pytest.mark.slow
def test_a_time_limit_holds_on_every_launch_set_and_copy_within_the_card(limited):
    parts = limited.run(busy_part_by_symbol, SYMBOLS)
    assert {symbol: part for symbol, part in parts.items() if part > HELD} == {}


def test_the_same_calls_would_keep_the_card_busy_with_no_limit(admit):
    parts = admit("--memory 4Gi --gpu 0").run(busy_part_by_symbol, SYMBOLS[::8])
    assert max(parts.values()) > HELD


def copy_to_and_from_the_host(machine):
    open_context()
    card, host = ok(cu.cuMemAlloc(GIB)), ok(cu.cuMemAllocHost(GIB))
    spin(MS)
    synchronize()
    for copy in (cu.cuMemcpyHtoDAsync, cu.cuMemcpyAsync):
        for _ in range(50):
            ok(copy(card, host, GIB, 0))
    return machine.snapshot().process(os.getpid()).queued_ns


def test_copies_from_the_host_are_never_held(limited):
    assert limited.run(copy_to_and_from_the_host) > 2000 * MS  # of 4,300; the gate admits a few at a time


def launch_from_many_threads(machine):
    open_context()
    context = ok(cu.cuCtxGetCurrent())

    def launch(index):
        stream = ok(cu.cuStreamCreate(0)) if index % 2 else 0
        for _ in range(40):
            spin(250 * US, stream=stream)
            ok(cu.cuMemFreeAsync(ok(cu.cuMemAllocAsync(MIB, stream)), stream))

    with ThreadPoolExecutor(16, initializer=cu.cuCtxSetCurrent, initargs=(context,)) as pool:
        part = busy_part(machine, lambda: list(pool.map(launch, range(16))))
    assert machine.snapshot().process(os.getpid()).kernels_done == 16 * 40
    assert accounted_mib(machine) == 0
    return part


def test_more_threads_and_streams_buy_no_time(limited, stream_mode):
    assert limited.run(launch_from_many_threads, **stream_mode) < HELD


def launch_into_another_context(machine):
    open_context()
    stream = ok(cu.cuStreamCreate(0))
    ok(cu.cuCtxCreate(None, 0, 0))
    spin(MS, 30)
    synchronize()

    def work():
        spin(MS, 100, stream)
        ok(cu.cuStreamSynchronize(stream))

    return busy_part(machine, work)


def test_a_stream_of_another_context_than_the_current_one_is_held_too(limited):
    assert limited.run(launch_into_another_context) < HELD


def launch_on_two_cards_at_once(machine):
    duration_ns, launches = ctypes.c_uint64(MS), []
    values = (ctypes.c_void_p * 1)(ctypes.addressof(duration_ns))
    for device in (0, 1):
        open_context(device)
        launches.append(device_launch(ok(cu.cuStreamCreate(0)), values))
    return busy_part(
        machine, lambda: [ok(cu.cuLaunchCooperativeKernelMultiDevice(launches, 2, 0)) for _ in range(100)]
    )


def test_a_launch_on_two_cards_at_once_is_held(admit):
    tenant = admit(f"--memory 1Gi --gpu 0,1 --time-share {LIMIT} --time-limit {LIMIT}")
    assert tenant.run(launch_on_two_cards_at_once) < HELD


def use_a_dead_driver():
    replies = [try_spin(MS), cu.cuMemAlloc(MIB), cu.cuMemAllocAsync(MIB, 0), cu.cuMemFree(4096)]
    return {error(reply) for reply in [*replies, cu.cuDevicePrimaryCtxRetain(0), cu.cuMemGetInfo()]}


def fork_among_busy_threads(machine):
    open_context()
    spin(MS)
    context, done = ok(cu.cuCtxGetCurrent()), threading.Event()

    def churn():
        while not done.is_set():
            spin(50 * US)
            ok(cu.cuMemFree(ok(cu.cuMemAlloc(2 * MIB))))
            ok(cu.cuMemFreeAsync(ok(cu.cuMemAllocAsync(MIB, 0)), 0))

    with ThreadPoolExecutor(4, initializer=cu.cuCtxSetCurrent, initargs=(context,)) as pool:
        threads = [pool.submit(churn) for _ in range(4)]
        try:
            for _ in range(30):
                assert forked(use_a_dead_driver)() == {"NOT_INITIALIZED"}
        finally:
            done.set()
    for thread in threads:
        thread.result()
    synchronize()
    assert accounted_mib(machine) == 0


def test_a_child_forked_among_busy_threads_gets_the_drivers_own_answers(limited):
    limited.run(fork_among_busy_threads)


def capture_while_turns_pass(machine, mode_name):
    mode = getattr(cu.CUstreamCaptureMode, f"CU_STREAM_CAPTURE_MODE_{mode_name}")
    open_context()
    busy = ok(cu.cuStreamCreate(cu.CUstream_flags.CU_STREAM_NON_BLOCKING))
    ok(cu.cuMemFreeAsync(ok(cu.cuMemAllocAsync(GIB, busy)), busy))
    spin(2 * MS, 10, busy)  # still running, and followed by events, when the capture begins

    def bystander():
        spin(MS, 5, busy)
        assert error(cu.cuMemAllocAsync(8 * GIB, busy)) == "OUT_OF_MEMORY"  # after trimming
        ok(cu.cuMemGetInfo())

    def record(stream):
        for _ in range(4):
            block = ok(cu.cuMemAllocAsync(GIB, stream))
            spin(MS, 2, stream)
            ok(cu.cuMemsetD8Async(block, 0, MIB, stream))
            ok(cu.cuMemFreeAsync(block, stream))
            spin(MS, 5, busy)
            in_thread(bystander)
            time.sleep(0.02)  # long enough for the turn to end

    graph = ok(cu.cuGraphInstantiate(captured(record, mode)[0], 0))
    synchronize()
    return busy_part(machine, lambda: [ok(cu.cuGraphLaunch(graph, 0)) for _ in range(8)])


@pytest.mark.parametrize("mode", ["GLOBAL", "THREAD_LOCAL"])
def test_a_capture_survives_turns_ending_and_other_threads_and_its_replay_is_charged(limited, mode):
    assert limited.run(capture_while_turns_pass, mode) < HELD


def record_hours_of_work(machine):
    open_context()
    captured(lambda stream: spin(10_000 * MS, 2000, stream))
    spin(MS)
    synchronize()
    return machine.snapshot().process(os.getpid()).busy_ns


def test_recording_is_neither_held_nor_charged(limited):
    assert limited.run(record_hours_of_work) == MS


def make_mistakes(machine):
    open_context()
    driver, stale = ctypes.CDLL("libcuda.so.1"), ok(cu.cuStreamCreate(0))
    ok(cu.cuStreamDestroy(stale))
    # Null pointers and zero sizes throughout. Arguments beyond a call's own are harmless.
    results = {
        hook.symbol: driver[hook.symbol](*[ctypes.c_void_p()] * 11)
        for hook in HOOKS
        if "Primary" not in hook.symbol
    }
    return results, error(try_spin(MS, stale)), error(cu.cuMemAllocAsync(MIB, stale)), allocate(0)


def test_a_mistaken_call_to_any_hook_gets_the_drivers_own_error(tenant):
    bare = tenant.process(LD_PRELOAD="")
    assert tenant.run(make_mistakes) == bare.call(make_mistakes, None)
    bare.exit()
