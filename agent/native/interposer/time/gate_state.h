/* The state that the launching threads (gate.c) share with our own (arbiter_client.c, watcher.c). */
#pragma once

#include "process/limits.h"
#include "time/inflight.h"
#include "time/timing.h"

/* With no arbiter, the driver slices time, and the process keeps to its time limit by pacing itself. */
#define GATE_NO_ARBITER (-1)
#define PACED_WINDOW_NS (2 * MS)
#define HOUSEKEEPING_NS (250 * MS) /* the longest that our threads sleep */

extern struct gate {
    /* This guards the fields below, the work in flight and the estimates. It is never held in a call to the
     * driver, which may block until another thread has launched. */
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

/* Whether the process has a time limit and no arbiter to enforce it. */
static inline bool gate_paces_itself(void) {
    return gate.state == GATE_NO_ARBITER && gate.time_limit_ppm < WHOLE_PPM;
}

/* Whether launches need neither a turn nor pacing. */
static inline bool gate_is_free(void) {
    return gate_is_unarbitrated() && !gate_paces_itself();
}

/* The arbiter gives a wide window in a shared turn when nobody is waiting for our work to drain. */
static inline bool gate_has_wide_window(void) {
    return gate.sharing.with_others && gate.window_ns >= WIDE_WINDOW_NS;
}

void gate_set(int state, int64_t window_ns);

/* Polls one context, and releases the lock meanwhile. */
void gate_poll(struct context_state *ctx);
struct load gate_load(int64_t now);
void gate_sleep(pthread_cond_t *condition, int64_t wake_ns);
