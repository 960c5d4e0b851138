/* Size queries show the tenant a GPU as large as its quota, with only its own use on it. Frameworks
 * size their caches by these. */
#include "base/nvml_library.h"
#include "hooks/contexts.h"
#include "process/allowance.h"
#include "process/calls.h"
#include "process/gpus.h"
#include "process/ledger.h"
#include "process/process.h"
#include "process/subsystems.h"

struct sizes {
    uint64_t total_bytes, free_bytes;
};

#define UNKNOWN_SIZES ((struct sizes){UINT64_MAX, UINT64_MAX})

/* Nobody borrows by asking the size: a borrower sees only what it uses, unless it is to be shown its limit.
 */
static struct sizes tenants_view(int gpu, struct sizes physical) {
    if (gpu < 0)
        return (struct sizes){0};
    if (calls_try_enter(CALLER_QUERY)) {
        subsystems.refresh(gpu);
        calls_leave();
    }
    ledger_reap();
    if (!allowance.started) /* then no arbiter tells it of a resize */
        allowance_reread();
    pthread_mutex_lock(&allowance.lock);
    uint64_t shown_bytes = allowance.limits.shown_bytes ?: allowance.limits.gpus[gpu].guarantee_bytes;
    bool may_borrow = allowance.limits.ceiling_bytes;
    pthread_mutex_unlock(&allowance.lock);

    uint64_t used_bytes = ledger_used_bytes(gpu);
    shown_bytes = may_borrow && used_bytes > shown_bytes ? used_bytes : shown_bytes;
    uint64_t total_bytes = shown_bytes < physical.total_bytes ? shown_bytes : physical.total_bytes;
    uint64_t free_bytes = sub_sat(total_bytes, used_bytes);
    /* What borrowers hold of it is recalled when it is wanted. */
    bool is_capped = shown_bytes <= allowance_bytes(gpu) && physical.free_bytes < free_bytes;
    return (struct sizes){total_bytes, is_capped ? physical.free_bytes : free_bytes};
}

/* The CUDA queries wake nobody. A suspended process has one GPU, and answers for it without the driver. */

/* This total leaves out one context, which no program could allocate. Servers such as vLLM ask that 90% of
 * the total be free, and under a small quota the context alone takes more than the rest. */
CUresult cuMemGetInfo_v2(size_t *free_bytes, size_t *total_bytes) {
    REQUIRE(cuMemGetInfo_v2);
    struct sizes physical = UNKNOWN_SIZES;
    int gpu = 0;
    uint64_t one_context_bytes;
    if (calls_try_enter(CALLER_QUERY)) {
        CUdevice device = 0;
        CUresult result = driver.cuMemGetInfo_v2(&physical.free_bytes, &physical.total_bytes)
                              ?: driver.cuCtxGetDevice(&device);
        gpu = result == CUDA_SUCCESS ? gpu_of_device(device) : NO_GPU;
        one_context_bytes = result == CUDA_SUCCESS ? context_bytes(device) : 0;
        calls_leave();
        if (result != CUDA_SUCCESS)
            return result;
    } else if (allowance.started) {
        one_context_bytes = process_status->gpus[0].context_bytes;
    } else {
        return CUDA_ERROR_OUT_OF_MEMORY;
    }
    struct sizes view = tenants_view(gpu, physical);
    uint64_t usable_bytes = sub_sat(view.total_bytes, one_context_bytes);
    if (free_bytes)
        *free_bytes = view.free_bytes;
    if (total_bytes)
        *total_bytes = usable_bytes > view.free_bytes ? usable_bytes : view.free_bytes;
    return CUDA_SUCCESS;
}

CUresult cuDeviceTotalMem_v2(size_t *bytes, CUdevice device) {
    REQUIRE(cuDeviceTotalMem_v2);
    if (!calls_try_enter(CALLER_QUERY)) {
        if (!bytes || !allowance.started)
            return bytes ? CUDA_ERROR_OUT_OF_MEMORY : CUDA_ERROR_INVALID_VALUE;
        *bytes = tenants_view(0, UNKNOWN_SIZES).total_bytes;
        return CUDA_SUCCESS;
    }
    CUresult result = driver.cuDeviceTotalMem_v2(bytes, device);
    if (result == CUDA_SUCCESS)
        *bytes = tenants_view(gpu_of_device(device), (struct sizes){.total_bytes = *bytes}).total_bytes;
    calls_leave();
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
