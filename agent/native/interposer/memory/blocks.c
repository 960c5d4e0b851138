#include "memory/blocks.h"

#include "memory/mempool.h"
#include "memory/quota.h"

CUresult block_made(CUresult result, uint64_t key, int gpu, uint64_t bytes) {
    CUcontext context = NULL;
    if (result != CUDA_SUCCESS) {
        quota_refund(gpu, bytes);
    } else {
        driver.cuCtxGetCurrent(&context);
        block_remember((struct entry){.key = key, .bytes = bytes, .owner = (uintptr_t)context, .gpu = gpu});
    }
    return result;
}

CUresult block_freed(CUresult result, struct entry block) {
    if (!block.key)
        return result;
    if (result != CUDA_SUCCESS)
        block_remember(block);
    else if (block.gpu == IN_POOL)
        pool_block_freed(&block);
    else
        quota_refund(block.gpu, block.bytes);
    return result;
}
