#include "memory/loans.h"

#include "process/allowance.h"
#include "process/calls.h"
#include "process/ledger.h"
#include "process/process.h"
#include "process/subsystems.h"
#include "process/suspension.h"

#define POLL_NS (50 * MS) /* the tenant's other processes free memory without telling us */

static int waiters; /* guarded by the allowance's lock */

/* The caller holds the lock. */
static uint64_t highest_bytes(int gpu) {
    uint64_t guarantee_bytes = allowance.limits.gpus[gpu].guarantee_bytes;
    uint64_t ceiling_bytes = allowance.obstacle ? 0 : allowance.limits.ceiling_bytes;
    return ceiling_bytes > guarantee_bytes ? ceiling_bytes : guarantee_bytes;
}

bool loans_may_come(int gpu) {
    if (gpu < 0 || !process_start())
        return false;
    pthread_mutex_lock(&allowance.lock);
    bool may_come = highest_bytes(gpu) > allowance_bytes(gpu);
    pthread_mutex_unlock(&allowance.lock);
    return may_come;
}

/* The caller holds the lock, which is let go to ask. Returns false if no such loan may be had. */
static bool ask(int gpu, uint64_t wanted_bytes) {
    if (wanted_bytes > highest_bytes(gpu))
        return false;
    if (wanted_bytes <= process_status->memory.wanted_bytes)
        return true;
    if (wanted_bytes > allowance.limits.gpus[gpu].guarantee_bytes && !allowance.limits.suspended) {
        if (process_has_several_drivers()) {
            pthread_mutex_unlock(&allowance.lock);
            allowance_bar(OBSTACLE_SECOND_DRIVER);
            pthread_mutex_lock(&allowance.lock);
        }
        if (allowance.obstacle || !suspension_has_room(wanted_bytes))
            return false;
    }
    process_status->memory.wanted_bytes = wanted_bytes;
    pthread_mutex_unlock(&allowance.lock);
    subsystems.report_memory();
    pthread_mutex_lock(&allowance.lock);
    return true;
}

/* The clock of an allocation stands while its tenant is suspended, for which there is a longer bound. */
static bool wait_for_room(int gpu, uint64_t bytes, int64_t *end_ns) {
    const struct limits *limits = &allowance.limits;
    int64_t last_ns = now_ns() + limits->wake_wait_ms * MS;
    *end_ns = *end_ns ?: now_ns() + limits->allocation_wait_ms * MS;
    for (int64_t now = now_ns(); now < *end_ns; now = now_ns()) {
        uint64_t wanted_bytes = add_sat(ledger_used_bytes(gpu), bytes);
        if (wanted_bytes <= allowance_bytes(gpu))
            return true;
        /* A recall waits for the capture, which must then not wait for a loan. */
        if ((limits->suspended && calls_open_captures > 0) || !ask(gpu, wanted_bytes))
            return false;
        if (wanted_bytes > allowance_bytes(gpu))
            allowance_sleep(min64(*end_ns, now + POLL_NS));
        if (limits->suspended)
            *end_ns = min64(last_ns, now_ns() + limits->allocation_wait_ms * MS);
    }
    return false;
}

bool loans_await(int gpu, uint64_t bytes, int64_t *end_ns) {
    if (!loans_may_come(gpu)) /* but it may have come just now */
        return gpu >= 0 && allowance.started && !*end_ns && (*end_ns = now_ns()) &&
               add_sat(ledger_used_bytes(gpu), bytes) <= allowance_bytes(gpu);
    int depth = calls_step_out();
    pthread_mutex_lock(&allowance.lock);
    waiters++;
    bool fits = wait_for_room(gpu, bytes, end_ns);
    if (--waiters == 0)
        process_status->memory.wanted_bytes = 0;
    pthread_mutex_unlock(&allowance.lock);
    if (depth && !calls_try_enter(CALLER_PROGRAM))
        fits = fits && suspension_await_wake("an allocation") == CUDA_SUCCESS;
    calls_depth = depth;
    return fits;
}

void loans_after_fork(void) {
    waiters = 0;
}
