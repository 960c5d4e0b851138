/* Plain, pitched and managed memory. memory/quota.h gives the rules that every allocator's hook follows. */
#include "memory/blocks.h"
#include "memory/quota.h"

CUresult cuMemAlloc_v2(CUdeviceptr *pointer, size_t size) {
    REQUIRE(cuMemAlloc_v2);
    int gpu = current_gpu();
    CUresult result = quota_reserve(gpu, footprint(size));
    if (result != CUDA_SUCCESS)
        return result;
    result = driver.cuMemAlloc_v2(pointer, size);
    return block_finish_alloc(result, result == CUDA_SUCCESS ? *pointer : 0, gpu, footprint(size));
}

/* Managed memory is charged in full, because the part that is on the host can migrate at any moment. */
CUresult cuMemAllocManaged(CUdeviceptr *pointer, size_t size, unsigned flags) {
    REQUIRE(cuMemAllocManaged);
    int gpu = current_gpu();
    CUresult result = quota_reserve(gpu, footprint(size));
    if (result != CUDA_SUCCESS)
        return result;
    result = driver.cuMemAllocManaged(pointer, size, flags);
    return block_finish_alloc(result, result == CUDA_SUCCESS ? *pointer : 0, gpu, footprint(size));
}

/* The driver chooses the pitch. We reserve for its usual choice, and settle the difference after. */
CUresult cuMemAllocPitch_v2(CUdeviceptr *pointer, size_t *pitch, size_t width, size_t height,
                            unsigned element_size) {
    REQUIRE(cuMemAllocPitch_v2);
    int gpu = current_gpu();
    uint64_t expected = footprint(mul_sat(round_up(width, 512), height));
    CUresult result = quota_reserve(gpu, expected);
    if (result != CUDA_SUCCESS)
        return result;
    result = driver.cuMemAllocPitch_v2(pointer, pitch, width, height, element_size);
    if (result != CUDA_SUCCESS)
        return block_finish_alloc(result, 0, gpu, expected);

    uint64_t bytes = footprint(mul_sat(*pitch, height));
    if (bytes > expected && !quota_try(gpu, bytes - expected)) {
        driver.cuMemFree_v2(*pointer);
        quota_refund(gpu, expected);
        if ((result = quota_reserve(gpu, bytes)) != CUDA_SUCCESS)
            return result;
        result = driver.cuMemAllocPitch_v2(pointer, pitch, width, height, element_size);
        return block_finish_alloc(result, result == CUDA_SUCCESS ? *pointer : 0, gpu, bytes);
    }
    quota_refund(gpu, sub_sat(expected, bytes));
    return block_finish_alloc(result, *pointer, gpu, bytes);
}

CUresult cuMemFree_v2(CUdeviceptr pointer) {
    REQUIRE(cuMemFree_v2);
    struct entry block = block_table_take(pointer);
    return block_finish_free(driver.cuMemFree_v2(pointer), block);
}

CUresult cuMemFreeAsync(CUdeviceptr pointer, CUstream stream) {
    REQUIRE(cuMemFreeAsync);
    struct entry block = block_table_take(pointer);
    return block_finish_free(driver.cuMemFreeAsync(pointer, stream), block);
}

CUresult cuMemFreeAsync_ptsz(CUdeviceptr pointer, CUstream stream) {
    REQUIRE(cuMemFreeAsync_ptsz);
    struct entry block = block_table_take(pointer);
    return block_finish_free(driver.cuMemFreeAsync_ptsz(pointer, stream), block);
}
