/* The NVML calls that are hooked. NVML has one ABI for each symbol and no look-up function of its own. */
#pragma once

#include "base/library.h"

#pragma GCC visibility push(hidden)
#include <nvml.h>
#pragma GCC visibility pop

#define NVML_HOOKS(X) X(nvmlDeviceGetMemoryInfo) X(nvmlDeviceGetMemoryInfo_v2)
#define NVML_FUNCTIONS(X) NVML_HOOKS(X) X(nvmlDeviceGetUUID)

#define NVML_DECLARATION(name) __typeof__(name) name __asm__("hook_" #name);
NVML_HOOKS(NVML_DECLARATION)

struct nvml_copy {
#define NVML_MEMBER(name) __typeof__(name) *name;
    NVML_FUNCTIONS(NVML_MEMBER)
};

extern struct library nvml_library;

/* The copy that this thread's call came through. Its functions are NULL if it is missing or refused. */
const struct nvml_copy *nvml_current(void);
