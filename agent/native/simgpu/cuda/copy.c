/* Copies and sets. They take their turn in the queue like kernels, and move no data. */
#include "range.h"
#include "stream.h"

#define LATENCY_NS (2 * US)

enum path { OVER_BUS = 25, ON_CARD = 1000 }; /* in bytes per nanosecond, which is GB/s */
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
    ENTER();
    FIND_STREAM(handle);
    if (bytes == 0)
        return CUDA_SUCCESS;
    if (to)
        TRY(check_allocated(*to, bytes));
    if (from)
        TRY(check_allocated(*from, bytes));
    struct work work = {.duration_ns = LATENCY_NS + bytes / path};
    return manner == BLOCKING ? stream_run(handle, work) : stream_submit(handle, work);
}

static CUresult to_device(CUdeviceptr to, const void *from, size_t bytes, enum manner manner,
                          CUstream stream) {
    REQUIRE(from || bytes == 0);
    return transfer(&to, NULL, bytes, OVER_BUS, manner, stream);
}

static CUresult to_host(void *to, CUdeviceptr from, size_t bytes, enum manner manner, CUstream stream) {
    REQUIRE(to || bytes == 0);
    return transfer(NULL, &from, bytes, OVER_BUS, manner, stream);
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

static CUresult to_peer(CUdeviceptr to, CUcontext to_context, CUdeviceptr from, CUcontext from_context,
                        size_t bytes, enum manner manner, CUstream stream) {
    (void)manner;
    REQUIRE_OR(to_context && from_context, CUDA_ERROR_INVALID_CONTEXT);
    return transfer(&to, &from, bytes, OVER_BUS, ASYNC, stream);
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

#define SETS(bits, type)                                                                                     \
    BOTH_MANNERS(cuMemsetD##bits##_v2, cuMemsetD##bits##Async, (CUdeviceptr to, type value, size_t count),   \
                 set, to, sizeof value, count)                                                               \
    BOTH_MANNERS(cuMemsetD2D##bits##_v2, cuMemsetD2D##bits##Async,                                           \
                 (CUdeviceptr to, size_t pitch, type value, size_t width, size_t height), set_2d, to, pitch, \
                 sizeof value, width, height)
SETS(8, unsigned char)
SETS(16, unsigned short)
SETS(32, unsigned)
