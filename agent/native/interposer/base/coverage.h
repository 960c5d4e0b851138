/* The moments at which some work was running, so that work that overlaps is counted once. */
#pragma once

#include "base/base.h"

#define COVERED_SPANS 32

struct coverage {
    int count;
    /* These are disjoint and sorted. Old ones are merged to make room, so a span may be only partly
     * covered. */
    struct span {
        int64_t from_ns, to_ns, covered_ns;
    } spans[COVERED_SPANS];
};

bool coverage_is_sound(const struct coverage *coverage, int64_t now);
/* Returns how much of this time was not covered yet. */
int64_t coverage_add(struct coverage *coverage, int64_t from_ns, int64_t to_ns);

/* How much of the recent work overlapped no other work. All zeros means that none overlapped. */
struct overlap {
    int64_t work_ns, fresh_ns;
};
void overlap_learn(struct overlap *overlap, int64_t work_ns, int64_t fresh_ns);
int64_t overlap_expect(const struct overlap *overlap, int64_t work_ns);
