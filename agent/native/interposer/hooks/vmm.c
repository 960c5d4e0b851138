#include "memory/vmm.h"

#include "memory/quota.h"

/* No other thread knows of what a call creates until the hook returns, so it can be recorded afterwards. */
#define FORWARD_AND_NOTE(call, note)                                                                         \
    CUresult result = call;                                                                                  \
    if (result == CUDA_SUCCESS)                                                                              \
        note;                                                                                                \
    return result

CUresult cuMemCreate(CUmemGenericAllocationHandle *handle, size_t size, const CUmemAllocationProp *properties,
                     unsigned long long flags) {
    REQUIRE(cuMemCreate);
    /* The properties name the device: the calling thread need have no context. */
    int gpu = properties ? gpu_of_location(&properties->location) : NO_GPU;
    CUresult refusal = quota_reserve(gpu, size);
    if (refusal != CUDA_SUCCESS)
        return refusal;
    CUresult result = driver.cuMemCreate(handle, size, properties, flags);
    if (result == CUDA_SUCCESS)
        vmm_note_created(*handle, gpu, size);
    else
        quota_refund(gpu, size);
    return quota_note_answer(result, gpu, size);
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
    REQUIRE(cuMemRelease);
    return vmm_release(handle);
}

CUresult cuMemRetainAllocationHandle(CUmemGenericAllocationHandle *handle, void *address) {
    REQUIRE(cuMemRetainAllocationHandle);
    FORWARD_AND_NOTE(driver.cuMemRetainAllocationHandle(handle, address),
                     vmm_note_retained(*handle, address));
}

CUresult cuMemExportToShareableHandle(void *shared, CUmemGenericAllocationHandle handle,
                                      CUmemAllocationHandleType type, unsigned long long flags) {
    REQUIRE(cuMemExportToShareableHandle);
    FORWARD_AND_NOTE(driver.cuMemExportToShareableHandle(shared, handle, type, flags),
                     vmm_note_export(shared, handle, type));
}

CUresult cuMemImportFromShareableHandle(CUmemGenericAllocationHandle *handle, void *shared,
                                        CUmemAllocationHandleType type) {
    REQUIRE(cuMemImportFromShareableHandle);
    FORWARD_AND_NOTE(driver.cuMemImportFromShareableHandle(handle, shared, type),
                     vmm_note_import(*handle, shared, type));
}

CUresult cuMemMap(CUdeviceptr address, size_t size, size_t offset, CUmemGenericAllocationHandle handle,
                  unsigned long long flags) {
    REQUIRE(cuMemMap);
    FORWARD_AND_NOTE(driver.cuMemMap(address, size, offset, handle, flags),
                     vmm_note_mapping(address, size, handle));
}

CUresult cuMemUnmap(CUdeviceptr address, size_t size) {
    REQUIRE(cuMemUnmap);
    return vmm_unmap(address, size);
}

CUresult cuMemMapArrayAsync(CUarrayMapInfo *list, unsigned count, CUstream stream) {
    REQUIRE(cuMemMapArrayAsync);
    FORWARD_AND_NOTE(driver.cuMemMapArrayAsync(list, count, stream), vmm_note_tiles(list, count));
}

CUresult cuMemMapArrayAsync_ptsz(CUarrayMapInfo *list, unsigned count, CUstream stream) {
    REQUIRE(cuMemMapArrayAsync_ptsz);
    FORWARD_AND_NOTE(driver.cuMemMapArrayAsync_ptsz(list, count, stream), vmm_note_tiles(list, count));
}
