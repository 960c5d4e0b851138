/* Stream-ordered allocation. A freed block stays in its pool, where no neighbour can use it, so a
 * process pays for what its pools hold and not for the blocks that are in use. */
#include "memory.h"

#include <stdlib.h>

/* A pool grows in steps of about this much. */
#define STEP_BYTES (32 * MIB)

struct pool {
    struct pool *next;
    CUmemoryPool handle; /* NULL once destroyed; its memory then goes with its last block */
    struct cache cache;
    uint64_t live_bytes; /* in blocks that the program has not freed */
    bool roams;          /* managed memory with no home: it is charged to the first card that it serves */
};

/* Recursive: an allocation that does not fit trims the pools. */
static pthread_mutex_t lock = PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;
static struct pool *pools;

static struct pool *find(CUmemoryPool handle) {
    struct pool *pool = pools;
    while (pool && (!handle || pool->handle != handle))
        pool = pool->next;
    return pool;
}

static struct pool *add(CUmemoryPool handle, int gpu, CUmemAllocationType type) {
    struct pool *pool = malloc(sizeof *pool);
    if (pool) {
        *pool = (struct pool){.next = pools,
                              .handle = handle,
                              .cache.gpu = gpu,
                              .roams = gpu == NO_GPU && type == CU_MEM_ALLOCATION_TYPE_MANAGED};
        pools = pool;
    }
    return pool;
}

static void drop_if_gone(struct pool *pool) {
    if (pool->handle || pool->live_bytes)
        return;
    struct pool **link = &pools;
    while (*link != pool)
        link = &(*link)->next;
    *link = pool->next;
    cache_settle(&pool->cache, 0);
    free(pool);
}

/* The device whose default pool this is, or CU_DEVICE_INVALID. */
static CUdevice device_with_default(CUmemoryPool handle) {
    int device_count = 0;
    driver.cuDeviceGetCount(&device_count);
    for (CUdevice device = 0; device < device_count; device++) {
        CUmemoryPool devices;
        if (driver.cuDeviceGetDefaultMemPool(&devices, device) == CUDA_SUCCESS && devices == handle)
            return device;
    }
    return CU_DEVICE_INVALID;
}

/* False if the pool holds more than the quota has room for. */
static bool settle(struct pool *pool) {
    cuuint64_t held_bytes;
    CUstreamCaptureMode mode = capture_relax();
    CUresult result =
        driver.cuMemPoolGetAttribute(pool->handle, CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT, &held_bytes);
    capture_restore(mode);
    return result != CUDA_SUCCESS || cache_settle(&pool->cache, held_bytes);
}

static void trim(struct pool *pool) {
    CUstreamCaptureMode mode = capture_relax();
    driver.cuMemPoolTrimTo(pool->handle, 0);
    capture_restore(mode);
    settle(pool);
}

static bool holds_device_memory(const struct pool *pool) {
    return pool->handle && pool->cache.gpu >= 0;
}

void pools_refresh(bool patient) {
    if (!lock_if(&lock, patient))
        return;
    for (struct pool *pool = pools; pool; pool = pool->next)
        if (holds_device_memory(pool))
            settle(pool);
    pthread_mutex_unlock(&lock);
}

void pools_trim(void) {
    pthread_mutex_lock(&lock);
    for (struct pool *pool = pools; pool; pool = pool->next)
        if (holds_device_memory(pool))
            trim(pool);
    pthread_mutex_unlock(&lock);
}

void pools_forget(void) {
    lock = (pthread_mutex_t)PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;
    pools = NULL;
}

struct request {
    CUdeviceptr *pointer;
    size_t size;
    CUstream stream;
    CUmemoryPool pool;
    bool names_pool;
};

static CUresult forward(const struct request *request) {
    return request->names_pool ? driver.cuMemAllocFromPoolAsync(request->pointer, request->size,
                                                                request->pool, request->stream)
                               : driver.cuMemAllocAsync(request->pointer, request->size, request->stream);
}

/* Calls the driver. False, with the call undone, if the pool grew by more than was foreseen and than fits. */
static bool attempt(struct pool *pool, const struct request *request, CUresult *result) {
    *result = forward(request);
    bool fits = settle(pool);
    if (*result != CUDA_SUCCESS)
        return true;
    if (!fits) {
        CUstreamCaptureMode mode = capture_relax();
        driver.cuMemFree_v2(*request->pointer); /* not in stream order, so that the trim can take it */
        capture_restore(mode);
        trim(pool);
        return false;
    }
    if (request->size) {
        pool->live_bytes += request->size;
        block_remember((struct entry){*request->pointer, request->size, (uintptr_t)pool, IN_POOL});
    }
    return true;
}

/* How much the pool must grow if all its spare room can be used. That includes frees which are still
 * queued, and which no trim could give back. */
static uint64_t least_growth_bytes(const struct pool *pool, uint64_t size) {
    return round_up(less(size, less(pool->cache.charged_bytes, pool->live_bytes)), STEP_BYTES);
}

static CUresult allocate_within_quota(struct pool *pool, const struct request *request) {
    CUresult result;
    bool tried = cache_try(&pool->cache, least_growth_bytes(pool, request->size));
    if (tried && attempt(pool, request, &result))
        return result;
    quota_reclaim();
    /* If the driver would not use the spare room once, it is in pieces or tied to another stream. */
    uint64_t growth_bytes =
        tried ? round_up(request->size, STEP_BYTES) : least_growth_bytes(pool, request->size);
    if (cache_try(&pool->cache, growth_bytes) && attempt(pool, request, &result))
        return result;
    return quota_refuse(pool->cache.gpu, request->size);
}

static CUresult allocate_locked(const struct request *request) {
    CUdevice device;
    struct pool *pool = find(request->pool);
    /* A pool that we have not met is a device's default one, or else one that cannot allocate. */
    if (!pool && (device = device_with_default(request->pool)) != CU_DEVICE_INVALID &&
        !(pool = add(request->pool, gpu_of_device(device), CU_MEM_ALLOCATION_TYPE_PINNED)))
        return CUDA_ERROR_OUT_OF_MEMORY;
    if (pool && pool->roams && stream_device(request->stream, &device) == CUDA_SUCCESS) {
        pool->cache.gpu = gpu_of_device(device);
        pool->roams = false;
    }
    return pool && pool->cache.gpu != NO_GPU ? allocate_within_quota(pool, request) : forward(request);
}

static CUresult allocate(struct request request) {
    /* A captured allocation is a node of the graph, and is charged when that is launched. */
    if (stream_is_capturing(request.stream))
        return forward(&request);
    CUdevice device;
    CUresult result;
    if (!request.names_pool && ((result = stream_device(request.stream, &device)) != CUDA_SUCCESS ||
                                (result = driver.cuDeviceGetMemPool(&request.pool, device)) != CUDA_SUCCESS))
        return result;
    pthread_mutex_lock(&lock);
    result = allocate_locked(&request);
    pthread_mutex_unlock(&lock);
    return result;
}

CUresult cuMemAllocAsync(CUdeviceptr *pointer, size_t size, CUstream stream) {
    REQUIRE(cuMemAllocAsync);
    return allocate((struct request){pointer, size, stream, NULL, false});
}

CUresult cuMemAllocAsync_ptsz(CUdeviceptr *pointer, size_t size, CUstream stream) {
    REQUIRE(cuMemAllocAsync_ptsz);
    return allocate((struct request){pointer, size, own_stream(stream), NULL, false});
}

CUresult cuMemAllocFromPoolAsync(CUdeviceptr *pointer, size_t size, CUmemoryPool pool, CUstream stream) {
    REQUIRE(cuMemAllocFromPoolAsync);
    return allocate((struct request){pointer, size, stream, pool, true});
}

CUresult cuMemAllocFromPoolAsync_ptsz(CUdeviceptr *pointer, size_t size, CUmemoryPool pool, CUstream stream) {
    REQUIRE(cuMemAllocFromPoolAsync_ptsz);
    return allocate((struct request){pointer, size, own_stream(stream), pool, true});
}

void pool_block_freed(const struct entry *block) {
    struct pool *pool = (struct pool *)block->owner;
    pthread_mutex_lock(&lock);
    pool->live_bytes -= block->bytes;
    drop_if_gone(pool);
    pthread_mutex_unlock(&lock);
}

CUresult cuMemPoolCreate(CUmemoryPool *handle, const CUmemPoolProps *properties) {
    REQUIRE(cuMemPoolCreate);
    pthread_mutex_lock(&lock);
    CUresult result = driver.cuMemPoolCreate(handle, properties);
    if (result == CUDA_SUCCESS &&
        !add(*handle, gpu_of_location(&properties->location), properties->allocType)) {
        driver.cuMemPoolDestroy(*handle);
        result = CUDA_ERROR_OUT_OF_MEMORY;
    }
    pthread_mutex_unlock(&lock);
    return result;
}

/* Every location has default pools of its own, which no call creates. */
static CUresult look_up(PFN_cuMemGetMemPool_v13000 call, CUmemoryPool *handle, CUmemLocation *location,
                        CUmemAllocationType type) {
    pthread_mutex_lock(&lock);
    CUresult result = call(handle, location, type);
    if (result == CUDA_SUCCESS && !find(*handle) &&
        !add(*handle, location ? gpu_of_location(location) : NO_GPU, type))
        result = CUDA_ERROR_OUT_OF_MEMORY;
    pthread_mutex_unlock(&lock);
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
    pools_refresh(true);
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
