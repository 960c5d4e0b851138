/* The real driver's functions. The interposer never links to the driver and never loads it: it finds
 * the copies that the program loaded. */
#pragma once

#include "base/library.h"

#include <stdlib.h> /* here, or cuda.h would include it as hidden */

/* Drops the macros that rename cuMemAlloc to cuMemAlloc_v2, so every symbol has its true name. */
#define __CUDA_API_VERSION_INTERNAL
#pragma GCC visibility push(hidden)
#include <cuda.h>
#include <cudaTypedefs.h>
#pragma GCC visibility pop

/* A hook is written under the driver's name but linked as hook_NAME, because its entry point has the real
 * name (exports/entry_points.c). */
#define HOOK(name, suffix, version)                                                                          \
    __typeof__(*(PFN_##name##_v##version)0) name##suffix __asm__("hook_" #name #suffix);
#define PER_THREAD(name, suffix, version, mode)                                                              \
    __typeof__(*(PFN_##name##_v##version##mode)0) name##suffix##mode __asm__("hook_" #name #suffix #mode);
#define USES(name, suffix, version)
#include "base/hooks.def"

/* One copy of the driver library. A function that it is too old for is NULL. Its handles and its device
 * ordinals mean nothing to another copy, which may use the same numbers. */
struct driver_copy {
#define HOOK(name, suffix, version) PFN_##name##_v##version name##suffix;
#define PER_THREAD(name, suffix, version, mode) PFN_##name##_v##version##mode name##suffix##mode;
#define USES HOOK
#include "base/hooks.def"
};

extern struct library cuda_library;
extern struct driver_copy driver_copies[ROUTES];
extern THREAD_LOCAL struct driver_copy *driver_selected;

/* The copy that this thread's call came through. Before REQUIRE, all its functions may be NULL. */
#define driver (*driver_selected)

static inline struct driver_copy *driver_current(void) {
    return driver_selected;
}

/* Switches to the copy that owns some object. A hook must select its own copy again before it continues. */
static inline void driver_select(struct driver_copy *copy) {
    driver_selected = copy;
}

/* An index into arrays that have one element for each copy. */
static inline int driver_route(void) {
    return (int)(driver_selected - driver_copies);
}

/* Whether the copy can no longer be unloaded. We pin it at its first context, allocation or launch. */
static inline bool driver_is_pinned(void) {
    return LOAD_RELAXED(cuda_library.copies[driver_route()].pinned);
}

/* Selects the copy behind the exported symbols, if the call came through one of those. */
bool driver_find(void);

/* Every hook begins with this. It returns an error if the selected copy of the driver lacks the function. */
#define REQUIRE(function)                                                                                    \
    do {                                                                                                     \
        if (__builtin_expect(!driver.function, 0) && !(driver_find() && driver.function))                    \
            return driver_route() == REFUSED_ROUTE ? CUDA_ERROR_NOT_PERMITTED : CUDA_ERROR_NOT_FOUND;        \
    } while (0)

/* In a per-thread call, stream 0 means the thread's own stream. Our own calls must name that explicitly. */
static inline CUstream per_thread_stream(CUstream stream) {
    return stream ? stream : CU_STREAM_PER_THREAD;
}

CUresult stream_device(CUstream stream, CUdevice *device);

/* Also returns true if the query fails, so that the caller does nothing that could invalidate a capture. */
bool stream_is_capturing(CUstream stream);

/* Our own queries are harmless, but in the default mode they would end another thread's capture. */
CUstreamCaptureMode capture_relax(void);
void capture_restore(CUstreamCaptureMode mode);
