/* Memsets, and copies within one GPU. The driver runs them as kernels, so they wait for a turn.
 *
 * Copies to or from the host, or between GPUs, pass at once. They run on copy engines beside a neighbour's
 * kernels, so holding them would give the neighbour nothing and would delay the tenant's own input. */
#include "hooks/launch.h"

/* The GPU that the address is on, or CU_DEVICE_INVALID. */
static CUdevice device_of_address(CUdeviceptr address) {
    CUpointer_attribute questions[] = {CU_POINTER_ATTRIBUTE_MEMORY_TYPE, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL};
    unsigned type = 0;
    CUdevice device = CU_DEVICE_INVALID;
    driver.cuPointerGetAttributes(COUNT(questions), questions, (void *[]){&type, &device}, address);
    return type == CU_MEMORYTYPE_DEVICE ? device : CU_DEVICE_INVALID;
}

/* Each of these gives the bytes that a copy moves within one GPU. */

static uint64_t linear_bytes(CUdeviceptr to, CUdeviceptr from, uint64_t bytes) {
    CUdevice device = device_of_address(to);
    return device != CU_DEVICE_INVALID && device == device_of_address(from) ? bytes : 0;
}

static bool is_device_memory(CUmemorytype type, CUdeviceptr address) {
    return type == CU_MEMORYTYPE_UNIFIED ? device_of_address(address) != CU_DEVICE_INVALID
                                         : type != CU_MEMORYTYPE_HOST;
}

static uint64_t strided_bytes(CUmemorytype to_type, CUdeviceptr to, CUmemorytype from_type, CUdeviceptr from,
                              uint64_t bytes) {
    if (!is_device_memory(to_type, to) || !is_device_memory(from_type, from))
        return 0;
    /* The driver does not tell an array's GPU, so it is taken to be that of the other end. */
    return to_type == CU_MEMORYTYPE_ARRAY || from_type == CU_MEMORYTYPE_ARRAY ? bytes
                                                                              : linear_bytes(to, from, bytes);
}

#define STRIDED_BYTES(copy, depth)                                                                           \
    (copy ? strided_bytes(copy->dstMemoryType, copy->dstDevice, copy->srcMemoryType, copy->srcDevice,        \
                          mul_sat(mul_sat(copy->WidthInBytes, copy->Height), depth))                         \
          : 0)

static uint64_t batch_bytes(const CUdeviceptr *to, const CUdeviceptr *from, const size_t *sizes,
                            size_t count) {
    uint64_t bytes = 0;
    for (size_t i = 0; to && from && sizes && i < count; i++)
        bytes = add_sat(bytes, linear_bytes(to[i], from[i], sizes[i]));
    return bytes;
}

static CUmemorytype operand_type(const CUmemcpy3DOperand *operand) {
    return operand->type == CU_MEMCPY_OPERAND_TYPE_ARRAY ? CU_MEMORYTYPE_ARRAY : CU_MEMORYTYPE_UNIFIED;
}

/* An array's extent is in elements, which is near enough to tell large copies from small. */
static uint64_t batch_3d_bytes(const CUDA_MEMCPY3D_BATCH_OP *copies, size_t count) {
    uint64_t bytes = 0;
    for (size_t i = 0; copies && i < count; i++) {
        const CUDA_MEMCPY3D_BATCH_OP *copy = &copies[i];
        uint64_t volume = mul_sat(mul_sat(copy->extent.width, copy->extent.height), copy->extent.depth);
        bytes = add_sat(bytes, strided_bytes(operand_type(&copy->dst), copy->dst.op.ptr.ptr,
                                             operand_type(&copy->src), copy->src.op.ptr.ptr, volume));
    }
    return bytes;
}

/* To the gate, each call is a kernel whose grid is its size. */
#define GATED_COPY(function, parameters, arguments, bytes, stream)                                           \
    CUresult function parameters {                                                                           \
        REQUIRE(function);                                                                                   \
        uint64_t device_bytes = bytes, kernel = kernel_key(&driver.function, device_bytes);                  \
        if (device_bytes == 0 || batch_try_add(kernel, stream))                                              \
            return driver.function arguments;                                                                \
        struct admission admission = gate_enter(kernel, no_grid(), stream);                                  \
        return gate_leave(admission, driver.function arguments);                                             \
    }

#define UNWRAP(...) __VA_ARGS__
#define BLOCKING(function, parameters, arguments, bytes)                                                     \
    GATED_COPY(function, parameters, arguments, bytes, CU_STREAM_LEGACY)                                     \
    GATED_COPY(function##_ptds, parameters, arguments, bytes, CU_STREAM_PER_THREAD)
#define ASYNC(function, parameters, arguments, bytes)                                                        \
    GATED_COPY(function, (UNWRAP parameters, CUstream stream), (UNWRAP arguments, stream), bytes, stream)    \
    GATED_COPY(function##_ptsz, (UNWRAP parameters, CUstream stream), (UNWRAP arguments, stream), bytes,     \
               per_thread_stream(stream))
#define BOTH(blocking, async, ...) BLOCKING(blocking, __VA_ARGS__) ASYNC(async, __VA_ARGS__)

// clang-format off
#define SETS(bits, type)                                                                                     \
    BOTH(cuMemsetD##bits##_v2, cuMemsetD##bits##Async, (CUdeviceptr to, type value, size_t count),           \
         (to, value, count), mul_sat(count, sizeof value))                                                   \
    BOTH(cuMemsetD2D##bits##_v2, cuMemsetD2D##bits##Async,                                                   \
         (CUdeviceptr to, size_t pitch, type value, size_t width, size_t height),                            \
         (to, pitch, value, width, height), mul_sat(mul_sat(width, height), sizeof value))
SETS(8, unsigned char)
SETS(16, unsigned short)
SETS(32, unsigned)

BOTH(cuMemcpy, cuMemcpyAsync, (CUdeviceptr to, CUdeviceptr from, size_t size), (to, from, size),
     linear_bytes(to, from, size))
BOTH(cuMemcpyDtoD_v2, cuMemcpyDtoDAsync_v2, (CUdeviceptr to, CUdeviceptr from, size_t size), (to, from, size),
     linear_bytes(to, from, size))
BOTH(cuMemcpyPeer, cuMemcpyPeerAsync,
     (CUdeviceptr to, CUcontext to_context, CUdeviceptr from, CUcontext from_context, size_t size),
     (to, to_context, from, from_context, size), linear_bytes(to, from, size))

BOTH(cuMemcpy2D_v2, cuMemcpy2DAsync_v2, (const CUDA_MEMCPY2D *copy), (copy), STRIDED_BYTES(copy, 1))
BLOCKING(cuMemcpy2DUnaligned_v2, (const CUDA_MEMCPY2D *copy), (copy), STRIDED_BYTES(copy, 1))
BOTH(cuMemcpy3D_v2, cuMemcpy3DAsync_v2, (const CUDA_MEMCPY3D *copy), (copy), STRIDED_BYTES(copy, copy->Depth))
BOTH(cuMemcpy3DPeer, cuMemcpy3DPeerAsync, (const CUDA_MEMCPY3D_PEER *copy), (copy),
     STRIDED_BYTES(copy, copy->Depth))

BLOCKING(cuMemcpyDtoA_v2, (CUarray to, size_t to_offset, CUdeviceptr from, size_t size),
         (to, to_offset, from, size), size)
BLOCKING(cuMemcpyAtoD_v2, (CUdeviceptr to, CUarray from, size_t from_offset, size_t size),
         (to, from, from_offset, size), size)
BLOCKING(cuMemcpyAtoA_v2, (CUarray to, size_t to_offset, CUarray from, size_t from_offset, size_t size),
         (to, to_offset, from, from_offset, size), size)

#define BATCH                                                                                                \
    CUdeviceptr *to, CUdeviceptr *from, size_t *sizes, size_t count, CUmemcpyAttributes *options,            \
        size_t *option_starts, size_t option_count
#define BATCH_ARGUMENTS to, from, sizes, count, options, option_starts, option_count
ASYNC(cuMemcpyBatchAsync, (BATCH, size_t *failed), (BATCH_ARGUMENTS, failed),
      batch_bytes(to, from, sizes, count))
ASYNC(cuMemcpyBatchAsync_v2, (BATCH), (BATCH_ARGUMENTS), batch_bytes(to, from, sizes, count))
ASYNC(cuMemcpyWithAttributesAsync,
      (CUdeviceptr to, CUdeviceptr from, size_t size, CUmemcpyAttributes *options),
      (to, from, size, options), linear_bytes(to, from, size))

ASYNC(cuMemcpy3DBatchAsync,
      (size_t count, CUDA_MEMCPY3D_BATCH_OP *copies, size_t *failed, unsigned long long flags),
      (count, copies, failed, flags), batch_3d_bytes(copies, count))
ASYNC(cuMemcpy3DBatchAsync_v2, (size_t count, CUDA_MEMCPY3D_BATCH_OP *copies, unsigned long long flags),
      (count, copies, flags), batch_3d_bytes(copies, count))
ASYNC(cuMemcpy3DWithAttributesAsync, (CUDA_MEMCPY3D_BATCH_OP *copy, unsigned long long flags), (copy, flags),
      batch_3d_bytes(copy, 1))
// clang-format on
