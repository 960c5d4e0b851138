/* How long each kernel takes, learnt by timing some of its launches.
 *
 * Estimates bound how much is queued, and stand for the launches that cannot be timed. Changes need the
 * gate's lock; `estimate_find` and atomic fields do not. */
#pragma once

#include "base/base.h"

#define ESTIMATE_BITS 13
#define ESTIMATE_PROBES 8

struct estimate {
    _Atomic uint64_t kernel;
    _Atomic int64_t mean_ns;
    int64_t low_ns;            /* about its shortest recent run: how long it is safe to sleep on it */
    uint16_t samples;          /* counts exact samples; with none, the mean is only an upper bound */
    bool rough;                /* the mean comes from a SAMPLE_ROUGH, so it is not even a bound */
    uint16_t untimed;          /* launches since the last one timed */
    uint32_t pause_us, pauses; /* the last pause that followed this kernel, and how many there have been */
    _Atomic uint32_t to_mark;  /* so many more launches must be marked, however short it seems */
};

extern struct estimate estimates[(1 << ESTIMATE_BITS) + ESTIMATE_PROBES];

/* Launches of one function count as one kernel while their grids are within a factor of two. */
static inline uint64_t kernel_key(const void *function, uint64_t blocks) {
    return (uintptr_t)function ^ (uint64_t)(64 - __builtin_clzll(blocks | 1)) << 57;
}

static inline struct estimate *estimate_find(uint64_t kernel) {
    struct estimate *home = &estimates[hash_bits(kernel, ESTIMATE_BITS)];
    for (struct estimate *estimate = home; estimate < home + ESTIMATE_PROBES; estimate++)
        if (LOAD_RELAXED(estimate->kernel) == kernel)
            return estimate;
    return NULL;
}

/* Counts a marked launch, and says whether to time it. */
bool estimate_wants_sample(struct estimate *estimate, bool ends_batch);
/* The kernel may have run this much longer than its estimate, so its next launches are marked. */
void estimate_doubt(struct estimate *estimate, int64_t excess_ns);
/* A pause followed an unmarked launch of the kernel, and may really have been the kernel running long. */
void estimate_note_pause(struct estimate *estimate, int64_t pause_ns);
bool estimate_is_doubted(const struct estimate *estimate);
enum sample {
    SAMPLE_EXACT,
    SAMPLE_ROUGH,  /* the launch took the host long, and it is not known when the kernel began */
    SAMPLE_ALONE,  /* it may hold a wait for the GPU to come to the process */
    SAMPLE_SHARED, /* it may hold other tenants' work */
    SAMPLE_PROMPT, /* shared, but it began at once: a short one is exact unless its slice ran out */
};
/* Updates the kernel's estimate, and returns the duration to count for this launch. */
int64_t estimate_learn(uint64_t kernel, int64_t took_ns, enum sample sample);
