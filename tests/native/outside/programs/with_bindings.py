"""Uses cuda-bindings to allocate until refused, plainly and then in stream order, and to launch for ever."""

import ctypes
import json

from cuda.bindings import driver as cu

BLOCK_BYTES = 32 << 20


def ok(reply):
    assert reply[0] == cu.CUresult.CUDA_SUCCESS, reply
    return reply[-1]


def fill(allocate):
    blocks = []
    while (reply := allocate())[0] != cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        blocks.append(ok(reply))
    return blocks


ok(cu.cuInit(0))
ok(cu.cuCtxSetCurrent(ok(cu.cuDevicePrimaryCtxRetain(0))))
for block in fill(lambda: cu.cuMemAlloc(BLOCK_BYTES)):
    ok(cu.cuMemFree(block))
pooled = fill(lambda: cu.cuMemAllocAsync(BLOCK_BYTES, 0))
spin = ok(cu.cuModuleGetFunction(ok(cu.cuModuleLoadData(b"any image")), b"spin"))

facts = {"allocated_bytes": len(pooled) * BLOCK_BYTES, "total_bytes": ok(cu.cuDeviceTotalMem(0))}
print(json.dumps(facts), flush=True)
while True:
    ok(cu.cuLaunchKernel(spin, 1, 1, 1, 1, 1, 1, 0, 0, ((1_000_000,), (ctypes.c_uint64,)), 0))
