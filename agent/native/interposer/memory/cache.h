/* Memory that the driver holds for the process in amounts of its own choosing: a pool, or the memory behind a
 * device's graphs. We charge whatever the driver says that it holds.
 *
 * The caller holds its own lock here, but releases it to call the driver. It therefore announces a call that
 * may grow the cache beforehand, and withdraws the announcement once it has read the new size. Meanwhile the
 * charge is at least the last size read, and at most that plus all that is announced. */
#pragma once

#include "base/base.h"

struct cache {
    int gpu;
    uint64_t charged_bytes, held_bytes, announced_bytes;
    uint64_t overdrawn_bytes; /* the part of the charge that did not fit the quota */
    uint64_t serial;          /* of the reading that gave `held_bytes` */
};

/* Threads may record their readings out of order, and the one that began last wins. That misses no growth,
 * because a thread that grows the cache reads it again before it withdraws its announcement. */
struct reading {
    uint64_t serial, held_bytes;
    bool failed;
};

/* Call this before asking the driver for the size. It needs no lock. */
struct reading cache_begin_reading(void);

/* Announces a call that asks for `asked_bytes`, if a further charge of `growth_bytes` fits. */
bool cache_announce(struct cache *cache, uint64_t asked_bytes, uint64_t growth_bytes);
/* Records a reading. Returns false while the cache exceeds the quota, whichever thread made it grow. */
bool cache_note(struct cache *cache, struct reading reading);
void cache_withdraw(struct cache *cache, uint64_t asked_bytes);
