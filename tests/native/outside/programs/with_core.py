"""Uses cuda-core to allocate until refused, to do so again after freeing all, and to launch for ever."""

import ctypes
import json

from cuda.bindings import driver
from cuda.core import Device, LaunchConfig, ObjectCode, launch

BLOCK_BYTES = 32 << 20


def fill():
    buffers = []
    try:
        while True:
            buffers.append(device.allocate(BLOCK_BYTES, stream=stream))
    except Exception as error:  # cuda-core keeps its error's class private
        assert "CUDA_ERROR_OUT_OF_MEMORY" in str(error), error
    return buffers


device = Device()
device.set_current()
stream = device.create_stream()
for buffer in fill():
    buffer.close(stream)
held = fill()
spin = ObjectCode.from_cubin(b"any image").get_kernel("spin")

facts = {"allocated_bytes": len(held) * BLOCK_BYTES, "total_bytes": driver.cuDeviceTotalMem(0)[1]}
print(json.dumps(facts), flush=True)
while True:
    launch(stream, LaunchConfig(grid=1, block=1), spin, ctypes.c_uint64(1_000_000))
