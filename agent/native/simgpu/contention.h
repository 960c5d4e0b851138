/* How fast kernels run side by side. docs/development/simulated-gpu.md gives the formula. */
#pragma once

#include "constants.h"

/* What a job takes when it has the card to itself. */
struct demand {
    float multiprocessors; /* 1 or more */
    float bandwidth;       /* a part of the card's */
};

struct runner {
    struct demand demand;
    double ceiling; /* on its multiprocessors */
    double speed;   /* the result: a part of its speed alone */
};

void contention_set_speeds(struct runner runners[], uint32_t count);
