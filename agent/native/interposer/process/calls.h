/* Counts threads into and out of the driver, so that a process is suspended only while none is in it.
 *
 * A thread sets its own flag and then reads `calls_closed`. Whoever closes sets that, and then reads every
 * flag. So one of the two always sees the other. Only the build that wraps every call counts. */
#pragma once

#include "base/base.h"

enum caller_kind {
    CALLER_OUTSIDE,
    CALLER_PROGRAM,
    CALLER_QUERY /* ours, or a size query: it is no activity */
};

struct caller {
    _Atomic int inside; /* a caller_kind */
    atomic_bool has_called, taken;
    struct caller *next;
} __attribute__((aligned(64)));

extern THREAD_LOCAL struct caller *calls_own;
extern THREAD_LOCAL int calls_depth;
extern atomic_bool calls_closed;
extern atomic_int calls_open_captures;

struct caller *calls_register(void);

/* Returns false while the process is suspended, or about to be. Calls may nest. */
static inline bool calls_try_enter(enum caller_kind kind) {
    if (!WRAPS_EVERY_CALL || calls_depth++)
        return true;
    struct caller *caller = calls_own ?: calls_register();
    if (caller) {
        atomic_exchange(&caller->inside, kind);
        if (kind == CALLER_PROGRAM)
            STORE_RELAXED(caller->has_called, true);
        if (!calls_closed)
            return true;
        caller->inside = CALLER_OUTSIDE;
    }
    calls_depth = 0;
    return false;
}

static inline void calls_leave(void) {
    if (WRAPS_EVERY_CALL && --calls_depth == 0)
        atomic_store_explicit(&calls_own->inside, CALLER_OUTSIDE, memory_order_release);
}

/* Leaves however deep the thread is, and returns that depth. */
int calls_step_out(void);
bool calls_are_all_out(void);
/* Whether the program is in a call, or has made one since this was last asked. */
bool calls_take_activity(void);
void calls_after_fork(void);
