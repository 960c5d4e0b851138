#include "estimate.h"

/* Timing costs two events that stall the stream, so short kernels are timed only now and then. */
#define SAMPLE_EVERY_NS (500 * US)
#define SAMPLE_EVERY_LAUNCHES 16
#define SAMPLE_EVERY_BATCHES 4

#define FIRST_MARKS 4
/* A mark costs about 2 us, so a doubt costs at most a quarter of the time that raised it. */
#define EXCESS_PER_MARK_NS (8 * US)
#define MOST_MARKS 16384
#define LEAST_EXCESS_NS (1 * MS)

struct estimate estimates[(1 << ESTIMATE_BITS) + ESTIMATE_PROBES];

bool estimate_wants_sample(struct estimate *estimate, bool ends_batch) {
    if (PEEK(estimate->to_mark))
        POKE(estimate->to_mark, PEEK(estimate->to_mark) - 1);
    estimate->untimed += ends_batch ? SAMPLE_EVERY_LAUNCHES / SAMPLE_EVERY_BATCHES : 1;
    if (estimate->untimed < SAMPLE_EVERY_LAUNCHES &&
        estimate->untimed * PEEK(estimate->mean_ns) < SAMPLE_EVERY_NS)
        return false;
    estimate->untimed = 0;
    return true;
}

void estimate_doubt(struct estimate *estimate, int64_t excess_ns) {
    int64_t marks = earlier(excess_ns / EXCESS_PER_MARK_NS, MOST_MARKS);
    if (estimate && excess_ns >= LEAST_EXCESS_NS && marks > PEEK(estimate->to_mark))
        POKE(estimate->to_mark, (uint32_t)marks);
}

bool estimate_is_doubted(const struct estimate *estimate) {
    return PEEK(estimate->to_mark) > FIRST_MARKS;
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
        POKE(estimate->to_mark, FIRST_MARKS);
        POKE(estimate->kernel, kernel);
        estimate->low_ns = took_ns;
        estimate->untimed =
            SAMPLE_EVERY_LAUNCHES; /* a first run is seldom typical, so the next is timed too */
        return;
    }
    int64_t mean_ns = PEEK(estimate->mean_ns);
    mean_ns += (took_ns - mean_ns) / 4;
    POKE(estimate->mean_ns, mean_ns);
    estimate->low_ns = earlier(took_ns, estimate->low_ns + (mean_ns - estimate->low_ns) / 8);
}
