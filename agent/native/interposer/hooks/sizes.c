/* Size queries show the tenant a GPU as large as its quota, with only its own use on it. Frameworks
 * size their caches by these. */
#include "base/nvml_library.h"
#include "hooks/contexts.h"
#include "process/gpus.h"
#include "process/ledger.h"
#include "process/process.h"
#include "process/subsystems.h"

struct sizes {
    uint64_t total_bytes, free_bytes;
};

static struct sizes tenants_view(int gpu, struct sizes physical) {
    if (gpu < 0)
        return (struct sizes){0};
    subsystems.refresh(gpu);
    ledger_reap();
    uint64_t quota_bytes = process_quota_bytes(gpu);
    uint64_t total_bytes = quota_bytes < physical.total_bytes ? quota_bytes : physical.total_bytes;
    uint64_t free_bytes = sub_sat(total_bytes, ledger_used_bytes(gpu));
    return (struct sizes){total_bytes, free_bytes < physical.free_bytes ? free_bytes : physical.free_bytes};
}

/* This total leaves out one context, which no program could allocate. Servers such as vLLM ask that 90% of
 * the total be free, and under a small quota the context alone takes more than the rest. */
CUresult cuMemGetInfo_v2(size_t *free_bytes, size_t *total_bytes) {
    REQUIRE(cuMemGetInfo_v2);
    struct sizes physical;
    CUdevice device;
    CUresult result =
        driver.cuMemGetInfo_v2(&physical.free_bytes, &physical.total_bytes) ?: driver.cuCtxGetDevice(&device);
    if (result != CUDA_SUCCESS)
        return result;
    struct sizes view = tenants_view(gpu_of_device(device), physical);
    uint64_t usable_bytes = sub_sat(view.total_bytes, context_bytes(device));
    if (free_bytes)
        *free_bytes = view.free_bytes;
    if (total_bytes)
        *total_bytes = usable_bytes > view.free_bytes ? usable_bytes : view.free_bytes;
    return result;
}

CUresult cuDeviceTotalMem_v2(size_t *bytes, CUdevice device) {
    REQUIRE(cuDeviceTotalMem_v2);
    CUresult result = driver.cuDeviceTotalMem_v2(bytes, device);
    if (result == CUDA_SUCCESS)
        *bytes = tenants_view(gpu_of_device(device), (struct sizes){.total_bytes = *bytes}).total_bytes;
    return result;
}

/* NVML also lists GPUs that CUDA hides. Those that are not the tenant's keep their own figures. */
#define SHOW_QUOTA(function, also)                                                                           \
    const struct nvml_copy *nvml = nvml_current();                                                           \
    nvmlReturn_t result = nvml->function ? nvml->function(device, memory) : NVML_ERROR_FUNCTION_NOT_FOUND;   \
    int gpu = result == NVML_SUCCESS ? gpu_of_handle(nvml, device) : NO_GPU;                                 \
    if (gpu >= 0) {                                                                                          \
        struct sizes view = tenants_view(gpu, (struct sizes){memory->total, memory->free});                  \
        memory->total = view.total_bytes;                                                                    \
        memory->free = view.free_bytes;                                                                      \
        memory->used = view.total_bytes - view.free_bytes;                                                   \
        also;                                                                                                \
    }                                                                                                        \
    return result

static int gpu_of_handle(const struct nvml_copy *nvml, nvmlDevice_t device) {
    char uuid[NVML_DEVICE_UUID_V2_BUFFER_SIZE];
    return nvml->nvmlDeviceGetUUID(device, uuid, sizeof uuid) == NVML_SUCCESS ? gpu_by_uuid(uuid) : NO_GPU;
}

nvmlReturn_t nvmlDeviceGetMemoryInfo(nvmlDevice_t device, nvmlMemory_t *memory) {
    SHOW_QUOTA(nvmlDeviceGetMemoryInfo, );
}

nvmlReturn_t nvmlDeviceGetMemoryInfo_v2(nvmlDevice_t device, nvmlMemory_v2_t *memory) {
    SHOW_QUOTA(nvmlDeviceGetMemoryInfo_v2, memory->reserved = 0);
}
