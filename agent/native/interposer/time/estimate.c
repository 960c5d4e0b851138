#include "time/estimate.h"

#include "time/timing.h"

/* Timing costs two events that stall the stream, so short kernels are timed only now and then. */
#define SAMPLE_EVERY_NS (500 * US)
#define SAMPLE_EVERY_LAUNCHES 16
#define SAMPLE_EVERY_BATCHES 4

#define FIRST_MARKS 4
/* A marker costs about 2 us, so the extra markers cost at most a quarter of the excess that prompted them. */
#define EXCESS_PER_MARK_NS (8 * US)
#define MOST_MARKS 16384
#define LEAST_EXCESS_NS (1 * MS)
#define CHECK_EVERY_PAUSES 16 /* applies to pauses that are no longer than usual */

struct estimate estimates[(1 << ESTIMATE_BITS) + ESTIMATE_PROBES];

bool estimate_wants_sample(struct estimate *estimate, bool ends_batch) {
    if (LOAD_RELAXED(estimate->to_mark))
        STORE_RELAXED(estimate->to_mark, LOAD_RELAXED(estimate->to_mark) - 1);
    estimate->untimed += ends_batch ? SAMPLE_EVERY_LAUNCHES / SAMPLE_EVERY_BATCHES : 1;
    if (estimate->untimed < SAMPLE_EVERY_LAUNCHES &&
        estimate->untimed * LOAD_RELAXED(estimate->mean_ns) < SAMPLE_EVERY_NS)
        return false;
    estimate->untimed = 0;
    return true;
}

void estimate_doubt(struct estimate *estimate, int64_t excess_ns) {
    int64_t marks = min64(excess_ns / EXCESS_PER_MARK_NS, MOST_MARKS);
    if (estimate && excess_ns >= LEAST_EXCESS_NS && marks > LOAD_RELAXED(estimate->to_mark))
        STORE_RELAXED(estimate->to_mark, (uint32_t)marks);
}

void estimate_note_pause(struct estimate *estimate, int64_t pause_ns) {
    if (!estimate || pause_ns < LEAST_EXCESS_NS)
        return;
    uint32_t pause_us = (uint32_t)min64(pause_ns / US, INT32_MAX);
    if (pause_us > 2 * estimate->pause_us || estimate->pauses++ % CHECK_EVERY_PAUSES == 0)
        estimate_doubt(estimate, pause_ns);
    estimate->pause_us = pause_us;
}

bool estimate_is_doubted(const struct estimate *estimate) {
    return LOAD_RELAXED(estimate->to_mark) > FIRST_MARKS;
}

/* Returns an empty place if there is one. Otherwise the victims rotate, so that no two kernels keep evicting
 * each other. */
static struct estimate *make_room(uint64_t kernel) {
    static unsigned evictions;
    struct estimate *home = &estimates[hash_bits(kernel, ESTIMATE_BITS)];
    for (int probe = 0; probe < ESTIMATE_PROBES; probe++)
        if (!LOAD_RELAXED(home[probe].kernel))
            return &home[probe];
    return &home[evictions++ % ESTIMATE_PROBES];
}

int64_t estimate_learn(uint64_t kernel, int64_t took_ns, enum sample sample) {
    struct estimate *estimate = estimate_find(kernel);
    if (!estimate) { /* a first run is seldom typical, so it is no exact sample, and the next is timed too */
        estimate = make_room(kernel);
        STORE_RELAXED(estimate->mean_ns, took_ns);
        STORE_RELAXED(estimate->to_mark, FIRST_MARKS);
        STORE_RELAXED(estimate->kernel, kernel);
        estimate->low_ns = took_ns;
        estimate->rough = sample == SAMPLE_ROUGH;
        estimate->samples = estimate->pause_us = estimate->pauses = 0;
        estimate->untimed = SAMPLE_EVERY_LAUNCHES;
        return took_ns;
    }
    int64_t mean_ns = LOAD_RELAXED(estimate->mean_ns);
    /* Without such samples, a kernel that seldom runs alone would be taken at its shortest. */
    bool will_do = sample == SAMPLE_PROMPT && estimate->samples < MEAN_SAMPLES && took_ns < 2 * mean_ns &&
                   2 * mean_ns < LONG_KERNEL_NS;
    if (sample == SAMPLE_EXACT || will_do) {
        estimate->samples += estimate->samples < MEAN_SAMPLES;
        mean_ns += (took_ns - mean_ns) / estimate->samples;
    } else if (estimate->samples) {
        return mean_ns;
    } else if (estimate->rough) {
        mean_ns = took_ns;
        estimate->rough = sample == SAMPLE_ROUGH;
    } else if (sample == SAMPLE_ROUGH) {
        return mean_ns;
    } else {
        mean_ns = took_ns = min64(took_ns, mean_ns + (sample == SAMPLE_ALONE) * mean_ns / GROWTH_PARTS);
    }
    STORE_RELAXED(estimate->mean_ns, mean_ns);
    estimate->low_ns = min64(took_ns, estimate->low_ns + (mean_ns - estimate->low_ns) / 8);
    return took_ns;
}
