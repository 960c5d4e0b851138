/* The work that this process has on the GPU, in each context and on each stream, as its markers show it. The
 * caller holds the gate's lock. Only `inflight_poll` calls the driver, and it releases the lock meanwhile. */
#pragma once

#include "base/coverage.h"
#include "time/measure.h"

/* Events belong to a context, so each context has its own spare markers. */
struct context_state {
    struct context_state *next;
    struct driver_copy *copy;
    CUcontext context;
    int gpu; /* in the limits file, or -1 */
    struct capacity capacity;
    struct coverage coverage;
    struct overlap overlap;
    struct stream_queue *queues;
    struct marker *spares[2]; /* indexed by `work.timed` */
    int64_t polling_ns;       /* when the poll that is under way began, or 0 */
    int suspended;            /* while the context may be ending, its events must not be touched */
    bool watcher_asleep;      /* until the context has work again */
    bool ended;
};

/* Looks only in this thread's copy of the driver. Returns NULL if the context is not tracked. */
struct context_state *inflight_find_context(CUcontext context);
void inflight_add_context(struct context_state *ctx);
/* Takes the context off the list. Its watcher frees it later, when nobody is polling it. */
void inflight_remove_context(struct context_state *ctx);
void inflight_free_context(struct context_state *ctx);

/* Returns NULL if the context has no spare marker. */
struct marker *inflight_take_spare(struct context_state *ctx, bool timed);
/* Returns true if the context's watcher is asleep and must be woken. */
bool inflight_add(struct marker *marker, bool recorded);
/* A watcher may sleep if its context has no work and the latest launch was in another context, because that
 * context's watcher will see the process fall idle. */
bool inflight_watcher_may_sleep(const struct context_state *ctx);

/* Retires the markers that have finished, and counts their work in the process's status. Returns the part of
 * it that came before `unarbitrated_until_ns`. It does nothing if another thread is polling. */
int64_t inflight_poll(struct context_state *ctx, pthread_mutex_t *lock, struct sharing *sharing,
                      const int64_t *unarbitrated_until_ns);
/* Whether some context's watcher is neither blocked nor asleep. */
bool inflight_is_watched(void);
/* Whether no marker is left to poll. */
bool inflight_is_empty(void);

/* All the process's work, as last polled. */
struct load {
    int launches;
    int64_t remaining_ns; /* estimated */
    int64_t overrun_ns;   /* how far the running launches are past their estimates */
    int64_t running_ns;   /* how long the oldest of them has run */
    int64_t spread_ns;    /* by how much its estimates have lately been too long */
    int64_t pause_ns;     /* how long one can sleep without leaving the GPU idle */
    bool unknown;         /* some of it has never been timed, so the estimates say little */
    bool stuck;           /* nothing has finished for far longer than any of it should take */
    int64_t emptied_ns;   /* when the last work finished, as nearly as we know */
};
struct load inflight_load(int64_t now);

/* What lies ahead of a launch on one stream. */
struct backlog {
    struct stream_queue *queue; /* NULL if nothing does */
    int64_t remaining_ns, overrun_ns, stalled_ns;
    bool others_run;   /* some other stream has work and has not stalled */
    int other_streams; /* how many of those are in the same context */
    bool awaited;      /* another stream may be waiting for this launch */
};
struct backlog inflight_backlog(const struct context_state *ctx, CUstream stream, int64_t now);

void inflight_after_fork(void);
