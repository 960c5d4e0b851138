"""The gate over a driver that takes locks, loads kernels late, and lets work wait for the host.

No test here is timed. One that says that a launch is not held gives the work that waits for it a time-out,
and looks whether that was needed.
"""

import ctypes
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from cuda.bindings import driver as cu

from fairslice.core.units import MIB
from hack.cluster.waiting import wait_until
from hack.harness.standalone import WORKLOAD
from tests.native.simgpu.client import (
    MS,
    US,
    kernel,
    meet,
    new_flag,
    new_stream,
    ok,
    open_context,
    spin,
    synchronize,
    wait_for,
)

TIME_OUT_S = 5  # the gate lets one launch go each second, whatever else holds
SETTINGS = {
    "alone": ("", None),
    "idle-neighbour": ("", "idle"),
    "busy-neighbour": ("--time-share 0.1", "busy"),
    "limited": ("--time-share 0.05 --time-limit 0.05", None),
}


@pytest.fixture(params=SETTINGS)
def setting(request, admit, host):
    """Admits a tenant of both cards, in each of the states in which its gate can be."""
    flags, neighbour = SETTINGS[request.param]
    if neighbour == "idle":
        admit("--memory 1Gi --gpu 0").first.call(open_context)
    elif neighbour:
        host.tenant("--memory 1Gi --gpu 0 --time-share 0.7", *WORKLOAD, "--kernel-us=1000").hear()
    return admit(f"--memory 1Gi --gpu 0,1 {flags}")


def launch(name, duration_ns, stream=0):
    parameters = ((duration_ns,), (ctypes.c_uint64,))
    ok(cu.cuLaunchKernel(kernel(name), 100, 1, 1, 1024, 1, 1, 0, stream, parameters, 0))


def own_use(machine, gpu=0):
    return machine.snapshot(gpu).process(os.getpid())


def work_beside_a_kernel_that_waits(machine):
    open_context()
    flag, side = new_flag(), new_stream()
    kernel_ns = 500 * US  # longer than a slow host takes over the loop below
    launch(b"spin", kernel_ns)
    synchronize()
    wait_for(flag, side)
    time.sleep(0.1)
    # A stream that is held until it is empty never has more than one kernel queued.
    for _ in range(200):
        launch(b"spin", kernel_ns)
        if own_use(machine).queued_ns > 2 * kernel_ns:
            break
    else:
        raise AssertionError("the stream was held to one launch at a time")
    flag.value = 1
    synchronize()


def test_a_kernel_that_waits_on_one_stream_takes_no_room_from_another(setting):
    setting.run(work_beside_a_kernel_that_waits)


def queue_behind_a_wait(machine, how):
    open_context()
    flag = new_flag()
    for trial in range(6):
        candidate = f"spin{trial}".encode()
        launch(candidate, 2 * MS)
        synchronize()
        flag.value = 0
        if how == "kernel":
            wait_for(flag)
        else:
            ok(cu.cuStreamWaitValue32(0, ctypes.addressof(flag), 1, 0))
        launch(
            candidate, 2 * MS
        )  # with nothing yet queued behind a value, it waits for a turn like any other
        time_out = threading.Timer(TIME_OUT_S, setattr, (flag, "value", 1))
        time_out.start()
        for _ in range(15):
            launch(candidate, 2 * MS)
        time_out.cancel()
        assert not flag.value
        flag.value = 1
        synchronize()


@pytest.mark.slow
@pytest.mark.parametrize("how", ["kernel", "value"])
def test_work_that_a_stream_waits_for_the_host_to_queue_is_not_held(setting, how):
    setting.run(queue_behind_a_wait, how)


def queue_one_cards_collectives_first(machine):
    streams = []
    for device in (0, 1):
        open_context(device)
        streams.append(new_stream())
    for stream in streams:
        for step in range(20):
            meet(MS, os.getpid() << 16 | step, stream=stream)
    for stream in streams:
        ok(cu.cuStreamSynchronize(stream))
    return own_use(machine).stalled_ns


def test_a_thread_may_queue_many_collectives_on_one_card_before_their_peers(setting):
    assert setting.run(queue_one_cards_collectives_first) < TIME_OUT_S * 1000 * MS


def free_while_the_peer_launches(machine):
    def rank(device):
        open_context(device)
        for step in range(30):
            block = ok(cu.cuMemAlloc(MIB))
            if device:
                time.sleep(0.005)  # so that the other is blocked in its free by now
            meet(50 * US, os.getpid() << 16 | step)
            ok(cu.cuMemFree(block))

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(rank, (0, 1)))
    return [own_use(machine, gpu).kernels_done for gpu in (0, 1)]


def test_a_free_that_waits_for_a_collective_does_not_stop_the_peers_launch(setting):
    assert setting.run(free_while_the_peer_launches) == [30, 30]


def free_behind_a_long_kernel(machine):
    open_context()
    block = ok(cu.cuMemAlloc(MIB))
    spin(1500 * MS)
    ok(cu.cuMemFree(block))


def billed_s(host, name):
    return host.metric("container_gpu_seconds_total", container=name) or 0


@pytest.mark.slow
def test_a_process_that_is_blocked_in_the_driver_is_still_heard_and_charged(admit, host):
    admit("--memory 1Gi --gpu 0").first.call(open_context)
    admit("--memory 1Gi --gpu 0 --name blocked").run(free_behind_a_long_kernel)
    assert billed_s(host, "blocked") > 1.4  # one that falls silent pays for 150 ms


def warm_up(machine):
    open_context()
    for number in range(500):
        launch(f"spin{number}".encode(), 20 * US)
    synchronize()
    time.sleep(0.3)


@pytest.mark.alone
@pytest.mark.parametrize("flags", ["", "--time-limit 0.9"], ids=["by-events", "by-turns"])
def test_loading_kernels_is_not_billed_as_gpu_time(admit, host, flags):
    """The 500 kernels load in 1 s and run in 0.01 s. Turns also pay for their messages."""
    name = f"loader{len(flags)}"
    admit(f"--memory 1Gi --gpu 0 --name {name} {flags}").run(warm_up)
    wait_until("it is billed", lambda: billed_s(host, name))
    assert billed_s(host, name) < (0.3 if flags else 0.015)


def calls_for_each_launch(machine):
    open_context()
    driver, function = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(int(kernel(b"saxpy")))

    def burst():
        for _ in range(20_000):
            driver.cuLaunchKernel(function, 1, 1, 1, 1, 1, 1, 0, None, None, None)
        return own_use(machine).calls

    return -(burst() - burst()) / 20_000


@pytest.mark.alone
def test_launches_that_follow_closely_add_few_calls_beside_a_neighbour(admit):
    admit("--memory 1Gi --gpu 0").first.call(open_context)
    assert admit("--memory 1Gi --gpu 0").run(calls_for_each_launch) < 2  # with the launch itself


def repeat_a_long_kernel(machine):
    open_context()
    deepest_ns = 0
    for _ in range(6):
        launch(b"spin", 100 * MS)
        deepest_ns = max(deepest_ns, own_use(machine).queued_ns)
    return deepest_ns


@pytest.mark.parametrize("gpus", ["0", "0,1"])
def test_a_kernel_that_is_merely_long_is_not_taken_for_one_that_waits(admit, gpus):
    assert admit(f"--memory 1Gi --gpu {gpus}").run(repeat_a_long_kernel) <= 200 * MS


def copy_after_each_kernel(machine):
    open_context()
    card, host = ok(cu.cuMemAlloc(500 * MIB)), ok(cu.cuMemAllocHost(500 * MIB))
    for _ in range(10):
        launch(b"spin", MS)
        ok(cu.cuMemcpyDtoH(host, card, 500 * MIB))
        ok(cu.cuMemcpyHtoD(card, host, 500 * MIB))


@pytest.mark.alone
def test_a_copy_that_holds_the_contexts_lock_is_not_billed_as_a_kernel(admit, host):
    """Each pair of copies takes 42 ms, and the first of them hides that the kernel before it has ended."""
    admit("--memory 1Gi --gpu 0").first.call(open_context)
    admit("--memory 1Gi --gpu 0 --name copier").run(copy_after_each_kernel)
    assert 0.008 < billed_s(host, "copier") < 0.05  # its kernels take 0.01 s
