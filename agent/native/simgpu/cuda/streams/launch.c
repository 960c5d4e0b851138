/* Kernel launches. A kernel computes nothing; it only takes time. */
#include <string.h>

#include "../module.h"
#include "stream.h"

static CUresult launch(const CUlaunchConfig *config, CUfunction handle, void **parameters, void **extra,
                       CUstream default_stream) {
    ENTER_FOR(config ? config->hStream : NULL, LAUNCH_CALL_NS);
    REQUIRE(config);
    uint64_t threads = multiply((uint64_t)config->blockDimX * config->blockDimY, config->blockDimZ);
    REQUIRE(config->gridDimX && config->gridDimY && config->gridDimZ);
    REQUIRE(threads > 0 && threads <= MAX_THREADS_PER_BLOCK);
    FIND_STREAM(STREAM(config->hStream));
    TRY(function_load(handle, stream->context));
    FIND(function, KIND_FUNCTION, handle);
    struct work work;
    TRY(function_work(function, (unsigned[]){config->gridDimX, config->gridDimY, config->gridDimZ},
                      (unsigned[]){config->blockDimX, config->blockDimY, config->blockDimZ}, parameters,
                      extra, &work));
    return stream_submit(STREAM(config->hStream), work);
}

#define SHAPE                                                                                                \
    unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x, unsigned block_y, unsigned block_z, \
        unsigned shared_bytes, CUstream stream
#define CONFIG                                                                                               \
    (&(CUlaunchConfig){grid_x, grid_y, grid_z, block_x, block_y, block_z, shared_bytes, stream, NULL, 0})

WITH_TWIN(cuLaunchKernel, _ptsz, (CUfunction function, SHAPE, void **parameters, void **extra),
          launch(CONFIG, function, parameters, extra, default_stream))
WITH_TWIN(cuLaunchCooperativeKernel, _ptsz, (CUfunction function, SHAPE, void **parameters),
          launch(CONFIG, function, parameters, NULL, default_stream))
WITH_TWIN(cuLaunchKernelEx, _ptsz,
          (const CUlaunchConfig *config, CUfunction function, void **parameters, void **extra),
          launch(config, function, parameters, extra, default_stream))

/* The kernels compute nothing, so they need not start together. */
CUresult cuLaunchCooperativeKernelMultiDevice(CUDA_LAUNCH_PARAMS *launches, unsigned count, unsigned flags) {
    unsigned known = CUDA_COOPERATIVE_LAUNCH_MULTI_DEVICE_NO_PRE_LAUNCH_SYNC |
                     CUDA_COOPERATIVE_LAUNCH_MULTI_DEVICE_NO_POST_LAUNCH_SYNC;
    REQUIRE(launches && count > 0 && !(flags & ~known));
    for (const CUDA_LAUNCH_PARAMS *each = launches; each < launches + count; each++)
        REQUIRE(each->hStream && each->hStream != CU_STREAM_LEGACY && each->hStream != CU_STREAM_PER_THREAD);
    for (const CUDA_LAUNCH_PARAMS *each = launches; each < launches + count; each++)
        TRY(cuLaunchCooperativeKernel(each->function, each->gridDimX, each->gridDimY, each->gridDimZ,
                                      each->blockDimX, each->blockDimY, each->blockDimZ, each->sharedMemBytes,
                                      each->hStream, each->kernelParams));
    return CUDA_SUCCESS;
}

/* In CUDA 2 the shape of a block and the parameters were set on the function, ahead of its launch. */

CUresult cuFuncSetBlockShape(CUfunction handle, int x, int y, int z) {
    ENTER();
    REQUIRE(x > 0 && y > 0 && z > 0);
    FIND(function, KIND_FUNCTION, handle);
    memcpy(function->block, (unsigned[]){(unsigned)x, (unsigned)y, (unsigned)z}, sizeof function->block);
    return CUDA_SUCCESS;
}

CUresult cuParamSetSize(CUfunction handle, unsigned bytes) {
    ENTER();
    FIND(function, KIND_FUNCTION, handle);
    REQUIRE(bytes <= sizeof function->parameters);
    return CUDA_SUCCESS;
}

CUresult cuParamSetv(CUfunction handle, int offset, void *value, unsigned bytes) {
    ENTER();
    FIND(function, KIND_FUNCTION, handle);
    REQUIRE(value && offset >= 0 && (uint64_t)offset + bytes <= sizeof function->parameters);
    memcpy((char *)function->parameters + offset, value, bytes);
    return CUDA_SUCCESS;
}

static CUresult copy_function(CUfunction handle, struct function *copy) {
    ENTER();
    FIND(function, KIND_FUNCTION, handle);
    *copy = *function;
    return CUDA_SUCCESS;
}

CUresult cuLaunchGridAsync(CUfunction handle, int width, int height, CUstream stream) {
    REQUIRE(width > 0 && height > 0);
    struct function set;
    TRY(copy_function(handle, &set));
    void *extra[] = {CU_LAUNCH_PARAM_BUFFER_POINTER, set.parameters, CU_LAUNCH_PARAM_END};
    return cuLaunchKernel(handle, (unsigned)width, (unsigned)height, 1, set.block[0], set.block[1],
                          set.block[2], 0, stream, NULL, extra);
}

CUresult cuLaunchGrid(CUfunction handle, int width, int height) {
    return cuLaunchGridAsync(handle, width, height, CU_STREAM_LEGACY);
}

CUresult cuLaunch(CUfunction handle) {
    return cuLaunchGrid(handle, 1, 1);
}
