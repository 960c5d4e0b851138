/* What launching threads (gate.c) and our own (arbiter_client.c, watcher.c) share. */
#pragma once

#include "process/limits.h"
#include "time/inflight.h"
#include "time/timing.h"

/* The state of a process that has no arbiter: the driver slices time, and a limit is kept by pacing. */
#define GATE_NO_ARBITER (-1)
#define PACED_WINDOW_NS (2 * MS)
#define HOUSEKEEPING_NS (250 * MS) /* the longest that our threads sleep */

extern struct gate {
    /* Guards all of this, the flight and the estimates. It is never held in a call to the driver, which may
     * block until another thread has launched. */
    pthread_mutex_t lock;
    pthread_cond_t changed; /* for launching threads */
    pthread_cond_t watch;   /* for the watchers */
    int state;
    int64_t window_ns;
    int64_t unarbitrated_until_ns; /* GPU time before this is ours to count, and after it the arbiter's */
    struct sharing sharing;
    uint32_t time_limit_ppm;
    bool stopped; /* the process is exiting, and the driver may be gone */

    int waiting;        /* threads at the gate */
    int launching;      /* threads past it, inside the driver */
    int loading;        /* those of them whose kernel the driver may be loading */
    int64_t loading_ns; /* when the last of those passed */
} gate;

static inline bool gate_is_unarbitrated(void) {
    return gate.state == GATE_FREE || gate.state == GATE_NO_ARBITER;
}

/* It has a limit, and no arbiter to keep it. */
static inline bool gate_paces_itself(void) {
    return gate.state == GATE_NO_ARBITER && gate.time_limit_ppm < WHOLE_PPM;
}

/* It is alone or has no arbiter, and has no limit. */
static inline bool gate_is_free(void) {
    return gate_is_unarbitrated() && !gate_paces_itself();
}

/* Nobody waits for it to drain. */
static inline bool gate_has_wide_window(void) {
    return gate.sharing.with_others && gate.window_ns >= WIDE_WINDOW_NS;
}

void gate_set(int state, int64_t window_ns);

/* Polls one context, with the lock let go meanwhile. */
void gate_poll(struct context_state *ctx);
struct load gate_load(int64_t now);
void gate_sleep(pthread_cond_t *condition, int64_t wake_ns);
