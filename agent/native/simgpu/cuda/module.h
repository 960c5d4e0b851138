#pragma once

#include "context.h"
#include "streams/queue.h"

/* A CUfunction of a module or a CUkernel of a library. Launches accept either. */
struct function {
    struct object object;
    bool spins, meets, waits, fetches, traps;
    uint64_t loaded_in[MAX_CARDS]; /* on each device, the ID of the context that last loaded it */
    unsigned block[3];             /* these two serve the launch calls of CUDA 2 */
    uint64_t parameters[32];
    char name[];
};

/* Loads the function's code if this is its first launch in the context. It then sleeps, with the context's
 * lock; see driver.h. */
CUresult function_load(CUfunction handle, struct context *context);
/* What a launch with these parameters asks of the card. */
CUresult function_work(const struct function *function, const unsigned grid[3], const unsigned block[3],
                       void **parameters, void **extra, struct work *work);
