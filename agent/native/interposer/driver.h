/* The real driver's functions. The interposer never links to the driver and never loads it: it finds
 * the copy that the program loaded. */
#pragma once

#include "base.h"

/* Drops the macros that rename cuMemAlloc to cuMemAlloc_v2, so every symbol has its true name. */
#define __CUDA_API_VERSION_INTERNAL
#pragma GCC visibility push(default)
#include <cuda.h>
#include <cudaTypedefs.h>
#pragma GCC visibility pop

#define HOOK(name, suffix, version) EXPORT __typeof__(*(PFN_##name##_v##version)0) name##suffix;
#define TWIN(name, suffix, version, twin)                                                                    \
    EXPORT __typeof__(*(PFN_##name##_v##version##twin)0) name##suffix##twin;
#define USES(name, suffix, version)
#include "hooks.def"

/* A function that this driver is too old for is NULL. */
extern struct driver {
#define HOOK(name, suffix, version) PFN_##name##_v##version name##suffix;
#define TWIN(name, suffix, version, twin) PFN_##name##_v##version##twin name##suffix##twin;
#define USES HOOK
#include "hooks.def"
} driver;

extern atomic_bool driver_found;
bool driver_find(void);

static inline bool driver_ready(void) {
    return atomic_load_explicit(&driver_found, memory_order_acquire) || driver_find();
}

/* Opens every hook. */
#define REQUIRE(function)                                                                                    \
    do {                                                                                                     \
        if (__builtin_expect(!driver_ready() || !driver.function, 0))                                        \
            return CUDA_ERROR_NOT_FOUND;                                                                     \
    } while (0)

/* The version of dlsym that every glibc has. */
#if defined(__x86_64__)
#define FIRST_GLIBC "GLIBC_2.2.5"
#else
#define FIRST_GLIBC "GLIBC_2.17"
#endif

typedef void *(*dlsym_function)(void *, const char *);
dlsym_function real_dlsym(void);

/* A symbol of a library that is already loaded, or NULL. */
void *loaded_symbol(const char *soname, const char *symbol);

/* In a per-thread twin, stream 0 is the thread's own stream. Our own calls must name it. */
static inline CUstream own_stream(CUstream stream) {
    return stream ? stream : CU_STREAM_PER_THREAD;
}

/* The device that the stream's work runs on. */
CUresult stream_device(CUstream stream, CUdevice *device);

/* True also when the driver will not say: the caller must then do nothing that could spoil a capture. */
bool stream_is_capturing(CUstream stream);

/* Our own queries are harmless, but in the default mode they would end another thread's capture. */
CUstreamCaptureMode capture_relax(void);
void capture_restore(CUstreamCaptureMode mode);
