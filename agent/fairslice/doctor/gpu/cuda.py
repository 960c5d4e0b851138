"""Shorthand for the driver's calls that several probes make, and the constants of `cuda.h` that they use."""

from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import byref, c_void_p

from fairslice.sim.workload import Gpu

NOT_READY, NOT_SUPPORTED = 600, 801
CAPTURE_GLOBAL, CAPTURE_RELAXED = 0, 2


def create(gpu: Gpu, call: str, *arguments: object) -> c_void_p:
    """Makes a call whose first parameter receives a handle or an address."""
    handle = c_void_p()
    gpu.call(call, byref(handle), *arguments)
    return handle


@contextmanager
def capturing(gpu: Gpu, stream: c_void_p) -> Iterator[c_void_p]:
    """Captures in the strictest mode. The graph is valid once the block has ended."""
    graph = c_void_p()
    gpu.call("cuStreamBeginCapture_v2", stream, CAPTURE_GLOBAL)
    try:
        yield graph
    finally:
        gpu.call("cuStreamEndCapture", stream, byref(graph))
