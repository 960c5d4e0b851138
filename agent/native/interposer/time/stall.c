#include "time/stall.h"

#include "process/mps.h"
#include "process/process.h"
#include "time/timing.h"

#define WIDE 0.5 /* of the SMs */
/* The most that one stall releases. Both limits grow as it lasts, so that any amount is queued in the end. */
#define RELEASED_LAUNCHES 64
#define RELEASED_NS (50 * MS)
#define STALL_PER_LAUNCH_NS (100 * US)
#define UNKNOWN_NS (1 * MS) /* what a kernel that has never been timed counts for */
/* Work that moves this soon after the last launch that we let through had been waiting for it. */
#define PROMPT_NS (2 * MS)
/* A program that has waited like that will do so again, so this many of its next bursts are released without
 * waiting for a stall. */
#define FIRST_TRUST 64
#define MOST_TRUST 256

static int trusted_bursts, last_trust;

/* Kernels that wait are narrow, so as to leave room for what they wait for. */
int64_t stall_ns(const struct stream_queue *queue, struct capacity capacity, int64_t seen_ns) {
    const struct work *first = &queue->first->work;
    if (queue->started && grid_width(first->grid, capacity) >= WIDE)
        return 0;
    return max64(0, seen_ns - queue->began_ns - 2 * known_work_ns(first) - STALL_NS);
}

/* A kernel that spins uses the process's hardware time slices anyway, so holding its other streams would give
 * the neighbours nothing. Under MPS it uses only a few SMs, so there the gate opens only briefly. */
bool stall_opens_gate(const struct stream_queue *queue, int64_t stalled_ns) {
    return queue->started && stalled_ns && (!mps_is_client() || stalled_ns < RELEASED_NS);
}

static bool has_several_gpus_open(void) {
    int open = 0;
    for (int gpu = 0; gpu < process_limits.gpu_count; gpu++)
        open += LOAD_RELAXED(process_status->gpus[gpu].context_bytes) > 0;
    return open > 1;
}

/* A kernel does not wait for another run of itself, but a thread may queue many collectives on one GPU
 * before it turns to their peers on the next. */
static bool may_be_awaited(const struct stream_queue *queue, bool repeats, bool others_run) {
    if (!queue->started)
        return !others_run;
    return !repeats || (queue->first->work.grid.blocks && has_several_gpus_open());
}

static bool has_had_enough(const struct stream_queue *queue, bool repeats, int64_t stalled_ns) {
    bool may_have_grown = repeats && !queue->started; /* then the queue is long enough as it is */
    return (may_have_grown && queue->launches >= RELEASED_LAUNCHES) ||
           queue->released.launches >= RELEASED_LAUNCHES + stalled_ns / STALL_PER_LAUNCH_NS ||
           queue->released.cost_ns >= RELEASED_NS + stalled_ns;
}

bool stall_releases(struct stream_queue *queue, const struct work *work, int64_t stalled_ns, bool others_run,
                    int64_t now) {
    struct released *released = &queue->released;
    bool repeats = work->kernel == queue->first->work.kernel;
    released->stalled_ns = 0; /* a thread that launches again had not queued all that was awaited */
    if (stalled_ns ? !may_be_awaited(queue, repeats, others_run) : !released->on_trust)
        return false;
    if (has_had_enough(queue, repeats, stalled_ns)) {
        released->on_trust = false; /* it is a program that queues as much as it may */
        trusted_bursts = last_trust = 0;
        return false;
    }
    released->launches += work->unmarked + 1;
    released->cost_ns += known_work_ns(work) + work->unknown * UNKNOWN_NS;
    released->stalled_ns = stalled_ns ? now : 0;
    return true;
}

void stall_note_admission(struct stream_queue *queue) {
    if (!queue->released.on_trust)
        queue->released = (struct released){0};
}

void stall_begin(struct stream_queue *queue) {
    queue->released.on_trust = trusted_bursts > 0;
    trusted_bursts -= queue->released.on_trust;
}

bool stall_end(struct stream_queue *queue, int64_t ended_ns) {
    struct released *released = &queue->released;
    int64_t moved_ns = ended_ns - known_work_ns(&queue->first->work);
    bool waited = released->stalled_ns && moved_ns - released->stalled_ns < PROMPT_NS;
    if (waited)
        trusted_bursts = last_trust = (int)min64(max64(FIRST_TRUST, 2 * last_trust), MOST_TRUST);
    released->stalled_ns = 0;
    return waited;
}
