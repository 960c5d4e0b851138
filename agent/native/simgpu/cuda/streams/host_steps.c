#include "host_steps.h"

#include <signal.h>
#include <stdlib.h>

#include "../memory/range.h"

/* The longer nothing happens, the less often the driver's thread looks. */
#define SHORTEST_POLL_NS (50 * US)
#define LONGEST_POLL_NS MS

struct pending {
    struct pending *next;
    struct host_step step;
    struct queue *queue;
    uint64_t ticket;
    uint64_t reached_ns; /* when the jobs before it were first seen to be done; else 0 */
};

static struct pending *oldest, **end = &oldest, *spare;
static pthread_cond_t added = PTHREAD_COND_INITIALIZER;
static uint64_t changed_ns;

CUresult host_steps_check_word(CUdeviceptr address, size_t bytes) {
    const struct range *range = range_find(address, 1);
    REQUIRE(range_holds(range, address, bytes) && address % bytes == 0);
    bool on_host = range->use == RANGE_HOST || range->use == RANGE_REGISTERED || range->use == RANGE_MANAGED;
    return on_host ? CUDA_SUCCESS : CUDA_ERROR_NOT_SUPPORTED;
}

static uint64_t read_word(const struct host_step *step) {
    return step->wide ? *(_Atomic uint64_t *)step->address : *(_Atomic uint32_t *)step->address;
}

static bool compares(const struct host_step *step) {
    uint64_t word = read_word(step);
    switch (step->comparison) {
    case CU_STREAM_WAIT_VALUE_EQ:
        return word == step->value;
    case CU_STREAM_WAIT_VALUE_AND:
        return word & step->value;
    case CU_STREAM_WAIT_VALUE_NOR:
        return ~(word | step->value) & (step->wide ? UINT64_MAX : UINT32_MAX);
    default: /* at least the value, in a count that wraps */
        return step->wide ? (int64_t)(word - step->value) >= 0 : (int32_t)(word - step->value) >= 0;
    }
}

static bool is_reached(struct pending *pending) {
    if (!pending->reached_ns && queue_is_done(pending->queue, pending->ticket - CHANNELS))
        pending->reached_ns = ledger_now_ns(&ledger);
    return pending->reached_ns;
}

/* Whether the stream may go on. */
static bool take(const struct pending *pending) {
    const struct host_step *step = &pending->step;
    if (step->address && host_steps_check_word(step->address, sizeof(uint32_t)) != CUDA_SUCCESS)
        return true; /* the program has freed it */
    switch (step->kind) {
    case STEP_SPIN:
        return read_word(step) || ledger_now_ns(&ledger) - pending->reached_ns >= step->value;
    case STEP_WAIT:
        return compares(step);
    case STEP_WRITE:
        if (step->wide)
            *(_Atomic uint64_t *)step->address = step->value;
        else
            *(_Atomic uint32_t *)step->address = (uint32_t)step->value;
        return true;
    case STEP_CALL:
        return !step->function;
    case STEP_OTHER_CARD:
        return queue_is_done(step->other, step->value);
    }
    return true;
}

void host_steps_take(void) {
    for (struct pending **link = &oldest, *pending; (pending = *link);) {
        if (!is_reached(pending) || !take(pending)) {
            link = &pending->next;
            continue;
        }
        queue_release(pending->queue, pending->ticket);
        if (!(*link = pending->next))
            end = link;
        free(pending);
        changed_ns = monotonic_ns();
        link = &oldest; /* an older step may have waited for this one */
    }
}

/* The step stays listed while its function runs, since `take` passes over it until that is cleared. */
static bool call_one(void) {
    struct pending *pending = oldest;
    while (pending && !(pending->step.function && pending->reached_ns))
        pending = pending->next;
    if (!pending)
        return false;
    struct host_step step = pending->step;
    driver_leave(NULL);
    step.function(step.argument);
    driver_enter();
    pending->step.function = NULL;
    return true;
}

static void *watch(void *unused) {
    CUresult state __attribute__((cleanup(driver_leave))) = driver_enter();
    while (state == CUDA_SUCCESS) {
        host_steps_take();
        uint64_t poll_ns = max_u64(SHORTEST_POLL_NS, (monotonic_ns() - changed_ns) / 16);
        if (!oldest)
            state = driver_wait(&added);
        else
            state = driver_sleep(call_one() ? 0 : min_u64(poll_ns, LONGEST_POLL_NS));
    }
    return unused;
}

static bool start_thread(void) {
    sigset_t all, before;
    pthread_t thread;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    bool started = pthread_create(&thread, NULL, watch, NULL) == 0;
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return started && pthread_detach(thread) == 0;
}

CUresult host_steps_reserve(void) {
    static bool started;
    started = started || start_thread();
    spare = spare ? spare : malloc(sizeof *spare);
    return started && spare ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
}

void host_steps_add(struct host_step step, struct queue *queue, uint64_t ticket) {
    *spare = (struct pending){.step = step, .queue = queue, .ticket = ticket};
    is_reached(spare);
    *end = spare;
    end = &spare->next;
    spare = NULL;
    changed_ns = monotonic_ns();
    pthread_cond_signal(&added);
}
