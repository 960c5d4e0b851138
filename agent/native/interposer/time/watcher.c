#include "time/watcher.h"

#include "base/thread.h"
#include "process/gpus.h"
#include "process/subsystems.h"
#include "time/arbiter_client.h"
#include "time/gate_state.h"

#include <sys/prctl.h>

#define LONGEST_EXIT_NS (1 * SECOND)
#define EXIT_POLL_NS (50 * US)

static atomic_int watchers; /* counts the threads that may be in the driver */
static bool watches_memory;

static void *watch_context(void *argument) {
    struct context_state *ctx = argument;
    prctl(PR_SET_NAME, "fairslice-watch");
    prctl(PR_SET_TIMERSLACK, 1); /* the default 50 us would be lost at every hand-over */
    driver_select(ctx->copy);
    pthread_mutex_lock(&gate.lock);
    while (!ctx->ended) {
        bool last = gate.stopped;
        gate_poll(ctx);
        if (last)
            break;
        if (gate.stopped || ctx->ended)
            continue;
        int64_t wake_ns = arbiter_client_check_work();
        ctx->watcher_asleep = inflight_watcher_may_sleep(ctx);
        gate_sleep(&gate.watch, min64(ctx->watcher_asleep ? INT64_MAX : wake_ns, now_ns() + HOUSEKEEPING_NS));
        ctx->watcher_asleep = false;
    }
    if (ctx->ended) {
        arbiter_client_check_work(); /* the context's work is gone, so the process may now be idle */
        while (ctx->polling_ns)
            gate_sleep(&gate.watch, now_ns() + MS);
        inflight_free_context(ctx);
    }
    watchers--;
    pthread_mutex_unlock(&gate.lock);
    return NULL;
}

struct context_state *watcher_start(CUcontext context) {
    pthread_mutex_unlock(&gate.lock);
    struct saved_context before = context_enter(context);
    struct capacity capacity = capacity_read();
    CUdevice device;
    int gpu = driver.cuCtxGetDevice(&device) == CUDA_SUCCESS ? gpu_of_device(device) : -1;
    context_leave(before);
    pthread_mutex_lock(&gate.lock);

    struct context_state *ctx = inflight_find_context(context);
    if (ctx || gate.stopped || !(ctx = malloc(sizeof *ctx)))
        return ctx;
    *ctx = (struct context_state){
        .copy = driver_current(), .context = context, .gpu = gpu, .capacity = capacity};
    if (!thread_start(watch_context, ctx)) {
        free(ctx);
        return NULL;
    }
    watchers++;
    inflight_add_context(ctx);
    return ctx;
}

static void *watch_memory(void *unused) {
    prctl(PR_SET_NAME, "fairslice-quota");
    for (;;) {
        struct timespec rest = as_timespec(HOUSEKEEPING_NS);
        nanosleep(&rest, NULL);
        pthread_mutex_lock(&gate.lock);
        bool stopped = gate.stopped;
        watchers += !stopped;
        pthread_mutex_unlock(&gate.lock);
        if (stopped)
            return unused;
        subsystems.refresh_in_background();
        watchers--;
    }
}

bool watcher_start_on_memory(void) {
    return watches_memory = watches_memory || thread_start(watch_memory, NULL);
}

void watchers_await(void) {
    struct timespec rest = as_timespec(EXIT_POLL_NS);
    for (int64_t last_ns = now_ns() + LONGEST_EXIT_NS; watchers && now_ns() < last_ns;)
        nanosleep(&rest, NULL);
}

void watchers_after_fork(void) {
    watchers = 0;
    watches_memory = false;
}
