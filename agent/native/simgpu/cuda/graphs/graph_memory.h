/* A graph's allocations. They get addresses at once, and the card's memory only when their graph
 * is uploaded or launched. That memory is shared by all of a process's graphs, and is kept until trimmed. */
#pragma once

#include "../memory/range.h"

/* The allocations of one graph, shared with its executables. Functions accept NULL as "none". */
struct graph_memory;

struct graph_memory *graph_memory_retain(struct graph_memory *memory);
void graph_memory_release(struct graph_memory *memory);

/* The first allocation creates `*memory`. One that follows a free takes over its addresses, if they suffice.
 */
CUresult graph_memory_add(struct graph_memory **memory, struct device *device, uint64_t bytes,
                          CUdeviceptr *address);
CUresult graph_memory_add_free(struct graph_memory *memory, struct range *range);

CUresult graph_memory_back(const struct graph_memory *memory);
/* Backs the graph, and brings to life the allocations that it does not free itself. */
CUresult graph_memory_launch(struct graph_memory *memory, bool frees_first);
/* Keeps a trim from taking the memory of a graph that is still queued. */
void graph_memory_hold(const struct device *device, uint64_t ticket);
/* Frees an allocation that outlived its launch. */
CUresult graph_memory_free(struct range *range);
