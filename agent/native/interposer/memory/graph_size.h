#pragma once

#include "process/gpus.h"

struct graph_need {
    uint64_t bytes[MAX_DEVICES]; /* the least that the graph's memory nodes need on each device */
    bool outlasts;               /* some of that stays allocated when the graph has run */
};

/* Returns false if the host is out of memory. */
bool graph_measure(CUgraph graph, struct graph_need *need);
