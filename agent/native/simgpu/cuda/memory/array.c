/* Arrays and mipmapped arrays. Their rows are padded, so they cost more than their descriptors suggest. */
#include <string.h>

#include "../graphs/capture.h"
#include "heap.h"
#include "virtual.h"

#define MAX_EXTENT (UINT64_C(1) << 17)
#define ROW_ALIGNMENT_BYTES 64

struct array {
    struct object object; /* owns the tiles */
    CUDA_ARRAY3D_DESCRIPTOR descriptor;
    struct backing backing;
};

/* Physical memory that is mapped into a region of an array. Regions are the same or apart, never overlapping.
 */
struct tiles {
    struct object object;
    struct physical *physical;
    __typeof__(((CUarrayMapInfo *)0)->subresource) region;
};

/* 0 for the block-compressed, planar and normalised formats, which are not modelled. */
static unsigned channel_bytes(CUarray_format format) {
    switch (format) {
    case CU_AD_FORMAT_UNSIGNED_INT8:
    case CU_AD_FORMAT_SIGNED_INT8:
        return 1;
    case CU_AD_FORMAT_UNSIGNED_INT16:
    case CU_AD_FORMAT_SIGNED_INT16:
    case CU_AD_FORMAT_HALF:
        return 2;
    case CU_AD_FORMAT_UNSIGNED_INT32:
    case CU_AD_FORMAT_SIGNED_INT32:
    case CU_AD_FORMAT_FLOAT:
        return 4;
    default:
        return 0;
    }
}

/* Each level halves every extent but a count of layers or faces. Levels past 1 x 1 x 1 are dropped. */
static uint64_t footprint_bytes(const CUDA_ARRAY3D_DESCRIPTOR *shape, unsigned levels) {
    bool layered = shape->Flags & (CUDA_ARRAY3D_LAYERED | CUDA_ARRAY3D_CUBEMAP);
    uint64_t element_bytes = channel_bytes(shape->Format) * shape->NumChannels, bytes = 0;
    uint64_t longest = max_u64(max_u64(shape->Width, shape->Height), layered ? 0 : shape->Depth);
    for (unsigned level = 0; level < max_u64(levels, 1) && longest >> level; level++) {
        uint64_t row_bytes = round_up(max_u64(shape->Width >> level, 1) * element_bytes, ROW_ALIGNMENT_BYTES);
        uint64_t depth = layered ? shape->Depth : shape->Depth >> level;
        bytes += row_bytes * max_u64(shape->Height >> level, 1) * max_u64(depth, 1);
    }
    return bytes;
}

static void finalize(void *object) {
    struct array *array = object;
    heap_give_back((struct context *)array->object.owner, array->backing);
}

static CUresult create(enum kind kind, void **handle, const CUDA_ARRAY3D_DESCRIPTOR *shape, unsigned levels) {
    ENTER_TO_ALLOCATE();
    REQUIRE(handle && shape && shape->Width > 0);
    REQUIRE(max_u64(max_u64(shape->Width, shape->Height), shape->Depth) <= MAX_EXTENT);
    REQUIRE(shape->NumChannels == 1 || shape->NumChannels == 2 || shape->NumChannels == 4);
    REQUIRE_OR(channel_bytes(shape->Format), CUDA_ERROR_NOT_SUPPORTED);
    CURRENT_CONTEXT();
    TRY(capture_check_unsafe_call());
    struct backing backing = {0};
    if (!(shape->Flags & (CUDA_ARRAY3D_SPARSE | CUDA_ARRAY3D_DEFERRED_MAPPING))) {
        uint64_t bytes = footprint_bytes(shape, levels);
        TRY(device_begin_allocation(context->device, bytes));
        TRY(heap_take(context, bytes, &backing));
    }
    struct array *array = object_create(kind, sizeof *array, &context->object);
    if (!array) {
        heap_give_back(context, backing);
        return CUDA_ERROR_OUT_OF_MEMORY;
    }
    array->object.finalize = finalize;
    array->descriptor = *shape;
    array->backing = backing;
    *handle = array->object.handle;
    return CUDA_SUCCESS;
}

static CUresult destroy(enum kind kind, const void *handle) {
    ENTER();
    FIND(array, kind, handle);
    TRY(capture_check_unsafe_call());
    object_destroy(&array->object);
    return CUDA_SUCCESS;
}

CUresult cuArrayCreate_v2(CUarray *handle, const CUDA_ARRAY_DESCRIPTOR *flat) {
    REQUIRE(flat);
    CUDA_ARRAY3D_DESCRIPTOR shape = {.Width = flat->Width,
                                     .Height = flat->Height,
                                     .Format = flat->Format,
                                     .NumChannels = flat->NumChannels};
    return create(KIND_ARRAY, (void **)handle, &shape, 1);
}

CUresult cuArray3DCreate_v2(CUarray *handle, const CUDA_ARRAY3D_DESCRIPTOR *shape) {
    return create(KIND_ARRAY, (void **)handle, shape, 1);
}

CUresult cuMipmappedArrayCreate(CUmipmappedArray *handle, const CUDA_ARRAY3D_DESCRIPTOR *shape,
                                unsigned levels) {
    return create(KIND_MIPMAPPED_ARRAY, (void **)handle, shape, levels);
}

CUresult cuArrayDestroy(CUarray handle) {
    return destroy(KIND_ARRAY, handle);
}

CUresult cuMipmappedArrayDestroy(CUmipmappedArray handle) {
    return destroy(KIND_MIPMAPPED_ARRAY, handle);
}

CUresult cuArray3DGetDescriptor_v2(CUDA_ARRAY3D_DESCRIPTOR *shape, CUarray handle) {
    ENTER();
    REQUIRE(shape);
    FIND(array, KIND_ARRAY, handle);
    *shape = array->descriptor;
    return CUDA_SUCCESS;
}

CUresult cuArrayGetDescriptor_v2(CUDA_ARRAY_DESCRIPTOR *shape, CUarray handle) {
    REQUIRE(shape);
    CUDA_ARRAY3D_DESCRIPTOR whole;
    TRY(cuArray3DGetDescriptor_v2(&whole, handle));
    REQUIRE(whole.Depth == 0);
    *shape = (CUDA_ARRAY_DESCRIPTOR){whole.Width, whole.Height, whole.Format, whole.NumChannels};
    return CUDA_SUCCESS;
}

static void finalize_tiles(void *object) {
    struct physical *physical = ((struct tiles *)object)->physical;
    physical->mappings--;
    physical_end_if_unused(physical);
}

static void unmap_region(struct array *array, const CUarrayMapInfo *change, const struct tiles *kept) {
    bool whole = array->descriptor.Flags & CUDA_ARRAY3D_DEFERRED_MAPPING;
    for (struct object *each = LIST_FIRST(&array->object.children), *next; each; each = next) {
        const struct tiles *tiles = (struct tiles *)each;
        next = LIST_NEXT(each, siblings);
        if (tiles != kept &&
            (whole || memcmp(&tiles->region, &change->subresource, sizeof tiles->region) == 0))
            object_destroy(each);
    }
}

static CUresult change_mapping(const CUarrayMapInfo *change) {
    bool mipmapped = change->resourceType == CU_RESOURCE_TYPE_MIPMAPPED_ARRAY;
    FIND(array, mipmapped ? KIND_MIPMAPPED_ARRAY : KIND_ARRAY, change->resource.array);
    REQUIRE(array->descriptor.Flags & (CUDA_ARRAY3D_SPARSE | CUDA_ARRAY3D_DEFERRED_MAPPING));
    if (change->memOperationType == CU_MEM_OPERATION_TYPE_UNMAP) {
        unmap_region(array, change, NULL);
        return CUDA_SUCCESS;
    }
    FIND_PHYSICAL(change->memHandle.memHandle);
    REQUIRE(change->memOperationType == CU_MEM_OPERATION_TYPE_MAP);
    REQUIRE(physical->properties.allocFlags.usage & CU_MEM_CREATE_USAGE_TILE_POOL);
    CREATE(tiles, KIND_TILES, &array->object);
    tiles->object.finalize = finalize_tiles;
    tiles->physical = physical;
    memcpy(&tiles->region, &change->subresource, sizeof tiles->region);
    physical->mappings++;
    unmap_region(array, change, tiles);
    return CUDA_SUCCESS;
}

static CUresult change_mappings(const CUarrayMapInfo *changes, unsigned count, CUstream handle) {
    ENTER();
    REQUIRE(changes);
    USE_STREAM(handle);
    TRY(capture_forbid_on(stream));
    for (unsigned i = 0; i < count; i++)
        TRY(change_mapping(&changes[i]));
    return CUDA_SUCCESS;
}

WITH_TWIN(cuMemMapArrayAsync, _ptsz, (CUarrayMapInfo * changes, unsigned count, CUstream stream),
          change_mappings(changes, count, STREAM(stream)))
