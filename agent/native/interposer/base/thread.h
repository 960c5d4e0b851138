#pragma once

#include "base/base.h"

#include <pthread.h>

/* Starts a detached thread that receives none of the program's signals. */
bool thread_start(void *(*run)(void *), void *argument);

/* A thread that was cancelled in the wait would end with the lock held. */
static inline void wait_for_change(pthread_cond_t *changed, pthread_mutex_t *lock) {
    int cancellation;
    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancellation);
    pthread_cond_wait(changed, lock);
    pthread_setcancelstate(cancellation, NULL);
}
