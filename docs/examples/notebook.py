"""The tutorial's notebook. It knows nothing of fairslice, and needs only Python and a CUDA driver.

It loads data onto the GPU, and then rests. After each rest it runs a cell, which reads some of the data back.
"""

import argparse
import ctypes
import os
import sys
import time
from ctypes import byref, c_size_t, c_uint64, c_void_p

SAMPLE_BYTES = 4096

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--gib", type=int, default=15, help="how much data it loads")
parser.add_argument("--rest", type=float, default=120, metavar="SECONDS", help="the time between cells")
options = parser.parse_args()
cuda = ctypes.CDLL("libcuda.so.1")


def call(function, *arguments):
    if code := getattr(cuda, function)(*arguments):
        name = ctypes.c_char_p()
        cuda.cuGetErrorName(code, byref(name))
        sys.exit(f"{function} failed: {name.value.decode() if name.value else code}")


context, data, sample = c_void_p(), c_uint64(), os.urandom(SAMPLE_BYTES)
call("cuInit", 0)
call("cuDevicePrimaryCtxRetain", byref(context), 0)
call("cuCtxSetCurrent", context)
call("cuMemAlloc_v2", byref(data), c_size_t(options.gib << 30))
call("cuMemcpyHtoD_v2", data, sample, c_size_t(SAMPLE_BYTES))
print(f"Loaded {options.gib} GiB", flush=True)

while True:
    time.sleep(options.rest)
    began, read = time.monotonic(), ctypes.create_string_buffer(SAMPLE_BYTES)
    call("cuMemcpyDtoH_v2", read, data, c_size_t(SAMPLE_BYTES))
    state = "whole" if read.raw == sample else "DAMAGED"
    print(f"A cell took {time.monotonic() - began:.1f} s, and the data is {state}", flush=True)
