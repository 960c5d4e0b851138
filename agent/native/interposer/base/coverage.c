#include "base/coverage.h"

#include <string.h>

#define OVERLAP_MEMORY_NS (50 * MS)
#define OVERLAP_MEMORY_LAUNCHES 64

/* Puts `span` in place of those from `first` up to `end`. */
static void replace(struct coverage *coverage, int first, int end, struct span span) {
    memmove(&coverage->spans[first + 1], &coverage->spans[end],
            (size_t)(coverage->count - end) * sizeof span);
    coverage->spans[first] = span;
    coverage->count += 1 - (end - first);
}

bool coverage_is_sound(const struct coverage *coverage, int64_t now) {
    bool sound = coverage->count >= 0 && coverage->count < COVERED_SPANS;
    int64_t last_ns = 0;
    for (const struct span *span = coverage->spans; sound && span < coverage->spans + coverage->count;
         span++) {
        sound = last_ns <= span->from_ns && span->from_ns < span->to_ns && span->to_ns <= now + SECOND &&
                span->covered_ns >= 0 && span->covered_ns <= span->to_ns - span->from_ns;
        last_ns = span->to_ns;
    }
    return sound;
}

int64_t coverage_add(struct coverage *coverage, int64_t from_ns, int64_t to_ns) {
    if (to_ns <= from_ns)
        return 0;
    struct span *spans = coverage->spans, joined = {from_ns, to_ns, 0};
    int first = coverage->count, end;
    while (first > 0 && spans[first - 1].to_ns >= from_ns)
        first--;
    int64_t fresh_ns = to_ns - from_ns;
    for (end = first; end < coverage->count && spans[end].from_ns <= to_ns; end++) {
        struct span old = spans[end];
        double part = (double)old.covered_ns / (double)(old.to_ns - old.from_ns);
        fresh_ns -= (int64_t)(part * (double)(min64(to_ns, old.to_ns) - max64(from_ns, old.from_ns)));
        joined = (struct span){min64(joined.from_ns, old.from_ns), max64(joined.to_ns, old.to_ns),
                               joined.covered_ns + old.covered_ns};
    }
    joined.covered_ns = min64(joined.covered_ns + fresh_ns, joined.to_ns - joined.from_ns);
    replace(coverage, first, end, joined);
    if (coverage->count == COVERED_SPANS)
        replace(coverage, 0, 2,
                (struct span){spans[0].from_ns, spans[1].to_ns, spans[0].covered_ns + spans[1].covered_ns});
    return fresh_ns;
}

void overlap_learn(struct overlap *overlap, int64_t work_ns, int64_t fresh_ns) {
    int parts = overlap->work_ns > OVERLAP_MEMORY_NS + OVERLAP_MEMORY_LAUNCHES * work_ns ? 2 : 1;
    *overlap = (struct overlap){overlap->work_ns / parts + work_ns, overlap->fresh_ns / parts + fresh_ns};
}

int64_t overlap_expect(const struct overlap *overlap, int64_t work_ns) {
    double part = overlap->work_ns ? (double)overlap->fresh_ns / (double)overlap->work_ns : 1;
    return (int64_t)(part * (double)work_ns);
}
