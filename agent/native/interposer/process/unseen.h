/* Memory that the process holds and no hook saw it take: modules, grown stacks, a context larger than we
 * guessed. NVML sees it, the agent passes NVML's figure on, and the difference joins the quota. */
#pragma once

#include "base/protocol.h"

/* The highest and lowest that our own count has been since NVML's last figure came. */
extern struct swing {
    _Atomic uint64_t highest_bytes, lowest_bytes;
} unseen_swings[MAX_GPUS];

/* Called with the new count at every change. Threads may race here; a miss is mended by the next figure. */
static inline void unseen_note(int gpu, uint64_t used_bytes) {
    if (used_bytes > PEEK(unseen_swings[gpu].highest_bytes))
        POKE(unseen_swings[gpu].highest_bytes, used_bytes);
    if (used_bytes < PEEK(unseen_swings[gpu].lowest_bytes))
        POKE(unseen_swings[gpu].lowest_bytes, used_bytes);
}

void unseen_reconcile(int gpu, uint64_t observed_bytes);
/* Called now and then, as the agent stops repeating a figure that does not change. */
void unseen_settle_doubts(void);
void unseen_forget(void);
