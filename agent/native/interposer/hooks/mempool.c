#include "memory/mempool.h"

#include "process/gpus.h"

CUresult cuMemAllocAsync(CUdeviceptr *pointer, size_t size, CUstream stream) {
    REQUIRE(cuMemAllocAsync);
    return mempool_allocate((struct pool_request){pointer, size, stream, NULL, false});
}

CUresult cuMemAllocAsync_ptsz(CUdeviceptr *pointer, size_t size, CUstream stream) {
    REQUIRE(cuMemAllocAsync_ptsz);
    return mempool_allocate((struct pool_request){pointer, size, per_thread_stream(stream), NULL, false});
}

CUresult cuMemAllocFromPoolAsync(CUdeviceptr *pointer, size_t size, CUmemoryPool pool, CUstream stream) {
    REQUIRE(cuMemAllocFromPoolAsync);
    return mempool_allocate((struct pool_request){pointer, size, stream, pool, true});
}

CUresult cuMemAllocFromPoolAsync_ptsz(CUdeviceptr *pointer, size_t size, CUmemoryPool pool, CUstream stream) {
    REQUIRE(cuMemAllocFromPoolAsync_ptsz);
    return mempool_allocate((struct pool_request){pointer, size, per_thread_stream(stream), pool, true});
}

CUresult cuMemPoolCreate(CUmemoryPool *handle, const CUmemPoolProps *properties) {
    REQUIRE(cuMemPoolCreate);
    CUresult result = driver.cuMemPoolCreate(handle, properties);
    if (result != CUDA_SUCCESS ||
        mempool_register(*handle, gpu_of_location(&properties->location), properties->allocType, true))
        return result;
    driver.cuMemPoolDestroy(*handle);
    return CUDA_ERROR_OUT_OF_MEMORY;
}

/* Every location has default pools that no call creates, so we register them when they are looked up. */
static CUresult look_up(PFN_cuMemGetMemPool_v13000 call, CUmemoryPool *handle, CUmemLocation *location,
                        CUmemAllocationType type) {
    CUresult result = call(handle, location, type);
    if (result == CUDA_SUCCESS &&
        !mempool_register(*handle, location ? gpu_of_location(location) : NO_GPU, type, false))
        result = CUDA_ERROR_OUT_OF_MEMORY;
    return result;
}

CUresult cuMemGetDefaultMemPool(CUmemoryPool *handle, CUmemLocation *location, CUmemAllocationType type) {
    REQUIRE(cuMemGetDefaultMemPool);
    return look_up(driver.cuMemGetDefaultMemPool, handle, location, type);
}

CUresult cuMemGetMemPool(CUmemoryPool *handle, CUmemLocation *location, CUmemAllocationType type) {
    REQUIRE(cuMemGetMemPool);
    return look_up(driver.cuMemGetMemPool, handle, location, type);
}

CUresult cuMemPoolTrimTo(CUmemoryPool handle, size_t keep_bytes) {
    REQUIRE(cuMemPoolTrimTo);
    CUresult result = driver.cuMemPoolTrimTo(handle, keep_bytes);
    mempool_note_trim(handle);
    return result;
}

CUresult cuMemPoolDestroy(CUmemoryPool handle) {
    REQUIRE(cuMemPoolDestroy);
    return mempool_destroy(handle);
}
