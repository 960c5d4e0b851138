/* Arrays. The driver does not tell their size, so it is estimated from the descriptor. */
#include "memory/blocks.h"
#include "memory/quota.h"
#include "memory/vmm.h"

static uint64_t element_bytes(CUarray_format format, unsigned channels) {
    switch (format) {
    case CU_AD_FORMAT_UNSIGNED_INT8:
    case CU_AD_FORMAT_SIGNED_INT8:
        return channels;
    case CU_AD_FORMAT_UNSIGNED_INT16:
    case CU_AD_FORMAT_SIGNED_INT16:
    case CU_AD_FORMAT_HALF:
        return 2 * (uint64_t)channels;
    case CU_AD_FORMAT_UNSIGNED_INT32:
    case CU_AD_FORMAT_SIGNED_INT32:
    case CU_AD_FORMAT_FLOAT:
        return 4 * (uint64_t)channels;
    default:
        /* Block compression takes at most a byte a texel; no other format has channels over 16 bits. */
        if (format >= CU_AD_FORMAT_BC1_UNORM && format <= CU_AD_FORMAT_BC7_UNORM_SRGB)
            return 1;
        return 2 * (uint64_t)channels;
    }
}

static uint64_t extent_at(uint64_t extent, unsigned level) {
    return extent >> level ? extent >> level : 1;
}

static uint64_t array_bytes(const CUDA_ARRAY3D_DESCRIPTOR *shape, unsigned levels) {
    if (!shape || shape->Flags & (CUDA_ARRAY3D_SPARSE | CUDA_ARRAY3D_DEFERRED_MAPPING))
        return 0; /* backed later, by memory from cuMemCreate */
    bool layered = shape->Flags & (CUDA_ARRAY3D_LAYERED | CUDA_ARRAY3D_CUBEMAP);
    uint64_t texels = 0;
    for (unsigned level = 0; level == 0 || (level < levels && level < 32); level++) {
        uint64_t plane = mul_sat(extent_at(shape->Width, level), extent_at(shape->Height, level));
        texels = add_sat(texels, mul_sat(plane, extent_at(shape->Depth, layered ? 0 : level)));
    }
    return footprint(mul_sat(texels, element_bytes(shape->Format, shape->NumChannels)));
}

#define CREATE(handle, shape, levels, call)                                                                  \
    int gpu = current_gpu();                                                                                 \
    uint64_t bytes = array_bytes(shape, levels);                                                             \
    CUresult result = quota_reserve(gpu, bytes);                                                             \
    if (result != CUDA_SUCCESS)                                                                              \
        return result;                                                                                       \
    result = call;                                                                                           \
    return block_finish_alloc(result, result == CUDA_SUCCESS ? (uintptr_t)*handle : 0, gpu, bytes)

CUresult cuArrayCreate_v2(CUarray *array, const CUDA_ARRAY_DESCRIPTOR *flat) {
    REQUIRE(cuArrayCreate_v2);
    CUDA_ARRAY3D_DESCRIPTOR shape = {0};
    if (flat)
        shape = (CUDA_ARRAY3D_DESCRIPTOR){flat->Width, flat->Height, 0, flat->Format, flat->NumChannels, 0};
    CREATE(array, &shape, 1, driver.cuArrayCreate_v2(array, flat));
}

CUresult cuArray3DCreate_v2(CUarray *array, const CUDA_ARRAY3D_DESCRIPTOR *shape) {
    REQUIRE(cuArray3DCreate_v2);
    CREATE(array, shape, 1, driver.cuArray3DCreate_v2(array, shape));
}

CUresult cuMipmappedArrayCreate(CUmipmappedArray *array, const CUDA_ARRAY3D_DESCRIPTOR *shape,
                                unsigned levels) {
    REQUIRE(cuMipmappedArrayCreate);
    CREATE(array, shape, levels, driver.cuMipmappedArrayCreate(array, shape, levels));
}

#define DESTROY(call)                                                                                        \
    struct entry block = block_table_take((uintptr_t)array);                                                 \
    struct table tiles = vmm_take_tiles((uintptr_t)array);                                                   \
    return block_finish_free(vmm_finish_tiles(call, &tiles), block)

CUresult cuArrayDestroy(CUarray array) {
    REQUIRE(cuArrayDestroy);
    DESTROY(driver.cuArrayDestroy(array));
}

CUresult cuMipmappedArrayDestroy(CUmipmappedArray array) {
    REQUIRE(cuMipmappedArrayDestroy);
    DESTROY(driver.cuMipmappedArrayDestroy(array));
}
