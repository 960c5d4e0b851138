#include "process/suspension.h"

#include "base/thread.h"
#include "process/allowance.h"
#include "process/calls.h"
#include "process/host_room.h"
#include "process/ledger.h"
#include "process/process.h"
#include "process/subsystems.h"

#include <stdio.h>
#include <stdlib.h>
#include <sys/file.h>
#include <sys/prctl.h>
#include <unistd.h>

#define TICK_NS (250 * MS)
#define CLOSE_TIMEOUT_MS 5000
/* Between attempts the program runs on, as a thread in the driver may be waiting for another's launch. */
#define REOPEN_NS (10 * MS)
#define POLL_NS (1 * MS)
#define NVML_LAG_NS (3 * SECOND)
#define OVERDRAFT_BYTES (32 * MIB)   /* by which a full tenant may be over its quota */
#define HOST_MARGIN_BYTES (64 * MIB) /* for what the program itself takes meanwhile */

/* The allowance's lock guards this, and the state in the status. */
static struct suspension {
    bool started, is_checkpointed;
    enum { UNASKED, ASKED, REHEARSED } rehearsal;
    uint64_t refused_revision;
    atomic_bool stopped;
    _Atomic int64_t away_until_ns;
} suspension;

static void pause_for(int64_t duration_ns) {
    struct timespec rest = as_timespec(duration_ns);
    nanosleep(&rest, NULL);
}

static void set_state(enum memory_state state) {
    pthread_mutex_lock(&allowance.lock);
    process_status->memory.state = state;
    if (state == MEMORY_AWAKE || state == MEMORY_REFUSED) {
        calls_closed = false;
        suspension.away_until_ns = min64(suspension.away_until_ns, now_ns() + NVML_LAG_NS);
    }
    pthread_cond_broadcast(&allowance.changed);
    pthread_mutex_unlock(&allowance.lock);
    subsystems.report_memory();
}

/* Keeps new calls out, and waits for the others and for their work. A capture must end first. */
static bool close_calls(void) {
    if (calls_open_captures > 0)
        return false;
    calls_closed = true;
    for (int64_t end_ns = now_ns() + CLOSE_TIMEOUT_MS * MS; now_ns() < end_ns && !suspension.stopped;
         pause_for(POLL_NS)) {
        if (calls_are_all_out() && calls_open_captures > 0)
            break;
        if (calls_are_all_out() && subsystems.is_drained())
            return true;
    }
    pthread_mutex_lock(&allowance.lock);
    calls_closed = false;
    pthread_cond_broadcast(&allowance.changed);
    pthread_mutex_unlock(&allowance.lock);
    return false;
}

bool suspension_has_room(uint64_t bytes) {
    bool has_room = host_room_bytes() >= add_sat(bytes, HOST_MARGIN_BYTES);
    uint32_t before = has_room ? OBSTACLE_HOST_MEMORY : OBSTACLE_NONE;
    atomic_compare_exchange_strong(&process_status->memory.obstacle, &before,
                                   has_room ? OBSTACLE_NONE : OBSTACLE_HOST_MEMORY);
    return has_room;
}

/* Calls must be closed. Returns the state that the process is left in. */
static enum memory_state checkpoint(void) {
    uint64_t bytes = process_status->gpus[0].used_bytes + process_status->gpus[0].unseen_bytes;
    if (!process_status->gpus[0].used_bytes)
        return MEMORY_SUSPENDED;
    if (process_has_several_drivers())
        allowance_bar(OBSTACLE_SECOND_DRIVER);
    if (allowance.obstacle || !driver.cuCheckpointProcessLock || !suspension_has_room(bytes) ||
        driver.cuCheckpointProcessLock(getpid(), &(CUcheckpointLockArgs){.timeoutMs = CLOSE_TIMEOUT_MS}))
        return MEMORY_REFUSED;
    suspension.away_until_ns = INT64_MAX;
    set_state(MEMORY_LOCKED);
    suspension.is_checkpointed =
        driver.cuCheckpointProcessCheckpoint(getpid(), &(CUcheckpointCheckpointArgs){0}) == CUDA_SUCCESS;
    if (suspension.is_checkpointed)
        return MEMORY_SUSPENDED;
    return driver.cuCheckpointProcessUnlock(getpid(), &(CUcheckpointUnlockArgs){0}) ? MEMORY_LOST
                                                                                    : MEMORY_REFUSED;
}

/* The agent wakes one tenant at a time, and a lock on the tenant's folder does the same for its processes. */
static enum memory_state restore(void) {
    if (!suspension.is_checkpointed)
        return MEMORY_AWAKE;
    int folder_fd = tenant_open(".");
    flock(folder_fd, LOCK_EX);
    CUresult result = driver.cuCheckpointProcessRestore(getpid(), &(CUcheckpointRestoreArgs){0})
                          ?: driver.cuCheckpointProcessUnlock(getpid(), &(CUcheckpointUnlockArgs){0});
    flock(folder_fd, LOCK_UN); /* a child that was forked meanwhile has the descriptor too */
    close(folder_fd);
    suspension.is_checkpointed = false;
    return result == CUDA_SUCCESS ? MEMORY_AWAKE : MEMORY_LOST;
}

static void rehearse(void) {
    enum memory_state state = close_calls() ? checkpoint() : MEMORY_REFUSED;
    if (state == MEMORY_SUSPENDED)
        state = restore();
    if (state == MEMORY_AWAKE)
        atomic_compare_exchange_strong(&process_status->memory.obstacle,
                                       &(uint32_t){OBSTACLE_NOT_YET_REHEARSED}, OBSTACLE_NONE);
    else
        allowance_bar(OBSTACLE_REHEARSAL);
    set_state(state == MEMORY_LOST ? state : MEMORY_AWAKE);
}

static void stop_if_asleep(void) {
    if (calls_closed)
        suspension_stop();
}

static void suspend(uint64_t revision) {
    if (!close_calls()) {
        pause_for(REOPEN_NS);
        return;
    }
    /* The order may have been withdrawn while we waited. */
    pthread_mutex_lock(&allowance.lock);
    bool is_wanted = allowance.limits.suspended;
    pthread_mutex_unlock(&allowance.lock);
    if (is_wanted) /* again each time, to run before all the program's handlers, which may call CUDA */
        atexit(stop_if_asleep);
    enum memory_state state = is_wanted ? checkpoint() : MEMORY_AWAKE;
    suspension.refused_revision = revision;
    set_state(state);
}

/* An agent that has lost its state may write limits that know nothing of this process's memory. */
static bool has_room_to_wake(void) {
    uint64_t quota_bytes = add_sat(allowance.limits.gpus[0].quota_bytes, OVERDRAFT_BYTES);
    return !suspension.is_checkpointed || ledger_used_bytes(0) <= quota_bytes;
}

/* Does what is due, and returns false if nothing is. It lets go of the lock meanwhile. */
static bool act(void) {
    enum memory_state state = process_status->memory.state;
    bool is_ordered = allowance.limits.suspended;
    uint64_t revision = allowance.limits.revision;
    bool suspends = is_ordered && state == MEMORY_AWAKE,
         wakes = !is_ordered && state == MEMORY_SUSPENDED && has_room_to_wake();
    bool relents = state == MEMORY_REFUSED && revision != suspension.refused_revision;
    bool rehearses = !is_ordered && state == MEMORY_AWAKE && suspension.rehearsal == ASKED;
    if (!(suspends || wakes || relents || rehearses))
        return false;
    if (wakes) /* before a later order can be confirmed, or the agent would take us to be off the GPU */
        process_status->memory.state = MEMORY_RESTORING;
    pthread_mutex_unlock(&allowance.lock);
    if (suspends)
        suspend(revision);
    else if (rehearses)
        rehearse();
    else
        set_state(wakes ? restore() : MEMORY_AWAKE);
    pthread_mutex_lock(&allowance.lock);
    if (rehearses) {
        suspension.rehearsal = REHEARSED;
        pthread_cond_broadcast(&allowance.changed);
    }
    return true;
}

static void *run(void *copy) {
    prctl(PR_SET_NAME, "fairslice-sleep");
    driver_select(copy);
    calls_depth = 1; /* the driver may call its own exported symbols, which lead to our wrappers */
    pthread_mutex_lock(&allowance.lock);
    for (int64_t called_ns = now_ns(); !suspension.stopped;) {
        if (calls_take_activity())
            called_ns = now_ns();
        process_status->memory.idle_ns = now_ns() - called_ns;
        if (process_status->memory.state == MEMORY_SUSPENDED && !allowance.limits.suspended)
            ledger_reap();
        if (!act())
            allowance_sleep(now_ns() + TICK_NS);
    }
    pthread_mutex_unlock(&allowance.lock);
    return NULL;
}

bool suspension_start(void) {
    return !WRAPS_EVERY_CALL ||
           (suspension.started = suspension.started || thread_start(run, driver_current()));
}

void suspension_stop(void) {
    suspension.stopped = true;
}

void suspension_after_fork(void) {
    suspension = (struct suspension){0};
    calls_after_fork();
}

CUresult suspension_await_wake(const char *symbol) {
    if (!calls_own) /* the host had no memory for this thread's flag */
        return CUDA_ERROR_OUT_OF_MEMORY;
    if (suspension.stopped) /* an exit must not wait for a wake */
        return CUDA_ERROR_DEINITIALIZED;
    if (process_status->memory.state == MEMORY_LOST)
        return CUDA_ERROR_DEVICE_UNAVAILABLE;
    if (process_status->memory.waiting_calls++ == 0)
        snprintf(process_status->memory.woken_by, sizeof process_status->memory.woken_by, "%s", symbol);
    subsystems.report_memory();

    CUresult result = CUDA_SUCCESS;
    pthread_mutex_lock(&allowance.lock);
    int64_t end_ns = now_ns() + allowance.limits.wake_wait_ms * MS;
    while (result == CUDA_SUCCESS && !calls_try_enter(CALLER_PROGRAM)) {
        enum memory_state state = process_status->memory.state;
        if (suspension.stopped || state == MEMORY_LOST)
            result = suspension.stopped ? CUDA_ERROR_DEINITIALIZED : CUDA_ERROR_DEVICE_UNAVAILABLE;
        else if (now_ns() >= end_ns)
            result = CUDA_ERROR_OUT_OF_MEMORY;
        else
            allowance_sleep(end_ns);
    }
    process_status->memory.waiting_calls--;
    pthread_mutex_unlock(&allowance.lock);
    return result;
}

/* A driver that has not passed the self-test is never asked, since it may not survive that. */
void suspension_rehearse(void) {
    pthread_mutex_lock(&allowance.lock);
    int64_t end_ns = now_ns() + allowance.limits.allocation_wait_ms * MS;
    bool is_first = allowance.started && suspension.rehearsal == UNASKED && !allowance.obstacle;
    while (is_first && allowance.limits.rehearsal == REHEARSAL_AFTER_SELF_TEST && now_ns() < end_ns)
        allowance_sleep(end_ns);
    bool is_due = is_first && allowance.limits.rehearsal == REHEARSAL_DUE;
    if (is_due && suspension.rehearsal == UNASKED) {
        suspension.rehearsal = ASKED;
        pthread_cond_broadcast(&allowance.changed);
    }
    end_ns = now_ns() + allowance.limits.wake_wait_ms * MS;
    while (is_due && suspension.rehearsal == ASKED && !suspension.stopped && now_ns() < end_ns)
        allowance_sleep(end_ns);
    pthread_mutex_unlock(&allowance.lock);
    if (is_first && !is_due)
        allowance_bar(OBSTACLE_REHEARSAL);
}

bool suspension_is_recent(void) {
    return now_ns() < suspension.away_until_ns;
}
