/* A graph runs as the sum of its nodes. One queue would run them one after another anyway, so edges are
 * checked and not kept. */
#pragma once

#include "graph_memory.h"
#include "stream.h"

struct graph {
    struct object object; /* owns the nodes */
    struct work work;
    struct graph_memory *memory; /* NULL unless it allocates */
    bool frees_on_launch;
};

/* NULL if the host has no memory. */
struct graph *graph_create(void);

/* Each adds a node, and gives its handle unless `node` is NULL. */
CUresult graph_add_work(struct graph *graph, struct work work, CUgraphNode *node);
CUresult graph_add_allocation(struct graph *graph, const CUmemPoolProps *properties, uint64_t bytes,
                              CUdeviceptr *address, CUgraphNode *node);
CUresult graph_add_free(struct graph *graph, CUdeviceptr address, CUgraphNode *node);
