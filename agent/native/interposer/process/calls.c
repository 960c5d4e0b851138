#include "process/calls.h"

#include <pthread.h>
#include <stdlib.h>

THREAD_LOCAL struct caller *calls_own;
THREAD_LOCAL int calls_depth;
atomic_bool calls_closed;
atomic_int calls_open_captures;

/* An entry is never freed. It passes to a new thread when its own has ended. */
static struct caller *_Atomic callers;
static pthread_key_t key;
static bool has_key;

static void give_back(void *own) {
    struct caller *caller = own;
    calls_own = NULL;
    calls_depth = 0;
    caller->inside = CALLER_OUTSIDE;
    caller->taken = false;
}

static void make_key(void) {
    has_key = pthread_key_create(&key, give_back) == 0;
}

struct caller *calls_register(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, make_key);
    struct caller *caller = callers;
    while (caller && atomic_exchange(&caller->taken, true))
        caller = caller->next;
    if (!caller) {
        if (!(caller = aligned_alloc(_Alignof(struct caller), sizeof *caller)))
            return NULL;
        *caller = (struct caller){.taken = true, .next = callers};
        while (!atomic_compare_exchange_weak(&callers, &caller->next, caller)) {
        }
    }
    if (has_key)
        pthread_setspecific(key, caller);
    return calls_own = caller;
}

int calls_step_out(void) {
    int depth = calls_depth;
    if (depth)
        calls_own->inside = CALLER_OUTSIDE;
    calls_depth = 0;
    return depth;
}

bool calls_are_all_out(void) {
    const struct caller *caller = callers;
    while (caller && caller->inside == CALLER_OUTSIDE)
        caller = caller->next;
    return !caller;
}

bool calls_take_activity(void) {
    bool is_active = false;
    for (struct caller *caller = callers; caller; caller = caller->next)
        is_active |= atomic_exchange(&caller->has_called, false) || caller->inside == CALLER_PROGRAM;
    return is_active;
}

void calls_after_fork(void) {
    for (struct caller *caller = callers; caller; caller = caller->next)
        if (caller != calls_own)
            *caller = (struct caller){.next = caller->next};
    calls_closed = false;
    calls_open_captures = 0;
}
