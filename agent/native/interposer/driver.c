#include "driver.h"

#include <dlfcn.h>
#include <pthread.h>

struct driver driver;
atomic_bool driver_found;

dlsym_function real_dlsym(void) {
    static _Atomic(dlsym_function) known;
    dlsym_function function = PEEK(known);
    if (!function) {
        function = (dlsym_function)dlvsym(RTLD_NEXT, "dlsym", FIRST_GLIBC);
        POKE(known, function);
    }
    return function;
}

void *loaded_symbol(const char *soname, const char *symbol) {
    /* Never closed, so that what we return outlives the program's own dlclose. */
    void *library = dlopen(soname, RTLD_LAZY | RTLD_NOLOAD);
    void *address = library ? real_dlsym()(library, symbol) : NULL;
    dlerror(); /* a miss of ours is not the program's error */
    return address;
}

bool driver_find(void) {
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    if (!loaded_symbol("libcuda.so.1", "cuInit"))
        return false;

    /* Looked up outside the lock: a thread that holds the loader's lock may be waiting for ours. */
    const struct driver found = {
#define HOOK(name, suffix, version) .name##suffix = loaded_symbol("libcuda.so.1", #name #suffix),
#define TWIN(name, suffix, version, twin) HOOK(name, suffix##twin, version)
#define USES HOOK
#include "hooks.def"
    };
    pthread_mutex_lock(&lock);
    if (!driver_found) {
        driver = found;
        driver_found = true;
    }
    pthread_mutex_unlock(&lock);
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
