"""A logistic map over a vector, in PyCUDA: `solve BLOCKS` takes steps, `fill` runs out of memory.

The kernel is given as PTX, since PyCUDA needs the toolkit's nvcc to compile C.
"""

import sys

import numpy as np
import pycuda.autoinit  # noqa: F401
from pycuda import driver

from hack.bench.programs.steps import fill, repeat

THREADS, ITERATIONS = 256, 100

PTX = b"""
.version 7.0
.target sm_70
.address_size 64
.visible .entry logistic(.param .u64 vector) {
    .reg .u32 block, threads, thread, index;
    .reg .u64 address;
    .reg .f32 x, rest;
    mov.u32 block, %ctaid.x;
    mov.u32 threads, %ntid.x;
    mov.u32 thread, %tid.x;
    mad.lo.u32 index, block, threads, thread;
    ld.param.u64 address, [vector];
    mad.wide.u32 address, index, 4, address;
    ld.f32 x, [address];
    sub.f32 rest, 1.0, x;
    mul.f32 x, x, rest;
    mul.f32 x, x, 3.75;
    st.f32 [address], x;
    ret;
}
"""


def solve(blocks: int) -> None:
    values = np.linspace(0, 1, blocks * THREADS, dtype=np.float32)
    vector = driver.to_device(values)
    kernel = driver.module_from_buffer(PTX).get_function("logistic").prepare("P")

    def step() -> None:
        for _ in range(ITERATIONS):
            kernel.prepared_call((blocks, 1), (THREADS, 1, 1), vector)
        driver.memcpy_dtoh(values, vector)

    repeat(step)


def fill_memory() -> None:
    fill(lambda: driver.mem_alloc(64 << 20), driver.MemoryError)
    sys.stdin.read()


if __name__ == "__main__":
    if sys.argv[1] == "fill":
        fill_memory()
    else:
        solve(int(sys.argv[2]))
