"""Probes that put a known amount of work on the GPU. Each says when it is ready, then measures when asked."""

import time

from fairslice.core.units import MS, SECOND, US
from fairslice.doctor.gpu.probe import Steps
from fairslice.sim.workload import Gpu

# Deep enough to keep the GPU busy while Python is held up, and short beside a measurement.
_BATCH_NS = 50 * MS


def warm_gpu() -> Gpu:
    gpu = Gpu()
    gpu.launch(US)
    gpu.synchronize()
    return gpu


def saturate(kernel_ns: int, seconds: float) -> Steps:
    """At each step, the part of the time in which its kernels ran, judged by the work completed."""
    gpu = warm_gpu()
    yield None
    while True:
        began_ns, launched = time.monotonic_ns(), 0
        while time.monotonic_ns() - began_ns < seconds * SECOND:
            gpu.launch(kernel_ns)
            launched += 1
            if launched % (_BATCH_NS // kernel_ns) == 0:
                gpu.synchronize()
        gpu.synchronize()
        yield launched * kernel_ns / (time.monotonic_ns() - began_ns)


def visit(kernel_ns: int, rest_ns: int, seconds: float) -> Steps:
    """Runs one kernel at a time, with an empty queue in between. Gives the number of them a second."""
    gpu = warm_gpu()
    yield None
    began_s, visits = time.monotonic(), 0
    while time.monotonic() - began_s < seconds:
        gpu.launch(kernel_ns)
        gpu.synchronize()
        time.sleep(rest_ns / SECOND)
        visits += 1
    yield visits / (time.monotonic() - began_s)
