/* The work that a kernel node or a copy node stands for. */
#include "../module.h"
#include "graph.h"

CUresult graph_kernel_work(const CUDA_KERNEL_NODE_PARAMS_v3 *kernel, struct work *work) {
    FIND(function, KIND_FUNCTION, kernel->func ? kernel->func : (CUfunction)kernel->kern);
    const unsigned grid[] = {kernel->gridDimX, kernel->gridDimY, kernel->gridDimZ};
    const unsigned block[] = {kernel->blockDimX, kernel->blockDimY, kernel->blockDimZ};
    uint64_t threads = multiply((uint64_t)block[0] * block[1], block[2]);
    REQUIRE(grid[0] && grid[1] && grid[2] && threads > 0 && threads <= MAX_THREADS_PER_BLOCK);
    return function_work(function, grid, block, kernel->kernelParams, kernel->extra, work);
}

/* Gives NULL for an end on the host. An array is taken to be on the card that runs the node. */
static CUresult locate(CUmemorytype type, CUdeviceptr address, const struct context *context,
                       const struct device **device) {
    const struct range *range = range_find(address, 1);
    switch (type) {
    case CU_MEMORYTYPE_HOST:
        *device = NULL;
        return CUDA_SUCCESS;
    case CU_MEMORYTYPE_ARRAY:
        *device = context->device;
        return CUDA_SUCCESS;
    case CU_MEMORYTYPE_DEVICE:
    case CU_MEMORYTYPE_UNIFIED:
        REQUIRE(range || type == CU_MEMORYTYPE_UNIFIED);
        *device = range ? range->device : NULL;
        return CUDA_SUCCESS;
    default:
        return CUDA_ERROR_INVALID_VALUE;
    }
}

CUresult graph_copy_work(const CUDA_MEMCPY3D *copy, CUcontext handle, struct work *work,
                         struct copy_shape *shape) {
    FIND_OR(context, KIND_CONTEXT, handle, CUDA_ERROR_INVALID_VALUE);
    uint64_t bytes = multiply(multiply(copy->WidthInBytes, copy->Height), copy->Depth);
    REQUIRE(bytes > 0 && bytes < MAX_ALLOCATION_BYTES);
    TRY(locate(copy->dstMemoryType, copy->dstDevice, context, &shape->to));
    TRY(locate(copy->srcMemoryType, copy->srcDevice, context, &shape->from));
    shape->is_linear = copy->Height == 1 && copy->Depth == 1;
    unsigned rate = shape->to && shape->to == shape->from ? CARD_BYTES_PER_NS : BUS_BYTES_PER_NS;
    *work = (struct work){.duration_ns = COPY_LATENCY_NS + bytes / rate,
                          .demand = {1, (float)rate / CARD_BYTES_PER_NS}};
    return CUDA_SUCCESS;
}
