#include "time/batch.h"

/* A program that launches more slowly than this gains little by batches, and its pauses must be seen. */
#define LONGEST_BATCH_NS (1 * MS)

THREAD_LOCAL struct batches batches;
_Atomic int64_t batch_limit_ns;
atomic_bool batch_is_in_turn;

/* Threads may overwrite each other here. The tail is then wrong by no more than one batch. */
static _Atomic int64_t tail_cost_ns, tail_ends_ns;

bool batch_extend_tail(struct batch *batch, struct estimate *estimate) {
    int64_t now = now_ns(), cost_ns = LOAD_RELAXED(estimate->mean_ns);
    if (now - batch->since_ns > LONGEST_BATCH_NS)
        return false;
    batch->last = estimate;
    STORE_RELAXED(tail_cost_ns, batch->cost_ns + cost_ns);
    STORE_RELAXED(tail_ends_ns, max64(LOAD_RELAXED(tail_ends_ns), now) + cost_ns);
    return true;
}

static struct batch *batch_of(CUstream stream) {
    for (int i = 0; i < BATCH_STREAMS; i++)
        if (batches.streams[i] == stream)
            return &batches.of[i];
    unsigned place = batches.evictions++ % BATCH_STREAMS;
    batches.streams[place] = stream;
    return &batches.of[place];
}

struct batch batch_close(CUstream stream) {
    struct batch *batch = batch_of(stream), closed = *batch;
    *batch = (struct batch){0};
    return closed;
}

void batch_open(CUstream stream, int room, int64_t now) {
    *batch_of(stream) = (struct batch){.room = room, .since_ns = now};
    batches.marked_last = stream;
    batch_forget_tail(now);
}

void batch_forget_tail(int64_t now) {
    STORE_RELAXED(tail_cost_ns, 0);
    STORE_RELAXED(tail_ends_ns, min64(LOAD_RELAXED(tail_ends_ns), now));
}

struct tail batch_tail(void) {
    return (struct tail){LOAD_RELAXED(tail_cost_ns), LOAD_RELAXED(tail_ends_ns)};
}
