"""Calls into `native.c`."""

import ctypes
import functools
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from ctypes import c_char_p, c_int, c_int64, c_size_t, c_ulong, c_void_p
from pathlib import Path

from fairslice.sim.workload import CudaError, Gpu

LIBRARY = Path(__file__).with_name("libgpu-kit.so")


@functools.cache
def _library() -> ctypes.CDLL:
    library = ctypes.CDLL(str(LIBRARY))
    library.time_calls.restype = c_int64
    return library


def call_ns(gpu: Gpu, name: str, *arguments: int | None) -> float:
    """The host's time in one call, from the least disturbed of rounds too short to fill a queue."""
    calls, words, rounds_ns = 100, (c_size_t * 11)(*(each or 0 for each in arguments)), []
    for _ in range(30):
        gpu.synchronize()
        rounds_ns.append(_library().time_calls(getattr(gpu.library, name), words, calls))
    if (best_ns := min(rounds_ns)) < 0:
        raise CudaError(name, -best_ns)
    return float(best_ns / calls)


def stack_before_waking(gpu: Gpu, call: Callable[[], object], delay_s: float) -> list[str]:
    """Makes a call in a suspended process. Its innermost frame is first, as LIBRARY or LIBRARY:FUNCTION."""
    library, driver = _library(), gpu.library
    with ThreadPoolExecutor(1) as watcher:
        woken = watcher.submit(
            library.take_stack_and_wake,
            c_ulong(threading.get_ident()),
            round(delay_s * 1e6),
            driver.cuCheckpointProcessRestore,
            driver.cuCheckpointProcessUnlock,
        )
        threading.Event().wait(delay_s / 4)  # so that the watcher has left Python
        call()
    if code := woken.result():
        raise CudaError("cuCheckpointProcessRestore", code)
    frames = (c_void_p * c_int.in_dll(library, "frame_count").value).in_dll(library, "frames")
    return [_describe(address) for address in frames[2:]]  # the first two are the signal's


def _describe(address: int | None) -> str:
    info = (c_char_p * 4)()  # a Dl_info: the library's path, its base, the symbol's name, its address
    ctypes.CDLL(None).dladdr(c_void_p(address), info)
    library = Path((info[0] or b"unknown").decode()).name.partition(".so")[0]
    return f"{library}:{info[2].decode()}" if info[2] else library
