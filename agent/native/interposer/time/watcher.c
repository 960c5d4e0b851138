#include "time/watcher.h"

#include "base/thread.h"
#include "process/gpus.h"
#include "process/subsystems.h"
#include "time/arbiter_client.h"
#include "time/gate_state.h"

#include <sys/prctl.h>

#define LONGEST_EXIT_NS (1 * SECOND)
#define EXIT_POLL_NS (50 * US)

static atomic_int watchers; /* that may be in the driver */
static bool watches_memory;

static void *watch_context(void *argument) {
    struct site *site = argument;
    prctl(PR_SET_NAME, "fairslice-watch");
    prctl(PR_SET_TIMERSLACK, 1); /* the default 50 us would be lost at every hand-over */
    driver_select(site->copy);
    pthread_mutex_lock(&gate.lock);
    while (!site->ended) {
        bool last = gate.stopped;
        gate_poll(site);
        if (last)
            break;
        if (gate.stopped || site->ended)
            continue;
        int64_t wake_ns = keeper_watch();
        site->resting = site_may_rest(site);
        gate_sleep(&gate.watch, earlier(site->resting ? INT64_MAX : wake_ns, now_ns() + CHORES_NS));
        site->resting = false;
    }
    if (site->ended) {
        keeper_watch(); /* its work is gone */
        while (site->polling_ns)
            gate_sleep(&gate.watch, now_ns() + MS);
        site_free(site);
    }
    watchers--;
    pthread_mutex_unlock(&gate.lock);
    return NULL;
}

struct site *watcher_start(CUcontext context) {
    pthread_mutex_unlock(&gate.lock);
    struct visit before = visit(context);
    struct capacity capacity = capacity_read();
    CUdevice device;
    int gpu = driver.cuCtxGetDevice(&device) == CUDA_SUCCESS ? gpu_of_device(device) : -1;
    end_visit(before);
    pthread_mutex_lock(&gate.lock);

    struct site *site = site_find(context);
    if (site || gate.stopped || !(site = malloc(sizeof *site)))
        return site;
    *site = (struct site){.copy = driver_current(), .context = context, .gpu = gpu, .capacity = capacity};
    if (!thread_start(watch_context, site)) {
        free(site);
        return NULL;
    }
    watchers++;
    site_add(site);
    return site;
}

static void *watch_memory(void *unused) {
    prctl(PR_SET_NAME, "fairslice-quota");
    for (;;) {
        struct timespec rest = as_timespec(CHORES_NS);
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

void watchers_forget(void) {
    watchers = 0;
    watches_memory = false;
}
