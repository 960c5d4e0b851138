#include "process/unseen.h"

#include "process/ledger.h"
#include "process/process.h"

/* NVML is read once a second. Figures that come closer than this were held up on the way. */
#define BUNCHED_NS (50 * MS)
/* The last of a bunch was true after all if no other follows it in this time. */
#define DOUBT_NS (3 * SECOND)

struct swing unseen_swings[MAX_GPUS];

/* The last figure for each GPU. Only the keeper's thread comes here. */
static struct figure {
    int64_t heard_ns;
    uint64_t observed_bytes, highest_bytes;
    bool doubted;
} figures[MAX_GPUS];

/* We cannot know what our count was at the instant of NVML's reading, only that it lay within its swing.
 * So the reading bounds the unseen memory on both sides, and we move our figure just far enough to
 * fit. A program that allocates and frees without pause is thus never charged for memory that it lacks. */
void unseen_reconcile(int gpu, uint64_t observed_bytes) {
    struct swing *swing = &unseen_swings[gpu];
    uint64_t used_bytes = process_status->gpus[gpu].used_bytes;
    unseen_note(gpu, used_bytes);
    uint64_t highest_bytes = atomic_exchange(&swing->highest_bytes, used_bytes);

    /* One that was held up may have been read before the last one came, and before a free that followed. */
    int64_t now = now_ns();
    bool doubted = now - figures[gpu].heard_ns < BUNCHED_NS && figures[gpu].highest_bytes > highest_bytes;
    if (doubted)
        highest_bytes = figures[gpu].highest_bytes;
    figures[gpu] = (struct figure){now, observed_bytes, highest_bytes, doubted};

    uint64_t least_bytes = less(observed_bytes, highest_bytes);
    uint64_t most_bytes = less(observed_bytes, atomic_exchange(&swing->lowest_bytes, used_bytes));

    uint64_t before = process_status->gpus[gpu].unseen_bytes;
    uint64_t after = before < least_bytes ? least_bytes : before > most_bytes ? most_bytes : before;
    ledger_charge(gpu, less(after, before));
    ledger_refund(gpu, less(before, after));
    process_status->gpus[gpu].unseen_bytes = after;
}

void unseen_settle_doubts(void) {
    for (int gpu = 0; gpu < process_limits.gpu_count; gpu++)
        if (figures[gpu].doubted && now_ns() - figures[gpu].heard_ns > DOUBT_NS)
            unseen_reconcile(gpu, figures[gpu].observed_bytes);
}

void unseen_forget(void) {
    for (int gpu = 0; gpu < MAX_GPUS; gpu++) {
        unseen_swings[gpu].highest_bytes = unseen_swings[gpu].lowest_bytes = 0;
        figures[gpu] = (struct figure){0};
    }
}
