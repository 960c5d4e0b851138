/* Stream-ordered allocation. A freed block stays in its pool, where no neighbour can use it, so a
 * process pays for what its pools hold and not for the blocks that are in use. */
#include "memory.h"

#include <pthread.h>
#include <stdlib.h>

/* A pool grows in steps of about this much. */
#define STEP_BYTES (32 * MIB)

struct pool {
    struct pool *next;
    CUmemoryPool handle; /* NULL once destroyed; its memory then goes with its last block */
    int gpu;
    uint64_t charged_bytes;
    size_t block_count;
};

/* Recursive: an allocation that does not fit trims the pools. */
static pthread_mutex_t lock = PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;
static struct pool *pools;
static struct table blocks; /* owner: the struct pool */

static struct pool *find(CUmemoryPool handle) {
    struct pool *pool = pools;
    while (pool && (!handle || pool->handle != handle))
        pool = pool->next;
    return pool;
}

static struct pool *add(CUmemoryPool handle, int gpu) {
    struct pool *pool = malloc(sizeof *pool);
    if (pool) {
        *pool = (struct pool){.next = pools, .handle = handle, .gpu = gpu};
        pools = pool;
    }
    return pool;
}

static void drop_if_gone(struct pool *pool) {
    if (pool->handle || pool->block_count)
        return;
    struct pool **link = &pools;
    while (*link != pool)
        link = &(*link)->next;
    *link = pool->next;
    quota_refund(pool->gpu, pool->charged_bytes);
    free(pool);
}

/* A pool that we did not see made is a device's default one, or else holds no device memory of ours. */
static struct pool *find_or_adopt(CUmemoryPool handle) {
    struct pool *pool = find(handle);
    int device_count = 0;
    if (pool || driver.cuDeviceGetCount(&device_count) != CUDA_SUCCESS)
        return pool;
    for (CUdevice device = 0; device < device_count; device++) {
        CUmemoryPool devices;
        if (driver.cuDeviceGetDefaultMemPool(&devices, device) == CUDA_SUCCESS && devices == handle)
            return add(handle, gpu_of_device(device));
    }
    return NULL;
}

static uint64_t attribute(const struct pool *pool, CUmemPool_attribute which, uint64_t if_unknown) {
    cuuint64_t value;
    return driver.cuMemPoolGetAttribute(pool->handle, which, &value) == CUDA_SUCCESS ? value : if_unknown;
}

static uint64_t held_bytes(const struct pool *pool) {
    return attribute(pool, CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT, pool->charged_bytes);
}

static void settle(struct pool *pool) {
    uint64_t bytes = held_bytes(pool);
    if (bytes > pool->charged_bytes)
        quota_charge(pool->gpu, bytes - pool->charged_bytes);
    else if (bytes < pool->charged_bytes)
        quota_refund(pool->gpu, pool->charged_bytes - bytes);
    pool->charged_bytes = bytes;
}

static void settle_all(bool trim) {
    pthread_mutex_lock(&lock);
    if (pools) {
        CUstreamCaptureMode mode = capture_relax();
        for (struct pool *pool = pools; pool; pool = pool->next) {
            if (pool->handle && trim)
                driver.cuMemPoolTrimTo(pool->handle, 0);
            if (pool->handle)
                settle(pool);
        }
        capture_restore(mode);
    }
    pthread_mutex_unlock(&lock);
}

void pools_refresh(void) {
    settle_all(false);
}

void pools_refresh_unless_busy(void) {
    if (pthread_mutex_trylock(&lock) == 0) {
        settle_all(false);
        pthread_mutex_unlock(&lock);
    }
}

void pools_trim(void) {
    settle_all(true);
}

void pools_forget(void) {
    lock = (pthread_mutex_t)PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;
    pools = NULL;
    blocks = (struct table){0};
}

/* Reserves for the worst case, a pool that reuses nothing. Where that does not fit, a pool with spare
 * room may still serve the request, perhaps from frees that are queued and so cannot be trimmed. */
static CUresult reserve_growth(struct pool *pool, uint64_t size) {
    uint64_t bytes = round_up(size, STEP_BYTES);
    if (!quota_try(pool->gpu, bytes)) {
        settle(pool);
        uint64_t used = attribute(pool, CU_MEMPOOL_ATTR_USED_MEM_CURRENT, pool->charged_bytes);
        if (pool->gpu >= 0 && less(pool->charged_bytes, used) >= size)
            return CUDA_SUCCESS;
        CUresult result = quota_reserve(pool->gpu, bytes);
        if (result != CUDA_SUCCESS)
            return result;
    }
    pool->charged_bytes += bytes;
    return CUDA_SUCCESS;
}

struct request {
    CUdeviceptr *pointer;
    size_t size;
    CUmemoryPool pool;
    CUstream stream;
};

static CUresult allocate_locked(struct pool *pool, struct request request) {
    CUresult result = reserve_growth(pool, request.size);
    if (result != CUDA_SUCCESS)
        return result;
    result = driver.cuMemAllocFromPoolAsync(request.pointer, request.size, request.pool, request.stream);
    uint64_t unforeseen = less(held_bytes(pool), pool->charged_bytes);
    if (result == CUDA_SUCCESS && unforeseen) {
        if (quota_try(pool->gpu, unforeseen)) {
            pool->charged_bytes += unforeseen;
        } else {
            /* Its spare room was in pieces. cuMemFree returns the block at once, so the trim can work. */
            driver.cuMemFree_v2(*request.pointer);
            driver.cuMemPoolTrimTo(pool->handle, 0);
            result = quota_refuse(pool->gpu, request.size);
        }
    }
    settle(pool);
    if (result == CUDA_SUCCESS) {
        struct entry block = {.key = *request.pointer, .owner = (uintptr_t)pool};
        if (!table_find(&blocks, block.key) && table_put(&blocks, block))
            pool->block_count++;
    }
    return result;
}

static CUresult allocate(struct request request) {
    pthread_mutex_lock(&lock);
    struct pool *pool = find_or_adopt(request.pool);
    CUresult result =
        pool ? allocate_locked(pool, request)
             : driver.cuMemAllocFromPoolAsync(request.pointer, request.size, request.pool, request.stream);
    pthread_mutex_unlock(&lock);
    return result;
}

/* The pool that cuMemAllocAsync uses: the current one of the stream's device. */
static CUresult allocate_for_stream(CUdeviceptr *pointer, size_t size, CUstream stream) {
    struct request request = {.pointer = pointer, .size = size, .stream = stream};
    CUcontext context;
    CUdevice device;
    CUresult result = driver.cuStreamGetCtx(stream, &context);
    if (result != CUDA_SUCCESS || (result = driver.cuCtxPushCurrent_v2(context)) != CUDA_SUCCESS)
        return result;
    result = driver.cuCtxGetDevice(&device);
    driver.cuCtxPopCurrent_v2(&context);
    if (result == CUDA_SUCCESS)
        result = driver.cuDeviceGetMemPool(&request.pool, device);
    return result == CUDA_SUCCESS ? allocate(request) : result;
}

CUresult cuMemAllocAsync(CUdeviceptr *pointer, size_t size, CUstream stream) {
    REQUIRE(cuMemAllocAsync);
    return allocate_for_stream(pointer, size, stream);
}

CUresult cuMemAllocAsync_ptsz(CUdeviceptr *pointer, size_t size, CUstream stream) {
    REQUIRE(cuMemAllocAsync_ptsz);
    return allocate_for_stream(pointer, size, own_stream(stream));
}

CUresult cuMemAllocFromPoolAsync(CUdeviceptr *pointer, size_t size, CUmemoryPool pool, CUstream stream) {
    REQUIRE(cuMemAllocFromPoolAsync);
    return allocate((struct request){pointer, size, pool, stream});
}

CUresult cuMemAllocFromPoolAsync_ptsz(CUdeviceptr *pointer, size_t size, CUmemoryPool pool, CUstream stream) {
    REQUIRE(cuMemAllocFromPoolAsync_ptsz);
    return allocate((struct request){pointer, size, pool, own_stream(stream)});
}

struct entry pool_block_freeing(uint64_t key) {
    struct entry block = {0};
    pthread_mutex_lock(&lock);
    table_take(&blocks, key, &block);
    pthread_mutex_unlock(&lock);
    return block;
}

CUresult pool_block_freed(CUresult result, struct entry block) {
    if (!block.key)
        return result;
    struct pool *pool = (struct pool *)block.owner;
    pthread_mutex_lock(&lock);
    if (result == CUDA_SUCCESS) {
        pool->block_count--;
        drop_if_gone(pool);
    } else {
        table_put(&blocks, block);
    }
    pthread_mutex_unlock(&lock);
    return result;
}

CUresult cuMemPoolCreate(CUmemoryPool *handle, const CUmemPoolProps *properties) {
    REQUIRE(cuMemPoolCreate);
    pthread_mutex_lock(&lock);
    CUresult result = driver.cuMemPoolCreate(handle, properties);
    if (result == CUDA_SUCCESS && !add(*handle, gpu_of_location(&properties->location))) {
        driver.cuMemPoolDestroy(*handle);
        result = CUDA_ERROR_OUT_OF_MEMORY;
    }
    pthread_mutex_unlock(&lock);
    return result;
}

CUresult cuMemPoolTrimTo(CUmemoryPool handle, size_t keep_bytes) {
    REQUIRE(cuMemPoolTrimTo);
    CUresult result = driver.cuMemPoolTrimTo(handle, keep_bytes);
    pools_refresh();
    return result;
}

CUresult cuMemPoolDestroy(CUmemoryPool handle) {
    REQUIRE(cuMemPoolDestroy);
    pthread_mutex_lock(&lock);
    struct pool *pool = find(handle);
    CUresult result = driver.cuMemPoolDestroy(handle);
    if (pool && result == CUDA_SUCCESS) {
        pool->handle = NULL;
        drop_if_gone(pool);
    }
    pthread_mutex_unlock(&lock);
    return result;
}
