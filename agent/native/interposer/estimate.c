#include "estimate.h"

/* Timing costs two events that stall the stream, so short kernels are timed only now and then. */
#define SAMPLE_EVERY_NS (500 * US)
#define SAMPLE_EVERY_LAUNCHES 16

struct estimate estimates[(1 << ESTIMATE_BITS) + ESTIMATE_PROBES];

bool estimate_wants_sample(struct estimate *estimate) {
    estimate->untimed++;
    if (estimate->untimed < SAMPLE_EVERY_LAUNCHES &&
        estimate->untimed * PEEK(estimate->mean_ns) < SAMPLE_EVERY_NS)
        return false;
    estimate->untimed = 0;
    return true;
}

/* An empty place if there is one. Otherwise the victims rotate, so that no two kernels keep evicting
 * each other. */
static struct estimate *make_room(uint64_t kernel) {
    static unsigned evictions;
    struct estimate *home = &estimates[scatter(kernel, ESTIMATE_BITS)];
    for (int probe = 0; probe < ESTIMATE_PROBES; probe++)
        if (!PEEK(home[probe].kernel))
            return &home[probe];
    return &home[evictions++ % ESTIMATE_PROBES];
}

void estimate_learn(uint64_t kernel, int64_t took_ns) {
    struct estimate *estimate = estimate_find(kernel);
    if (!estimate) {
        estimate = make_room(kernel);
        POKE(estimate->mean_ns, took_ns);
        POKE(estimate->kernel, kernel);
        estimate->low_ns = took_ns;
        return;
    }
    int64_t mean_ns = PEEK(estimate->mean_ns);
    mean_ns += (took_ns - mean_ns) / 4;
    POKE(estimate->mean_ns, mean_ns);
    estimate->low_ns = earlier(took_ns, estimate->low_ns + (mean_ns - estimate->low_ns) / 8);
}
