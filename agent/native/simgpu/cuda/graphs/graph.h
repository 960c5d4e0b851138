/* A graph runs as the sum of its nodes. One queue would run them one after another anyway, so edges are
 * checked and not kept. */
#pragma once

#include "../streams/stream.h"
#include "graph_memory.h"

/* What an update of a copy node must leave as it was. */
struct copy_shape {
    const struct device *to, *from; /* NULL on the host */
    bool is_linear;
};

struct graph_node {
    struct object object; /* owns a child graph */
    CUgraphNodeType type;
    size_t index; /* in the order of adding */
    struct work work;
    struct copy_shape copy;
    CUDA_MEM_ALLOC_NODE_PARAMS allocation;
};

/* An executable's own copy of a node, which an update changes. */
struct instantiated_node {
    CUgraphNode original;
    struct work work;
};

struct graph {
    struct object object; /* owns the nodes */
    struct work work;
    size_t node_count;
    struct instantiated_node *nodes; /* of an executable, by index */
    bool updated;                    /* since `work` was summed */
    struct graph_memory *memory;     /* NULL unless it allocates */
    bool frees_on_launch;
};

/* NULL if the host has no memory. */
struct graph *graph_create(void);

/* Each adds a node, and gives its handle unless `node` is NULL. */
CUresult graph_add_work(struct graph *graph, struct work work, CUgraphNode *node);
CUresult graph_add_allocation(struct graph *graph, const CUmemPoolProps *properties, uint64_t bytes,
                              CUdeviceptr *address, CUgraphNode *node);
CUresult graph_add_free(struct graph *graph, CUdeviceptr address, CUgraphNode *node);

void graph_extend(struct work *whole, struct work more);
/* What a node with these parameters asks of the card. */
CUresult graph_kernel_work(const CUDA_KERNEL_NODE_PARAMS_v3 *kernel, struct work *work);
CUresult graph_copy_work(const CUDA_MEMCPY3D *copy, CUcontext context, struct work *work,
                         struct copy_shape *shape);

/* Each version of a kernel node's parameters begins with the members of the first. */
#define NEWEST_KERNEL_PARAMETERS(older, library_kernel)                                                      \
    ((CUDA_KERNEL_NODE_PARAMS_v3){.func = (older)->func,                                                     \
                                  .gridDimX = (older)->gridDimX,                                             \
                                  .gridDimY = (older)->gridDimY,                                             \
                                  .gridDimZ = (older)->gridDimZ,                                             \
                                  .blockDimX = (older)->blockDimX,                                           \
                                  .blockDimY = (older)->blockDimY,                                           \
                                  .blockDimZ = (older)->blockDimZ,                                           \
                                  .sharedMemBytes = (older)->sharedMemBytes,                                 \
                                  .kernelParams = (older)->kernelParams,                                     \
                                  .extra = (older)->extra,                                                   \
                                  .kern = (library_kernel)})
