"""Makes a program's usual calls to the CUDA runtime named by the argument, and says what each answers."""

import ctypes
import json
import sys
from ctypes import byref, c_int, c_size_t, c_void_p

runtime = ctypes.CDLL(sys.argv[1])
version, count, handle, free, total = c_int(), c_int(), c_void_p(), c_size_t(), c_size_t()
calls = {
    "cudaDriverGetVersion": [byref(version)],
    "cudaGetDeviceCount": [byref(count)],
    "cudaSetDevice": [0],
    "cudaFree": [None],
    "cudaMalloc": [byref(handle), c_size_t(1 << 20)],
    "cudaMallocManaged": [byref(handle), c_size_t(1 << 20), 1],
    "cudaMallocAsync": [byref(handle), c_size_t(1 << 20), None],
    "cudaMemGetInfo": [byref(free), byref(total)],
    "cudaStreamCreate": [byref(handle)],
    "cudaGraphCreate": [byref(handle), 0],
    "cudaDeviceSynchronize": [],
    "cudaDeviceReset": [],
    "cudaGetLastError": [],
}
results = {name: getattr(runtime, name)(*arguments) for name, arguments in calls.items()}
print(json.dumps({"results": results, "driver_version": version.value, "devices": count.value}))
