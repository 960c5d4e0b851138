"""What calls cost the host, and whom a call that blocks holds up. Times are bounded only from below."""

import time
from concurrent.futures import ThreadPoolExecutor, wait

import pytest
from cuda.bindings import driver as cu

from tests.native.simgpu.children import in_child
from tests.native.simgpu.client import (
    MS,
    US,
    elapsed_us,
    error,
    kernel,
    new_flag,
    new_stream,
    ok,
    open_context,
    record,
    spin,
    synchronize,
    wait_for,
)

BLOCKING_CALLS = {
    "free": cu.cuMemFree,
    "module load": lambda _: cu.cuModuleLoadData(b"any image"),
    "blocking copy": lambda address: cu.cuMemcpyDtoH(bytearray(4), address, 4),
    "synchronisation": lambda _: cu.cuCtxSynchronize(),
}


def who_is_held_up_by(name):
    open_context(1)
    other = record()
    open_context(0)
    flag, address, own, stream = new_flag(), ok(cu.cuMemAlloc(4)), record(), new_stream()
    spin(US)
    wait_for(flag)

    def on(device, call, *arguments):
        open_context(device)
        ready.append(device)
        while not go:
            time.sleep(0.001)
        return call(*arguments)

    ready, go = [], False
    with ThreadPoolExecutor(4) as pool, ThreadPoolExecutor(1, initializer=open_context) as blocker:
        calls = {
            "launch": pool.submit(on, 0, spin, US, 1, stream),
            "query from another context": pool.submit(on, 1, cu.cuEventQuery, own),
            "other context": pool.submit(on, 1, cu.cuEventQuery, other),
            "context stack": pool.submit(on, 0, cu.cuCtxGetCurrent),
        }
        while len(ready) < len(calls):
            time.sleep(0.001)
        blocked = blocker.submit(BLOCKING_CALLS[name], address)
        assert not wait([blocked], 0.3).done
        go = True
        wait(calls.values(), 1)
        held = {what for what, call in calls.items() if not call.done()}
        flag.value = 1
    return held, error(blocked.result())


@pytest.mark.parametrize("name", BLOCKING_CALLS)
def test_a_call_that_blocks_holds_up_its_own_context_unless_it_only_synchronises(start, name):
    held = set() if name == "synchronisation" else {"launch", "query from another context"}
    assert start().call(who_is_held_up_by, name) == (held, "SUCCESS")


def launches_us(count):
    """What each launch of a new kernel seems to take, between two events."""
    open_context()
    kernel(b"spin")
    events = [record()]
    for _ in range(count):
        spin(US)
        events.append(record())
    synchronize()
    return list(map(elapsed_us, events, events[1:]))


def test_a_kernel_loads_at_its_first_launch_and_every_launch_costs_the_host_time(start):
    first, *later = start().call(launches_us, 20)
    assert first >= 2000
    assert 5 <= min(later) < 2000


def test_eager_loading_takes_the_load_out_of_the_first_launch(start):
    assert any(start(CUDA_MODULE_LOADING="EAGER").call(launches_us, 1)[0] < 2000 for _ in range(10))


@in_child
def test_an_ordinary_kernel_takes_a_nanosecond_for_each_thread(machine):
    open_context()
    ok(cu.cuLaunchKernel(kernel(b"saxpy"), 100, 10, 1, 500, 2, 1, 0, 0, 0, 0))
    synchronize()
    assert machine.snapshot().busy_ns == MS
