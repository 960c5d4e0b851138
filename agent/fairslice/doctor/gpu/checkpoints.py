"""Probes that suspend their own process with the driver's checkpoint calls, and wake it again."""

import ctypes
import os
import re
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from ctypes import c_size_t, c_uint64
from pathlib import Path

from fairslice.core.units import MIB, MS
from fairslice.doctor.gpu import loads
from fairslice.doctor.gpu.probe import Steps
from fairslice.gpu.checkpoint import CheckpointError, Checkpoints
from fairslice.sim.workload import Gpu

SAMPLE_BYTES = MIB


def suspend(gpu: Gpu) -> None:
    Checkpoints(gpu.library).suspend()


def wake(gpu: Gpu) -> None:
    Checkpoints(gpu.library).wake()


def obstacle() -> Steps:
    """Why this driver cannot suspend a process, if it cannot."""
    gpu = loads.warm_gpu()
    if not hasattr(gpu.library, "cuCheckpointProcessLock"):
        yield "This driver has no checkpoint calls, which came with 570."
        return
    error = _attempt(lambda: suspend(gpu))["error"] or _attempt(lambda: wake(gpu))["error"]
    yield error and f"This driver does not suspend a process here: {error}."


def hold(size_bytes: int) -> Steps:
    """Fills memory, then sleeps and wakes in turn. Another thread wakes it; a wake that fails is repeated."""
    gpu, sample = loads.warm_gpu(), os.urandom(SAMPLE_BYTES)
    if (address := gpu.allocate(size_bytes)) is None:
        raise MemoryError(f"the card has no room for {size_bytes} bytes")
    gpu.call("cuMemsetD8_v2", c_uint64(address), 0xA5, c_size_t(size_bytes))
    places = [c_uint64(address + offset) for offset in (0, size_bytes // 2, size_bytes - SAMPLE_BYTES)]
    for place in places:
        gpu.call("cuMemcpyHtoD_v2", place, sample, c_size_t(SAMPLE_BYTES))
    gpu.synchronize()

    def is_intact(place: c_uint64) -> bool:
        read = ctypes.create_string_buffer(SAMPLE_BYTES)
        gpu.call("cuMemcpyDtoH_v2", read, place, c_size_t(SAMPLE_BYTES))
        return read.raw == sample

    yield {"host": host_memory()}
    with ThreadPoolExecutor(1) as other:
        while True:
            yield _attempt(lambda: suspend(gpu))
            while (woken := other.submit(_attempt, lambda: wake(gpu)).result())["error"]:
                yield woken
            yield woken | {"intact": all(map(is_intact, places))}


def _attempt(call: Callable[[], None]) -> dict[str, object]:
    began_s, error = time.monotonic(), None
    try:
        call()
    except CheckpointError as refusal:
        error = str(refusal)
    return {"error": error, "seconds": time.monotonic() - began_s, "host": host_memory()}


def host_memory() -> dict[str, int]:
    """The bytes that are charged to this process and to its cgroup, and those that it could still take."""

    def field(path: str, name: str) -> int:
        match = re.search(rf"^{name}:\s+(\d+) kB", Path(path).read_text(), re.MULTILINE)
        return 1024 * int(match[1]) if match else 0

    sizes = {
        "process": field("/proc/self/status", "VmRSS"),
        "available": field("/proc/meminfo", "MemAvailable"),
    }
    with suppress(OSError):
        own = re.search(r"^0::/(.*)", Path("/proc/self/cgroup").read_text(), re.MULTILINE)
        path = Path(own[1] if own else "")
        for cgroup in (Path("/sys/fs/cgroup", each) for each in (path, *path.parents)):
            with suppress(OSError, ValueError):  # it has no memory controller, or no limit
                used_bytes = int((cgroup / "memory.current").read_text())
                sizes.setdefault("cgroup", used_bytes)
                room_bytes = int((cgroup / "memory.max").read_text()) - used_bytes
                sizes["available"] = min(sizes["available"], room_bytes)
    return sizes


def watch_pauses() -> Steps:
    """Runs short kernels without rest. At each step, the longest that one took since the step before."""
    gpu, waits_s = loads.warm_gpu(), [0.0]

    def work() -> None:
        gpu.call("cuCtxSetCurrent", gpu.context)
        while True:
            began_s = time.monotonic()
            gpu.launch(MS)
            gpu.synchronize()
            waits_s.append(time.monotonic() - began_s)

    threading.Thread(target=work, daemon=True).start()
    while True:
        time.sleep(0.05)  # for a kernel that was held up to end
        waits_s, earlier_s = [0.0], waits_s
        yield max(earlier_s)


def crowd(margins_bytes: list[int]) -> Steps:
    """Says when it is ready. Then at each step it takes all of the card but the next of these."""
    gpu, blocks = loads.warm_gpu(), list[int]()
    yield None
    for margin_bytes in margins_bytes:
        for block_bytes in (1024 * MIB, 32 * MIB, 2 * MIB):
            while gpu.memory()[0] - block_bytes >= margin_bytes and (block := gpu.allocate(block_bytes)):
                blocks.append(block)
        yield gpu.memory()[0]
        while blocks:
            gpu.free(blocks.pop())
        yield None


def end(how: str, asleep: bool) -> Steps:
    """Says when it is about to end. It then exits, forks and exits, or waits to be killed."""
    gpu = loads.warm_gpu()
    gpu.allocate(64 * MIB)
    suspend(gpu)
    if not asleep:
        wake(gpu)
    yield None
    if how == "fork":
        if (child := os.fork()) == 0:
            os._exit(0)
        os.waitpid(child, 0)
        if asleep:
            wake(gpu)
        gpu.launch(MS)
        gpu.synchronize()
    sys.exit(0)
