/* How long each kernel takes, learnt by timing some of its launches.
 *
 * Estimates bound how much is queued, and divide a turn that several share. A turn alone is charged by the
 * arbiter's clock, whatever they say. Changes need the gate's lock; `estimate_find` and atomic fields do not.
 */
#pragma once

#include "base.h"

#define ESTIMATE_BITS 13
#define ESTIMATE_PROBES 8

struct estimate {
    _Atomic uint64_t kernel;
    _Atomic int64_t mean_ns;
    int64_t low_ns;           /* about its shortest recent run: how long it is safe to sleep on it */
    uint32_t untimed;         /* launches since the last one timed */
    _Atomic uint32_t to_mark; /* so many more launches must be marked, however short it seems */
};

extern struct estimate estimates[(1 << ESTIMATE_BITS) + ESTIMATE_PROBES];

/* Launches of one function count as one kernel while their grids are within a factor of two. */
static inline uint64_t kernel_key(const void *function, uint64_t blocks) {
    return (uintptr_t)function ^ (uint64_t)(64 - __builtin_clzll(blocks | 1)) << 57;
}

static inline struct estimate *estimate_find(uint64_t kernel) {
    struct estimate *home = &estimates[scatter(kernel, ESTIMATE_BITS)];
    for (struct estimate *estimate = home; estimate < home + ESTIMATE_PROBES; estimate++)
        if (PEEK(estimate->kernel) == kernel)
            return estimate;
    return NULL;
}

/* Counts a marked launch, and says whether to time it. */
bool estimate_wants_sample(struct estimate *estimate, bool ends_batch);
/* The kernel may have run this much longer than its estimate. It is marked for a while, in case it does
 * again. */
void estimate_doubt(struct estimate *estimate, int64_t excess_ns);
bool estimate_is_doubted(const struct estimate *estimate);
void estimate_learn(uint64_t kernel, int64_t took_ns);
