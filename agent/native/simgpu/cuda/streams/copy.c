/* Copies and sets. They run in their streams like kernels, and few move any data: see contents.h. */
#include "../memory/contents.h"
#include "stream.h"

enum path { OVER_BUS = BUS_BYTES_PER_NS, ON_CARD = CARD_BYTES_PER_NS };
enum manner { ASYNC, BLOCKING };

/* Virtual memory lets a transfer run on from one mapping into the next. */
static CUresult check_allocated(CUdeviceptr address, uint64_t bytes) {
    const struct range *range = range_find(address, 1);
    while (range && range->use == RANGE_MAPPING && !range_holds(range, address, bytes)) {
        bytes -= range->address + range->bytes - address;
        address = range->address + range->bytes;
        range = range_find(address, 1);
    }
    return range_holds(range, address, bytes) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

/* `to` and `from` are the ends that must lie in allocated memory, or NULL. */
static CUresult transfer(const CUdeviceptr *to, const CUdeviceptr *from, uint64_t bytes, enum path path,
                         enum manner manner, CUstream handle) {
    ENTER_FOR(handle, LAUNCH_CALL_NS);
    FIND_STREAM(handle);
    if (bytes == 0)
        return CUDA_SUCCESS;
    if (to)
        TRY(check_allocated(*to, bytes));
    if (from)
        TRY(check_allocated(*from, bytes));
    struct work work = {.duration_ns = COPY_LATENCY_NS + bytes / path, .demand = {1, (float)path / ON_CARD}};
    return manner == BLOCKING ? stream_run(handle, work) : stream_submit(handle, work);
}

static CUresult to_device(CUdeviceptr to, const void *from, size_t bytes, enum manner manner,
                          CUstream stream) {
    REQUIRE(from || bytes == 0);
    TRY(transfer(&to, NULL, bytes, OVER_BUS, manner, stream));
    if (manner == BLOCKING && bytes) {
        ENTER_THREAD(0);
        contents_write(to, from, bytes);
    }
    return CUDA_SUCCESS;
}

static CUresult to_host(void *to, CUdeviceptr from, size_t bytes, enum manner manner, CUstream stream) {
    REQUIRE(to || bytes == 0);
    TRY(transfer(NULL, &from, bytes, OVER_BUS, manner, stream));
    if (manner == BLOCKING) {
        ENTER_THREAD(0);
        contents_read(to, from, bytes);
    }
    return CUDA_SUCCESS;
}

/* Even the blocking forms of device-to-device copies and of sets return without waiting. */
static CUresult on_device(CUdeviceptr to, CUdeviceptr from, size_t bytes, enum manner manner,
                          CUstream stream) {
    (void)manner;
    return transfer(&to, &from, bytes, ON_CARD, ASYNC, stream);
}

static bool is_on_device(CUdeviceptr address) {
    CUresult entered __attribute__((cleanup(driver_leave))) = driver_enter();
    const struct range *range = entered == CUDA_SUCCESS ? range_find(address, 1) : NULL;
    return range && range->device;
}

static CUresult unified(CUdeviceptr to, CUdeviceptr from, size_t bytes, enum manner manner, CUstream stream) {
    REQUIRE((to && from) || bytes == 0);
    bool to_card = is_on_device(to), from_card = is_on_device(from);
    if (to_card && from_card)
        return on_device(to, from, bytes, manner, stream);
    return transfer(to_card ? &to : NULL, from_card ? &from : NULL, bytes, OVER_BUS, manner, stream);
}

/* Strided copies are timed, but their addresses are not checked. */
static CUresult strided(CUmemorytype to, CUmemorytype from, uint64_t bytes, enum manner manner,
                        CUstream stream) {
    REQUIRE(to && from && bytes < MAX_ALLOCATION_BYTES);
    if (to == CU_MEMORYTYPE_HOST || from == CU_MEMORYTYPE_HOST)
        return transfer(NULL, NULL, bytes, OVER_BUS, manner, stream);
    return transfer(NULL, NULL, bytes, ON_CARD, ASYNC, stream);
}

static CUresult copy_2d(const CUDA_MEMCPY2D *copy, enum manner manner, CUstream stream) {
    REQUIRE(copy);
    uint64_t bytes = multiply(copy->WidthInBytes, copy->Height);
    return strided(copy->dstMemoryType, copy->srcMemoryType, bytes, manner, stream);
}

static CUresult copy_3d(const CUDA_MEMCPY3D *copy, enum manner manner, CUstream stream) {
    REQUIRE(copy);
    uint64_t bytes = multiply(multiply(copy->WidthInBytes, copy->Height), copy->Depth);
    return strided(copy->dstMemoryType, copy->srcMemoryType, bytes, manner, stream);
}

static CUresult copy_3d_peer(const CUDA_MEMCPY3D_PEER *copy, enum manner manner, CUstream stream) {
    REQUIRE(copy);
    uint64_t bytes = multiply(multiply(copy->WidthInBytes, copy->Height), copy->Depth);
    if (copy->srcContext != copy->dstContext)
        return transfer(NULL, NULL, bytes, OVER_BUS, ASYNC, stream);
    return strided(copy->dstMemoryType, copy->srcMemoryType, bytes, manner, stream);
}

/* A copy on the card with an array at one end or both. As with strides, its bounds are not checked. */
static CUresult with_array(CUarray array, size_t offset, bool has_other_end, size_t bytes, CUstream stream) {
    CUDA_ARRAY3D_DESCRIPTOR shape;
    TRY(cuArray3DGetDescriptor_v2(&shape, array));
    REQUIRE(has_other_end && offset < MAX_ALLOCATION_BYTES);
    return strided(CU_MEMORYTYPE_ARRAY, CU_MEMORYTYPE_ARRAY, bytes, ASYNC, stream);
}

static CUresult batch(const CUdeviceptr *to, const CUdeviceptr *from, const size_t *sizes, size_t count,
                      bool has_options, size_t *failed, CUstream stream) {
    REQUIRE(to && from && sizes && count > 0 && has_options && stream != CU_STREAM_LEGACY);
    for (size_t i = 0; i < count; i++) {
        if (failed)
            *failed = i;
        TRY(unified(to[i], from[i], sizes[i], ASYNC, stream));
    }
    return CUDA_SUCCESS;
}

static CUmemorytype operand_type(const CUmemcpy3DOperand *operand) {
    if (operand->type == CU_MEMCPY_OPERAND_TYPE_ARRAY)
        return CU_MEMORYTYPE_ARRAY;
    return is_on_device(operand->op.ptr.ptr) ? CU_MEMORYTYPE_DEVICE : CU_MEMORYTYPE_HOST;
}

static CUresult batch_3d(const CUDA_MEMCPY3D_BATCH_OP *copies, size_t count, size_t *failed,
                         unsigned long long flags, CUstream stream) {
    REQUIRE(copies && count > 0 && flags == 0 && stream != CU_STREAM_LEGACY);
    for (size_t i = 0; i < count; i++) {
        const CUextent3D *extent = &copies[i].extent;
        if (failed)
            *failed = i;
        TRY(strided(operand_type(&copies[i].dst), operand_type(&copies[i].src),
                    multiply(multiply(extent->width, extent->height), extent->depth), ASYNC, stream));
    }
    return CUDA_SUCCESS;
}

static CUresult to_peer(CUdeviceptr to, CUcontext to_context, CUdeviceptr from, CUcontext from_context,
                        size_t bytes, enum manner manner, CUstream stream) {
    (void)manner;
    REQUIRE_OR(to_context && from_context, CUDA_ERROR_INVALID_CONTEXT);
    return transfer(&to, &from, bytes, to_context == from_context ? ON_CARD : OVER_BUS, ASYNC, stream);
}

static CUresult set(CUdeviceptr to, size_t element_bytes, size_t count, enum manner manner, CUstream stream) {
    (void)manner;
    REQUIRE(to % element_bytes == 0);
    return transfer(&to, NULL, multiply(count, element_bytes), ON_CARD, ASYNC, stream);
}

static CUresult set_2d(CUdeviceptr to, size_t pitch, size_t element_bytes, size_t width, size_t height,
                       enum manner manner, CUstream stream) {
    REQUIRE(height <= 1 || pitch >= multiply(width, element_bytes));
    return set(to, element_bytes, multiply(width, height), manner, stream);
}

/* Defines a blocking call, its asynchronous form, and the twins of both. */
#define UNWRAP(...) __VA_ARGS__
#define BOTH_MANNERS(name, async_name, parameters, function, ...)                                            \
    WITH_TWIN(name, _ptds, parameters, function(__VA_ARGS__, BLOCKING, default_stream))                      \
    WITH_TWIN(async_name, _ptsz, (UNWRAP parameters, CUstream stream),                                       \
              function(__VA_ARGS__, ASYNC, STREAM(stream)))

BOTH_MANNERS(cuMemcpy, cuMemcpyAsync, (CUdeviceptr to, CUdeviceptr from, size_t bytes), unified, to, from,
             bytes)
BOTH_MANNERS(cuMemcpyHtoD_v2, cuMemcpyHtoDAsync_v2, (CUdeviceptr to, const void *from, size_t bytes),
             to_device, to, from, bytes)
BOTH_MANNERS(cuMemcpyDtoH_v2, cuMemcpyDtoHAsync_v2, (void *to, CUdeviceptr from, size_t bytes), to_host, to,
             from, bytes)
BOTH_MANNERS(cuMemcpyDtoD_v2, cuMemcpyDtoDAsync_v2, (CUdeviceptr to, CUdeviceptr from, size_t bytes),
             on_device, to, from, bytes)
BOTH_MANNERS(cuMemcpyPeer, cuMemcpyPeerAsync,
             (CUdeviceptr to, CUcontext to_context, CUdeviceptr from, CUcontext from_context, size_t bytes),
             to_peer, to, to_context, from, from_context, bytes)
BOTH_MANNERS(cuMemcpy2D_v2, cuMemcpy2DAsync_v2, (const CUDA_MEMCPY2D *copy), copy_2d, copy)
BOTH_MANNERS(cuMemcpy3D_v2, cuMemcpy3DAsync_v2, (const CUDA_MEMCPY3D *copy), copy_3d, copy)
WITH_TWIN(cuMemcpy2DUnaligned_v2, _ptds, (const CUDA_MEMCPY2D *copy), copy_2d(copy, BLOCKING, default_stream))
BOTH_MANNERS(cuMemcpy3DPeer, cuMemcpy3DPeerAsync, (const CUDA_MEMCPY3D_PEER *copy), copy_3d_peer, copy)
WITH_TWIN(cuMemcpyDtoA_v2, _ptds, (CUarray to, size_t offset, CUdeviceptr from, size_t bytes),
          with_array(to, offset, from, bytes, default_stream))
WITH_TWIN(cuMemcpyAtoD_v2, _ptds, (CUdeviceptr to, CUarray from, size_t offset, size_t bytes),
          with_array(from, offset, to, bytes, default_stream))
WITH_TWIN(cuMemcpyAtoA_v2, _ptds,
          (CUarray to, size_t to_offset, CUarray from, size_t from_offset, size_t bytes),
          with_array(to, max_u64(to_offset, from_offset), from, bytes, default_stream))

#define BATCH                                                                                                \
    CUdeviceptr *to, CUdeviceptr *from, size_t *sizes, size_t count, CUmemcpyAttributes *options,            \
        size_t *option_starts, size_t option_count
#define HAS_OPTIONS (options && option_starts && option_count > 0)
WITH_TWIN(cuMemcpyBatchAsync, _ptsz, (BATCH, size_t *failed, CUstream stream),
          batch(to, from, sizes, count, HAS_OPTIONS, failed, STREAM(stream)))
WITH_TWIN(cuMemcpyBatchAsync_v2, _ptsz, (BATCH, CUstream stream),
          batch(to, from, sizes, count, HAS_OPTIONS, NULL, STREAM(stream)))
WITH_TWIN(cuMemcpyWithAttributesAsync, _ptsz,
          (CUdeviceptr to, CUdeviceptr from, size_t bytes, CUmemcpyAttributes *options, CUstream stream),
          batch(&to, &from, &bytes, 1, options, NULL, STREAM(stream)))
WITH_TWIN(cuMemcpy3DBatchAsync, _ptsz,
          (size_t count, CUDA_MEMCPY3D_BATCH_OP *copies, size_t *failed, unsigned long long flags,
           CUstream stream),
          batch_3d(copies, count, failed, flags, STREAM(stream)))
WITH_TWIN(cuMemcpy3DBatchAsync_v2, _ptsz,
          (size_t count, CUDA_MEMCPY3D_BATCH_OP *copies, unsigned long long flags, CUstream stream),
          batch_3d(copies, count, NULL, flags, STREAM(stream)))
WITH_TWIN(cuMemcpy3DWithAttributesAsync, _ptsz,
          (CUDA_MEMCPY3D_BATCH_OP * copy, unsigned long long flags, CUstream stream),
          batch_3d(copy, 1, NULL, flags, STREAM(stream)))

#define SETS(bits, type)                                                                                     \
    BOTH_MANNERS(cuMemsetD##bits##_v2, cuMemsetD##bits##Async, (CUdeviceptr to, type value, size_t count),   \
                 set, to, sizeof value, count)                                                               \
    BOTH_MANNERS(cuMemsetD2D##bits##_v2, cuMemsetD2D##bits##Async,                                           \
                 (CUdeviceptr to, size_t pitch, type value, size_t width, size_t height), set_2d, to, pitch, \
                 sizeof value, width, height)
SETS(8, unsigned char)
SETS(16, unsigned short)
SETS(32, unsigned)
