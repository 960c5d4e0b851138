/* Works out how long a finished launch ran, and updates its estimate. The caller holds the gate's lock. */
#pragma once

#include "time/stream_queue.h"

/* Who else has used the GPU lately. This matters because the time between our events includes their work. */
struct sharing {
    bool with_others;       /* the arbiter has said that others run beside us */
    int64_t alone_since_ns; /* with no other tenant; INT64_MAX while there may be one */
    bool resident;          /* a launch of ours has run since then, so the GPU has switched to us */
    int64_t sibling_ns;     /* when another process of our tenant was last seen to launch */
};

/* Whether another of the tenant's processes launched recently enough to have work on the GPU. */
static inline bool has_siblings(const struct sharing *sharing, int64_t now) {
    return sharing->sibling_ns && now - sharing->sibling_ns < 1 * SECOND;
}

/* A stretch of GPU time. Tiny launches may go unmarked to many streams, so we do not know when they ran. They
 * are counted apart, as they end too soon to overlap by much. */
struct run {
    int64_t ended_ns, took_ns;
    bool is_narrow;  /* another as wide would fit beside it */
    int64_t tiny_ns; /* the time of the tiny launches, which `took_ns` leaves out */
    int64_t seen_ns; /* how long it was seen to run alone, which exposes too short an estimate */
};

/* Removes the first marker, which has finished, and counts its kernels in the status page. */
struct run measure_and_pop(struct stream_queue *queue, struct capacity capacity, struct sharing *sharing,
                           int64_t now);
