/* The marked work on one stream, which finishes in order. The caller holds the gate's lock. */
#pragma once

#include "time/marker.h"

#include <pthread.h>

struct stream_queue {
    struct stream_queue *next;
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
        int64_t stalled_ns; /* when the last of them passed, if the stream had stalled */
        bool on_trust;
    } released;
};

static inline int64_t work_ns(const struct work *work) {
    return work->unmarked_ns + work->cost_ns;
}

/* Leaves out the cost of a kernel that has never been timed, which is only a placeholder. */
static inline int64_t known_work_ns(const struct work *work) {
    return work->unknown ? work->unmarked_ns : work_ns(work);
}

void stream_queue_append(struct stream_queue *queue, struct marker *marker);
/* Removes the first marker, whose work finished at `ended_ns`. */
void stream_queue_pop(struct stream_queue *queue, int64_t ended_ns);
