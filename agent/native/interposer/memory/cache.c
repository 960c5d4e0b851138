#include "memory/cache.h"

#include "memory/quota.h"
#include "process/unseen.h"

struct reading cache_begin_reading(void) {
    static _Atomic uint64_t serial;
    return (struct reading){.serial = ++serial};
}

static bool fits(struct cache *cache) {
    if (cache->overdrawn_bytes && !quota_is_exceeded(cache->gpu))
        cache->overdrawn_bytes = 0;
    return !cache->overdrawn_bytes;
}

static void refund_excess(struct cache *cache) {
    uint64_t excess_bytes = sub_sat(cache->charged_bytes, add_sat(cache->held_bytes, cache->announced_bytes));
    quota_refund(cache->gpu, excess_bytes);
    cache->charged_bytes -= excess_bytes;
    cache->overdrawn_bytes = sub_sat(cache->overdrawn_bytes, excess_bytes);
}

bool cache_announce(struct cache *cache, uint64_t asked_bytes, uint64_t growth_bytes) {
    if (!fits(cache) || (growth_bytes && !quota_try(cache->gpu, growth_bytes)))
        return false;
    cache->charged_bytes += growth_bytes;
    cache->announced_bytes += asked_bytes;
    if (cache->gpu >= 0)
        unseen_ranges[cache->gpu].announced_bytes += asked_bytes;
    return true;
}

bool cache_note(struct cache *cache, struct reading reading) {
    if (reading.serial > cache->serial) {
        cache->serial = reading.serial;
        cache->held_bytes = reading.failed ? cache->charged_bytes : reading.held_bytes;
    }
    uint64_t growth_bytes = sub_sat(cache->held_bytes, cache->charged_bytes);
    if (growth_bytes && !quota_try(cache->gpu, growth_bytes)) {
        if (!quota_charge(cache->gpu, growth_bytes))
            return false;
        cache->overdrawn_bytes += growth_bytes;
    }
    cache->charged_bytes += growth_bytes;
    refund_excess(cache);
    return fits(cache);
}

void cache_withdraw(struct cache *cache, uint64_t asked_bytes) {
    cache->announced_bytes -= asked_bytes;
    if (cache->gpu >= 0)
        unseen_ranges[cache->gpu].announced_bytes -= asked_bytes;
    refund_excess(cache);
}
