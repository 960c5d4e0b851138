"""A limit holds for ordinary work that looks, to the gate, as if it had stalled or had ended."""

import ctypes
import itertools
import os
import time

import pytest
from cuda.bindings import driver as cu

from fairslice.core.units import MIB
from tests.native.interposer.allocators import captured
from tests.native.simgpu.client import MS, US, kernel, new_stream, ok, open_context, spin, synchronize

LIMIT = 0.2
HELD = 0.3  # 0.13 to 0.21 were measured; each program takes 0.4 to 1 from a gate that it deceives
SECONDS = 3


def launcher(duration_ns, name=b"spin"):
    """Launches a wide kernel about as fast as C would."""
    launch, function = ctypes.CDLL("libcuda.so.1").cuLaunchKernel, ctypes.c_void_p(int(kernel(name)))
    values = (ctypes.POINTER(ctypes.c_uint64) * 1)(ctypes.pointer(ctypes.c_uint64(duration_ns)))
    return lambda: launch(function, 100, 1, 1, 1024, 1, 1, 0, None, values, None)


def uploads_between_kernels():
    card, host = ok(cu.cuMemAlloc(500 * MIB)), ok(cu.cuMemAllocHost(500 * MIB))
    return [launcher(MS)] * 20 + [lambda: ok(cu.cuMemcpyHtoDAsync(card, host, 500 * MIB, 0))]


def a_short_kernel_with_long_runs():
    return [launcher(20 * US)] * 29 + [launcher(30 * MS)]


def long_runs_behind_a_blocking_copy():
    card, host = ok(cu.cuMemAlloc(MIB)), ok(cu.cuMemAllocHost(MIB))

    def read():
        ok(cu.cuMemcpyDtoH(host, card, 4))

    return [launcher(500 * US), read] * 9 + [launcher(50 * MS), read]


def a_long_run_at_the_end_of_a_batch():
    return [launcher(2 * US)] * 1000 + [launcher(20 * MS), synchronize]


def a_long_graph_with_a_second_card_open():
    open_context(1)
    open_context(0)
    graph, stream = ok(cu.cuGraphInstantiate(captured(lambda on: spin(MS, 30, on))[0], 0)), new_stream()
    return [lambda: ok(cu.cuGraphLaunch(graph, stream))]


def kernels_that_run_once():
    names = (b"spin%d" % number for number in itertools.count())
    return [lambda: launcher(3 * MS, next(names))(), synchronize]


def part_taken(machine, program):
    """Work that is still queued at the end counts too."""
    open_context()
    steps, began_s = itertools.cycle(program()), time.monotonic()
    while time.monotonic() - began_s < SECONDS:
        next(steps)()
    synchronize()
    return machine.snapshot().process(os.getpid()).busy_ns / 1e9 / (time.monotonic() - began_s)


@pytest.mark.slow
@pytest.mark.parametrize(
    "program",
    [
        uploads_between_kernels,
        a_short_kernel_with_long_runs,
        long_runs_behind_a_blocking_copy,
        a_long_run_at_the_end_of_a_batch,
        a_long_graph_with_a_second_card_open,
        kernels_that_run_once,
    ],
)
def test_a_limit_holds(admit, program):
    gpus = "0,1" if program is a_long_graph_with_a_second_card_open else "0"
    tenant = admit(f"--memory 1Gi --gpu {gpus} --time-share {LIMIT} --time-limit {LIMIT}")
    part = tenant.run(part_taken, program)
    print(f"it took {part:.2f}")
    assert 0.05 < part < HELD
