"""The process of the self-test of loans: `python -m fairslice.gpu.checkpoint LIBCUDA UUID`.

It takes one step for each line on its stdin, which is a socket to the agent, and answers with a line of JSON.
"""

import ctypes
import json
import os
import socket
import struct
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from ctypes import byref, c_size_t, c_uint64, c_void_p

from fairslice.core.units import GIB, MIB

FILLED_BYTES = GIB
SAMPLES, SAMPLE_BYTES = 16, MIB // 4
LOCK_TIMEOUT_MS = 5000


class CheckpointError(Exception):
    """A call of the driver has failed."""


class Checkpoints:
    """The driver's checkpoint calls, made by a process on itself."""

    def __init__(self, library: ctypes.CDLL) -> None:
        self._library = library

    def call(self, name: str, *arguments: object) -> None:
        if not hasattr(self._library, name):
            raise CheckpointError(f"the driver has no {name}")
        if code := getattr(self._library, name)(*arguments):
            raise CheckpointError(f"{name} failed with CUDA error {code}")

    def suspend(self) -> None:
        self.call("cuCheckpointProcessLock", os.getpid(), struct.pack("I60x", LOCK_TIMEOUT_MS))
        self.call("cuCheckpointProcessCheckpoint", os.getpid(), bytes(64))

    def wake(self) -> None:
        self.call("cuCheckpointProcessRestore", os.getpid(), bytes(64))
        self.call("cuCheckpointProcessUnlock", os.getpid(), bytes(64))


def _seconds(step: Callable[[], None]) -> float:
    """As in the interposer, it runs in another thread than the one that has the context."""
    with ThreadPoolExecutor(1) as other:
        began_s = time.monotonic()
        other.submit(step).result()
        return time.monotonic() - began_s


def _steps(library: str) -> Iterator[dict[str, float]]:
    driver, context, address = Checkpoints(ctypes.CDLL(library)), c_void_p(), c_uint64()
    driver.call("cuInit", 0)
    driver.call("cuDevicePrimaryCtxRetain", byref(context), 0)
    driver.call("cuCtxSetCurrent", context)
    empty = {"empty_out_s": _seconds(driver.suspend), "empty_in_s": _seconds(driver.wake)}
    driver.call("cuMemAlloc_v2", byref(address), c_size_t(FILLED_BYTES))
    driver.call("cuMemsetD8_v2", address, 0xA5, c_size_t(FILLED_BYTES))
    samples = {
        address.value + at: os.urandom(SAMPLE_BYTES) for at in range(0, FILLED_BYTES, FILLED_BYTES // SAMPLES)
    }
    for place, sample in samples.items():
        driver.call("cuMemcpyHtoD_v2", c_uint64(place), sample, c_size_t(SAMPLE_BYTES))
    driver.call("cuCtxSynchronize")
    yield empty
    yield {"out_s": _seconds(driver.suspend)}
    in_s = _seconds(driver.wake)
    for place, sample in samples.items():
        read = ctypes.create_string_buffer(SAMPLE_BYTES)
        driver.call("cuMemcpyDtoH_v2", read, c_uint64(place), c_size_t(SAMPLE_BYTES))
        if read.raw != sample:
            raise CheckpointError("its bytes came back changed")
    yield {"in_s": in_s}


def _serve(library: str, uuid: str) -> None:
    os.environ["CUDA_VISIBLE_DEVICES"] = uuid
    agent, steps = socket.socket(fileno=sys.stdin.fileno()), _steps(library)
    agent.setblocking(True)
    for _ in agent.makefile():
        try:
            answer = json.dumps(next(steps))
        except (CheckpointError, OSError) as error:
            answer = json.dumps({"error": str(error)})
        agent.sendall(answer.encode() + b"\n")


if __name__ == "__main__":
    _serve(*sys.argv[1:])
    os._exit(0)  # the driver's own exit may wait for a wake
