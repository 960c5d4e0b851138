/* The NVML calls that are hooked. NVML has one ABI for each symbol and no look-up function of its own. */
#pragma once

#pragma GCC visibility push(default)
#include <nvml.h>
#pragma GCC visibility pop

#define NVML_SONAME "libnvidia-ml.so.1"
#define NVML_HOOKS(X) X(nvmlDeviceGetMemoryInfo) X(nvmlDeviceGetMemoryInfo_v2)
