/* What the tenant may hold now. The agent changes that in the limits file, and the arbiter says when to read
 * it again. The status then confirms which revision is in force. */
#pragma once

#include "process/limits.h"

#include <pthread.h>

extern struct allowance {
    /* This guards `limits` and the states of suspension.c. It is taken after the gate's lock. */
    pthread_mutex_t lock;
    pthread_cond_t changed;
    struct limits limits;
    _Atomic uint64_t bytes[MAX_GPUS];
    _Atomic enum obstacle obstacle; /* why this process cannot be suspended, if that is for good */
    bool started;
    bool started_suspended; /* it may take nothing until its tenant wakes */
} allowance;

/* Every check of the quota reads it here. */
static inline uint64_t allowance_bytes(int gpu) {
    return allowance.bytes[gpu];
}

void allowance_start(void);
void allowance_after_fork(void);
/* If the file is missing or damaged, the last limits hold. */
void allowance_reread(void);
/* From now on this process keeps to the tenant's guarantee. */
void allowance_bar(enum obstacle obstacle);
/* For a call that makes memory which no checkpoint can save. Returns false while the tenant holds a loan,
 * and otherwise bars the process. */
bool allowance_admit_unsuspendable(void);

/* The caller holds the lock. It may return early, and always within a second. */
void allowance_sleep(int64_t wake_ns);
