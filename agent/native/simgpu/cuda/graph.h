/* A graph keeps only the sum of its nodes, since one queue would run them one after another anyway. */
#pragma once

#include "graph_memory.h"
#include "stream.h"

struct graph {
    struct object object;
    struct work work;
    struct graph_memory *memory; /* NULL unless it allocates */
    bool frees_on_launch;
};

/* NULL if the host has no memory. */
struct graph *graph_create(void);
void graph_add(struct graph *graph, struct work work);
