#include "unseen.h"

#include "ledger.h"
#include "process.h"

struct swing unseen_swings[MAX_GPUS];

/* We cannot know what our count was at the instant of NVML's reading, only that it lay within its swing.
 * So the reading bounds the unseen memory on both sides, and we move our figure just far enough to
 * fit. A program that allocates and frees without pause is thus never charged for memory that it lacks. */
void unseen_reconcile(int gpu, uint64_t observed_bytes) {
    struct swing *swing = &unseen_swings[gpu];
    uint64_t used_bytes = process_status->gpus[gpu].used_bytes;
    unseen_note(gpu, used_bytes);
    uint64_t least_bytes = less(observed_bytes, atomic_exchange(&swing->highest_bytes, used_bytes));
    uint64_t most_bytes = less(observed_bytes, atomic_exchange(&swing->lowest_bytes, used_bytes));

    uint64_t before = process_status->gpus[gpu].unseen_bytes;
    uint64_t after = before < least_bytes ? least_bytes : before > most_bytes ? most_bytes : before;
    ledger_charge(gpu, less(after, before));
    ledger_refund(gpu, less(before, after));
    process_status->gpus[gpu].unseen_bytes = after;
}

void unseen_forget(void) {
    for (int gpu = 0; gpu < MAX_GPUS; gpu++)
        unseen_swings[gpu].highest_bytes = unseen_swings[gpu].lowest_bytes = 0;
}
