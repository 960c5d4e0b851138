/* The launching thread's side of the gate. A launch waits for two things: for the gate to be open, and
 * for the work already queued to fit the window. Queued work cannot be withdrawn, so the window is what
 * lets a turn end soon after it is ordered to. */
#include "time/gate.h"

#include "process/ledger.h"
#include "process/mps.h"
#include "process/process.h"
#include "process/unseen.h"
#include "time/arbiter_client.h"
#include "time/gate_state.h"
#include "time/stall.h"
#include "time/timing.h"
#include "time/watcher.h"

/* In a turn, a kernel that we have never timed waits up to this long for its stream to empty, so that the
 * turn can end while the driver loads it. */
#define LOAD_NS (2 * MS)
/* How often a thread at a closed gate checks whether its queued work has stalled. */
#define STALL_POLL_NS (5 * MS)
/* A tenant that is alone spins through shorter waits, as the driver does when its own queue is full. */
#define SPIN_NS (1 * MS)
/* A gap this long counts as a pause. Unmarked launches, which we do not see, can hide a shorter one. */
#define PAUSE_NS (10 * MS)
#define LONGEST_EXIT_DELAY_NS (5 * SECOND)

/* Set while this thread is in a gated call, because the driver may launch through its own exported symbols,
 * which lead back to our hooks. */
static THREAD_LOCAL bool is_inside;

static void pause_until(int64_t wake_ns) {
    if (gate_is_free() && wake_ns - now_ns() < SPIN_NS) {
        pthread_mutex_unlock(&gate.lock);
        while (now_ns() < wake_ns) {
        }
        pthread_mutex_lock(&gate.lock);
    } else {
        gate_sleep(&gate.changed, wake_ns);
    }
}

struct launch {
    CUcontext context;
    CUstream stream;
    uint64_t kernel;
    struct grid grid;
    struct batch batch; /* the unmarked launches before it */
    bool ends_batch;
    bool is_queued; /* it is behind marked work on its stream */
    bool late;      /* that work has run past its estimate */
    int64_t arrived_ns;
};

/* A closed gate has no window, but the few launches that pass it still need one. */
static int64_t window_ns(void) {
    return gate.window_ns ? gate.window_ns : PACED_WINDOW_NS;
}

static struct work describe_batch(const struct launch *launch) {
    return (struct work){.grid = launch->grid,
                         .unmarked = launch->batch.launches,
                         .unmarked_ns = launch->batch.cost_ns,
                         .unmarked_since_ns = launch->batch.since_ns};
}

static struct work describe(const struct launch *launch) {
    const struct estimate *estimate = estimate_find(launch->kernel);
    struct work work = describe_batch(launch);
    work.kernel = launch->kernel;
    work.unknown = !estimate;
    work.doubted = estimate && estimate_is_doubted(estimate);
    work.cost_ns = estimate ? LOAD_RELAXED(estimate->mean_ns) : window_ns() / 2;
    work.low_ns = estimate ? estimate->low_ns : 0;
    work.beside = estimate && gate.sharing.with_others && mps_is_client();
    return work;
}

/* The streams that are making progress divide the window among them. A stalled stream takes no part of it. */
static bool has_room(const struct backlog *ahead, const struct work *work, int64_t waited_ns) {
    if (!ahead->queue) /* an empty stream always takes a launch, so that streams can wait for each other */
        return true;
    if (work->unknown && gate.state == GATE_TURN && waited_ns < LOAD_NS)
        return false;
    int streams = 1 + ahead->other_streams;
    int64_t overrun_ns = max64(0, ahead->overrun_ns - (gate.sharing.with_others ? OTHERS_SLICES_NS : 0));
    return ahead->queue->unknown < 2 &&
           (ahead->remaining_ns + work->unmarked_ns + overrun_ns) * streams < window_ns() &&
           ahead->queue->launches * streams <=
               (gate_is_free() || gate_has_wide_window() ? FREE_LAUNCHES : TURN_LAUNCHES);
}

static void note_pause(struct load load, int64_t unmarked_ns, int64_t now) {
    int64_t gap_ns = now - load.emptied_ns - unmarked_ns;
    if (gap_ns >= PAUSE_NS && load.emptied_ns && !load.launches && gate.waiting + gate.launching == 1) {
        ADD_RELAXED(process_status->total.pauses, 1);
        ADD_RELAXED(process_status->total.paused_ns, (uint64_t)gap_ns);
    }
}

static void note_arrival(const struct launch *launch, struct load load, int64_t now) {
    note_pause(load, gate_is_free() ? launch->batch.cost_ns : 0, now);
    if (ledger_note_launch())
        gate.sharing.sibling_ns = now;
    if (!load.launches)
        estimate_note_pause(launch->batch.last, now - load.emptied_ns);
}

/* Releases the lock. Returns NULL if the driver gives no events, and the launch is then not tracked. */
static struct marker *unlock_with_marker(const struct launch *launch, struct work work) {
    struct context_state *ctx = gate.stopped ? NULL : inflight_find_context(launch->context);
    struct marker *marker = ctx ? inflight_take_spare(ctx, work.timed) : NULL;
    pthread_mutex_unlock(&gate.lock);
    if (ctx && !marker)
        marker = marker_create(launch->context, work.timed);
    if (marker)
        *marker = (struct marker){.begin = marker->begin,
                                  .end = marker->end,
                                  .context = launch->context,
                                  .stream = launch->stream,
                                  .work = work};
    return marker;
}

static void lock_with_marker(struct marker *marker, bool launched) {
    bool recorded = marker && launched && marker_end(marker);
    pthread_mutex_lock(&gate.lock);
    if (marker && inflight_add(marker, recorded) && !gate_is_unarbitrated())
        pthread_cond_broadcast(&gate.watch);
}

static bool is_closed(int64_t now) {
    return gate.state == GATE_CLOSED || gate.state == GATE_STEP ||
           (gate_paces_itself() && *ledger_paced_until_ns() > now);
}

static bool may_pass(struct launch *launch, int64_t now) {
    struct backlog ahead = inflight_backlog(inflight_find_context(launch->context), launch->stream, now);
    struct work work = describe(launch);
    launch->is_queued |= ahead.queue != NULL;
    launch->late = ahead.overrun_ns > 0;
    if (gate.state == GATE_STEP && !ahead.queue) {
        gate_set(GATE_CLOSED, 0);
        return true;
    }
    if ((is_closed(now) && !ahead.awaited) || !has_room(&ahead, &work, now - launch->arrived_ns))
        return ahead.queue && stall_releases(ahead.queue, &work, ahead.stalled_ns, ahead.others_run, now);
    if (ahead.queue)
        stall_note_admission(ahead.queue);
    return true;
}

static void wait_for_admission(struct launch *launch) {
    int64_t give_up_ns = 0;
    while (!gate.stopped) {
        gate_poll(inflight_find_context(launch->context));
        int64_t now = now_ns();
        struct load load = gate_load(now);
        if (!launch->arrived_ns) {
            launch->arrived_ns = now;
            note_arrival(launch, load, now);
        }
        if (gate.state == GATE_PERMIT)
            arbiter_client_use_permit(now);
        if (may_pass(launch, now))
            return;
        /* The launch must wait anyway, so mark the batch to see when it really ends. */
        if (launch->batch.launches) {
            lock_with_marker(unlock_with_marker(launch, describe_batch(launch)), true);
            batch_forget_tail(now);
            launch->batch = (struct batch){0};
            if (is_closed(now))
                pthread_cond_broadcast(&gate.watch);
        } else if (!is_closed(now)) {
            give_up_ns = give_up_ns ? give_up_ns : now + load.remaining_ns + PATIENCE_NS;
            if (now >= give_up_ns)
                return;
            pause_until(now + load.pause_ns);
        } else if (gate_paces_itself()) {
            pause_until(min64(*ledger_paced_until_ns(), now + (load.launches ? load.pause_ns : SECOND)));
        } else {
            arbiter_client_ask_for_turn(now);
            /* The arbiter client opens the gate if the arbiter goes away. */
            pause_until(now + (load.launches ? STALL_POLL_NS : SECOND));
        }
    }
}

static bool wants_timing(const struct launch *launch, const struct work *work) {
    if (work->unknown)
        return true;
    struct estimate *estimate = estimate_find(launch->kernel);
    bool due = estimate_wants_sample(estimate, launch->ends_batch);
    /* A batch that the GPU has not kept up with may hold a kernel that has grown. */
    return (work->beside || !gate.sharing.with_others || estimate->samples < MEAN_SAMPLES) &&
           (due || (launch->ends_batch && launch->is_queued));
}

struct admission gate_enter(uint64_t kernel, struct grid grid, CUstream stream) {
    if (is_inside)
        return (struct admission){0};
    struct launch launch = {.stream = stream, .kernel = kernel, .grid = grid, .batch = batch_close(stream)};
    launch.ends_batch = launch.batch.launches;
    if (stream_is_capturing(stream) || driver.cuStreamGetCtx(stream, &launch.context) != CUDA_SUCCESS ||
        !process_start())
        return (struct admission){0};

    int cancellation;
    is_inside = true;
    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancellation);
    pthread_mutex_lock(&gate.lock);
    if (!inflight_find_context(launch.context))
        watcher_start(launch.context);
    gate.waiting++;
    wait_for_admission(&launch);
    gate.waiting--;
    gate.launching++;

    struct work work = describe(&launch);
    struct admission admission = {.admitted = true, .may_load = work.unknown, .opens_batch = !launch.late};
    work.timed = wants_timing(&launch, &work);
    if (admission.may_load) {
        gate.loading++;
        gate.loading_ns = now_ns();
    }
    if (!gate_is_unarbitrated() && (admission.may_load || gate.state != GATE_TURN))
        pthread_cond_broadcast(&gate.watch);
    admission.marker = unlock_with_marker(&launch, work);
    pthread_setcancelstate(cancellation, NULL);
    if (admission.marker)
        marker_begin(admission.marker);
    return admission;
}

CUresult gate_leave(struct admission admission, CUresult result) {
    if (!admission.admitted)
        return result;
    struct marker *marker = admission.marker;
    CUstream stream = marker ? marker->stream : NULL;
    lock_with_marker(marker, result == CUDA_SUCCESS);
    gate.launching--;
    gate.loading -= admission.may_load;
    /* The turn may have ended while it was in the driver. */
    if (gate.state == GATE_PERMIT)
        arbiter_client_use_permit(now_ns());
    if (gate.state == GATE_CLOSED)
        pthread_cond_broadcast(&gate.watch);
    pthread_mutex_unlock(&gate.lock);
    if (marker && result == CUDA_SUCCESS)
        batch_open(stream, admission.opens_batch ? BATCH_LAUNCHES - 1 : 0, now_ns());
    is_inside = false;
    return result;
}

void gate_suspend_context(CUcontext context) {
    pthread_mutex_lock(&gate.lock);
    if (!gate.stopped)
        gate_poll(inflight_find_context(context));
    struct context_state *ctx = inflight_find_context(context);
    if (ctx)
        ctx->suspended++;
    while (!gate.stopped && (ctx = inflight_find_context(context)) && ctx->polling_ns)
        gate_sleep(&gate.changed, now_ns() + 100 * US);
    pthread_mutex_unlock(&gate.lock);
}

void gate_resume_context(CUcontext context, bool ended) {
    pthread_mutex_lock(&gate.lock);
    struct context_state *ctx = inflight_find_context(context);
    if (ctx) {
        ctx->suspended -= ctx->suspended > 0;
        if (ended)
            inflight_remove_context(ctx);
        pthread_cond_broadcast(&gate.watch);
    }
    pthread_mutex_unlock(&gate.lock);
}

bool gate_is_drained(void) {
    pthread_mutex_lock(&gate.lock);
    pthread_cond_broadcast(&gate.watch);
    bool is_drained = inflight_is_empty();
    pthread_mutex_unlock(&gate.lock);
    return is_drained;
}

void gate_report_memory(void) {
    pthread_mutex_lock(&gate.lock);
    arbiter_client_report_memory();
    pthread_mutex_unlock(&gate.lock);
}

bool gate_start(int status_fd) {
    pthread_condattr_t monotonic;
    pthread_condattr_init(&monotonic);
    pthread_condattr_setclock(&monotonic, CLOCK_MONOTONIC);

    pthread_mutex_lock(&gate.lock);
    pthread_cond_init(&gate.changed, &monotonic);
    pthread_cond_init(&gate.watch, &monotonic);
    bool started = watcher_start_on_memory() && arbiter_client_start(status_fd);
    pthread_mutex_unlock(&gate.lock);
    return started;
}

/* exit() may be called from a signal handler that interrupted this very thread at the gate. So the wait for
 * the lock is bounded, and the launching threads' condition is left for our own thread to signal. */
void gate_stop(void) {
    struct timespec deadline;
    clock_gettime(CLOCK_REALTIME, &deadline);
    deadline.tv_sec++;
    bool locked = pthread_mutex_timedlock(&gate.lock, &deadline) == 0;
    bool stops = locked && !gate.stopped, owes = stops && gate_paces_itself();
    gate.stopped = true;
    if (stops)
        pthread_cond_broadcast(&gate.watch); /* they poll once more, so that the last work is counted */
    if (locked)
        pthread_mutex_unlock(&gate.lock);
    if (stops)
        watchers_await();
    /* With no arbiter, the tenant's debt is in a ledger that ends with its last process. */
    if (owes) {
        struct timespec paid = as_timespec(min64(*ledger_paced_until_ns(), now_ns() + LONGEST_EXIT_DELAY_NS));
        clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &paid, NULL);
    }
}

void gate_after_fork(void) {
    arbiter_client_after_fork();
    inflight_after_fork();
    unseen_after_fork();
    gate = (struct gate){.lock = PTHREAD_MUTEX_INITIALIZER};
    batch_limit_ns = 0;
    watchers_after_fork();
}
