/* Defines the hook of a call that launches a kernel. Each hook is split in two, so that the fast path stays a
 * few tests and a jump to the driver.
 *
 * `parameters` and `arguments` are in parentheses. `kernel` is the key under which the work's duration is
 * learnt. If a graph or a module is destroyed and its handle reused, the key comes to mean other work. The
 * estimate is then wrong until the next timing, which gains the tenant nothing. */
#pragma once

#include "time/gate.h"

#define GATED_CALL(function, parameters, arguments, kernel, grid, stream, preparation, call)                 \
    static __attribute__((noinline)) CUresult gated_##function parameters {                                  \
        REQUIRE(function);                                                                                   \
        struct admission admission = gate_enter(kernel, grid, stream);                                       \
        return gate_leave(admission, call);                                                                  \
    }                                                                                                        \
    CUresult function parameters {                                                                           \
        CUresult refusal = preparation;                                                                      \
        if (refusal != CUDA_SUCCESS)                                                                         \
            return refusal;                                                                                  \
        if (batch_try_add(kernel, stream) && driver.function)                                                \
            return call;                                                                                     \
        return gated_##function arguments;                                                                   \
    }

#define GATED(function, parameters, arguments, kernel, grid, stream)                                         \
    GATED_CALL(function, parameters, arguments, kernel, grid, stream, CUDA_SUCCESS, driver.function arguments)

#define GATED_WITH_PTSZ(function, parameters, arguments, kernel, grid, stream)                               \
    GATED(function, parameters, arguments, kernel, grid, stream)                                             \
    GATED(function##_ptsz, parameters, arguments, kernel, grid, per_thread_stream(stream))
