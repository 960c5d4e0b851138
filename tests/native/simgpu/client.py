"""Shorthand over the unmodified cuda-bindings, for code that runs in a child."""

import ctypes
import functools
from concurrent.futures import ThreadPoolExecutor

from cuda.bindings import driver as cu

from fairslice.core.units import MIB

US = 1_000
MS = 1_000_000
CONTEXT_BYTES = 300 * MIB


def ok(reply):
    """The values of a call that must succeed."""
    assert error(reply) == "SUCCESS", error(reply)
    return reply[1] if len(reply) == 2 else reply[1:]


def error(reply):
    return reply[0].name.removeprefix("CUDA_").removeprefix("ERROR_")


def open_context(device=0):
    ok(cu.cuInit(0))
    ok(cu.cuCtxSetCurrent(ok(cu.cuDevicePrimaryCtxRetain(device))))


@functools.cache
def kernel(name):
    library = ok(cu.cuLibraryLoadData(b"any image", None, None, 0, None, None, 0))
    return ok(cu.cuKernelGetFunction(ok(cu.cuLibraryGetKernel(library, name))))


def try_spin(duration_ns, stream=0):
    parameters = ((duration_ns,), (ctypes.c_uint64,))
    return cu.cuLaunchKernel(kernel(b"spin"), 1, 1, 1, 1, 1, 1, 0, stream, parameters, 0)


def spin(duration_ns, count=1, stream=0):
    for _ in range(count):
        ok(try_spin(duration_ns, stream))


def meet(duration_ns, meeting_id, party_count=2, stream=0):
    parameters = ((duration_ns, meeting_id, party_count), (ctypes.c_uint64, ctypes.c_uint64, ctypes.c_uint32))
    ok(cu.cuLaunchKernel(kernel(b"meet"), 1, 1, 1, 1, 1, 1, 0, stream, parameters, 0))


def new_flag():
    """A word of pinned memory, which is 0."""
    return ctypes.c_uint32.from_address(ok(cu.cuMemAllocHost(4)))


def wait_for(flag, stream=0, timeout_ns=3600_000 * MS):
    """Launches a kernel that spins until the flag is set."""
    parameters = ((ctypes.addressof(flag), timeout_ns), (ctypes.c_uint64, ctypes.c_uint64))
    ok(cu.cuLaunchKernel(kernel(b"wait"), 1, 1, 1, 1, 1, 1, 0, stream, parameters, 0))


def new_stream():
    return ok(cu.cuStreamCreate(cu.CUstream_flags.CU_STREAM_NON_BLOCKING))


def record(stream=0):
    event = ok(cu.cuEventCreate(0))
    ok(cu.cuEventRecord(event, stream))
    return event


def elapsed_us(start, end):
    return round(ok(cu.cuEventElapsedTime(start, end)) * 1000)


def allocate(size_bytes):
    return error(cu.cuMemAlloc(size_bytes))


def synchronize():
    ok(cu.cuCtxSynchronize())


def held_mib(machine, gpu=0):
    """What the card has given out, beyond one context."""
    return (machine.snapshot(gpu).used_bytes - CONTEXT_BYTES) / MIB


def in_thread(function):
    """Calls the function in a new thread that has this one's context."""
    context = ok(cu.cuCtxGetCurrent())
    with ThreadPoolExecutor(1, initializer=cu.cuCtxSetCurrent, initargs=(context,)) as pool:
        return pool.submit(function).result()


def tenants(start, count):
    """Children that each have a context, and that come in this order in the round robin."""
    children = [start() for _ in range(count)]
    for child in children:
        child.call(open_context)
    return children
