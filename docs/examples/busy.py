"""The tutorials' CUDA program. It knows nothing of fairslice, and needs only Python and a CUDA driver.

With no option it keeps the GPU busy with kernels of 1 ms, and prints how many finish each second.
"""

import argparse
import ctypes
import sys
import time
from ctypes import byref, c_size_t, c_uint64, c_void_p

KERNEL_NS = 1_000_000
KERNELS_PER_REPORT = 1000

# Runs for the nanoseconds in its parameter. A jump of the timer means that another process had the GPU, so
# it counts for at most 50 us.
SPIN = b"""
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

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--allocate", type=int, metavar="MIB", help="allocate this much GPU memory, and exit")
options = parser.parse_args()
cuda = ctypes.CDLL("libcuda.so.1")


def call(function, *arguments):
    if code := getattr(cuda, function)(*arguments):
        name = ctypes.c_char_p()
        cuda.cuGetErrorName(code, byref(name))
        sys.exit(f"{function} failed: {name.value.decode() if name.value else code}")


context, module, kernel, size = c_void_p(), c_void_p(), c_void_p(), c_size_t()
call("cuInit", 0)
call("cuDevicePrimaryCtxRetain", byref(context), 0)
call("cuCtxSetCurrent", context)
call("cuDeviceTotalMem_v2", byref(size), 0)
print(f"This GPU has {size.value >> 20} MiB", flush=True)

if options.allocate is not None:
    call("cuMemAlloc_v2", byref(c_uint64()), c_size_t(options.allocate << 20))
    print(f"Allocated {options.allocate} MiB")
    sys.exit()

call("cuModuleLoadData", byref(module), SPIN)
call("cuModuleGetFunction", byref(kernel), module, b"spin")
duration_ns = c_uint64(KERNEL_NS)
parameters = (c_void_p * 1)(ctypes.addressof(duration_ns))
while True:
    began = time.monotonic()
    for _ in range(KERNELS_PER_REPORT):
        call("cuLaunchKernel", kernel, 1, 1, 1, 1, 1, 1, 0, None, parameters, None)
    call("cuCtxSynchronize")
    print(f"{KERNELS_PER_REPORT / (time.monotonic() - began):.0f} kernels a second", flush=True)
