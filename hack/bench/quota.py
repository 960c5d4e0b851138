"""What a program is granted through a second copy of the driver library."""

import ctypes
import shutil
import struct
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from fairslice.core.units import GIB, MIB
from fairslice.sim.machine import Machine
from hack.bench.systems import Bench, Claim, System

QUOTA_MIB = 2048
BLOCK_BYTES = 4 * MIB
DT_FLAGS_1, DF_1_NOW, DF_1_NODELETE = 0x6FFFFFFB, 1, 8


def copy_library(machine: Machine, folder: Path, soname: str = "libcuda.so.1", name: str = "") -> Path:
    """Another copy of one of the machine's libraries, which dlclose can unload."""
    path = folder / "lib" / (name or soname)
    path.parent.mkdir(parents=True)
    (folder / "dev").symlink_to(machine.root / "dev")
    shutil.copy(machine.library_dir / soname, path)
    image = path.read_bytes()
    for flags in (0, DF_1_NOW):
        pinned, free = (struct.pack("<qQ", DT_FLAGS_1, each) for each in (flags | DF_1_NODELETE, flags))
        image = image.replace(pinned, free)
    path.write_bytes(image)
    return path


def close(library: ctypes.CDLL) -> None:
    assert ctypes.CDLL(None).dlclose(ctypes.c_void_p(library._handle)) == 0


def probe(path: Path | str) -> None:
    """As CUDA.jl and Ollama do, to choose among the copies that they find."""
    driver, size = ctypes.CDLL(str(path)), ctypes.c_size_t()
    assert driver.cuInit(0) == driver.cuDeviceTotalMem_v2(ctypes.byref(size), 0) == 0
    close(driver)


def enter(driver: ctypes.CDLL, device: int = 0) -> ctypes.CDLL:
    context = ctypes.c_void_p()
    assert driver.cuInit(0) == driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), device) == 0
    assert driver.cuCtxSetCurrent(context) == 0
    return driver


def fill(driver: ctypes.CDLL) -> int:
    """Takes all that it can, and returns how many bytes that is."""
    blocks = 0
    while driver.cuMemAlloc_v2(ctypes.byref(ctypes.c_uint64()), ctypes.c_size_t(BLOCK_BYTES)) == 0:
        blocks += 1
    return blocks * BLOCK_BYTES


def second_driver(bench: Bench, system: System) -> dict[str, float]:
    """One copy is probed and closed, and another is then filled."""
    environment = system.environment(Claim(0.3, memory_mib=QUOTA_MIB))
    with tempfile.TemporaryDirectory() as folder:
        copies = [str(copy_library(bench.node.machine, Path(folder, name))) for name in ("first", "second")]
        program = bench.node.bare(sys.executable, "-m", "hack.bench.quota", *copies, **environment)
        return {"granted_GiB": program.hear() / GIB}


CASES: dict[str, Callable[[Bench, System], dict[str, float]]] = {
    "granted through a second driver library, under a quota of 2 GiB": second_driver,
}

if __name__ == "__main__":
    probe(sys.argv[1])
    print(fill(enter(ctypes.CDLL(sys.argv[2]))))
