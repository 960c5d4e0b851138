#pragma once

#include "context.h"
#include "queue.h"

/* A CUfunction of a module or a CUkernel of a library. Launches accept either. */
struct function {
    struct object object;
    bool spins, meets, fetches, traps;
    unsigned block[3]; /* these two serve the launch calls of CUDA 2 */
    uint64_t parameters[32];
    char name[];
};

/* Makes sure that the function's code is on the card. A library's gets there at its first use in a context.
 */
CUresult function_load(const struct function *function, struct context *context);
/* What a launch with these parameters asks of the card. */
CUresult function_work(const struct function *function, const unsigned grid[3], const unsigned block[3],
                       void **parameters, void **extra, struct work *work);
