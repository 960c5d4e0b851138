/* What launching threads (gate.c) and our own (arbiter_client.c, watcher.c) share. */
#pragma once

#include "base/protocol.h"
#include "time/gate.h"
#include "time/inflight.h"

/* The state of a process that has no arbiter: the driver slices time, and a limit is kept by pacing. */
#define GATE_UNKEPT (-1)
#define PACED_WINDOW_NS (2 * MS)
#define CHORES_NS (250 * MS) /* the longest that our threads sleep */

extern struct gate {
    /* Guards all of this, the flight and the estimates. It is never held in a call to the driver, which may
     * block until another thread has launched. */
    pthread_mutex_t lock;
    pthread_cond_t changed; /* for launching threads */
    pthread_cond_t watch;   /* for the watchers */
    int state;
    int64_t window_ns;
    int64_t unarbitrated_until_ns; /* GPU time before this is ours to count, and after it the arbiter's */
    struct company company;
    uint32_t time_limit_ppm;
    bool stopped; /* the process is exiting, and the driver may be gone */

    int waiting;        /* threads at the gate */
    int launching;      /* threads past it, inside the driver */
    int loading;        /* those of them whose kernel the driver may be loading */
    int64_t loading_ns; /* when the last of those passed */
} gate;

/* It is alone or has no arbiter, and has no limit. */
bool gate_is_free(void);
/* It has a limit, and no arbiter to keep it. */
bool gate_paces_itself(void);
void gate_set(int state, int64_t window_ns);

/* Polls one context, with the lock let go meanwhile. */
void gate_poll(struct site *site);
struct load gate_load(int64_t now);
void gate_sleep(pthread_cond_t *condition, int64_t wake_ns);

/* Tells the arbiter that a launch is waiting, unless it knows. */
void keeper_ask_for_turn(int64_t now);
/* Turns a permit into a turn, and tells the arbiter. */
void keeper_use_permit(int64_t now);
/* Tells the arbiter if the process has fallen idle or drained. Returns when to call it next. */
int64_t keeper_watch(void);

/* Starts a thread that takes none of the program's signals. */
bool thread_start(void *(*run)(void *), void *argument);
/* Adds a site for the context, with its watcher. NULL if that fails. The lock is let go meanwhile. */
struct site *watcher_start(CUcontext context);
bool watcher_start_on_memory(void);
/* After the gate has stopped, and without its lock: waits a while for the watchers to leave the driver. */
void watchers_await(void);
void watchers_forget(void);
