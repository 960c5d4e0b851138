#include "graph_memory.h"

#include "../streams/queue.h"

struct graph_memory {
    struct object object; /* owns the allocations */
    struct device *device;
    unsigned references; /* graphs, executables and live allocations */
    uint64_t bytes;      /* of all its addresses, which are backed together */
};

struct node {
    struct range range;
    bool freed_by_graph, live;
};

static struct cache {
    uint64_t reserved_bytes, reserved_high_bytes;
    uint64_t live_bytes;
    uint64_t running_bytes; /* the most that the graphs up to these tickets use */
    struct tickets tickets;
} caches[MAX_CARDS];

#define EACH_NODE(node, memory)                                                                              \
    struct node *node = (struct node *)LIST_FIRST(&(memory)->object.children);                               \
    node;                                                                                                    \
    node = (struct node *)LIST_NEXT(&node->range.object, siblings)

static uint64_t node_bytes(const struct node *node) {
    return round_up(node->range.bytes, BLOCK_BYTES);
}

struct graph_memory *graph_memory_retain(struct graph_memory *memory) {
    if (memory)
        memory->references++;
    return memory;
}

void graph_memory_release(struct graph_memory *memory) {
    if (memory && --memory->references == 0)
        object_destroy(&memory->object);
}

CUresult graph_memory_add(struct graph_memory **memory, struct device *device, uint64_t bytes,
                          CUdeviceptr *address) {
    REQUIRE_OR(device && (!*memory || (*memory)->device == device), CUDA_ERROR_NOT_SUPPORTED);
    if (!*memory) {
        CREATE(graph_memory, KIND_GRAPH_MEMORY, NULL);
        graph_memory->device = device;
        *memory = graph_memory_retain(graph_memory);
    }
    for (EACH_NODE(node, *memory)) {
        if (node->freed_by_graph && node->range.bytes >= bytes) {
            node->freed_by_graph = false;
            *address = node->range.address;
            return CUDA_SUCCESS;
        }
    }
    struct node *node = range_create(RANGE_GRAPH, sizeof *node, &(*memory)->object, bytes);
    REQUIRE_OR(node, CUDA_ERROR_OUT_OF_MEMORY);
    node->range.device = device;
    (*memory)->bytes += node_bytes(node);
    *address = node->range.address;
    return CUDA_SUCCESS;
}

CUresult graph_memory_add_free(struct graph_memory *memory, struct range *range) {
    struct node *node = (struct node *)range;
    REQUIRE(range->use == RANGE_GRAPH && !node->freed_by_graph);
    REQUIRE_OR(memory && range->object.owner == &memory->object, CUDA_ERROR_NOT_SUPPORTED);
    node->freed_by_graph = true;
    return CUDA_SUCCESS;
}

static uint64_t live_bytes(const struct graph_memory *memory) {
    uint64_t bytes = 0;
    for (EACH_NODE(node, memory))
        bytes += node->live ? node_bytes(node) : 0;
    return bytes;
}

static uint64_t bytes_to_run(const struct graph_memory *memory) {
    return caches[memory->device->ordinal].live_bytes - live_bytes(memory) + memory->bytes;
}

static uint64_t used_bytes(const struct device *device) {
    const struct cache *cache = &caches[device->ordinal];
    bool running = device->queue && !queue_are_done(device->queue, &cache->tickets);
    return max_u64(running ? cache->running_bytes : 0, cache->live_bytes);
}

CUresult graph_memory_back(const struct graph_memory *memory) {
    if (!memory)
        return CUDA_SUCCESS;
    struct cache *cache = &caches[memory->device->ordinal];
    uint64_t needed_bytes = bytes_to_run(memory);
    if (needed_bytes > cache->reserved_bytes) {
        TRY(device_take(memory->device, needed_bytes - cache->reserved_bytes));
        cache->reserved_bytes = needed_bytes;
        cache->reserved_high_bytes = max_u64(cache->reserved_high_bytes, needed_bytes);
    }
    return CUDA_SUCCESS;
}

CUresult graph_memory_launch(struct graph_memory *memory, bool frees_first) {
    if (!memory)
        return CUDA_SUCCESS;
    REQUIRE(frees_first || live_bytes(memory) == 0);
    TRY(graph_memory_back(memory));
    caches[memory->device->ordinal].running_bytes = max_u64(used_bytes(memory->device), bytes_to_run(memory));
    for (EACH_NODE(node, memory)) {
        if (node->freed_by_graph || node->live)
            continue;
        node->live = true;
        caches[memory->device->ordinal].live_bytes += node_bytes(node);
        graph_memory_retain(memory);
    }
    return CUDA_SUCCESS;
}

void graph_memory_hold(const struct device *device, uint64_t ticket) {
    tickets_add(&caches[device->ordinal].tickets, ticket);
}

CUresult graph_memory_free(struct range *range) {
    struct node *node = (struct node *)range;
    REQUIRE(node->live);
    node->live = false;
    caches[range->device->ordinal].live_bytes -= node_bytes(node);
    graph_memory_release((struct graph_memory *)range->object.owner);
    return CUDA_SUCCESS;
}

CUresult cuDeviceGraphMemTrim(CUdevice ordinal) {
    ENTER();
    FIND_DEVICE(ordinal);
    uint64_t kept_bytes = used_bytes(device);
    device_give_back(device, caches[ordinal].reserved_bytes - kept_bytes);
    caches[ordinal].reserved_bytes = kept_bytes;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetGraphMemAttribute(CUdevice ordinal, CUgraphMem_attribute attribute, void *value) {
    ENTER();
    REQUIRE(value && (unsigned)attribute <= CU_GRAPH_MEM_ATTR_RESERVED_MEM_HIGH);
    FIND_DEVICE(ordinal);
    cuuint64_t *bytes = value;
    if (attribute == CU_GRAPH_MEM_ATTR_USED_MEM_CURRENT)
        *bytes = used_bytes(device);
    else if (attribute == CU_GRAPH_MEM_ATTR_RESERVED_MEM_CURRENT)
        *bytes = caches[ordinal].reserved_bytes;
    else /* The cache grows only by what is about to be used, so the two high-water marks are one. */
        *bytes = caches[ordinal].reserved_high_bytes;
    return CUDA_SUCCESS;
}
