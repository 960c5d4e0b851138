#include "journal.h"

#define PUBLISH(field, value) atomic_store_explicit(&job->field, value, memory_order_release)

/* No clock reading has the top bit set. */
static uint64_t mark_of(uint64_t serial, uint64_t ticket) {
    return UINT64_C(1) << 63 | serial << 40 | (ticket & ((UINT64_C(1) << 40) - 1));
}

/* The mark is written first and read last, so a reader that finds its own has read none of a later job. */
void job_prepare(struct job *job, uint64_t serial, uint64_t ticket, struct job_terms terms, bool held) {
    PUBLISH(mark, mark_of(serial, ticket));
    PUBLISH(finished_ns, mark_of(serial, ticket));
    PUBLISH(serial, 0);
    PUBLISH(hold, held ? 0 : RELEASED);
    PUBLISH(kind, terms.kind);
    PUBLISH(total_ns, terms.total_ns);
    PUBLISH(kernels, terms.kernels);
    PUBLISH(after, terms.after);
    PUBLISH(multiprocessors, terms.demand.multiprocessors);
    PUBLISH(bandwidth, terms.demand.bandwidth);
}

bool job_read(const struct job *job, uint64_t serial, uint64_t ticket, struct job_terms *terms) {
    *terms = (struct job_terms){
        job->kind, job->total_ns, job->kernels, job->after, {job->multiprocessors, job->bandwidth}};
    return job->mark == mark_of(serial, ticket);
}

void job_stamp(struct job *job, uint64_t serial, uint64_t ticket, uint64_t now_ns) {
    uint64_t mark = mark_of(serial, ticket);
    atomic_compare_exchange_strong(&job->finished_ns, &mark, now_ns);
}

void job_release(struct job *job, uint64_t now_ns) {
    for (uint64_t hold = job->hold; !(hold & RELEASED);)
        if (atomic_compare_exchange_weak(&job->hold, &hold, RELEASED | max_u64(hold, now_ns)))
            return;
}

uint64_t job_held_until_ns(struct job *job, uint64_t until_ns) {
    uint64_t hold = job->hold;
    while (hold < until_ns && !atomic_compare_exchange_weak(&job->hold, &hold, until_ns)) {
    }
    return hold & RELEASED ? min_u64(hold & ~RELEASED, until_ns) : until_ns;
}
