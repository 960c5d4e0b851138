/* The jobs of one card's processes, which are too large to copy with its timeline.
 *
 * A process has several channels, and the jobs of each run in order. Only its owner writes a job, before it
 * commits the change that submits it; others only stamp its finishing time and settle how long it is held. */
#pragma once

#include <stdatomic.h>
#include <stdbool.h>

#include "contention.h"

enum {
    MAX_LANES = 1024,           /* processes on one card */
    MAX_SEATS = MAX_LANES + 32, /* the rest are for observers */
    /* A launch into the last free place may need a barrier for each channel. One more, so that the job being
     * prepared replaces none that a replay of the last commit reads. */
    RING_SIZE = QUEUE_DEPTH + CHANNELS + 2,
};

/* A ticket names one job of a process, and stands for those before it in its channel. Jobs are numbered from
 * 1, so ticket 0 is always done. */

static inline uint64_t ticket_of(unsigned channel, uint64_t number) {
    return number * CHANNELS + channel;
}

static inline unsigned ticket_channel(uint64_t ticket) {
    return ticket % CHANNELS;
}

static inline uint64_t ticket_number(uint64_t ticket) {
    return ticket / CHANNELS;
}

enum job_kind {
    JOB_RUN,     /* occupies the card */
    JOB_BARRIER, /* ends when the ticket `after` is done */
    JOB_PAUSE,   /* ends when its process says so */
};

struct job_terms {
    enum job_kind kind;
    uint64_t total_ns; /* of its channel's jobs from the first, with this one */
    uint64_t kernels;
    uint64_t after;
    struct demand demand;
};

struct job {
    _Atomic uint64_t mark; /* that no other job ever bears */
    _Atomic uint32_t kind;
    _Atomic float multiprocessors, bandwidth;
    _Atomic uint64_t total_ns, kernels, after;
    _Atomic uint64_t finished_ns; /* until then, the mark */

    /* RELEASED and the time of release; until then, the furthest that anyone has settled it as held.
     * A release is never dated before that, so those who settle before and after it agree. */
    _Atomic uint64_t hold;
    _Atomic uint64_t meeting_id, serial; /* set only for a job that waits at a meeting */
};

#define RELEASED (UINT64_C(1) << 63)

/* The jobs of whoever has one seat. */
struct rings {
    _Atomic uint32_t meeting_count;
    _Atomic uint16_t meetings[CHANNELS * RING_SIZE]; /* the places in `jobs` that may be at a meeting */
    struct job jobs[CHANNELS * RING_SIZE];
};

static inline struct job *job_find(struct rings *rings, uint64_t ticket) {
    return &rings->jobs[ticket_channel(ticket) * RING_SIZE + ticket_number(ticket) % RING_SIZE];
}

/* `serial` is that of the owner's lane. */
void job_prepare(struct job *job, uint64_t serial, uint64_t ticket, struct job_terms terms, bool held);
/* False if the place has passed to a later job, as it can under a process that was stopped. */
bool job_read(const struct job *job, uint64_t serial, uint64_t ticket, struct job_terms *terms);
/* Does nothing if the place has passed to a later job. */
void job_stamp(struct job *job, uint64_t serial, uint64_t ticket, uint64_t now_ns);

/* A held job spins on the card and makes no progress. Any process may release it, more than once. */
void job_release(struct job *job, uint64_t now_ns);
/* The time of the job's release, or `until_ns` with a promise that it comes no earlier. */
uint64_t job_held_until_ns(struct job *job, uint64_t until_ns);

static inline uint64_t min_u64(uint64_t a, uint64_t b) {
    return a < b ? a : b;
}

static inline uint64_t max_u64(uint64_t a, uint64_t b) {
    return a > b ? a : b;
}
