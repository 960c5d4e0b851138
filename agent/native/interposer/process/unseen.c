#include "process/unseen.h"

#include "process/ledger.h"
#include "process/process.h"

/* NVML is read once a second, so figures that arrive closer together than this were delayed on the way. */
#define BUNCHED_NS (50 * MS)
/* We trust the last delayed figure after all if no other follows it within this time. */
#define DOUBT_NS (3 * SECOND)

struct usage_range unseen_ranges[MAX_GPUS];

/* The last figure for each GPU. Only the arbiter client's thread uses these. */
static struct nvml_reading {
    int64_t received_ns;
    uint64_t observed_bytes, highest_bytes;
    bool doubted;
} readings[MAX_GPUS];

/* We cannot know what our count was at the instant of NVML's reading, only that it lay within its recent
 * range. So the reading bounds the unseen memory on both sides, and we move our figure just far enough to
 * fit. A program that allocates and frees without pause is thus never charged for memory that it lacks. */
void unseen_reconcile(int gpu, uint64_t observed_bytes) {
    struct usage_range *range = &unseen_ranges[gpu];
    uint64_t announced_bytes = range->announced_bytes; /* first: a call is charged before it withdraws */
    uint64_t used_bytes = process_status->gpus[gpu].used_bytes;
    unseen_note(gpu, used_bytes);
    unseen_note(gpu, add_sat(used_bytes, announced_bytes));
    uint64_t highest_bytes = atomic_exchange(&range->highest_bytes, used_bytes);

    /* A delayed figure may have been read before the previous one arrived, and so before a later free. */
    int64_t now = now_ns();
    bool doubted =
        now - readings[gpu].received_ns < BUNCHED_NS && readings[gpu].highest_bytes > highest_bytes;
    if (doubted)
        highest_bytes = readings[gpu].highest_bytes;
    readings[gpu] = (struct nvml_reading){now, observed_bytes, highest_bytes, doubted};

    uint64_t least_bytes = sub_sat(observed_bytes, highest_bytes);
    uint64_t most_bytes = sub_sat(observed_bytes, atomic_exchange(&range->lowest_bytes, used_bytes));

    uint64_t before = process_status->gpus[gpu].unseen_bytes;
    uint64_t after = before < least_bytes ? least_bytes : before > most_bytes ? most_bytes : before;
    ledger_charge(gpu, sub_sat(after, before));
    ledger_refund(gpu, sub_sat(before, after));
    process_status->gpus[gpu].unseen_bytes = after;
}

void unseen_recheck(void) {
    for (int gpu = 0; gpu < process_limits.gpu_count; gpu++)
        if (readings[gpu].doubted && now_ns() - readings[gpu].received_ns > DOUBT_NS)
            unseen_reconcile(gpu, readings[gpu].observed_bytes);
}

void unseen_after_fork(void) {
    for (int gpu = 0; gpu < MAX_GPUS; gpu++) {
        unseen_ranges[gpu].highest_bytes = unseen_ranges[gpu].lowest_bytes = 0;
        unseen_ranges[gpu].announced_bytes = 0;
        readings[gpu] = (struct nvml_reading){0};
    }
}
