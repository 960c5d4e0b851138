/* Kernel launches. A kernel computes nothing; it only takes time. */
#include "module.h"
#include "stream.h"

static CUresult launch(const CUlaunchConfig *config, CUfunction handle, void **parameters, void **extra,
                       CUstream default_stream) {
    ENTER();
    REQUIRE(config);
    uint64_t threads = multiply((uint64_t)config->blockDimX * config->blockDimY, config->blockDimZ);
    REQUIRE(config->gridDimX && config->gridDimY && config->gridDimZ);
    REQUIRE(threads > 0 && threads <= MAX_THREADS_PER_BLOCK);
    FIND_STREAM(STREAM(config->hStream));
    FIND(function, KIND_FUNCTION, handle);
    TRY(function_load(function, stream->context));
    struct work work;
    TRY(function_work(function, parameters, extra, &work));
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
