/* Kernel launches. A kernel computes nothing; it only takes time. */
#include <string.h>

#include "module.h"
#include "stream.h"

#define PLAIN_KERNEL_NS (5 * US)

/* Parameters come either as pointers to each, or packed in a buffer that `extra` names. */
static const void *first_parameter(void **parameters, void **extra) {
    if (parameters)
        return parameters[0];
    for (; extra && extra[0] != CU_LAUNCH_PARAM_END; extra += 2)
        if (extra[0] == CU_LAUNCH_PARAM_BUFFER_POINTER)
            return extra[1];
    return NULL;
}

static CUresult launch(const CUlaunchConfig *config, CUfunction handle, void **parameters, void **extra,
                       CUstream default_stream) {
    ENTER();
    REQUIRE(config && !(parameters && extra));
    uint64_t threads = multiply((uint64_t)config->blockDimX * config->blockDimY, config->blockDimZ);
    REQUIRE(config->gridDimX && config->gridDimY && config->gridDimZ);
    REQUIRE(threads > 0 && threads <= MAX_THREADS_PER_BLOCK);
    FIND_STREAM(STREAM(config->hStream));
    FIND(function, KIND_FUNCTION, handle);
    const struct object *home = function->object.owner->owner;
    REQUIRE_OR(!home || home == &stream->context->object, CUDA_ERROR_INVALID_HANDLE);

    struct work work = {.duration_ns = PLAIN_KERNEL_NS, .kernels = 1};
    if (function->spins) {
        const void *duration_ns = first_parameter(parameters, extra);
        REQUIRE(duration_ns);
        memcpy(&work.duration_ns, duration_ns, sizeof work.duration_ns);
    }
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
