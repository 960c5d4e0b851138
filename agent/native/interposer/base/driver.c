#include "base/driver.h"

static const char *const symbols[] = {
#define HOOK(name, suffix, version) #name #suffix,
#define PER_THREAD(name, suffix, version, mode) #name #suffix #mode,
#define USES HOOK
#include "base/hooks.def"
};

struct driver_copy driver_copies[ROUTES];
THREAD_LOCAL struct driver_copy *driver_selected = &driver_copies[1];

struct library cuda_library = {.routes = {&driver_copies[LINKED_ROUTE]},
                               .soname = "libcuda.so.1",
                               .common_symbol = "cuInit",
                               .private_symbol = "cuGetExportTable",
                               .symbols = symbols,
                               .symbol_count = COUNT(symbols),
                               .tables = driver_copies};

bool driver_find(void) {
    if (driver_route() != LINKED_ROUTE)
        return false;
    driver_select(&driver_copies[library_linked_route(&cuda_library)]);
    return true;
}

CUresult stream_device(CUstream stream, CUdevice *device) {
    CUcontext context, current = NULL;
    CUresult result = driver.cuStreamGetCtx(stream, &context);
    if (result != CUDA_SUCCESS)
        return result;
    driver.cuCtxGetCurrent(&current);
    if (context == current)
        return driver.cuCtxGetDevice(device);
    if ((result = driver.cuCtxPushCurrent_v2(context)) == CUDA_SUCCESS) {
        result = driver.cuCtxGetDevice(device);
        driver.cuCtxPopCurrent_v2(&context);
    }
    return result;
}

bool stream_is_capturing(CUstream stream) {
    CUstreamCaptureStatus status;
    return driver.cuStreamIsCapturing(stream, &status) != CUDA_SUCCESS ||
           status != CU_STREAM_CAPTURE_STATUS_NONE;
}

CUstreamCaptureMode capture_relax(void) {
    CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED;
    driver.cuThreadExchangeStreamCaptureMode(&mode);
    return mode;
}

void capture_restore(CUstreamCaptureMode mode) {
    driver.cuThreadExchangeStreamCaptureMode(&mode);
}
