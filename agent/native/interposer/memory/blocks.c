#include "memory/blocks.h"

#include "memory/mempool.h"
#include "memory/quota.h"

CUresult block_finish_alloc(CUresult result, uint64_t key, int gpu, uint64_t bytes) {
    CUcontext context = NULL;
    if (result != CUDA_SUCCESS) {
        quota_refund(gpu, bytes);
        quota_note_answer(result, gpu, bytes);
    } else {
        driver.cuCtxGetCurrent(&context);
        block_table_put((struct entry){.key = key, .bytes = bytes, .owner = (uintptr_t)context, .gpu = gpu});
    }
    return result;
}

CUresult block_finish_free(CUresult result, struct entry block) {
    if (!block.key)
        return result;
    if (result != CUDA_SUCCESS)
        block_table_put(block);
    else if (block.gpu == IN_POOL)
        mempool_note_free(&block);
    else
        quota_refund(block.gpu, block.bytes);
    return result;
}
