/* One card's memory and time, as a value that can be copied and replayed.
 *
 * No thread plays the GPU. A timeline holds the card's state at `now_ns` and one pending change at a later
 * time; settling it runs the round robin up to the change, then applies the change. Settling is
 * deterministic, so any number of processes may settle copies of one timeline, and all that they write to
 * the journal agrees. Nothing here reads a clock or makes a system call. */
#pragma once

#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "contention.h"

enum {
    MAX_LANES = 1024,           /* processes on one card */
    MAX_SEATS = MAX_LANES + 32, /* the rest are for observers */
    MAX_CLIENTS = 60,           /* of one MPS server; mirrored in sim/mps_control.py */
    /* One more, so that the job being prepared replaces none that a replay of the last commit reads. */
    RING_SIZE = QUEUE_DEPTH + 1,
    REMEMBERED_DEPARTURES = 256,
};

/* The clients of one MPS server take one turn together. All zeros is a process that is no client. */
struct mps_client {
    uint32_t server;
    uint32_t ceiling; /* on its multiprocessors */
};

/* A process's part of a card. Its jobs run in order of submission, and are numbered from 1 by tickets. */
struct lane {
    uint64_t serial; /* never reused within a ledger */
    uint32_t seat;
    uint32_t contexts;
    uint32_t pid, pid_namespace; /* as the process sees itself */
    uint64_t cgroup;             /* 0 on a card that has no cgroup limits */
    struct mps_client mps;
    uint64_t memory_bytes, peak_memory_bytes;
    uint64_t submitted_ns, done_ns;
    uint64_t jobs_submitted, jobs_done, kernels_done;
    uint64_t waiting_since_ns, longest_wait_ns;
    uint64_t last_meeting_ticket, stalled_ns; /* slices burnt by kernels that waited for their peers */
    uint64_t period_busy_ns;
    uint64_t sample_busy_ns, sample_end_ns; /* the last whole period in which the lane ran */
};

enum change_kind {
    CHANGE_NONE, /* only time passes */
    CHANGE_JOIN,
    CHANGE_LEAVE,
    CHANGE_MEMORY,  /* by `amount` bytes */
    CHANGE_CONTEXT, /* by `contexts`, and memory by `amount` bytes */
    CHANGE_SUBMIT,  /* a job of `amount` nanoseconds */
    CHANGE_MEET,    /* the same, for a job that cannot progress until it is released */
};

struct change {
    uint64_t at_ns;
    uint64_t serial;
    int64_t amount;
    uint32_t kind;
    int32_t contexts;
    uint32_t seat, pid, pid_namespace; /* for CHANGE_JOIN */
    uint64_t cgroup;                   /* for CHANGE_JOIN */
    struct mps_client mps;             /* for CHANGE_JOIN */
};

/* All zeros is an idle card with no processes. */
struct timeline {
    struct change pending;
    uint64_t now_ns;
    uint64_t used_bytes;
    uint64_t busy_ns, period_busy_ns, sample_busy_ns;
    uint64_t resident;                      /* the context that is loaded; another pays a switch */
    uint64_t switch_left_ns, slice_left_ns; /* a turn is under way while some of its slice is left */
    uint64_t departures;
    uint32_t next_lane; /* where the search for the next turn starts: one past the lane that runs */
    uint32_t lane_count;
    struct lane lanes[MAX_LANES];
};

/* The totals count from the lane's start and include this job. */
struct job {
    _Atomic uint64_t total_ns, total_kernels;
    _Atomic float multiprocessors, bandwidth;
    _Atomic uint64_t finished_ns; /* until then, a mark that no other job ever bears */

    /* RELEASED and the time of release; until then, the furthest that anyone has settled it as held.
     * A release is never dated before that, so those who settle before and after it agree. */
    _Atomic uint64_t hold;
    _Atomic uint64_t meeting_id, serial; /* set only for a job that is held */
};

#define RELEASED (UINT64_C(1) << 63)

struct departure {
    _Atomic uint64_t ordinal; /* from 1 */
    struct lane lane;
};

/* What is too large to copy with the timeline. */
struct journal {
    struct departure departed[REMEMBERED_DEPARTURES];
    struct job jobs[MAX_SEATS][RING_SIZE];
};

static inline uint64_t min_u64(uint64_t a, uint64_t b) {
    return a < b ? a : b;
}

static inline uint64_t max_u64(uint64_t a, uint64_t b) {
    return a > b ? a : b;
}

static inline uint64_t lane_queued_ns(const struct lane *lane) {
    return lane->submitted_ns - lane->done_ns;
}

/* Copies only the lanes in use. The source may be torn; the copy then holds nonsense, but within bounds. */
void timeline_copy(struct timeline *to, const struct timeline *from);
void timeline_settle(struct timeline *timeline, struct journal *journal);
struct lane *timeline_lane(struct timeline *timeline, uint64_t serial);
/* A lower bound on the time until the lane has done `total_ns` of work. */
uint64_t timeline_least_wait_ns(const struct timeline *timeline, const struct lane *lane, uint64_t total_ns);

struct job *journal_job(struct journal *journal, const struct lane *lane, uint64_t ticket);
/* Describes the lane's next job, ahead of its CHANGE_SUBMIT. Only the lane's owner may call it. */
void journal_prepare(struct journal *journal, const struct lane *lane, uint64_t total_ns,
                     uint64_t total_kernels, struct demand demand);
/* Makes the job just prepared one that waits at a meeting, ahead of its CHANGE_MEET. */
void job_hold(struct job *job, uint64_t serial, uint64_t meeting_id);
/* Any process may call it, more than once. */
void job_release(struct job *job, uint64_t now_ns);
