#include "memory/mempool.h"

#include "base/thread.h"
#include "memory/block_table.h"
#include "memory/cache.h"
#include "memory/loans.h"
#include "memory/quota.h"
#include "process/allowance.h"
#include "process/process.h"

/* A pool grows in steps of about this much. */
#define STEP_BYTES (32 * MIB)
#define LOAN_ROUNDS 8 /* other threads may take a loan first */

struct pool {
    struct pool *next;
    struct driver_copy *copy;
    CUmemoryPool handle; /* NULL once destroyed; its memory then goes with its last block */
    struct cache cache;
    uint64_t live_bytes; /* in blocks that the program has not freed, or is being given */
    bool is_managed;
    bool awaits_gpu; /* managed memory with no location is charged to the first GPU that uses it */
    /* A destroyed handle must not be used, so `destroying` waits for `users` and bars new ones. */
    unsigned users;
    bool destroying;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t changed = PTHREAD_COND_INITIALIZER;
static struct pool *pools;

/* The next four functions need the lock held. */

/* Waits out a pool that is being destroyed, because its handle may already belong to a new pool. */
static struct pool *find(CUmemoryPool handle) {
    for (;; wait_for_change(&changed, &lock)) {
        struct pool *pool = pools;
        while (pool && (!handle || pool->handle != handle || pool->copy != driver_current()))
            pool = pool->next;
        if (!pool || !pool->destroying)
            return pool;
    }
}

static struct pool *add(CUmemoryPool handle, int gpu, CUmemAllocationType type) {
    struct pool *pool = malloc(sizeof *pool);
    if (pool) {
        *pool = (struct pool){.next = pools,
                              .copy = driver_current(),
                              .handle = handle,
                              .cache.gpu = gpu,
                              .is_managed = type == CU_MEM_ALLOCATION_TYPE_MANAGED,
                              .awaits_gpu = gpu == NO_GPU && type == CU_MEM_ALLOCATION_TYPE_MANAGED};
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
    quota_refund(pool->cache.gpu, pool->cache.charged_bytes);
    free(pool);
}

static void stop_using(struct pool *pool) {
    if (--pool->users == 0 && pool->destroying)
        pthread_cond_broadcast(&changed);
}

/* The remaining functions take the lock themselves. */

/* Keeps the pool from being destroyed until `release`. Returns NULL if it is not registered. */
static struct pool *acquire(CUmemoryPool handle) {
    pthread_mutex_lock(&lock);
    struct pool *pool = find(handle);
    if (pool)
        pool->users++;
    pthread_mutex_unlock(&lock);
    return pool;
}

static void release(struct pool *pool) {
    pthread_mutex_lock(&lock);
    stop_using(pool);
    pthread_mutex_unlock(&lock);
}

bool mempool_register(CUmemoryPool handle, int gpu, CUmemAllocationType type, bool is_new) {
    process_pin_driver();
    pthread_mutex_lock(&lock);
    bool known = (!is_new && find(handle)) || add(handle, gpu, type);
    pthread_mutex_unlock(&lock);
    return known;
}

/* Returns false if the pool holds more than the quota has room for. */
static bool update_charge(struct pool *pool) {
    struct reading reading = cache_begin_reading();
    CUstreamCaptureMode mode = capture_relax();
    reading.failed = driver.cuMemPoolGetAttribute(pool->handle, CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT,
                                                  &reading.held_bytes) != CUDA_SUCCESS;
    capture_restore(mode);
    pthread_mutex_lock(&lock);
    bool fits = pool->cache.gpu < 0 || cache_note(&pool->cache, reading);
    pthread_mutex_unlock(&lock);
    return fits;
}

static void trim(struct pool *pool) {
    CUstreamCaptureMode mode = capture_relax();
    driver.cuMemPoolTrimTo(pool->handle, 0);
    capture_restore(mode);
}

static void update_charges_on(int gpu, bool trimming) {
    struct driver_copy *own = driver_current();
    pthread_mutex_lock(&lock);
    for (struct pool *pool = pools; pool; pool = pool->next) {
        if (!pool->handle || pool->destroying || pool->cache.gpu != gpu || !pool->cache.charged_bytes)
            continue;
        pool->users++;
        pthread_mutex_unlock(&lock);
        driver_select(pool->copy);
        if (trimming)
            trim(pool);
        update_charge(pool);
        pthread_mutex_lock(&lock);
        stop_using(pool);
    }
    pthread_mutex_unlock(&lock);
    driver_select(own);
}

void mempool_refresh(int gpu) {
    update_charges_on(gpu, false);
}

void mempool_trim(int gpu) {
    update_charges_on(gpu, true);
}

void mempool_after_fork(void) {
    lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    changed = (pthread_cond_t)PTHREAD_COND_INITIALIZER;
    pools = NULL;
}

static CUresult forward(const struct pool_request *request) {
    return request->names_pool ? driver.cuMemAllocFromPoolAsync(request->pointer, request->size,
                                                                request->pool, request->stream)
                               : driver.cuMemAllocAsync(request->pointer, request->size, request->stream);
}

/* The pool must grow by at least the size less its spare room. The spare room includes frees that are still
 * queued, which no trim could give back. */
static bool announce(struct pool *pool, uint64_t size, bool uses_spare_room) {
    pthread_mutex_lock(&lock);
    uint64_t spare_bytes = uses_spare_room ? sub_sat(pool->cache.charged_bytes, pool->live_bytes) : 0;
    bool fits = cache_announce(&pool->cache, round_up(size, STEP_BYTES),
                               round_up(sub_sat(size, spare_bytes), STEP_BYTES));
    pool->live_bytes += fits ? size : 0;
    pthread_mutex_unlock(&lock);
    return fits;
}

/* Makes an announced allocation. If the pool then exceeds the quota, this undoes it and returns false. */
static bool attempt(struct pool *pool, const struct pool_request *request, CUresult *result) {
    *result = quota_note_answer(forward(request), pool->cache.gpu, request->size);
    bool stands = update_charge(pool) || *result != CUDA_SUCCESS;
    if (!stands) {
        CUstreamCaptureMode mode = capture_relax();
        driver.cuMemFree_v2(*request->pointer); /* not in stream order, so that the trim can take it */
        capture_restore(mode);
        trim(pool);
        update_charge(pool);
    }
    bool given = stands && *result == CUDA_SUCCESS;
    pthread_mutex_lock(&lock);
    pool->live_bytes -= given ? 0 : request->size;
    cache_withdraw(&pool->cache, round_up(request->size, STEP_BYTES));
    pthread_mutex_unlock(&lock);
    if (given && request->size)
        block_table_put((struct entry){*request->pointer, request->size, (uintptr_t)pool, IN_POOL});
    return stands;
}

static CUresult allocate_within_quota(struct pool *pool, int gpu, const struct pool_request *request) {
    CUresult result;
    bool tried = announce(pool, request->size, true);
    if (tried && attempt(pool, request, &result))
        return result;
    quota_reclaim(gpu);
    /* If the first attempt grew the pool despite its spare room, that room is fragmented or tied to another
     * stream, so we no longer count on it. */
    if (announce(pool, request->size, !tried) && attempt(pool, request, &result))
        return result;
    int64_t end_ns = 0;
    for (int round = 0; round < LOAN_ROUNDS && loans_await(gpu, round_up(request->size, STEP_BYTES), &end_ns);
         round++)
        if (announce(pool, request->size, false) && attempt(pool, request, &result))
            return result;
    return quota_refuse(gpu, request->size);
}

static bool is_default_of(CUdevice device, CUmemoryPool handle) {
    CUmemoryPool devices;
    return driver.cuDeviceGetDefaultMemPool(&devices, device) == CUDA_SUCCESS && devices == handle;
}

/* The device whose default pool this is, or CU_DEVICE_INVALID. It is nearly always the stream's own. */
static CUdevice device_with_default(const struct pool_request *request) {
    CUdevice device;
    if (stream_device(request->stream, &device) == CUDA_SUCCESS && is_default_of(device, request->pool))
        return device;
    int device_count = 0;
    driver.cuDeviceGetCount(&device_count);
    for (device = 0; device < device_count; device++)
        if (is_default_of(device, request->pool))
            return device;
    return CU_DEVICE_INVALID;
}

/* The GPU that the pool is charged to, once it serves this stream. */
static int gpu_of_pool(struct pool *pool, CUstream stream) {
    CUdevice device;
    pthread_mutex_lock(&lock);
    if (pool->awaits_gpu) {
        pthread_mutex_unlock(&lock);
        int first = stream_device(stream, &device) == CUDA_SUCCESS ? gpu_of_device(device) : NO_GPU;
        pthread_mutex_lock(&lock);
        if (pool->awaits_gpu && first != NO_GPU) {
            pool->cache.gpu = first;
            pool->awaits_gpu = false;
        }
    }
    int gpu = pool->cache.gpu;
    pthread_mutex_unlock(&lock);
    return gpu;
}

CUresult mempool_allocate(struct pool_request request) {
    /* A captured allocation is a node of the graph, and is charged when that is launched. */
    if (stream_is_capturing(request.stream))
        return forward(&request);
    CUdevice device;
    CUresult result;
    if (!request.names_pool && ((result = stream_device(request.stream, &device)) != CUDA_SUCCESS ||
                                (result = driver.cuDeviceGetMemPool(&request.pool, device)) != CUDA_SUCCESS))
        return result;
    struct pool *pool = acquire(request.pool);
    /* An unregistered pool is either a device's default pool or one that cannot allocate. */
    if (!pool && (device = device_with_default(&request)) != CU_DEVICE_INVALID) {
        if (!mempool_register(request.pool, gpu_of_device(device), CU_MEM_ALLOCATION_TYPE_PINNED, false))
            return CUDA_ERROR_OUT_OF_MEMORY;
        pool = acquire(request.pool);
    }
    if (!pool)
        return forward(&request);
    int gpu = gpu_of_pool(pool, request.stream);
    if (WRAPS_EVERY_CALL && pool->is_managed && !allowance_admit_unsuspendable())
        result = CUDA_ERROR_NOT_SUPPORTED;
    else
        result = gpu != NO_GPU ? allocate_within_quota(pool, gpu, &request) : forward(&request);
    release(pool);
    return result;
}

void mempool_note_free(const struct entry *block) {
    struct pool *pool = (struct pool *)block->owner;
    pthread_mutex_lock(&lock);
    pool->live_bytes -= block->bytes;
    drop_if_gone(pool);
    pthread_mutex_unlock(&lock);
}

void mempool_note_trim(CUmemoryPool handle) {
    struct pool *pool = acquire(handle);
    if (pool) {
        update_charge(pool);
        release(pool);
    }
}

/* It waits only for threads that are asking the driver about this very pool. */
CUresult mempool_destroy(CUmemoryPool handle) {
    pthread_mutex_lock(&lock);
    struct pool *pool = find(handle);
    if (pool)
        pool->destroying = true;
    while (pool && pool->users)
        wait_for_change(&changed, &lock);
    pthread_mutex_unlock(&lock);
    CUresult result = driver.cuMemPoolDestroy(handle);
    if (!pool)
        return result;
    pthread_mutex_lock(&lock);
    pool->destroying = false;
    if (result == CUDA_SUCCESS) {
        pool->handle = NULL;
        drop_if_gone(pool);
    }
    pthread_cond_broadcast(&changed);
    pthread_mutex_unlock(&lock);
    return result;
}
