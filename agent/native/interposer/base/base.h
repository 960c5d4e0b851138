/* What every file of the interposer needs.
 *
 * The folders are layers, from the top: exports, hooks, time beside memory, process, base. A file uses only
 * its own layer or a lower one (tests/native/test_layers.py).
 *
 * The library is loaded into every process of a container, so it must not disturb them: it has no
 * constructor, does nothing before the first CUDA call, and never exits, prints or handles a signal. */
#pragma once

#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <time.h>

/* The library is built twice. The build for containers that may be suspended sets this (exports/wrappers.h).
 */
#ifndef WRAPS_EVERY_CALL
#define WRAPS_EVERY_CALL 0
#endif

#define EXPORT __attribute__((visibility("default")))
/* A preloaded library can use static TLS, which costs one load where the general model costs a call. */
#define THREAD_LOCAL __thread __attribute__((tls_model("initial-exec")))

#define COUNT(array) (sizeof(array) / sizeof(*(array)))
#define LOAD_RELAXED(atomic) atomic_load_explicit(&(atomic), memory_order_relaxed)
#define STORE_RELAXED(atomic, value) atomic_store_explicit(&(atomic), (value), memory_order_relaxed)
#define ADD_RELAXED(atomic, amount)                                                                          \
    STORE_RELAXED(atomic, LOAD_RELAXED(atomic) + (amount)) /* one writer only */

#define MIB (UINT64_C(1) << 20)
#define US INT64_C(1000)
#define MS (1000 * US)
#define SECOND (1000 * MS)

static inline int64_t now_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * SECOND + now.tv_nsec;
}

static inline struct timespec as_timespec(int64_t ns) {
    return (struct timespec){.tv_sec = ns / SECOND, .tv_nsec = ns % SECOND};
}

static inline int64_t min64(int64_t a_ns, int64_t b_ns) {
    return a_ns < b_ns ? a_ns : b_ns;
}

static inline int64_t max64(int64_t a_ns, int64_t b_ns) {
    return a_ns > b_ns ? a_ns : b_ns;
}

/* Sizes come from the program. They saturate, so that an absurd one is refused and never wraps to a
 * small one. */
static inline uint64_t mul_sat(uint64_t a, uint64_t b) {
    uint64_t result;
    return __builtin_mul_overflow(a, b, &result) ? UINT64_MAX : result;
}

static inline uint64_t add_sat(uint64_t a, uint64_t b) {
    return a > UINT64_MAX - b ? UINT64_MAX : a + b;
}

static inline uint64_t round_up(uint64_t bytes, uint64_t power_of_two) {
    return add_sat(bytes, power_of_two - 1) & ~(power_of_two - 1);
}

static inline uint64_t sub_sat(uint64_t a, uint64_t b) {
    return a > b ? a - b : 0;
}

/* Fibonacci hashing: the top bits are well mixed even for aligned addresses. */
static inline uint64_t hash_bits(uint64_t key, int bits) {
    return key * UINT64_C(0x9E3779B97F4A7C15) >> (64 - bits);
}
