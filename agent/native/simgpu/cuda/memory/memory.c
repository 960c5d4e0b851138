/* Allocations that belong to a context: plain, pitched, managed and pinned host memory. */
#include <sys/mman.h>

#include "../../cgroup.h"
#include "../graphs/capture.h"
#include "../graphs/graph.h"
#include "heap.h"
#include "pool.h"
#include "virtual.h"

struct allocation {
    struct range range;
    struct backing backing;
};

static struct context *owner_of(const struct range *range) {
    return (struct context *)range->object.owner;
}

static void finalize(void *object) {
    struct allocation *allocation = object;
    heap_give_back(owner_of(&allocation->range), allocation->backing);
    if (allocation->range.use != RANGE_PLAIN)
        munmap((void *)allocation->range.address, allocation->range.bytes);
}

CUresult cuMemAlloc_v2(CUdeviceptr *address, size_t bytes) {
    ENTER_TO_ALLOCATE();
    REQUIRE(address && bytes > 0);
    CURRENT_CONTEXT();
    TRY(capture_check_unsafe_call());
    TRY(device_begin_allocation(context->device, bytes));
    struct backing backing;
    TRY(heap_take(context, bytes, &backing));
    struct allocation *allocation = range_create(RANGE_PLAIN, sizeof *allocation, &context->object, bytes);
    if (!allocation) {
        heap_give_back(context, backing);
        return CUDA_ERROR_OUT_OF_MEMORY;
    }
    allocation->range.device = context->device;
    allocation->range.finalize = finalize;
    allocation->backing = backing;
    *address = allocation->range.address;
    return CUDA_SUCCESS;
}

CUresult cuMemAllocPitch_v2(CUdeviceptr *address, size_t *pitch, size_t width_bytes, size_t height,
                            unsigned element_bytes) {
    REQUIRE(pitch && (element_bytes == 4 || element_bytes == 8 || element_bytes == 16));
    REQUIRE_OR(width_bytes < MAX_ALLOCATION_BYTES, CUDA_ERROR_OUT_OF_MEMORY);
    size_t row_bytes = round_up(width_bytes, ALIGNMENT_BYTES);
    TRY(cuMemAlloc_v2(address, multiply(row_bytes, height)));
    *pitch = row_bytes;
    return CUDA_SUCCESS;
}

/* The host may read and write these, so they are real pages. Untouched, they cost nothing. */
static CUresult map_host(struct context *context, enum range_use use, size_t bytes,
                         struct allocation **allocation) {
    TRY(capture_check_unsafe_call());
    void *pages =
        mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    REQUIRE_OR(pages != MAP_FAILED, CUDA_ERROR_OUT_OF_MEMORY);
    *allocation = range_create_at(use, sizeof **allocation, &context->object, (uintptr_t)pages, bytes);
    if (!*allocation) {
        munmap(pages, bytes);
        return CUDA_ERROR_OUT_OF_MEMORY;
    }
    (*allocation)->range.finalize = finalize;
    return CUDA_SUCCESS;
}

/* Managed memory may exceed the card. It is resident, as if touched, if it fits; else it stays on the host.
 */
CUresult cuMemAllocManaged(CUdeviceptr *address, size_t bytes, unsigned flags) {
    ENTER_TO_ALLOCATE();
    REQUIRE(address && bytes > 0 && (flags == CU_MEM_ATTACH_GLOBAL || flags == CU_MEM_ATTACH_HOST));
    CURRENT_CONTEXT();
    TRY(device_begin_allocation(context->device, bytes));
    struct allocation *allocation;
    TRY(map_host(context, RANGE_MANAGED, bytes, &allocation));
    if (heap_take(context, bytes, &allocation->backing) == CUDA_SUCCESS)
        allocation->range.device = context->device;
    *address = allocation->range.address;
    return CUDA_SUCCESS;
}

static struct range *range_at(CUdeviceptr address) {
    struct range *range = range_find(address, 1);
    return range && range->address == address ? range : NULL;
}

static CUresult release(struct range *range, const struct stream *stream) {
    REQUIRE(range);
    switch (range->use) {
    case RANGE_PLAIN:
    case RANGE_MANAGED:
        object_destroy(&range->object);
        return CUDA_SUCCESS;
    case RANGE_POOL:
        pool_free(range, stream);
        return CUDA_SUCCESS;
    case RANGE_GRAPH:
        return graph_memory_free(range);
    default:
        return CUDA_ERROR_INVALID_VALUE;
    }
}

/* Waits for the context's queued work, which may still use the memory, unless that is a pool's or a graph's.
 */
CUresult cuMemFree_v2(CUdeviceptr address) {
    ENTER_FOR(NULL, MEMORY_CALL_NS);
    if (address == 0)
        return CUDA_SUCCESS;
    TRY(capture_check_unsafe_call());
    const struct range *range = range_at(address);
    if (range && (range->use == RANGE_PLAIN || range->use == RANGE_MANAGED))
        TRY(context_block(owner_of(range), owner_of(range)->tickets, 0));
    return release(range_at(address), NULL);
}

static CUresult free_async(CUdeviceptr address, CUstream handle) {
    ENTER();
    USE_STREAM(handle);
    if (address == 0)
        return CUDA_SUCCESS;
    struct range *range = range_at(address);
    if (range && stream->capture)
        return graph_add_free(capture_graph(stream), address, NULL);
    return release(range, stream);
}

WITH_TWIN(cuMemFreeAsync, _ptsz, (CUdeviceptr address, CUstream stream), free_async(address, STREAM(stream)))

CUresult cuMemGetInfo_v2(size_t *free_bytes, size_t *total_bytes) {
    ENTER();
    CURRENT_CONTEXT();
    struct device *device = context->device;
    sharing_collect();
    seat_sweep(device->seat);
    struct room room = cgroup_room(device->card, &device->seat->view, device->seat->cgroup);
    if (free_bytes)
        *free_bytes = min_u64(room.free_bytes, device_allowance_bytes(device));
    if (total_bytes)
        *total_bytes = room.total_bytes;
    return CUDA_SUCCESS;
}

CUresult cuMemHostAlloc(void **pointer, size_t bytes, unsigned flags) {
    ENTER();
    unsigned known = CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP | CU_MEMHOSTALLOC_WRITECOMBINED;
    REQUIRE(pointer && bytes > 0 && !(flags & ~known));
    CURRENT_CONTEXT();
    struct allocation *allocation;
    TRY(map_host(context, RANGE_HOST, bytes, &allocation));
    *pointer = (void *)allocation->range.address;
    return CUDA_SUCCESS;
}

CUresult cuMemAllocHost_v2(void **pointer, size_t bytes) {
    return cuMemHostAlloc(pointer, bytes, 0);
}

CUresult cuMemHostRegister_v2(void *pointer, size_t bytes, unsigned flags) {
    ENTER();
    REQUIRE(pointer && bytes > 0 && flags < 2 * CU_MEMHOSTREGISTER_READ_ONLY);
    CURRENT_CONTEXT();
    REQUIRE_OR(!range_find((uintptr_t)pointer, bytes), CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED);
    void *range =
        range_create_at(RANGE_REGISTERED, sizeof(struct range), &context->object, (uintptr_t)pointer, bytes);
    return range ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
}

static CUresult release_host(void *pointer, enum range_use use, CUresult otherwise) {
    ENTER();
    TRY(capture_check_unsafe_call());
    struct range *range = range_at((uintptr_t)pointer);
    REQUIRE_OR(range && range->use == use, otherwise);
    object_destroy(&range->object);
    return CUDA_SUCCESS;
}

CUresult cuMemFreeHost(void *pointer) {
    return pointer ? release_host(pointer, RANGE_HOST, CUDA_ERROR_INVALID_VALUE) : CUDA_SUCCESS;
}

CUresult cuMemHostUnregister(void *pointer) {
    return release_host(pointer, RANGE_REGISTERED, CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED);
}

CUresult cuMemHostGetDevicePointer_v2(CUdeviceptr *address, void *pointer, unsigned flags) {
    ENTER();
    const struct range *range = range_find((uintptr_t)pointer, 1);
    REQUIRE(address && flags == 0 && range && (range->use == RANGE_HOST || range->use == RANGE_REGISTERED));
    *address = (uintptr_t)pointer;
    return CUDA_SUCCESS;
}
