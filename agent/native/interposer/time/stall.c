#include "time/stall.h"

#include "process/mps.h"
#include "process/process.h"
#include "time/timing.h"

#define WIDE 0.5 /* of the multiprocessors */
/* What is let through at once. Both grow with the stall, so that any amount is queued in the end. */
#define RELEASED_LAUNCHES 64
#define RELEASED_NS (50 * MS)
#define STALL_PER_LAUNCH_NS (100 * US)
#define UNKNOWN_NS (1 * MS) /* what a kernel that has never been timed counts for */
/* Work that moves this soon after the last launch that we let through had been waiting for it. */
#define PROMPT_NS (2 * MS)
/* A program that has done that will do it again. So many of its next bursts are let through with no stall. */
#define FIRST_TRUST 64
#define MOST_TRUST 256

static int trusted_bursts, last_trust;

/* Kernels that wait are narrow, so as to leave room for what they wait for. */
int64_t stall_ns(const struct track *track, struct capacity capacity, int64_t seen_ns) {
    const struct work *first = &track->first->work;
    if (track->started && grid_width(first->grid, capacity) >= WIDE)
        return 0;
    return later(0, seen_ns - track->began_ns - 2 * known_work_ns(first) - STALL_NS);
}

/* A kernel that spins takes the process's hardware slices anyway, so to hold its other streams would give the
 * neighbours nothing. Under MPS it takes only a few multiprocessors, and the gate does not stay open. */
bool stall_opens_gate(const struct track *track, int64_t stalled_ns) {
    return track->started && stalled_ns && (!mps_is_client() || stalled_ns < RELEASED_NS);
}

static bool has_several_gpus_open(void) {
    int open = 0;
    for (int gpu = 0; gpu < process_limits.gpu_count; gpu++)
        open += PEEK(process_status->gpus[gpu].context_bytes) > 0;
    return open > 1;
}

/* A kernel does not wait for another run of itself, but a thread may queue many collectives on one card
 * before it turns to their peers on the next. */
static bool may_be_awaited(const struct track *track, bool repeats, bool others_run) {
    if (!track->started)
        return !others_run;
    return !repeats || (track->first->work.grid.blocks && has_several_gpus_open());
}

static bool has_had_enough(const struct track *track, bool repeats, int64_t stalled_ns) {
    bool may_have_grown = repeats && !track->started; /* then the queue is long enough as it is */
    return (may_have_grown && track->launches >= RELEASED_LAUNCHES) ||
           track->released.launches >= RELEASED_LAUNCHES + stalled_ns / STALL_PER_LAUNCH_NS ||
           track->released.cost_ns >= RELEASED_NS + stalled_ns;
}

bool stall_releases(struct track *track, const struct work *work, int64_t stalled_ns, bool others_run,
                    int64_t now) {
    struct released *released = &track->released;
    bool repeats = work->kernel == track->first->work.kernel;
    released->stalled_ns = 0; /* a thread that launches again had not queued all that was awaited */
    if (stalled_ns ? !may_be_awaited(track, repeats, others_run) : !released->on_trust)
        return false;
    if (has_had_enough(track, repeats, stalled_ns)) {
        released->on_trust = false; /* it is a program that queues as much as it may */
        trusted_bursts = last_trust = 0;
        return false;
    }
    released->launches += work->unmarked + 1;
    released->cost_ns += known_work_ns(work) + work->unknown * UNKNOWN_NS;
    released->stalled_ns = stalled_ns ? now : 0;
    return true;
}

void stall_note_admission(struct track *track) {
    if (!track->released.on_trust)
        track->released = (struct released){0};
}

void stall_begin(struct track *track) {
    track->released.on_trust = trusted_bursts > 0;
    trusted_bursts -= track->released.on_trust;
}

bool stall_end(struct track *track, int64_t ended_ns) {
    struct released *released = &track->released;
    int64_t moved_ns = ended_ns - known_work_ns(&track->first->work);
    bool waited = released->stalled_ns && moved_ns - released->stalled_ns < PROMPT_NS;
    if (waited)
        trusted_bursts = last_trust = (int)earlier(later(FIRST_TRUST, 2 * last_trust), MOST_TRUST);
    released->stalled_ns = 0;
    return waited;
}
