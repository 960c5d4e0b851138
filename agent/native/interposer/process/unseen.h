/* Memory that the process holds and no hook saw it take: modules, grown stacks, a context larger than we
 * guessed. NVML sees it, the agent passes NVML's figure on, and the difference joins the quota. */
#pragma once

#include "base/protocol.h"

/* The highest and lowest that our own count has been since NVML's last figure came. */
extern struct usage_range {
    _Atomic uint64_t highest_bytes, lowest_bytes;
} unseen_ranges[MAX_GPUS];

/* Called with the new count at every change. Threads may race here; a miss is mended by the next figure. */
static inline void unseen_note(int gpu, uint64_t used_bytes) {
    if (used_bytes > LOAD_RELAXED(unseen_ranges[gpu].highest_bytes))
        STORE_RELAXED(unseen_ranges[gpu].highest_bytes, used_bytes);
    if (used_bytes < LOAD_RELAXED(unseen_ranges[gpu].lowest_bytes))
        STORE_RELAXED(unseen_ranges[gpu].lowest_bytes, used_bytes);
}

void unseen_reconcile(int gpu, uint64_t observed_bytes);
/* Called now and then, as the agent stops repeating a figure that does not change. */
void unseen_recheck(void);
void unseen_after_fork(void);
