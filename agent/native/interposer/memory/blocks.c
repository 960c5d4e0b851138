/* Plain, pitched and managed memory, and the table of all blocks. */
#include "memory/memory.h"

#include <string.h>

/* Most blocks are freed soon. They never leave a table that is small enough to stay in the processor's
 * cache, so their cost does not grow with the number that live long. */
#define MAX_YOUNG_BLOCKS 256

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct blocks {
    struct table young, old; /* owner: the context, with which the block ends; or its pool */
} blocks_of[ROUTES];

/* An array that is backed by what is mapped into it. */
static bool is_sparse(const struct entry *block) {
    return block->bytes == 0;
}

/* For a block that has ended without a call that freed it. */
static void refund_lost(const struct entry *block) {
    quota_refund(block->gpu, block->bytes);
    if (is_sparse(block))
        virtual_array_ended(block->key);
}

/* The driver reuses only what was freed, so a twin went with its context, or by a call that we did not see.
 */
static void drop_twin(struct table *table, uint64_t key) {
    struct entry stale;
    if (table_take(table, key, &stale))
        refund_lost(&stale);
}

/* If the host is too short of memory to note the block, it stays charged: the safe error. */
static void put(struct table *table, const struct entry *block) {
    drop_twin(table, block->key);
    table_put(table, *block);
}

static bool promote(const struct entry *block, void *old) {
    put(old, block);
    return true;
}

void block_remember(struct entry block) {
    struct blocks *blocks = &blocks_of[driver_route()];
    pthread_mutex_lock(&lock);
    if (blocks->young.count == MAX_YOUNG_BLOCKS)
        table_sweep(&blocks->young, promote, &blocks->old);
    if (is_sparse(&block)) /* now, or the twin would take this array's tiles with it */
        drop_twin(&blocks->old, block.key);
    put(&blocks->young, &block);
    pthread_mutex_unlock(&lock);
}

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

struct entry block_freeing(uint64_t key) {
    struct blocks *blocks = &blocks_of[driver_route()];
    struct entry block = {0};
    pthread_mutex_lock(&lock);
    if (!table_take(&blocks->young, key, &block))
        table_take(&blocks->old, key, &block);
    pthread_mutex_unlock(&lock);
    return block;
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

struct sweep {
    int gpu;
    bool (*ended)(CUcontext, void *);
    void *argument;
};

static bool refund_if_ended(const struct entry *block, void *argument) {
    const struct sweep *sweep = argument;
    if (block->gpu != sweep->gpu || !sweep->ended((CUcontext)block->owner, sweep->argument))
        return false;
    refund_lost(block);
    return true;
}

void blocks_sweep(int gpu, bool (*ended)(CUcontext, void *), void *argument) {
    struct blocks *blocks = &blocks_of[driver_route()];
    pthread_mutex_lock(&lock);
    table_sweep(&blocks->young, promote, &blocks->old);
    table_sweep(&blocks->old, refund_if_ended, &(struct sweep){gpu, ended, argument});
    pthread_mutex_unlock(&lock);
}

void blocks_forget(void) {
    lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    memset(blocks_of, 0, sizeof blocks_of);
}

CUresult cuMemAlloc_v2(CUdeviceptr *pointer, size_t size) {
    REQUIRE(cuMemAlloc_v2);
    int gpu = current_gpu();
    CUresult result = quota_reserve(gpu, footprint(size));
    if (result != CUDA_SUCCESS)
        return result;
    result = driver.cuMemAlloc_v2(pointer, size);
    return block_made(result, result == CUDA_SUCCESS ? *pointer : 0, gpu, footprint(size));
}

/* Charged in full, though the driver may keep part of it on the host: it can move in at any moment. */
CUresult cuMemAllocManaged(CUdeviceptr *pointer, size_t size, unsigned flags) {
    REQUIRE(cuMemAllocManaged);
    int gpu = current_gpu();
    CUresult result = quota_reserve(gpu, footprint(size));
    if (result != CUDA_SUCCESS)
        return result;
    result = driver.cuMemAllocManaged(pointer, size, flags);
    return block_made(result, result == CUDA_SUCCESS ? *pointer : 0, gpu, footprint(size));
}

/* The driver chooses the pitch. We reserve for its usual choice, and settle the difference after. */
CUresult cuMemAllocPitch_v2(CUdeviceptr *pointer, size_t *pitch, size_t width, size_t height,
                            unsigned element_size) {
    REQUIRE(cuMemAllocPitch_v2);
    int gpu = current_gpu();
    uint64_t expected = footprint(product(round_up(width, 512), height));
    CUresult result = quota_reserve(gpu, expected);
    if (result != CUDA_SUCCESS)
        return result;
    result = driver.cuMemAllocPitch_v2(pointer, pitch, width, height, element_size);
    if (result != CUDA_SUCCESS)
        return block_made(result, 0, gpu, expected);

    uint64_t bytes = footprint(product(*pitch, height));
    if (bytes > expected && (result = quota_reserve(gpu, bytes - expected)) != CUDA_SUCCESS) {
        driver.cuMemFree_v2(*pointer);
        return block_made(result, 0, gpu, expected);
    }
    quota_refund(gpu, less(expected, bytes));
    return block_made(result, *pointer, gpu, bytes);
}

CUresult cuMemFree_v2(CUdeviceptr pointer) {
    REQUIRE(cuMemFree_v2);
    struct entry block = block_freeing(pointer);
    return block_freed(driver.cuMemFree_v2(pointer), block);
}

CUresult cuMemFreeAsync(CUdeviceptr pointer, CUstream stream) {
    REQUIRE(cuMemFreeAsync);
    struct entry block = block_freeing(pointer);
    return block_freed(driver.cuMemFreeAsync(pointer, stream), block);
}

CUresult cuMemFreeAsync_ptsz(CUdeviceptr pointer, CUstream stream) {
    REQUIRE(cuMemFreeAsync_ptsz);
    struct entry block = block_freeing(pointer);
    return block_freed(driver.cuMemFreeAsync_ptsz(pointer, stream), block);
}
