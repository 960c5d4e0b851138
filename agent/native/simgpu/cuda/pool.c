#include "pool.h"

#include "capture.h"
#include "graph.h"

#define GROWTH_BYTES (32 * MIB)

/* A pool is only its totals, so it never fragments. */
struct pool {
    struct object object;
    LIST_ENTRY(pool) link;
    struct device *device; /* NULL on the host */
    CUmemPoolProps properties;
    bool destroyed; /* it lingers until its last allocation is freed */
    int reuse_policies[CU_MEMPOOL_ATTR_REUSE_ALLOW_INTERNAL_DEPENDENCIES + 1];
    uint64_t release_threshold_bytes;
    uint64_t reserved_bytes, reserved_high_bytes;
    uint64_t used_bytes, used_high_bytes;

    /* Frees that the card may not have reached. Later work may reuse them, but they cannot be given back. */
    uint64_t freeing_bytes, freeing_ticket;
    struct queue *freeing_queue;
};

struct pooled {
    struct range range;
    struct pool *pool;
};

static LIST_HEAD(, pool) pools;

static CUresult create(const CUmemPoolProps *properties, struct pool **created) {
    struct device *device;
    TRY(device_at(&properties->location, &device));
    CREATE(pool, KIND_POOL, NULL);
    pool->device = device;
    pool->properties = *properties;
    for (size_t i = 0; i < COUNT_OF(pool->reuse_policies); i++)
        pool->reuse_policies[i] = 1;
    LIST_INSERT_HEAD(&pools, pool, link);
    *created = pool;
    return CUDA_SUCCESS;
}

static CUresult ensure_default(struct device *device) {
    CUmemPoolProps properties = {.allocType = CU_MEM_ALLOCATION_TYPE_PINNED,
                                 .location = {.type = CU_MEM_LOCATION_TYPE_DEVICE, .id = device->ordinal}};
    if (!device->default_pool)
        TRY(create(&properties, &device->default_pool));
    if (!device->current_pool)
        device->current_pool = device->default_pool;
    return CUDA_SUCCESS;
}

#define FIND_POOL(handle)                                                                                    \
    struct pool *pool = object_find(KIND_POOL, handle);                                                      \
    REQUIRE(pool && !pool->destroyed)

static void trim(struct pool *pool, uint64_t keep_bytes) {
    if (keep_bytes >= pool->reserved_bytes)
        return;
    if (pool->freeing_bytes && queue_is_done(pool->freeing_queue, pool->freeing_ticket))
        pool->freeing_bytes = 0;
    keep_bytes = round_up(max_u64(keep_bytes, pool->used_bytes + pool->freeing_bytes), GROWTH_BYTES);
    if (keep_bytes < pool->reserved_bytes) {
        device_give_back(pool->device, pool->reserved_bytes - keep_bytes);
        pool->reserved_bytes = keep_bytes;
    }
}

static void end_if_finished(struct pool *pool) {
    if (!pool->destroyed || pool->used_bytes > 0)
        return;
    device_give_back(pool->device, pool->reserved_bytes);
    LIST_REMOVE(pool, link);
    object_destroy(&pool->object);
}

void pools_release_excess(void) {
    for (struct pool *pool = LIST_FIRST(&pools); pool; pool = LIST_NEXT(pool, link))
        trim(pool, pool->release_threshold_bytes);
}

static CUresult grow(struct pool *pool, uint64_t needed_bytes) {
    if (needed_bytes <= pool->reserved_bytes)
        return CUDA_SUCCESS;
    uint64_t reserved_bytes = round_up(needed_bytes, GROWTH_BYTES), max_bytes = pool->properties.maxSize;
    REQUIRE_OR(max_bytes == 0 || reserved_bytes - GROWTH_BYTES < max_bytes, CUDA_ERROR_OUT_OF_MEMORY);
    TRY(device_take(pool->device, reserved_bytes - pool->reserved_bytes));
    pool->reserved_bytes = reserved_bytes;
    pool->reserved_high_bytes = max_u64(pool->reserved_high_bytes, reserved_bytes);
    return CUDA_SUCCESS;
}

static CUresult allocate(CUdeviceptr *address, size_t bytes, struct pool *pool, const struct stream *stream) {
    REQUIRE(address);
    *address = 0;
    if (bytes == 0)
        return CUDA_SUCCESS;
    TRY(device_begin_allocation(pool->device, bytes));
    if (stream->capture)
        return graph_memory_add(&capture_graph(stream)->memory, pool->device, bytes, address);

    uint64_t rounded_bytes = round_up(bytes, ALIGNMENT_BYTES);
    TRY(grow(pool, pool->used_bytes + rounded_bytes));
    struct pooled *pooled = range_create(RANGE_POOL, sizeof *pooled, NULL, bytes);
    REQUIRE_OR(pooled, CUDA_ERROR_OUT_OF_MEMORY);
    pooled->range.device = pool->device;
    pooled->pool = pool;
    pool->used_bytes += rounded_bytes;
    pool->used_high_bytes = max_u64(pool->used_high_bytes, pool->used_bytes);
    pool->freeing_bytes -= min_u64(pool->freeing_bytes, rounded_bytes);
    *address = pooled->range.address;
    return CUDA_SUCCESS;
}

void pool_free(struct range *range, const struct stream *stream) {
    struct pool *pool = ((struct pooled *)range)->pool;
    uint64_t rounded_bytes = round_up(range->bytes, ALIGNMENT_BYTES);
    object_destroy(&range->object);
    pool->used_bytes -= rounded_bytes;
    if (stream) {
        if (pool->freeing_queue != stream_queue(stream))
            pool->freeing_ticket = 0;
        pool->freeing_queue = stream_queue(stream);
        pool->freeing_ticket = max_u64(pool->freeing_ticket, stream->ticket);
        pool->freeing_bytes += rounded_bytes;
    }
    end_if_finished(pool);
}

static CUresult allocate_from_current(CUdeviceptr *address, size_t bytes, CUstream handle) {
    ENTER_TO_ALLOCATE();
    USE_STREAM(handle);
    TRY(ensure_default(stream->context->device));
    return allocate(address, bytes, stream->context->device->current_pool, stream);
}

static CUresult allocate_from(CUdeviceptr *address, size_t bytes, CUmemoryPool pool_handle, CUstream handle) {
    ENTER_TO_ALLOCATE();
    USE_STREAM(handle);
    FIND_POOL(pool_handle);
    return allocate(address, bytes, pool, stream);
}

WITH_TWIN(cuMemAllocAsync, _ptsz, (CUdeviceptr * address, size_t bytes, CUstream stream),
          allocate_from_current(address, bytes, STREAM(stream)))
WITH_TWIN(cuMemAllocFromPoolAsync, _ptsz,
          (CUdeviceptr * address, size_t bytes, CUmemoryPool pool, CUstream stream),
          allocate_from(address, bytes, pool, STREAM(stream)))

CUresult cuMemPoolCreate(CUmemoryPool *handle, const CUmemPoolProps *properties) {
    ENTER();
    REQUIRE(handle && properties && properties->allocType != CU_MEM_ALLOCATION_TYPE_INVALID);
    REQUIRE_OR(properties->allocType == CU_MEM_ALLOCATION_TYPE_PINNED, CUDA_ERROR_NOT_SUPPORTED);
    struct pool *pool;
    TRY(create(properties, &pool));
    *handle = pool->object.handle;
    return CUDA_SUCCESS;
}

CUresult cuMemPoolDestroy(CUmemoryPool handle) {
    ENTER();
    FIND_POOL(handle);
    struct device *device = pool->device;
    REQUIRE(!device || pool != device->default_pool);
    if (device && pool == device->current_pool)
        device->current_pool = NULL;
    pool->destroyed = true;
    end_if_finished(pool);
    return CUDA_SUCCESS;
}

CUresult cuMemPoolTrimTo(CUmemoryPool handle, size_t keep_bytes) {
    ENTER();
    FIND_POOL(handle);
    TRY(capture_check_unsafe_call());
    trim(pool, keep_bytes);
    return CUDA_SUCCESS;
}

static CUresult get_device_pool(CUmemoryPool *handle, CUdevice ordinal, bool current) {
    ENTER();
    REQUIRE(handle);
    FIND_DEVICE(ordinal);
    TRY(ensure_default(device));
    *handle = (current ? device->current_pool : device->default_pool)->object.handle;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetDefaultMemPool(CUmemoryPool *handle, CUdevice ordinal) {
    return get_device_pool(handle, ordinal, false);
}

CUresult cuDeviceGetMemPool(CUmemoryPool *handle, CUdevice ordinal) {
    return get_device_pool(handle, ordinal, true);
}

CUresult cuDeviceSetMemPool(CUdevice ordinal, CUmemoryPool handle) {
    ENTER();
    FIND_DEVICE(ordinal);
    FIND_POOL(handle);
    REQUIRE(pool->device == device);
    device->current_pool = pool;
    return CUDA_SUCCESS;
}

CUresult cuMemPoolSetAttribute(CUmemoryPool handle, CUmemPool_attribute attribute, void *value) {
    ENTER();
    REQUIRE(value);
    FIND_POOL(handle);
    const cuuint64_t *bytes = value;
    if (attribute > 0 && attribute < COUNT_OF(pool->reuse_policies))
        pool->reuse_policies[attribute] = *(int *)value;
    else if (attribute == CU_MEMPOOL_ATTR_RELEASE_THRESHOLD)
        pool->release_threshold_bytes = *bytes;
    else if (attribute == CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH && *bytes == 0)
        pool->reserved_high_bytes = pool->reserved_bytes;
    else if (attribute == CU_MEMPOOL_ATTR_USED_MEM_HIGH && *bytes == 0)
        pool->used_high_bytes = pool->used_bytes;
    else
        return CUDA_ERROR_INVALID_VALUE;
    return CUDA_SUCCESS;
}

CUresult cuMemPoolGetAttribute(CUmemoryPool handle, CUmemPool_attribute attribute, void *value) {
    ENTER();
    REQUIRE(value);
    FIND_POOL(handle);
#define ANSWER(name, type, answer)                                                                           \
    case CU_MEMPOOL_ATTR_##name:                                                                             \
        *(type *)value = (type)(answer);                                                                     \
        return CUDA_SUCCESS
    switch (attribute) {
        ANSWER(REUSE_FOLLOW_EVENT_DEPENDENCIES, int, pool->reuse_policies[attribute]);
        ANSWER(REUSE_ALLOW_OPPORTUNISTIC, int, pool->reuse_policies[attribute]);
        ANSWER(REUSE_ALLOW_INTERNAL_DEPENDENCIES, int, pool->reuse_policies[attribute]);
        ANSWER(RELEASE_THRESHOLD, cuuint64_t, pool->release_threshold_bytes);
        ANSWER(RESERVED_MEM_CURRENT, cuuint64_t, pool->reserved_bytes);
        ANSWER(RESERVED_MEM_HIGH, cuuint64_t, pool->reserved_high_bytes);
        ANSWER(USED_MEM_CURRENT, cuuint64_t, pool->used_bytes);
        ANSWER(USED_MEM_HIGH, cuuint64_t, pool->used_high_bytes);
        ANSWER(ALLOCATION_TYPE, int, pool->properties.allocType);
        ANSWER(EXPORT_HANDLE_TYPES, int, pool->properties.handleTypes);
        ANSWER(LOCATION_ID, int, pool->device ? pool->device->ordinal : pool->properties.location.id);
        ANSWER(LOCATION_TYPE, int, pool->properties.location.type);
        ANSWER(MAX_POOL_SIZE, cuuint64_t, pool->properties.maxSize);
    default:
        return CUDA_ERROR_INVALID_VALUE;
    }
}
