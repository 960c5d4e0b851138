"""What the tests' pods run: an ordinary CUDA program that knows nothing of fairslice.

Its arguments are steps, taken in order, such as `fill spin`. Each step that learns something prints a
line of JSON.
"""

import ctypes
import functools
import itertools
import json
import os
import signal
import sys
import time
from pathlib import Path

MIB = 1 << 20


@functools.cache
def cuda():
    driver = ctypes.CDLL("libcuda.so.1")
    context = ctypes.c_void_p()
    check(driver.cuInit(0))
    check(driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0))
    check(driver.cuCtxSetCurrent(context))
    return driver


def check(status):
    if status:
        raise RuntimeError(f"CUDA error {status}")


def report(**facts):
    print(json.dumps(facts), flush=True)


def allocate(size_mib):
    return cuda().cuMemAlloc_v2(ctypes.byref(ctypes.c_uint64()), ctypes.c_size_t(size_mib * MIB))


def fill():
    """Allocates until even 2 MiB is refused, and keeps it all."""
    total = ctypes.c_size_t()
    check(cuda().cuDeviceTotalMem_v2(ctypes.byref(total), 0))
    allocated_mib = 0
    for size_mib in (1 << power for power in range(14, 0, -1)):
        while not (refusal := allocate(size_mib)):
            allocated_mib += size_mib
    report(total_mib=total.value // MIB, allocated_mib=allocated_mib, refusal=refusal)


def refill(total_mib):
    """Fills again once the GPU seems to have grown to this size."""
    total = ctypes.c_size_t()
    while total.value < int(total_mib) * MIB:
        time.sleep(0.05)
        check(cuda().cuDeviceTotalMem_v2(ctypes.byref(total), 0))
    fill()


def hold(size_mib):
    check(allocate(int(size_mib)))
    report(held_mib=int(size_mib))


def load(size_mib):
    """Takes memory that no hooked call asks for, as a large module does."""
    image = b"memory=%d" % (int(size_mib) * MIB)
    check(cuda().cuModuleLoadData(ctypes.byref(ctypes.c_void_p()), image))
    report(loaded_mib=int(size_mib), pid=os.getpid())


def spin(kernel_ms=5, batches=None):
    """Keeps the GPU as busy as it is allowed to, with so many batches of 100 kernels or until an error."""
    module, kernel = ctypes.c_void_p(), ctypes.c_void_p()
    check(cuda().cuModuleLoadData(ctypes.byref(module), b"any image"))
    check(cuda().cuModuleGetFunction(ctypes.byref(kernel), module, b"spin"))
    duration_ns = ctypes.c_uint64(int(kernel_ms) * 1_000_000)
    parameters = (ctypes.c_void_p * 1)(ctypes.addressof(duration_ns))
    for _ in range(int(batches)) if batches else itertools.count():
        for _ in range(100):
            check(cuda().cuLaunchKernel(kernel, 1, 1, 1, 1, 1, 1, 0, None, parameters, None))
        check(cuda().cuCtxSynchronize())


def describe():
    devices, mps, multiprocessors = ctypes.c_int(), ctypes.c_int(), ctypes.c_int()
    check(cuda().cuDeviceGetCount(ctypes.byref(devices)))
    check(cuda().cuDeviceGetAttribute(ctypes.byref(mps), 133, 0))
    check(cuda().cuDeviceGetAttribute(ctypes.byref(multiprocessors), 16, 0))
    report(devices=devices.value, mps=mps.value, multiprocessors=multiprocessors.value)


def look():
    """Reports what the container was given, without touching CUDA."""
    mounts = [line.split() for line in Path("/proc/self/mountinfo").read_text().splitlines()]
    report(
        mounts={fields[4]: fields[5].partition(",")[0] for fields in mounts},
        intercepted="fairslice" in Path("/proc/self/maps").read_text(),
    )


def libraries():
    """Reports the names of those that are loaded, and what NVIDIA's runtime would have been asked for."""
    paths = {line.split()[-1] for line in Path("/proc/self/maps").read_text().splitlines() if ".so" in line}
    report(loaded=sorted(Path(path).name for path in paths), visible=os.environ.get("NVIDIA_VISIBLE_DEVICES"))


def unhooked():
    """Takes the remaining steps under a loader that, like musl's, does not read /etc/ld.so.preload."""
    original = next(Path("/lib").glob("*/ld-linux-*.so.*")).read_bytes()
    loader = os.memfd_create("loader")
    os.write(loader, original.replace(b"/etc/ld.so.preload", b"/etc/ld.so.nothing"))
    remaining = sys.argv[sys.argv.index("unhooked") + 1 :]
    os.execve(loader, ["loader", sys.executable, __file__, *remaining], os.environ)


def crash():
    os._exit(1)


def rest():
    """Until SIGUSR1."""
    signal.signal(signal.SIGUSR1, lambda *_: None)
    signal.pause()


def wait():
    signal.pause()


if __name__ == "__main__":
    # A container's first process has no default action for SIGTERM.
    signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
    steps = {
        step.__name__: step
        for step in (fill, refill, hold, load, spin, describe, look, libraries, unhooked, crash, rest, wait)
    }
    for word in sys.argv[1:]:
        name, *arguments = word.split("=")
        steps[name](*arguments)
