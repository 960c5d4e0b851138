/* What every CUDA call begins with.
 *
 * One mutex guards all of a process's driver state, and is let go only to sleep. Whoever sleeps must look
 * its objects up again afterwards: another thread may have destroyed them. That mutex is only the
 * simulator's own. The lock that a program can notice is a context's: see context.h. */
#pragma once

/* This drops the header's renaming macros, so that each ABI is defined under its true name, and the compiler
 * holds each definition to NVIDIA's declaration. Whatever the header declares is exported. */
#define __CUDA_API_VERSION_INTERNAL
#pragma GCC visibility push(default)
#include <cuda.h>
#pragma GCC visibility pop

#include <pthread.h>

#include "../ledger.h"

#define KIB (UINT64_C(1) << 10)
#define MIB (UINT64_C(1) << 20)
#define COUNT_OF(array) (sizeof(array) / sizeof *(array))

#define TRY(call)                                                                                            \
    do {                                                                                                     \
        CUresult try_result = (call);                                                                        \
        if (try_result != CUDA_SUCCESS)                                                                      \
            return try_result;                                                                               \
    } while (0)
#define REQUIRE_OR(condition, error) TRY((condition) ? CUDA_SUCCESS : (error))
#define REQUIRE(condition) REQUIRE_OR(condition, CUDA_ERROR_INVALID_VALUE)

/* Spends the call's cost, holds the mutex until the function returns, and returns at once unless cuInit has
 * succeeded. This form is for the few calls that concern only their thread. */
#define ENTER_THREAD(cost_ns)                                                                                \
    driver_spend(cost_ns);                                                                                   \
    CUresult entered __attribute__((cleanup(driver_leave))) = driver_enter();                                \
    TRY(entered);                                                                                            \
    TRY(checkpoint_await_unlock())

/* Also waits for the lock of the context that the handle belongs to, or else of the current one. */
#define ENTER_FOR(handle, cost_ns)                                                                           \
    ENTER_THREAD(cost_ns);                                                                                   \
    TRY(context_await_lock(handle))
#define ENTER() ENTER_FOR(NULL, CALL_NS)

/* The same, after any delay that the machine has been told to put on allocations. */
#define ENTER_TO_ALLOCATE()                                                                                  \
    ENTER_FOR(NULL, MEMORY_CALL_NS);                                                                         \
    TRY(driver_sleep(ledger.file->allocation_delay_ns))

/* Defines `name` and its per-thread-stream twin, both as `return call;`. In `call`, STREAM(handle) gives
 * stream 0 the meaning that it has in each. */
#define WITH_TWIN(name, suffix, parameters, call)                                                            \
    CUresult name parameters {                                                                               \
        const CUstream default_stream = CU_STREAM_LEGACY;                                                    \
        return call;                                                                                         \
    }                                                                                                        \
    CUresult name##suffix parameters {                                                                       \
        const CUstream default_stream = CU_STREAM_PER_THREAD;                                                \
        return call;                                                                                         \
    }
#define STREAM(handle) ((handle) ? (handle) : default_stream)

extern struct ledger ledger;
extern uint64_t driver_calls; /* so far */

/* Keeps the processor busy, without the mutex: the calls of different threads overlap. */
void driver_spend(uint64_t cost_ns);
CUresult driver_enter(void);
void driver_leave(const CUresult *entered);
/* Sleeps without the mutex. Fails if the process began to exit meanwhile. */
CUresult driver_sleep(uint64_t duration_ns);
/* The same, until the condition is signalled. */
CUresult driver_wait(pthread_cond_t *condition);
CUresult context_await_lock(const void *handle);
CUresult checkpoint_await_unlock(void);
/* Never 0, and never reused. */
uint64_t driver_thread_id(void);

static inline uint64_t round_up(uint64_t value, uint64_t step) {
    return (value + step - 1) / step * step;
}

/* Saturates, so that an absurd size is refused as too large. */
static inline uint64_t multiply(uint64_t a, uint64_t b) {
    uint64_t product;
    return __builtin_mul_overflow(a, b, &product) ? UINT64_MAX : product;
}
