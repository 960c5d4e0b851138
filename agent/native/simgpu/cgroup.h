/* The driver's own memory limits, each for one cgroup on one card. A cgroup is known by the inode of its
 * folder, which is the same in every namespace. */
#pragma once

#include "ledger.h"

/* The caller's cgroup v2, or 0 where it cannot be told. */
uint64_t own_cgroup(void);
/* NULL if the cgroup has no limits on this card. */
struct cgroup_limit *cgroup_find(struct card *card, uint64_t cgroup);
uint64_t cgroup_used_bytes(const struct timeline *view, uint64_t cgroup);

/* The card as the processes of one cgroup find it. */
struct room {
    uint64_t total_bytes, free_bytes;
};
struct room cgroup_room(struct card *card, const struct timeline *view, uint64_t cgroup);
