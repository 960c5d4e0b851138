/* How much memory a graph needs. The driver gives one address range to allocations that can share memory,
 * so a graph needs at least the union of its allocations' ranges. Reading that off the finished graph covers
 * every way to build one: node by node, by capture, or from child graphs. */
#include "memory/graph_size.h"

#include <stdlib.h>

struct span {
    uint64_t start, end;
    CUdevice device;
};

struct spans {
    struct span *items;
    size_t count, capacity;
    size_t frees;
};

static bool add_allocation(struct spans *spans, CUgraphNode node) {
    CUDA_MEM_ALLOC_NODE_PARAMS allocation;
    if (driver.cuGraphMemAllocNodeGetParams(node, &allocation) != CUDA_SUCCESS)
        return true;
    CUdevice device = device_of_location(&allocation.poolProps.location);
    if (device < 0 || device >= MAX_DEVICES)
        return true;
    if (spans->count == spans->capacity) {
        spans->capacity = 2 * spans->capacity + 16;
        struct span *items = realloc(spans->items, spans->capacity * sizeof *items);
        if (!items)
            return false;
        spans->items = items;
    }
    spans->items[spans->count++] =
        (struct span){allocation.dptr, add_sat(allocation.dptr, allocation.bytesize), device};
    return true;
}

static bool collect(struct spans *spans, CUgraph graph) {
    size_t count = 0;
    if (driver.cuGraphGetNodes(graph, NULL, &count) != CUDA_SUCCESS || count == 0)
        return true;
    CUgraphNode *nodes = calloc(count, sizeof *nodes);
    bool complete = nodes && driver.cuGraphGetNodes(graph, nodes, &count) == CUDA_SUCCESS;
    for (size_t i = 0; complete && i < count; i++) {
        CUgraphNodeType type = CU_GRAPH_NODE_TYPE_EMPTY;
        CUgraph child;
        driver.cuGraphNodeGetType(nodes[i], &type);
        if (type == CU_GRAPH_NODE_TYPE_MEM_ALLOC)
            complete = add_allocation(spans, nodes[i]);
        else if (type == CU_GRAPH_NODE_TYPE_MEM_FREE)
            spans->frees++;
        else if (type == CU_GRAPH_NODE_TYPE_GRAPH &&
                 driver.cuGraphChildGraphNodeGetGraph(nodes[i], &child) == CUDA_SUCCESS)
            complete = collect(spans, child);
    }
    free(nodes);
    return complete;
}

static int by_start(const void *left, const void *right) {
    const struct span *a = left, *b = right;
    return (a->start > b->start) - (a->start < b->start);
}

bool graph_measure(CUgraph graph, struct graph_need *need) {
    struct spans spans = {0};
    CUstreamCaptureMode mode = capture_relax();
    bool complete = collect(&spans, graph);
    capture_restore(mode);
    if (spans.count)
        qsort(spans.items, spans.count, sizeof *spans.items, by_start);
    uint64_t counted_end = 0;
    for (size_t i = 0; i < spans.count; i++) {
        const struct span *span = &spans.items[i];
        if (span->end > counted_end) {
            need->bytes[span->device] += span->end - (span->start > counted_end ? span->start : counted_end);
            counted_end = span->end;
        }
    }
    need->outlasts = spans.count > spans.frees;
    free(spans.items);
    return complete;
}
