/* Memory that the process holds but that no hook saw it take: modules, grown stacks, a context larger than we
 * guessed. The agent sends us NVML's figure for the process, and the difference counts against the quota. */
#pragma once

#include "base/protocol.h"

/* The highest and lowest that our own count has been since NVML's last figure came. */
extern struct usage_range {
    _Atomic uint64_t highest_bytes, lowest_bytes;
    /* What calls that are still in the driver may have added to a pool or to the graphs' memory. */
    _Atomic uint64_t announced_bytes;
} unseen_ranges[MAX_GPUS];

/* Call this whenever the count changes. Threads may race here, but NVML's next figure corrects any error. */
static inline void unseen_note(int gpu, uint64_t used_bytes) {
    if (used_bytes > LOAD_RELAXED(unseen_ranges[gpu].highest_bytes))
        STORE_RELAXED(unseen_ranges[gpu].highest_bytes, used_bytes);
    if (used_bytes < LOAD_RELAXED(unseen_ranges[gpu].lowest_bytes))
        STORE_RELAXED(unseen_ranges[gpu].lowest_bytes, used_bytes);
}

void unseen_reconcile(int gpu, uint64_t observed_bytes);
/* Applies a doubted figure that no other has followed. The agent does not repeat an unchanged figure. */
void unseen_recheck(void);
void unseen_after_fork(void);
