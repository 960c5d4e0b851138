"""A notebook's kernel: it evaluates each line that it reads, and answers in JSON. It knows nothing of
fairslice.

Each block that it allocates begins with random bytes, by which `intact` tells whether any were lost.
"""

import ctypes
import json
import os
import sys
import time
from ctypes import c_size_t, c_uint64

from fairslice.core.units import MIB, MS
from fairslice.sim.workload import CudaError, Gpu

NOTEBOOK = (sys.executable, "-m", "hack.harness.notebook")
SAMPLE_BYTES = 4096


class Notebook(Gpu):
    def __init__(self) -> None:
        super().__init__()
        self.blocks: dict[int, bytes] = {}

    def take(self, size_mib: int, block_mib: int = 1024) -> bool:
        """False if it is refused, and it then keeps what it has got."""
        for start_mib in range(0, size_mib, block_mib):
            if (address := self.allocate(min(block_mib, size_mib - start_mib) * MIB)) is None:
                return False
            self.mark(address)
        return True

    def mark(self, address: int) -> None:
        self.blocks[address] = os.urandom(SAMPLE_BYTES)
        self.call("cuMemcpyHtoD_v2", c_uint64(address), self.blocks[address], c_size_t(SAMPLE_BYTES))

    def drop(self) -> None:
        while self.blocks:
            self.free(self.blocks.popitem()[0])

    def intact(self) -> bool:
        read = ctypes.create_string_buffer(SAMPLE_BYTES)
        for address, sample in self.blocks.items():
            self.call("cuMemcpyDtoH_v2", read, c_uint64(address), c_size_t(SAMPLE_BYTES))
            if read.raw != sample:
                return False
        return True

    def work(self, seconds: float, kernel_ms: int = 20) -> float:
        """Returns the longest that one kernel took to come back."""
        longest_s, until_s = 0.0, time.monotonic() + seconds
        while (began_s := time.monotonic()) < until_s or not longest_s:
            self.launch(kernel_ms * MS)
            self.synchronize()
            longest_s = max(longest_s, time.monotonic() - began_s)
        return longest_s


def serve(notebook: object) -> None:
    scope = {"gpu": notebook, "ctypes": ctypes, "os": os, "sys": sys, "time": time, "MIB": MIB}
    for line in sys.stdin:
        try:
            answer = eval(line, scope)
        except CudaError as error:
            answer = f"error {error.code}"
        print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    serve(Notebook())
