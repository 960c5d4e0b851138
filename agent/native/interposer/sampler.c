#include "sampler.h"

#include "process.h"
#include "timing.h"

/* Samples are one to two of these apart: at random, so as not to beat with the program's own rhythm. */
#define INTERVAL_NS (250 * US)

static int64_t due_ns;
static int64_t last_ns; /* 0 while settling */
static int64_t last_work_ns;

void sampler_restart(int64_t now) {
    due_ns = now + SETTLING_NS;
    last_ns = 0;
}

int64_t sampler_look(struct load load, int64_t now) {
    if (now < due_ns)
        return due_ns;
    int64_t work_ns = PEEK(process_status->work_ns);
    if (last_ns) {
        process_status->sampled_ns += now - last_ns;
        process_status->sampled_busy_ns += load.launches ? now - last_ns : 0;
        process_status->sampled_work_ns += work_ns - last_work_ns;
    }
    last_ns = now;
    last_work_ns = work_ns;
    int64_t interval_ns = INTERVAL_NS + (int64_t)scatter((uint64_t)now, 32) % INTERVAL_NS;
    /* There is no need to look while the queued work is sure to last. */
    due_ns = now + later(interval_ns, load.sure_ns / 2);
    return due_ns;
}
