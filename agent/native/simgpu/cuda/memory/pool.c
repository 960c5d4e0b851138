#include "pool.h"

#include "../graphs/capture.h"
#include "../graphs/graph.h"

#define GROWTH_BYTES (32 * MIB)

/* A pool is only its totals, so it never fragments. */
struct pool {
    struct object object;
    LIST_ENTRY(pool) link;
    struct device *device; /* NULL on the host */
    CUmemPoolProps properties;
    bool is_default, is_current; /* for its location and type */
    bool destroyed;              /* it lingers until its last allocation is freed */
    int reuse_policies[CU_MEMPOOL_ATTR_REUSE_ALLOW_INTERNAL_DEPENDENCIES + 1];
    uint64_t release_threshold_bytes;
    uint64_t reserved_bytes, reserved_high_bytes;
    uint64_t used_bytes, used_high_bytes;

    /* Frees that the card may not have reached. Later work may reuse them, but they cannot be given back. */
    uint64_t freeing_bytes;
    struct tickets freeing_tickets;
    struct queue *freeing_queue;
    CUstream freeing_stream;
};

struct pooled {
    struct range range;
    struct pool *pool;
};

static LIST_HEAD(, pool) pools;

static bool is_managed(const CUmemPoolProps *properties) {
    return properties->allocType == CU_MEM_ALLOCATION_TYPE_MANAGED;
}

static CUresult locate(const CUmemPoolProps *properties, struct device **device) {
    REQUIRE(is_managed(properties) || properties->allocType == CU_MEM_ALLOCATION_TYPE_PINNED);
    *device = NULL;
    if (is_managed(properties) && properties->location.type == CU_MEM_LOCATION_TYPE_NONE)
        return CUDA_SUCCESS;
    return device_at(&properties->location, device);
}

static CUresult create(const CUmemPoolProps *properties, struct pool **created) {
    struct device *device;
    TRY(locate(properties, &device));
    CREATE(pool, KIND_POOL, NULL);
    pool->device = device;
    pool->properties = *properties;
    for (size_t i = 0; i < COUNT_OF(pool->reuse_policies); i++)
        pool->reuse_policies[i] = 1;
    LIST_INSERT_HEAD(&pools, pool, link);
    *created = pool;
    return CUDA_SUCCESS;
}

static bool belongs_at(const struct pool *pool, const CUmemPoolProps *place) {
    const CUmemLocation *a = &pool->properties.location, *b = &place->location;
    bool has_id = b->type != CU_MEM_LOCATION_TYPE_NONE && b->type != CU_MEM_LOCATION_TYPE_HOST;
    return pool->properties.allocType == place->allocType && a->type == b->type &&
           (!has_id || a->id == b->id);
}

/* Each location has a default pool of each type, which is also its current one until another is set. */
static CUresult pool_at(const CUmemPoolProps *place, bool current, struct pool **found) {
    *found = NULL;
    for (struct pool *pool = LIST_FIRST(&pools); pool; pool = LIST_NEXT(pool, link))
        if (belongs_at(pool, place) && ((current && pool->is_current) || (pool->is_default && !*found)))
            *found = pool;
    if (!*found) {
        TRY(create(place, found));
        (*found)->is_default = true;
    }
    return CUDA_SUCCESS;
}

#define ON_DEVICE(ordinal) (&(CUmemLocation){.type = CU_MEM_LOCATION_TYPE_DEVICE, .id = (ordinal)})

#define FIND_POOL(handle)                                                                                    \
    struct pool *pool = object_find(KIND_POOL, handle);                                                      \
    REQUIRE(pool && !pool->destroyed)

static void trim(struct pool *pool, uint64_t keep_bytes) {
    if (keep_bytes >= pool->reserved_bytes)
        return;
    if (pool->freeing_bytes && queue_are_done(pool->freeing_queue, &pool->freeing_tickets))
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

/* A free that is still queued on another stream serves only if the driver may make this one wait for it. */
static bool may_reuse_frees(const struct pool *pool, const struct stream *stream) {
    return pool->reuse_policies[CU_MEMPOOL_ATTR_REUSE_ALLOW_INTERNAL_DEPENDENCIES] || !pool->freeing_bytes ||
           pool->freeing_stream == stream->object.handle ||
           queue_are_done(pool->freeing_queue, &pool->freeing_tickets);
}

static CUresult allocate(CUdeviceptr *address, size_t bytes, struct pool *pool, const struct stream *stream) {
    REQUIRE(address);
    *address = 0;
    if (bytes == 0)
        return CUDA_SUCCESS;
    /* Managed memory is resident, as if touched, on the first card that it serves. */
    if (is_managed(&pool->properties) && !pool->device && pool->reserved_bytes == 0)
        pool->device = stream->context->device;
    TRY(device_begin_allocation(pool->device, bytes));
    if (stream->capture)
        return graph_add_allocation(capture_graph(stream), &pool->properties, bytes, address, NULL);

    uint64_t rounded_bytes = round_up(bytes, ALIGNMENT_BYTES);
    bool reuses = may_reuse_frees(pool, stream);
    TRY(grow(pool, pool->used_bytes + (reuses ? 0 : pool->freeing_bytes) + rounded_bytes));
    struct pooled *pooled = range_create(RANGE_POOL, sizeof *pooled, NULL, bytes);
    REQUIRE_OR(pooled, CUDA_ERROR_OUT_OF_MEMORY);
    pooled->range.device = pool->device;
    pooled->pool = pool;
    pool->used_bytes += rounded_bytes;
    pool->used_high_bytes = max_u64(pool->used_high_bytes, pool->used_bytes);
    if (reuses)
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
            pool->freeing_tickets = (struct tickets){0};
        pool->freeing_queue = stream_queue(stream);
        pool->freeing_stream = stream->object.handle;
        tickets_add(&pool->freeing_tickets, stream->ticket);
        pool->freeing_bytes += rounded_bytes;
    }
    end_if_finished(pool);
}

static CUresult allocate_from_current(CUdeviceptr *address, size_t bytes, CUstream handle) {
    ENTER_TO_ALLOCATE();
    USE_STREAM(handle);
    CUmemPoolProps place = {.allocType = CU_MEM_ALLOCATION_TYPE_PINNED,
                            .location = *ON_DEVICE(stream->context->device->ordinal)};
    struct pool *pool;
    TRY(pool_at(&place, true, &pool));
    return allocate(address, bytes, pool, stream);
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
    REQUIRE(handle && properties);
    struct pool *pool;
    TRY(create(properties, &pool));
    *handle = pool->object.handle;
    return CUDA_SUCCESS;
}

CUresult cuMemPoolDestroy(CUmemoryPool handle) {
    ENTER();
    FIND_POOL(handle);
    REQUIRE(!pool->is_default);
    pool->is_current = false;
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

static CUresult get_pool(CUmemoryPool *handle, const CUmemLocation *location, CUmemAllocationType type,
                         bool current) {
    ENTER();
    REQUIRE(handle && location);
    struct pool *pool;
    TRY(pool_at(&(CUmemPoolProps){.allocType = type, .location = *location}, current, &pool));
    *handle = pool->object.handle;
    return CUDA_SUCCESS;
}

CUresult cuMemGetDefaultMemPool(CUmemoryPool *handle, CUmemLocation *location, CUmemAllocationType type) {
    return get_pool(handle, location, type, false);
}

CUresult cuMemGetMemPool(CUmemoryPool *handle, CUmemLocation *location, CUmemAllocationType type) {
    return get_pool(handle, location, type, true);
}

CUresult cuMemSetMemPool(CUmemLocation *location, CUmemAllocationType type, CUmemoryPool handle) {
    ENTER();
    REQUIRE(location);
    FIND_POOL(handle);
    CUmemPoolProps place = {.allocType = type, .location = *location};
    struct pool *former;
    TRY(pool_at(&place, true, &former));
    REQUIRE(belongs_at(pool, &place));
    former->is_current = false;
    pool->is_current = true;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetDefaultMemPool(CUmemoryPool *handle, CUdevice ordinal) {
    return get_pool(handle, ON_DEVICE(ordinal), CU_MEM_ALLOCATION_TYPE_PINNED, false);
}

CUresult cuDeviceGetMemPool(CUmemoryPool *handle, CUdevice ordinal) {
    return get_pool(handle, ON_DEVICE(ordinal), CU_MEM_ALLOCATION_TYPE_PINNED, true);
}

CUresult cuDeviceSetMemPool(CUdevice ordinal, CUmemoryPool handle) {
    return cuMemSetMemPool(ON_DEVICE(ordinal), CU_MEM_ALLOCATION_TYPE_PINNED, handle);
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
