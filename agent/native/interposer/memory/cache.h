/* Memory that the driver holds for the process in amounts of its own choosing: a pool, or the store behind
 * a device's graphs. It is charged by what the driver says that it holds.
 *
 * The caller locks, but not while it calls the driver. So a call that may make the cache grow is announced
 * before it is made, and withdrawn after its outcome has been read. In between, the charge lies anywhere from
 * what the cache was last seen to hold, up to that and all that is announced. */
#pragma once

#include "base/base.h"

struct cache {
    int gpu;
    uint64_t charged_bytes, held_bytes, announced_bytes;
    uint64_t overdrawn_bytes; /* the part of the charge that did not fit the quota */
    uint64_t serial;          /* of the reading that gave `held_bytes` */
};

/* Readings may be noted in another order than they were taken in. Whoever makes a cache grow reads it
 * afterwards, so the one that began last has missed no growth that is not still announced. */
struct reading {
    uint64_t serial, held_bytes;
    bool failed;
};

/* To be called before the driver is asked. It needs no lock. */
struct reading cache_begin_reading(void);

/* Announces a call that asks for `asked_bytes`, if a further charge of `growth_bytes` fits. */
bool cache_announce(struct cache *cache, uint64_t asked_bytes, uint64_t growth_bytes);
/* False while the cache holds more than the quota has room for, whichever thread made it grow. */
bool cache_note(struct cache *cache, struct reading reading);
void cache_withdraw(struct cache *cache, uint64_t asked_bytes);
