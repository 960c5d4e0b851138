/* First ABIs that their successors can serve. The CUDA runtime asks for several of them.
 * Each is a function of its own, as in the real driver, so that its address tells it apart. */
#include "driver.h"

#define FORWARD(name, parameters, ...)                                                                       \
    CUresult name parameters {                                                                               \
        return name##_v2(__VA_ARGS__);                                                                       \
    }

// clang-format off
FORWARD(cuDevicePrimaryCtxRelease, (CUdevice device), device)
FORWARD(cuDevicePrimaryCtxReset, (CUdevice device), device)
FORWARD(cuDevicePrimaryCtxSetFlags, (CUdevice device, unsigned flags), device, flags)
FORWARD(cuCtxDestroy, (CUcontext context), context)
FORWARD(cuCtxPushCurrent, (CUcontext context), context)
FORWARD(cuCtxPopCurrent, (CUcontext *context), context)
FORWARD(cuCtxSynchronize, (void), NULL)
FORWARD(cuStreamDestroy, (CUstream stream), stream)
FORWARD(cuIpcOpenMemHandle, (CUdeviceptr *address, CUipcMemHandle handle, unsigned flags), address, handle, flags)
FORWARD(cuEventDestroy, (CUevent event), event)
FORWARD(cuEventElapsedTime, (float *elapsed_ms, CUevent start, CUevent end), elapsed_ms, start, end)
// clang-format on
