/* The places in a stream at which the card waits for something that its timeline cannot see: a word of host
 * memory, a host function, or another card. No call tells the driver that a word has changed, so a thread of
 * the driver's own watches these while there are any. */
#pragma once

#include "queue.h"

enum step_kind {
    STEP_SPIN,       /* a kernel spins until the word is not 0, or for `value` nanoseconds */
    STEP_WAIT,       /* until the word compares with `value` as `comparison` says */
    STEP_WRITE,      /* sets the word to `value` */
    STEP_CALL,       /* runs `function` */
    STEP_OTHER_CARD, /* until the ticket `value` of `other` is done */
};

struct host_step {
    enum step_kind kind;
    CUdeviceptr address;
    bool wide; /* the word has 64 bits, not 32 */
    uint64_t value;
    CUstreamWaitValue_flags comparison;
    CUhostFn function;
    void *argument;
    struct queue *other;
};

/* Device memory holds no data here, so a word must be in memory that the host can address. */
CUresult host_steps_check_word(CUdeviceptr address, size_t bytes);

/* The first makes sure that the second, which follows it without a sleep, cannot fail. */
CUresult host_steps_reserve(void);
void host_steps_add(struct host_step step, struct queue *queue, uint64_t ticket);

/* Takes the steps that are due, but for host functions, sooner than the driver's thread would. */
void host_steps_take(void);
