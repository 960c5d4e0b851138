/* Launches that pass the gate unmarked. A marker costs several calls to the driver, as much as a short launch
 * itself, so one marker stands for a batch of them. Each thread keeps a batch for each of its streams. */
#pragma once

#include "base/driver.h"
#include "time/estimate.h"

#define BATCH_LAUNCHES 64
#define BATCH_STREAMS 8
/* A longer kernel that follows one on another stream is marked, as the two may overlap. */
#define TINY_KERNEL_NS (10 * US)

struct batch {
    int room;     /* how many more it may take; 0 until a launch is marked, as a thread may not live long */
    int launches; /* since the last marker */
    int64_t cost_ns, since_ns;
    struct estimate *last; /* of the latest launch in a turn */
};

extern THREAD_LOCAL struct batches {
    CUstream streams[BATCH_STREAMS];
    struct batch of[BATCH_STREAMS];
    CUstream marked_last;
    unsigned evictions;
} batches;

/* The most estimated work in a batch; 0 while every launch must stop at the gate. */
extern _Atomic int64_t batch_limit_ns;
/* In a turn the arbiter must hear when the work ends, and no event follows the last batch. */
extern atomic_bool batch_is_in_turn;

/* Adds a launch to the tail. Returns false if the batch began too long ago. */
bool batch_extend_tail(struct batch *batch, struct estimate *estimate);

/* The fast path, which most launches take. It needs no lock and no call to the driver, and outside turns it
 * does not read the clock. Returns false if the launch must go through `gate_enter`. */
static inline bool batch_try_add(uint64_t kernel, CUstream stream) {
    int64_t limit_ns = LOAD_RELAXED(batch_limit_ns);
    struct estimate *estimate = limit_ns ? estimate_find(kernel) : NULL;
    if (!estimate || LOAD_RELAXED(estimate->to_mark) ||
        (stream != batches.marked_last && LOAD_RELAXED(estimate->mean_ns) >= TINY_KERNEL_NS))
        return false;
    for (int i = 0; i < BATCH_STREAMS; i++) {
        if (batches.streams[i] != stream)
            continue;
        struct batch *batch = &batches.of[i];
        int64_t cost_ns = batch->cost_ns + LOAD_RELAXED(estimate->mean_ns);
        if (!batch->room || cost_ns >= limit_ns ||
            (LOAD_RELAXED(batch_is_in_turn) && !batch_extend_tail(batch, estimate)))
            return false;
        batch->room--;
        batch->launches++;
        batch->cost_ns = cost_ns;
        return true;
    }
    return false;
}

/* Empties the stream's batch and returns what it held. If the stream had none, this evicts and returns
 * another stream's batch. */
struct batch batch_close(CUstream stream);
/* Starts a new batch, after a marked launch on the stream. */
void batch_open(CUstream stream, int room, int64_t now);

/* The tail is the launches of a turn that no marker follows yet. Its times are estimates. */
struct tail {
    int64_t cost_ns;
    int64_t ends_ns; /* if nothing were queued ahead of them */
};
struct tail batch_tail(void);
/* Clears the tail, once a marker follows it. */
void batch_forget_tail(int64_t now);
