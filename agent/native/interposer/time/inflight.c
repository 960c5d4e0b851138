#include "time/inflight.h"

#include "process/ledger.h"
#include "process/process.h"
#include "time/batch.h"
#include "time/stall.h"
#include "time/timing.h"

#define SHORTEST_PAUSE_NS (40 * US)
#define LONGEST_PAUSE_NS (2 * MS) /* bounds the loss when a long kernel suddenly runs short */
/* Once work has been at the head of its stream this long, we ask the driver whether it has started. */
#define ASK_STARTED_NS (5 * MS)
/* A poll that lasts this long is blocked behind a call that holds the context's lock. */
#define BLOCKED_NS (1 * MS)
#define NOTABLY_LONGER_NS (500 * US)

static struct context_state *contexts, *latest;
/* These four cover all the contexts together. */
static struct coverage coverage;
static struct overlap overlap;
static int64_t emptied_ns;
static int64_t progressed_ns; /* when work last finished, or began after none */

struct context_state *inflight_find_context(CUcontext context) {
    struct context_state *ctx = contexts;
    while (ctx && !(ctx->context == context && ctx->copy == driver_current()))
        ctx = ctx->next;
    return ctx;
}

void inflight_add_context(struct context_state *ctx) {
    ctx->next = contexts;
    contexts = ctx;
}

void inflight_remove_context(struct context_state *ctx) {
    struct context_state **link = &contexts;
    while (*link != ctx)
        link = &(*link)->next;
    *link = ctx->next;
    ctx->ended = true;
    latest = latest == ctx ? NULL : latest;
}

static void free_markers(struct marker *marker) {
    for (struct marker *next; marker; marker = next) {
        next = marker->next;
        free(marker);
    }
}

void inflight_free_context(struct context_state *ctx) {
    for (struct stream_queue *queue = ctx->queues, *next; queue; queue = next) {
        next = queue->next;
        free_markers(queue->first);
        free(queue);
    }
    free_markers(ctx->spares[false]);
    free_markers(ctx->spares[true]);
    free(ctx);
}

struct marker *inflight_take_spare(struct context_state *ctx, bool timed) {
    struct marker *marker = ctx->spares[timed];
    if (marker)
        ctx->spares[timed] = marker->next;
    return marker;
}

static void keep_spare(struct context_state *ctx, struct marker *marker) {
    marker->next = ctx->spares[marker->work.timed];
    ctx->spares[marker->work.timed] = marker;
}

static struct stream_queue *queue_of(const struct context_state *ctx, CUstream stream) {
    struct stream_queue *queue = ctx ? ctx->queues : NULL;
    while (queue && !(queue->stream == stream &&
                      (stream != CU_STREAM_PER_THREAD || pthread_equal(queue->thread, pthread_self()))))
        queue = queue->next;
    return queue;
}

static bool has_queues(void) {
    const struct context_state *ctx = contexts;
    while (ctx && !ctx->queues)
        ctx = ctx->next;
    return ctx;
}

bool inflight_add(struct marker *marker, bool recorded) {
    struct context_state *ctx = inflight_find_context(marker->context);
    if (!ctx) {
        free(marker);
        return false;
    }
    if (!has_queues())
        progressed_ns = marker->launched_ns;
    struct stream_queue *queue = queue_of(ctx, marker->stream);
    if (recorded && !queue && (queue = malloc(sizeof *queue))) {
        *queue =
            (struct stream_queue){.next = ctx->queues, .stream = marker->stream, .thread = pthread_self()};
        ctx->queues = queue;
        stall_begin(queue);
    }
    if (recorded && queue)
        stream_queue_append(queue, marker);
    else
        keep_spare(ctx, marker);
    latest = ctx;
    return ctx->watcher_asleep;
}

bool inflight_watcher_may_sleep(const struct context_state *ctx) {
    return !ctx->queues && latest && latest != ctx;
}

/* This runs without the lock. That is safe because other threads only add queues before these, and markers
 * after `last_polled`. */
static void query(struct stream_queue *queues, CUcontext context) {
    struct saved_context before = context_enter(context);
    for (struct stream_queue *queue = queues; queue; queue = queue->next) {
        struct marker *marker = queue->first;
        for (; marker && marker_has_finished(marker);
             marker = marker == queue->last_polled ? NULL : marker->next) {
            marker->span_ns = marker_span_ns(marker);
            marker->finished = true;
        }
        queue->seen_started = queue->ask_started && marker == queue->first && marker_has_started(marker);
    }
    context_leave(before);
}

/* Adds the run to the status page. Returns the part of it that was outside turns. */
static int64_t count_run(struct context_state *ctx, struct run run, const struct sharing *sharing,
                         int64_t now, int64_t unarbitrated_until_ns) {
    /* A stream that only waits still holds the GPU during a turn, so it is charged. Outside a turn it is
     * not. */
    if (run.ended_ns > unarbitrated_until_ns && run.seen_ns > run.took_ns + run.tiny_ns + NOTABLY_LONGER_NS)
        run.took_ns = run.seen_ns - run.tiny_ns;
    int64_t here_ns, anywhere_ns, began_ns = run.ended_ns - run.took_ns;
    /* On a shared GPU, launches that waited together seem to end together. Only narrow ones really
     * overlapped, so for the others we apply the overlap that we measured when alone. */
    if (sharing->with_others && !run.is_narrow) {
        here_ns = overlap_expect(&ctx->overlap, run.took_ns);
        anywhere_ns = overlap_expect(&overlap, run.took_ns);
    } else {
        here_ns = coverage_add(&ctx->coverage, began_ns, run.ended_ns);
        anywhere_ns = coverage_add(&coverage, began_ns, run.ended_ns);
    }
    if (!sharing->with_others) {
        /* Our events also time the work of the tenant's other processes. */
        if (has_siblings(sharing, now) && ctx->gpu >= 0) {
            int64_t theirs_ns = max64(0, here_ns - ledger_cover(ctx->gpu, began_ns, run.ended_ns));
            here_ns -= theirs_ns;
            anywhere_ns = max64(0, anywhere_ns - theirs_ns);
        }
        overlap_learn(&ctx->overlap, run.took_ns, here_ns);
        overlap_learn(&overlap, run.took_ns, anywhere_ns);
    }
    anywhere_ns += run.tiny_ns;
    int64_t in_turn_ns = min64(anywhere_ns, max64(0, run.ended_ns - unarbitrated_until_ns));
    if (ctx->gpu >= 0)
        ADD_RELAXED(process_status->worked_ns[ctx->gpu], (uint64_t)(here_ns + run.tiny_ns));
    ADD_RELAXED(process_status->total.unarbitrated_ns, (uint64_t)(anywhere_ns - in_turn_ns));
    ADD_RELAXED(process_status->work_ns, in_turn_ns);
    return anywhere_ns - in_turn_ns;
}

int64_t inflight_poll(struct context_state *ctx, pthread_mutex_t *lock, struct sharing *sharing,
                      const int64_t *unarbitrated_until_ns) {
    struct stream_queue *polled = ctx->queues;
    if (!polled || ctx->polling_ns || ctx->suspended)
        return 0;
    int64_t asked_ns = ctx->polling_ns = now_ns(), counted_ns = 0;
    for (struct stream_queue *queue = polled; queue; queue = queue->next) {
        queue->last_polled = queue->last;
        queue->ask_started = !queue->started && asked_ns - queue->began_ns > ASK_STARTED_NS;
    }
    pthread_mutex_unlock(lock);
    query(polled, ctx->context);
    pthread_mutex_lock(lock);
    ctx->polling_ns = 0;

    int64_t now = now_ns();
    struct stream_queue **link = &ctx->queues;
    while (*link != polled)
        link = &(*link)->next;
    for (struct stream_queue *queue; (queue = *link);) {
        queue->started |= queue->seen_started;
        for (struct marker *marker; (marker = queue->first) && marker->finished; keep_spare(ctx, marker)) {
            struct run run = measure_and_pop(queue, ctx->capacity, sharing, now);
            counted_ns += count_run(ctx, run, sharing, now, *unarbitrated_until_ns);
            progressed_ns = now;
        }
        if (queue->first) {
            queue->polled_ns = max64(queue->polled_ns, asked_ns);
            link = &queue->next;
            continue;
        }
        /* On a shared GPU the work may have waited for other tenants until just now. */
        emptied_ns = max64(emptied_ns, sharing->with_others ? now : queue->began_ns);
        *link = queue->next;
        free(queue);
    }
    return counted_ns;
}

static bool is_blocked(const struct context_state *ctx, int64_t now) {
    return ctx->polling_ns && now - ctx->polling_ns > BLOCKED_NS;
}

bool inflight_is_empty(void) {
    const struct context_state *ctx = contexts;
    while (ctx && !ctx->queues)
        ctx = ctx->next;
    return !ctx;
}

bool inflight_is_watched(void) {
    const struct context_state *ctx = contexts;
    while (ctx && (ctx->polling_ns || ctx->suspended || ctx->watcher_asleep))
        ctx = ctx->next;
    return ctx;
}

/* While a copy or a load holds the context's lock, only the estimates can say that the work ahead of it has
 * ended. They cannot for a tenant with several GPUs, whose kernels wait for each other. */
static bool has_surely_ended(const struct context_state *ctx, const struct stream_queue *queue, int64_t now) {
    return is_blocked(ctx, now) && !queue->unknown && !queue->doubted && !queue->started &&
           process_limits.gpu_count == 1 && now - queue->began_ns > 2 * queue->cost_ns + BLOCKED_NS &&
           queue->polled_ns - queue->began_ns < queue->cost_ns;
}

static int64_t elapsed_ns(const struct stream_queue *queue, int64_t now) {
    return max64(0, now - queue->began_ns);
}

static int64_t remaining_ns(const struct stream_queue *queue, int64_t now) {
    return queue->cost_ns - min64(elapsed_ns(queue, now), work_ns(&queue->first->work));
}

static int64_t overrun_ns(const struct stream_queue *queue, int64_t now) {
    return max64(0, elapsed_ns(queue, now) - work_ns(&queue->first->work));
}

static void add_queue(struct load *load, const struct stream_queue *queue, int64_t now) {
    const struct work *running = &queue->first->work;
    int64_t ran_ns = elapsed_ns(queue, now), low_ns = running->unmarked_ns + running->low_ns;
    load->launches += queue->launches;
    load->unknown |= queue->unknown;
    load->spread_ns += queue->cost_ns - queue->low_ns;
    load->running_ns = max64(load->running_ns, ran_ns);
    load->remaining_ns += remaining_ns(queue, now);
    load->overrun_ns += overrun_ns(queue, now);
    /* Sleep through half of the time that is sure to remain. After that, poll less often the longer it
     * runs. */
    int64_t sure_ns = queue->low_ns - min64(ran_ns, low_ns), unsure_ns = ran_ns - low_ns;
    load->pause_ns = min64(load->pause_ns, max64(SHORTEST_PAUSE_NS, max64(sure_ns / 2, unsure_ns / 16)));
}

static void add_tail(struct load *load, struct tail tail, int64_t now) {
    if (!tail.cost_ns)
        return;
    load->emptied_ns = max64(tail.ends_ns, load->emptied_ns + tail.cost_ns);
    if (load->launches) {
        load->remaining_ns += tail.cost_ns;
    } else if (load->emptied_ns > now) {
        load->launches = 1;
        load->remaining_ns = load->emptied_ns - now;
        load->pause_ns = max64(SHORTEST_PAUSE_NS, load->remaining_ns / 2);
    }
}

struct load inflight_load(int64_t now) {
    struct load load = {.pause_ns = LONGEST_PAUSE_NS, .emptied_ns = emptied_ns};
    int64_t longest_ns = 0;
    for (const struct context_state *ctx = contexts; ctx; ctx = ctx->next) {
        for (const struct stream_queue *queue = ctx->queues; queue; queue = queue->next) {
            if (has_surely_ended(ctx, queue, now)) {
                load.emptied_ns = max64(load.emptied_ns, queue->began_ns + queue->cost_ns);
                continue;
            }
            add_queue(&load, queue, now);
            longest_ns = max64(longest_ns, work_ns(&queue->first->work));
        }
    }
    /* We allow twice the estimate, because between turns the work shares the GPU with the tenant in turn. */
    load.stuck = load.launches && now - progressed_ns > STUCK_NS + 2 * longest_ns;
    add_tail(&load, batch_tail(), now);
    return load;
}

struct backlog inflight_backlog(const struct context_state *own_ctx, CUstream stream, int64_t now) {
    struct backlog backlog = {.queue = queue_of(own_ctx, stream)};
    for (const struct context_state *ctx = contexts; ctx; ctx = ctx->next) {
        for (const struct stream_queue *queue = ctx->queues; queue; queue = queue->next) {
            int64_t stalled_ns =
                stall_ns(queue, ctx->capacity, is_blocked(ctx, now) ? now : queue->polled_ns);
            if (queue == backlog.queue) {
                backlog.remaining_ns = remaining_ns(queue, now);
                backlog.overrun_ns = overrun_ns(queue, now);
                backlog.stalled_ns = stalled_ns;
            } else {
                backlog.others_run |= !stalled_ns;
                backlog.other_streams += !stalled_ns && ctx == own_ctx;
                backlog.awaited |= stall_opens_gate(queue, stalled_ns);
            }
        }
    }
    return backlog;
}

void inflight_after_fork(void) {
    contexts = latest = NULL;
    coverage.count = 0;
}
