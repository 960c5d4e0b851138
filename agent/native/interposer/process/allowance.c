#include "process/allowance.h"

#include "process/ledger.h"
#include "process/process.h"

struct allowance allowance = {.lock = PTHREAD_MUTEX_INITIALIZER};

/* The revision is stored last, so whoever sees it confirmed also sees all that was taken before it. */
static void apply(void) {
    const struct limits *limits = &allowance.limits;
    allowance.started_suspended &= limits->suspended;
    for (int gpu = 0; gpu < limits->gpu_count; gpu++) {
        uint64_t bytes = limits->gpus[gpu].quota_bytes, guarantee_bytes = limits->gpus[gpu].guarantee_bytes;
        bool is_capped = allowance.obstacle && bytes > guarantee_bytes;
        allowance.bytes[gpu] = allowance.started_suspended ? 0 : is_capped ? guarantee_bytes : bytes;
    }
    if (!allowance.started)
        return;
    if (allowance.obstacle)
        process_status->memory.obstacle = allowance.obstacle;
    process_status->memory.revision = limits->revision;
    pthread_cond_broadcast(&allowance.changed);
}

static void read_limits(void) {
    struct limits latest;
    if (limits_read(&latest) && latest.gpu_count == process_limits.gpu_count)
        allowance.limits = latest;
    else if (!allowance.limits.gpu_count)
        allowance.limits = process_limits;
}

void allowance_start(void) {
    pthread_condattr_t monotonic;
    pthread_condattr_init(&monotonic);
    pthread_condattr_setclock(&monotonic, CLOCK_MONOTONIC);
    pthread_mutex_lock(&allowance.lock);
    if (!allowance.started)
        pthread_cond_init(&allowance.changed, &monotonic);
    if (!WRAPS_EVERY_CALL)
        allowance.obstacle = OBSTACLE_NOT_WRAPPED;
    process_status->memory.obstacle = OBSTACLE_NOT_YET_REHEARSED;
    allowance.started = allowance.started_suspended = true;
    read_limits();
    apply();
    pthread_mutex_unlock(&allowance.lock);
}

void allowance_after_fork(void) {
    allowance = (struct allowance){.lock = PTHREAD_MUTEX_INITIALIZER};
}

void allowance_reread(void) {
    pthread_mutex_lock(&allowance.lock);
    read_limits();
    apply();
    pthread_mutex_unlock(&allowance.lock);
}

void allowance_bar(enum obstacle obstacle) {
    pthread_mutex_lock(&allowance.lock);
    allowance.obstacle = allowance.obstacle ?: obstacle;
    apply();
    pthread_mutex_unlock(&allowance.lock);
}

bool allowance_admit_unsuspendable(void) {
    pthread_mutex_lock(&allowance.lock);
    const struct limits *limits = &allowance.limits;
    bool has_loan = allowance.started && limits->gpus[0].quota_bytes > limits->gpus[0].guarantee_bytes;
    bool is_in_debt = has_loan && ledger_used_bytes(0) > limits->gpus[0].guarantee_bytes;
    if (!is_in_debt && !allowance.obstacle) {
        allowance.obstacle = OBSTACLE_SHARED_MEMORY;
        apply();
    }
    pthread_mutex_unlock(&allowance.lock);
    return !is_in_debt;
}

/* A thread that was cancelled in the wait would end with the lock held. */
void allowance_sleep(int64_t wake_ns) {
    int cancellation;
    struct timespec wake = as_timespec(min64(wake_ns, now_ns() + SECOND));
    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancellation);
    pthread_cond_timedwait(&allowance.changed, &allowance.lock, &wake);
    pthread_setcancelstate(cancellation, NULL);
}
