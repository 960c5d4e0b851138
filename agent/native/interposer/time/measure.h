/* Works out how long a finished launch ran, and teaches the estimates. The caller holds the gate's lock. */
#pragma once

#include "time/stream_queue.h"

/* Who else has had the GPU lately. Events time their work too. */
struct sharing {
    bool with_others;       /* the arbiter has said that others run beside us */
    int64_t alone_since_ns; /* with no other tenant; INT64_MAX while there may be one */
    bool resident;      /* a launch of ours has begun and ended since then, so the GPU has switched to us */
    int64_t sibling_ns; /* when another process of our tenant was last seen to launch */
};

/* A process that launched this lately may have work on the GPU. */
static inline bool has_siblings(const struct sharing *sharing, int64_t now) {
    return sharing->sibling_ns && now - sharing->sibling_ns < 1 * SECOND;
}

/* A stretch of GPU time. Tiny launches may be dealt out to many streams unmarked, so when they ran is not
 * known. They end too soon to overlap by much. */
struct run {
    int64_t ended_ns, took_ns;
    bool is_narrow;  /* another as wide would fit beside it */
    int64_t tiny_ns; /* more, some time before */
    int64_t
        seen_ns; /* with no company, how long it was seen to last: that shows estimates that are too short */
};

/* Takes off the first marker, which has finished, and tallies its kernels in the process's status. */
struct run measure_and_pop(struct stream_queue *queue, struct capacity capacity, struct sharing *sharing,
                           int64_t now);
