/* A driver that does nothing, so that what a call costs over it is the interposer's doing. It has the one
 * card that CUDA_VISIBLE_DEVICES names by UUID. */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

#define NOTHING(name)                                                                                        \
    int name(void) {                                                                                         \
        return 0;                                                                                            \
    }
#define GIVES(name, parameters, result, value)                                                               \
    int name parameters {                                                                                    \
        *result = value;                                                                                     \
        return 0;                                                                                            \
    }

static char object;
static uint64_t next_address;

// clang-format off
NOTHING(cuInit) NOTHING(cuCtxSetCurrent) NOTHING(cuCtxPushCurrent_v2) NOTHING(cuCtxPopCurrent_v2)
NOTHING(cuLaunchKernel) NOTHING(cuMemFree_v2) NOTHING(cuEventRecord) NOTHING(cuEventQuery)
NOTHING(cuThreadExchangeStreamCaptureMode)

GIVES(cuDevicePrimaryCtxRetain, (void **context), context, &object)
GIVES(cuCtxGetCurrent, (void **context), context, &object)
GIVES(cuStreamGetCtx, (void *stream, void **context), context, &object)
GIVES(cuEventCreate, (void **event), event, &object)
GIVES(cuCtxGetDevice, (int *device), device, 0)
GIVES(cuDeviceGetCount, (int *count), count, 1)
GIVES(cuDeviceGetAttribute, (int *value), value, 0)
GIVES(cuStreamIsCapturing, (void *stream, int *status), status, 0)
GIVES(cuEventElapsedTime, (float *ms), ms, 0.005f)
GIVES(cuMemAlloc_v2, (uint64_t *address), address, next_address += 1024)
    // clang-format on

    int cuDeviceGetUuid(unsigned char *uuid) {
    const char *text = getenv("CUDA_VISIBLE_DEVICES") + sizeof "GPU";
    for (int i = 0; i < 16; i++, text += 2) {
        text += *text == '-';
        sscanf(text, "%2hhx", &uuid[i]);
    }
    return 0;
}
