/* The calls that start kernels. Each is split in two so that the common case stays a test and a jump. */
#include "gate.h"

/* `parameters` and `arguments` are in parentheses. The kernel's parameters are passed on unread. */
#define GATED(function, parameters, arguments, kernel, stream)                                               \
    static __attribute__((noinline)) CUresult gated_##function parameters {                                  \
        REQUIRE(function);                                                                                   \
        struct pass pass = gate_enter(kernel, stream);                                                       \
        return gate_leave(pass, driver.function arguments);                                                  \
    }                                                                                                        \
    CUresult function parameters {                                                                           \
        if (gate_waves_through(kernel) && driver.function)                                                   \
            return driver.function arguments;                                                                \
        return gated_##function arguments;                                                                   \
    }

#define WITH_TWIN(function, parameters, arguments, kernel, stream)                                           \
    GATED(function, parameters, arguments, kernel, stream)                                                   \
    GATED(function##_ptsz, parameters, arguments, kernel, own_stream(stream))

#define SHAPE                                                                                                \
    CUfunction f, unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by, unsigned bz,              \
        unsigned shared, CUstream stream
#define SHAPE_ARGUMENTS f, gx, gy, gz, bx, by, bz, shared, stream
#define SHAPE_KEY kernel_key(f, (uint64_t)gx * gy * gz)

static inline uint64_t config_key(const CUlaunchConfig *config, CUfunction f) {
    return kernel_key(f, config ? (uint64_t)config->gridDimX * config->gridDimY * config->gridDimZ : 0);
}

// clang-format off
WITH_TWIN(cuLaunchKernel, (SHAPE, void **values, void **extra), (SHAPE_ARGUMENTS, values, extra),
          SHAPE_KEY, stream)
WITH_TWIN(cuLaunchCooperativeKernel, (SHAPE, void **values), (SHAPE_ARGUMENTS, values),
          SHAPE_KEY, stream)
WITH_TWIN(cuLaunchKernelEx, (const CUlaunchConfig *config, CUfunction f, void **values, void **extra),
          (config, f, values, extra), config_key(config, f), (config ? config->hStream : NULL))
WITH_TWIN(cuGraphLaunch, (CUgraphExec graph, CUstream stream), (graph, stream),
          kernel_key(graph, 0), stream)
// clang-format on
