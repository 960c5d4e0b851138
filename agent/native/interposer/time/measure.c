#include "time/measure.h"

#include "process/process.h"
#include "time/batch.h"
#include "time/stall.h"
#include "time/timing.h"

/* A launch that takes the host longer than this has loaded its kernel, or its thread was preempted. */
#define SLOW_LAUNCH_NS (50 * US)
#define SHORTEST_KERNEL_NS (1 * US)

/* Counts launches for the metrics. Those that went unmarked are known only by their mean. */
static void count_kernels(int launches, int64_t all_ns) {
    struct sums *total = &process_status->total;
    int bucket = 0;
    for (int64_t most_ns = launches * SHORTEST_BUCKET_NS; all_ns > most_ns && bucket < KERNEL_BUCKETS - 1;
         most_ns *= 10)
        bucket++;
    ADD_RELAXED(total->kernels[bucket], (uint64_t)launches);
    ADD_RELAXED(total->kernel_ns, (uint64_t)all_ns);
}

/* A marked launch stands for the unmarked ones before it. */
static void count_width(double width, int64_t all_ns) {
    if (width > 0) {
        ADD_RELAXED(process_status->total.sized_ns, (uint64_t)all_ns);
        ADD_RELAXED(process_status->total.filled_ns, (uint64_t)(width * (double)all_ns));
    }
}

static bool was_slow(const struct marker *marker) {
    return marker->work.timed && marker->closed_ns - marker->opened_ns > SLOW_LAUNCH_NS;
}

/* When the GPU came to the marker's own kernel, had it been launched by then. */
static int64_t reached_at_ns(const struct marker *marker, int64_t ahead_ended_ns) {
    const struct work *work = &marker->work;
    return max64(marker->opened_ns, max64(ahead_ended_ns, work->unmarked_since_ns) + work->unmarked_ns);
}

/* If the GPU reached `begin` before the launch was made, the span between the events includes the host's
 * time, which we subtract. */
static int64_t measure(const struct marker *marker, int64_t reached_ns) {
    const struct work *work = &marker->work;
    int64_t took_ns = max64(SHORTEST_KERNEL_NS, marker->span_ns - max64(0, marker->launched_ns - reached_ns));
    /* If `end` was recorded late, and reached at once, the kernel had finished some time before. */
    bool ended_unseen = marker->closed_ns - marker->launched_ns > SLOW_LAUNCH_NS &&
                        reached_ns + marker->span_ns < marker->closed_ns + SLOW_LAUNCH_NS;
    return ended_unseen && !work->unknown ? min64(took_ns, work->cost_ns) : took_ns;
}

/* A kernel that `follows` began as another of ours ended, so it did not wait for the GPU. */
static enum sample classify_sample(const struct marker *marker, int64_t took_ns, bool follows, bool alone,
                                   const struct sharing *sharing) {
    if (was_slow(marker))
        return SAMPLE_ROUGH;
    if (!alone)
        return follows && !marker->work.beside ? SAMPLE_PROMPT : SAMPLE_SHARED;
    if (has_siblings(sharing, marker->launched_ns))
        return follows || marker->work.cost_ns >= LONG_KERNEL_NS ? SAMPLE_EXACT : SAMPLE_ALONE;
    return follows || sharing->resident || took_ns >= LONG_KERNEL_NS / 2 ? SAMPLE_EXACT : SAMPLE_ALONE;
}

struct run measure_and_pop(struct stream_queue *queue, struct capacity capacity, struct sharing *sharing,
                           int64_t now) {
    struct marker *marker = queue->first;
    const struct work *work = &marker->work;
    struct estimate *estimate = work->kernel ? estimate_find(work->kernel) : NULL;
    int64_t reached_ns = reached_at_ns(marker, queue->ahead_ended_ns), began_ns = queue->began_ns;
    int64_t took_ns = marker->span_ns ? measure(marker, reached_ns) : work->cost_ns;
    /* It finished some time between the last poll and this one; its length says when. */
    int64_t ended_ns = min64(now, max64(queue->polled_ns, began_ns + work->unmarked_ns + took_ns));
    bool waited_for_host = stall_end(queue, ended_ns);
    /* A kernel that has grown this much must be learnt, even if we had already reported that it had ended. */
    bool has_grown = !sharing->with_others && took_ns > 2 * work->cost_ns + OTHERS_SLICES_NS;
    bool alone = (began_ns >= sharing->alone_since_ns || has_grown) && !work->beside;
    enum sample sample =
        classify_sample(marker, took_ns, has_grown || reached_ns > marker->launched_ns, alone, sharing);
    sharing->resident = alone;

    int64_t length_ns = work->cost_ns;
    if (marker->span_ns && !waited_for_host) {
        if (work->beside) {
            ADD_RELAXED(process_status->beside_ns, took_ns);
            ADD_RELAXED(process_status->beside_alone_ns, length_ns);
        }
        length_ns = estimate_learn(work->kernel, took_ns, sample);
    }
    if (!sharing->with_others)
        estimate_doubt(estimate, ended_ns - began_ns - work_ns(work));
    int64_t tiny_ns = work->unmarked_ns < work->unmarked * TINY_KERNEL_NS ? work->unmarked_ns : 0;
    bool is_timed = sample == SAMPLE_EXACT || (sample == SAMPLE_ROUGH && alone) || work->unknown;
    int64_t own_ns = is_timed ? took_ns : length_ns;
    double width = grid_width(work->grid, capacity);
    struct run run = {.ended_ns = ended_ns,
                      .took_ns = own_ns + work->unmarked_ns - tiny_ns,
                      .is_narrow = width > 0 && width <= 0.5,
                      .tiny_ns = tiny_ns,
                      .seen_ns = alone ? queue->polled_ns - began_ns : 0};
    count_width(width, work->unmarked_ns + length_ns);
    count_kernels(work->kernel != 0, length_ns);
    count_kernels(work->unmarked, work->unmarked_ns);

    stream_queue_pop(queue, ended_ns);
    return run;
}
