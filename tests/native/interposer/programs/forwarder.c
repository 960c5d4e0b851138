/* A library that stands in for the driver, as tracers do, and passes each call on to the copy at INNER. */
#include <dlfcn.h>
#include <stdint.h>

#define FORWARD(name)                                                                                        \
    int name(uintptr_t a, uintptr_t b, uintptr_t c) {                                                        \
        int (*inner)(uintptr_t, uintptr_t, uintptr_t) = dlsym(dlopen(INNER, RTLD_NOW), #name);               \
        return inner(a, b, c);                                                                               \
    }

// clang-format off
FORWARD(cuInit)
FORWARD(cuDeviceGetUuid_v2)
FORWARD(cuDeviceGetAttribute)
FORWARD(cuDevicePrimaryCtxRetain)
FORWARD(cuDevicePrimaryCtxGetState)
FORWARD(cuCtxSetCurrent)
FORWARD(cuCtxGetCurrent)
FORWARD(cuCtxGetDevice)
FORWARD(cuMemAlloc_v2)
