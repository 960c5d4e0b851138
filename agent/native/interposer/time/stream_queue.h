/* The marked work on one stream, which finishes in order. The caller holds the gate's lock. */
#pragma once

#include "time/marker.h"

#include <pthread.h>

struct track {
    struct track *next;
    CUstream stream;
    pthread_t thread; /* tells per-thread streams apart: they share one handle */
    struct marker *first, *last;
    struct marker *last_polled; /* where the poll that is under way stops */
    int64_t cost_ns, low_ns;    /* summed over the markers */
    int launches, unknown, doubted;
    int64_t ahead_ended_ns;         /* when the marker before the first finished; 0 if there was none */
    int64_t began_ns;               /* when the first marker's work could begin */
    int64_t polled_ns;              /* when it was last seen unfinished */
    bool started;                   /* the first marker's own kernel is known to be on the GPU */
    bool ask_started, seen_started; /* the question and the answer of the poll that is under way */

    /* Launches that were let past the gate because the work here may be waiting for them (stall.h). */
    struct released {
        int launches;
        int64_t cost_ns;
        int64_t stalled_ns; /* when the last of them was, if the stream had stalled */
        bool on_trust;
    } released;
};

static inline int64_t work_ns(const struct work *work) {
    return work->unmarked_ns + work->cost_ns;
}

/* What the estimates vouch for: the cost of an unknown kernel is only a place in the window. */
static inline int64_t known_work_ns(const struct work *work) {
    return work->unknown ? work->unmarked_ns : work_ns(work);
}

void track_append(struct track *track, struct marker *marker);

/* Who else has had the GPU lately. Events time their work too. */
struct company {
    bool present;           /* the arbiter has said that others run beside us */
    int64_t alone_since_ns; /* with no other tenant; INT64_MAX while there may be one */
    bool resident;      /* a launch of ours has begun and ended since then, so the GPU has switched to us */
    int64_t sibling_ns; /* when another process of our tenant was last seen to launch */
};

/* A process that launched this lately may have work on the GPU. */
static inline bool has_siblings(const struct company *company, int64_t now) {
    return company->sibling_ns && now - company->sibling_ns < 1 * SECOND;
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
struct run track_retire(struct track *track, struct capacity capacity, struct company *company, int64_t now);
