/* One card's memory and time, as a value that can be copied and replayed.
 *
 * No thread plays the GPU. A timeline holds the card's state at `now_ns` and one pending change at a later
 * time; settling it runs the round robin up to the change, then applies the change. Settling is
 * deterministic, so any number of processes may settle copies of one timeline, and all that they write to
 * the journal agrees. Nothing here reads a clock or makes a system call. */
#pragma once

#include <stddef.h>

#include "journal.h"

enum {
    MAX_CLIENTS = 60, /* of one MPS server; mirrored in sim/machine/mps_control.py */
    REMEMBERED_DEPARTURES = 256,
};

/* The clients of one MPS server take one turn together. All zeros is a process that is no client. */
struct mps_client {
    uint32_t server;
    uint32_t ceiling; /* on its multiprocessors */
};

struct channel {
    uint64_t jobs_submitted, jobs_done;
    uint64_t done_ns;
};

/* A process's part of a card. In its turn, the oldest jobs of all its channels run side by side. */
struct lane {
    uint64_t serial; /* never reused within a ledger */
    uint32_t seat;
    uint32_t contexts;
    uint32_t pid, pid_namespace; /* as the process sees itself */
    uint64_t cgroup;             /* 0 on a card that has no cgroup limits */
    struct mps_client mps;
    uint32_t multiprocessors; /* that its jobs can use between them */
    uint32_t runnable;        /* a bit for each channel whose oldest job is a JOB_RUN */
    struct channel channels[CHANNELS];
    uint64_t memory_bytes, peak_memory_bytes;
    uint64_t queued_ns, kernels_done;
    uint64_t calls;   /* into the driver, on any card, up to its last submission */
    uint64_t busy_ns; /* in which any of its jobs advanced; under MPS, no more than they would take alone */
    uint64_t stalled_ns; /* in which all that ran were held */
    uint64_t waiting_since_ns, longest_wait_ns;
    uint64_t period_busy_ns;
    uint64_t sample_busy_ns, sample_end_ns; /* the last whole period in which the lane ran */
};

enum change_kind {
    CHANGE_NONE, /* only time passes */
    CHANGE_JOIN,
    CHANGE_LEAVE,
    CHANGE_MEMORY,  /* by `amount` bytes */
    CHANGE_CONTEXT, /* by `contexts`, and memory by `amount` bytes */
    CHANGE_SUBMIT,  /* a job of `amount` nanoseconds to `channel` */
    CHANGE_RESUME,  /* the oldest job of `channel`, a JOB_PAUSE, ends */
};

struct change {
    uint64_t at_ns;
    uint64_t serial;
    int64_t amount;
    uint64_t calls; /* for CHANGE_SUBMIT */
    uint32_t kind, channel;
    int32_t contexts;
    uint32_t seat, pid, pid_namespace; /* for CHANGE_JOIN */
    uint32_t multiprocessors;          /* for CHANGE_JOIN */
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

struct departure {
    _Atomic uint64_t ordinal; /* from 1 */
    struct lane lane;
};

/* What is too large to copy with the timeline. */
struct journal {
    struct departure departed[REMEMBERED_DEPARTURES];
    struct rings seats[MAX_SEATS];
};

static inline struct job *journal_job(struct journal *journal, const struct lane *lane, uint64_t ticket) {
    return job_find(&journal->seats[lane->seat % MAX_SEATS], ticket);
}

static inline bool lane_has_done(const struct lane *lane, uint64_t ticket) {
    return ticket_number(ticket) <= lane->channels[ticket_channel(ticket)].jobs_done;
}

static inline uint64_t lane_oldest(const struct lane *lane, unsigned channel) {
    return ticket_of(channel, lane->channels[channel].jobs_done + 1);
}

/* Copies only the lanes in use. The source may be torn; the copy then holds nonsense, but within bounds. */
void timeline_copy(struct timeline *to, const struct timeline *from);
void timeline_settle(struct timeline *timeline, struct journal *journal);
struct lane *timeline_lane(struct timeline *timeline, uint64_t serial);
/* A lower bound on the time until the lane next runs. */
uint64_t timeline_least_wait_ns(const struct timeline *timeline, const struct lane *lane);
