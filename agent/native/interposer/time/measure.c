#include "time/measure.h"

#include "process/process.h"
#include "time/batch.h"
#include "time/stall.h"
#include "time/timing.h"

/* A launch that takes the host longer than this has loaded its kernel, or its thread has lost its processor.
 */
#define SLOW_LAUNCH_NS (50 * US)
#define SHORTEST_KERNEL_NS (1 * US)

/* Counts launches for the metrics. Those that went unmarked are known only by their mean. */
static void tally(int launches, int64_t all_ns) {
    struct sums *total = &process_status->total;
    int bucket = 0;
    for (int64_t most_ns = launches * SHORTEST_BUCKET_NS; all_ns > most_ns && bucket < KERNEL_BUCKETS - 1;
         most_ns *= 10)
        bucket++;
    RAISE(total->kernels[bucket], (uint64_t)launches);
    RAISE(total->kernel_ns, (uint64_t)all_ns);
}

/* A marked launch stands for the unmarked ones before it. */
static void tally_width(double width, int64_t all_ns) {
    if (width > 0) {
        RAISE(process_status->total.sized_ns, (uint64_t)all_ns);
        RAISE(process_status->total.filled_ns, (uint64_t)(width * (double)all_ns));
    }
}

static bool was_slow(const struct marker *marker) {
    return marker->work.timed && marker->closed_ns - marker->opened_ns > SLOW_LAUNCH_NS;
}

/* When the GPU came to the marker's own kernel, had it been launched by then. */
static int64_t reached_at_ns(const struct marker *marker, int64_t ahead_ended_ns) {
    const struct work *work = &marker->work;
    return later(marker->opened_ns, later(ahead_ended_ns, work->unmarked_since_ns) + work->unmarked_ns);
}

/* If the GPU reached `begin` before the launch had been made, the span between the events holds the host's
 * time too. That is taken off. */
static int64_t measure(const struct marker *marker, int64_t reached_ns) {
    const struct work *work = &marker->work;
    int64_t took_ns = later(SHORTEST_KERNEL_NS, marker->span_ns - later(0, marker->launched_ns - reached_ns));
    /* If `end` was recorded late, and reached at once, the kernel had finished some time before. */
    bool ended_unseen = marker->closed_ns - marker->launched_ns > SLOW_LAUNCH_NS &&
                        reached_ns + marker->span_ns < marker->closed_ns + SLOW_LAUNCH_NS;
    return ended_unseen && !work->unknown ? earlier(took_ns, work->cost_ns) : took_ns;
}

/* A kernel that `follows` began as another of ours ended, so it did not wait for the GPU. */
static enum sample judge(const struct marker *marker, int64_t took_ns, bool follows, bool alone,
                         const struct company *company) {
    if (was_slow(marker))
        return SAMPLE_ROUGH;
    if (!alone)
        return follows && !marker->work.beside ? SAMPLE_PROMPT : SAMPLE_IN_COMPANY;
    if (has_siblings(company, marker->launched_ns))
        return follows || marker->work.cost_ns >= LONG_KERNEL_NS ? SAMPLE_EXACT : SAMPLE_ALONE;
    return follows || company->resident || took_ns >= LONG_KERNEL_NS / 2 ? SAMPLE_EXACT : SAMPLE_ALONE;
}

struct run track_retire(struct track *track, struct capacity capacity, struct company *company, int64_t now) {
    struct marker *marker = track->first;
    const struct work *work = &marker->work;
    struct estimate *estimate = work->kernel ? estimate_find(work->kernel) : NULL;
    int64_t reached_ns = reached_at_ns(marker, track->ahead_ended_ns), began_ns = track->began_ns;
    int64_t took_ns = marker->span_ns ? measure(marker, reached_ns) : work->cost_ns;
    /* It finished some time between the last poll and this one; its length says when. */
    int64_t ended_ns = earlier(now, later(track->polled_ns, began_ns + work->unmarked_ns + took_ns));
    bool waited_for_host = stall_end(track, ended_ns);
    /* Work that we had reported as ended may be far longer than we thought, and must then be learnt. */
    bool has_grown = !company->present && took_ns > 2 * work->cost_ns + OTHERS_SLICES_NS;
    bool alone = (began_ns >= company->alone_since_ns || has_grown) && !work->beside;
    enum sample sample =
        judge(marker, took_ns, has_grown || reached_ns > marker->launched_ns, alone, company);
    company->resident = alone;

    int64_t length_ns = work->cost_ns;
    if (marker->span_ns && !waited_for_host) {
        if (work->beside) {
            RAISE(process_status->beside_ns, took_ns);
            RAISE(process_status->beside_alone_ns, length_ns);
        }
        length_ns = estimate_learn(work->kernel, took_ns, sample);
    }
    if (!company->present)
        estimate_doubt(estimate, ended_ns - began_ns - work_ns(work));
    int64_t tiny_ns = work->unmarked_ns < work->unmarked * TINY_KERNEL_NS ? work->unmarked_ns : 0;
    bool is_timed = sample == SAMPLE_EXACT || (sample == SAMPLE_ROUGH && alone) || work->unknown;
    int64_t own_ns = is_timed ? took_ns : length_ns;
    double width = grid_width(work->grid, capacity);
    struct run run = {.ended_ns = ended_ns,
                      .took_ns = own_ns + work->unmarked_ns - tiny_ns,
                      .is_narrow = width > 0 && width <= 0.5,
                      .tiny_ns = tiny_ns,
                      .seen_ns = alone ? track->polled_ns - began_ns : 0};
    tally_width(width, work->unmarked_ns + length_ns);
    tally(work->kernel != 0, length_ns);
    tally(work->unmarked, work->unmarked_ns);

    track_pop(track, ended_ns);
    return run;
}
