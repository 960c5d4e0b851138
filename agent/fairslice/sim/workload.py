"""A CUDA program for demos, benchmarks and tests. It knows nothing of fairslice, and this one file runs
anywhere that has Python and a `libcuda.so.1`, simulated or real.

    python workload.py --kernel-us 1000 --seconds 10    keeps the GPU busy
    python workload.py --fill-mib 64                    allocates until it is refused

It prints a line of JSON when it is ready and another when it is done. SIGUSR1 makes it pause or go on.
"""

import argparse
import ctypes
import itertools
import json
import math
import os
import signal
import time
from ctypes import byref, c_int, c_size_t, c_uint32, c_uint64, c_void_p
from typing import Any

OUT_OF_MEMORY = 2
NON_BLOCKING = 1
BLOCK_THREADS = 1024  # a simulated multiprocessor holds one such block

# Occupies the GPU for the nanoseconds in its parameter. The timer runs on while another process has the GPU,
# so no step of it counts for more than 50 us: a kernel that was switched out still has its work to do.
SPIN_PTX = b"""
.version 6.3
.target sm_50
.address_size 64

.visible .entry spin(.param .u64 duration_ns)
{
    .reg .pred %unfinished;
    .reg .s64 %left_ns, %step_ns;
    .reg .u64 %before_ns, %now_ns;

    ld.param.s64 %left_ns, [duration_ns];
    mov.u64 %before_ns, %globaltimer;
again:
    mov.u64 %now_ns, %globaltimer;
    sub.s64 %step_ns, %now_ns, %before_ns;
    mov.u64 %before_ns, %now_ns;
    min.u64 %step_ns, %step_ns, 50000;
    sub.s64 %left_ns, %left_ns, %step_ns;
    setp.gt.s64 %unfinished, %left_ns, 0;
    @%unfinished bra again;
    ret;
}
"""
# On the simulated GPU it also takes memory bandwidth. On a card it only spins.
FETCH_PTX = SPIN_PTX.replace(
    b"spin(.param .u64 duration_ns", b"fetch(.param .u64 duration_ns, .param .u32 percent"
)


class CudaError(Exception):
    def __init__(self, call: str, code: int) -> None:
        super().__init__(f"{call} failed with CUDA error {code}")
        self.code = code


class Gpu:
    def __init__(self, ordinal: int = 0) -> None:
        self.library = ctypes.CDLL("libcuda.so.1")
        self.context, module, self.kernel, self._fetch = (c_void_p() for _ in range(4))
        self.call("cuInit", 0)
        self.call("cuDevicePrimaryCtxRetain", byref(self.context), ordinal)
        self.call("cuCtxSetCurrent", self.context)
        self.call("cuModuleLoadData", byref(module), SPIN_PTX)
        self.call("cuModuleGetFunction", byref(self.kernel), module, b"spin")
        self.call("cuModuleLoadData", byref(module), FETCH_PTX)
        self.call("cuModuleGetFunction", byref(self._fetch), module, b"fetch")
        self._duration_ns, self._percent = c_uint64(), c_uint32()
        self._parameters = (c_void_p * 2)(*map(ctypes.addressof, (self._duration_ns, self._percent)))

    def call(self, name: str, *arguments: Any) -> None:
        if code := getattr(self.library, name)(*arguments):
            raise CudaError(name, code)

    def launch(
        self,
        duration_ns: int,
        stream: c_void_p | None = None,
        multiprocessors: int = 1,
        bandwidth_percent: int = 0,
    ) -> None:
        self._duration_ns.value, self._percent.value = duration_ns, bandwidth_percent
        kernel = self._fetch if bandwidth_percent else self.kernel
        grid, block = (multiprocessors, 1, 1), (BLOCK_THREADS, 1, 1)
        self.call("cuLaunchKernel", kernel, *grid, *block, 0, stream, self._parameters, None)

    def new_stream(self) -> c_void_p:
        stream = c_void_p()
        self.call("cuStreamCreate", byref(stream), NON_BLOCKING)
        return stream

    def synchronize(self) -> None:
        self.call("cuCtxSynchronize")

    def allocate(self, size_bytes: int) -> int | None:
        """The address, or None if the GPU is out of memory."""
        address = c_uint64()
        try:
            self.call("cuMemAlloc_v2", byref(address), c_size_t(size_bytes))
        except CudaError as error:
            if error.code != OUT_OF_MEMORY:
                raise
            return None
        return address.value

    def free(self, address: int) -> None:
        self.call("cuMemFree_v2", c_uint64(address))

    def fill(self, block_bytes: int) -> int:
        """Allocates until refused. Returns the bytes that it got."""
        return block_bytes * sum(1 for _ in iter(lambda: self.allocate(block_bytes), None))

    def memory(self) -> tuple[int, int]:
        """Free bytes, and the size of the card. A tenant's cuMemGetInfo leaves a context out of that."""
        free, total, device = c_size_t(), c_size_t(), c_int()
        self.call("cuMemGetInfo_v2", byref(free), byref(total))
        self.call("cuCtxGetDevice", byref(device))
        self.call("cuDeviceTotalMem_v2", byref(total), device)
        return free.value, total.value


def say(**facts: object) -> None:
    # One write, even when Python is unbuffered: several processes may share the pipe.
    print(json.dumps(facts) + "\n", end="", flush=True)


def saturate(
    gpu: Gpu, kernel_ns: int, depth: int, until_s: float, multiprocessors: int = 1, bandwidth_percent: int = 0
) -> int:
    """Launches without rest, and waits for the GPU after every `depth` kernels. Returns their number."""
    paused = False

    def toggle(*_: object) -> None:
        nonlocal paused
        paused = not paused

    signal.signal(signal.SIGUSR1, toggle)
    say(ready=True, pid=os.getpid())
    for launched in itertools.count():
        while paused and time.monotonic() < until_s:
            time.sleep(0.002)
        if time.monotonic() >= until_s:
            break
        if launched % depth == 0:
            gpu.synchronize()
        gpu.launch(kernel_ns, None, multiprocessors, bandwidth_percent)
    gpu.synchronize()
    return launched


def main() -> None:
    parser = argparse.ArgumentParser(description="Keeps a GPU busy, or fills its memory.")
    parser.add_argument("--kernel-us", type=float, help="launch kernels of this length")
    parser.add_argument("--multiprocessors", type=int, default=1, help="how many each kernel fills")
    parser.add_argument("--bandwidth-percent", type=int, default=0, help="of memory, that each kernel takes")
    parser.add_argument("--depth", type=int, default=4000, help="launches between synchronisations")
    parser.add_argument("--hold-mib", type=int, default=0, help="allocate this much first")
    parser.add_argument("--fill-mib", type=int, help="allocate blocks of this size until refused")
    parser.add_argument("--seconds", type=float, help="how long to launch, or to keep what was filled")
    options = parser.parse_args()

    gpu = Gpu()
    if options.hold_mib and gpu.allocate(options.hold_mib << 20) is None:
        raise CudaError("cuMemAlloc_v2", OUT_OF_MEMORY)
    if options.fill_mib:
        say(allocated_bytes=gpu.fill(options.fill_mib << 20), total_bytes=gpu.memory()[1], pid=os.getpid())
    if options.kernel_us:
        until_s = time.monotonic() + (math.inf if options.seconds is None else options.seconds)
        demands = options.multiprocessors, options.bandwidth_percent
        say(kernels=saturate(gpu, round(options.kernel_us * 1000), options.depth, until_s, *demands))
    else:
        time.sleep(options.seconds or 0)


if __name__ == "__main__":
    main()
