/* Building a graph, and reading its nodes back. */
#include "graph.h"

void graph_extend(struct work *whole, struct work more) {
    whole->duration_ns += min_u64(more.duration_ns, UINT64_MAX - whole->duration_ns);
    whole->kernels += more.kernels;
    whole->traps |= more.traps;
    float weight = (float)more.duration_ns / (float)max_u64(1, whole->duration_ns);
    whole->demand.multiprocessors += weight * (more.demand.multiprocessors - whole->demand.multiprocessors);
    whole->demand.bandwidth += weight * (more.demand.bandwidth - whole->demand.bandwidth);
}

static CUresult add_node(struct graph *graph, CUgraphNodeType type, struct work work, CUgraphNode *handle) {
    REQUIRE_OR(!work.meeting.party_count && !work.flag, CUDA_ERROR_NOT_SUPPORTED);
    CREATE(graph_node, KIND_GRAPH_NODE, &graph->object);
    graph_node->type = type;
    graph_node->index = graph->node_count++;
    graph_node->work = work;
    graph_extend(&graph->work, work);
    if (handle)
        *handle = graph_node->object.handle;
    return CUDA_SUCCESS;
}

static struct graph_node *newest_node(const struct graph *graph) {
    return (struct graph_node *)LIST_FIRST(&graph->object.children);
}

CUresult graph_add_work(struct graph *graph, struct work work, CUgraphNode *node) {
    return add_node(graph, work.kernels ? CU_GRAPH_NODE_TYPE_KERNEL : CU_GRAPH_NODE_TYPE_MEMCPY, work, node);
}

CUresult graph_add_allocation(struct graph *graph, const CUmemPoolProps *properties, uint64_t bytes,
                              CUdeviceptr *address, CUgraphNode *node) {
    struct device *device;
    REQUIRE(bytes > 0 && properties->allocType == CU_MEM_ALLOCATION_TYPE_PINNED);
    TRY(device_at(&properties->location, &device));
    TRY(graph_memory_add(&graph->memory, device, bytes, address));
    TRY(add_node(graph, CU_GRAPH_NODE_TYPE_MEM_ALLOC, (struct work){0}, node));
    newest_node(graph)->allocation =
        (CUDA_MEM_ALLOC_NODE_PARAMS){.poolProps = *properties, .bytesize = bytes, .dptr = *address};
    return CUDA_SUCCESS;
}

CUresult graph_add_free(struct graph *graph, CUdeviceptr address, CUgraphNode *node) {
    struct range *range = range_find(address, 1);
    REQUIRE(range && range->address == address);
    TRY(graph_memory_add_free(graph->memory, range));
    return add_node(graph, CU_GRAPH_NODE_TYPE_MEM_FREE, (struct work){0}, node);
}

static CUresult add_kernel(struct graph *graph, const CUDA_KERNEL_NODE_PARAMS_v3 *kernel, CUgraphNode *node) {
    struct work work;
    TRY(graph_kernel_work(kernel, &work));
    return graph_add_work(graph, work, node);
}

static CUresult add_copy(struct graph *graph, const CUDA_MEMCPY_NODE_PARAMS *copy, CUgraphNode *node) {
    REQUIRE(copy->flags == 0 && copy->reserved == 0);
    struct work work;
    struct copy_shape shape;
    TRY(graph_copy_work(&copy->copyParams, copy->copyCtx, &work, &shape));
    TRY(graph_add_work(graph, work, node));
    newest_node(graph)->copy = shape;
    return CUDA_SUCCESS;
}

/* Only a child that is moved is modelled, and only one of the two may allocate. */
static CUresult add_child(struct graph *parent, const CUDA_CHILD_GRAPH_NODE_PARAMS *child,
                          CUgraphNode *node) {
    FIND_OR(graph, KIND_GRAPH, child->graph, CUDA_ERROR_INVALID_VALUE);
    for (const struct object *ancestor = &parent->object; ancestor; ancestor = ancestor->owner)
        REQUIRE(ancestor != &graph->object);
    REQUIRE(!graph->object.owner);
    REQUIRE_OR(child->ownership == CU_GRAPH_CHILD_GRAPH_OWNERSHIP_MOVE && !(graph->memory && parent->memory),
               CUDA_ERROR_NOT_SUPPORTED);
    TRY(add_node(parent, CU_GRAPH_NODE_TYPE_GRAPH, graph->work, node));
    graph->object.owner = &newest_node(parent)->object;
    LIST_INSERT_HEAD(&graph->object.owner->children, &graph->object, siblings);
    if (graph->memory)
        parent->memory = graph_memory_retain(graph->memory);
    return CUDA_SUCCESS;
}

CUresult cuGraphCreate(CUgraph *handle, unsigned flags) {
    ENTER();
    REQUIRE(handle && flags == 0);
    struct graph *graph = graph_create();
    REQUIRE_OR(graph, CUDA_ERROR_OUT_OF_MEMORY);
    *handle = graph->object.handle;
    return CUDA_SUCCESS;
}

CUresult cuGraphAddNode(CUgraphNode *node, CUgraph handle, const CUgraphNode *after, size_t count,
                        CUgraphNodeParams *parameters) {
    ENTER();
    REQUIRE(node && parameters && (after || count == 0));
    FIND_OR(graph, KIND_GRAPH, handle, CUDA_ERROR_INVALID_VALUE);
    for (size_t i = 0; i < count; i++) {
        FIND_OR(graph_node, KIND_GRAPH_NODE, after[i], CUDA_ERROR_INVALID_VALUE);
        REQUIRE(graph_node->object.owner == &graph->object);
    }
    switch (parameters->type) {
    case CU_GRAPH_NODE_TYPE_EMPTY:
        return add_node(graph, parameters->type, (struct work){0}, node);
    case CU_GRAPH_NODE_TYPE_KERNEL:
        return add_kernel(graph, &parameters->kernel, node);
    case CU_GRAPH_NODE_TYPE_MEMCPY:
        return add_copy(graph, &parameters->memcpy, node);
    case CU_GRAPH_NODE_TYPE_GRAPH:
        return add_child(graph, &parameters->graph, node);
    case CU_GRAPH_NODE_TYPE_MEM_ALLOC:
        return graph_add_allocation(graph, &parameters->alloc.poolProps, parameters->alloc.bytesize,
                                    &parameters->alloc.dptr, node);
    case CU_GRAPH_NODE_TYPE_MEM_FREE:
        return graph_add_free(graph, parameters->free.dptr, node);
    default:
        return CUDA_ERROR_NOT_SUPPORTED;
    }
}

CUresult cuGraphAddNode_v2(CUgraphNode *node, CUgraph graph, const CUgraphNode *after,
                           const CUgraphEdgeData *edges, size_t count, CUgraphNodeParams *parameters) {
    (void)edges;
    return cuGraphAddNode(node, graph, after, count, parameters);
}

CUresult cuGraphAddNode_v3(CUgraphNode *node, CUgraph graph, const CUgraphNode *after,
                           const CUgraphEdgeData *edges, size_t count, CUgraphNodeParams *parameters) {
    return cuGraphAddNode_v2(node, graph, after, edges, count, parameters);
}

CUresult cuGraphAddKernelNode(CUgraphNode *node, CUgraph graph, const CUgraphNode *after, size_t count,
                              const CUDA_KERNEL_NODE_PARAMS_v1 *kernel) {
    REQUIRE(kernel);
    CUgraphNodeParams parameters = {.type = CU_GRAPH_NODE_TYPE_KERNEL,
                                    .kernel = NEWEST_KERNEL_PARAMETERS(kernel, NULL)};
    return cuGraphAddNode(node, graph, after, count, &parameters);
}

CUresult cuGraphAddKernelNode_v2(CUgraphNode *node, CUgraph graph, const CUgraphNode *after, size_t count,
                                 const CUDA_KERNEL_NODE_PARAMS *kernel) {
    REQUIRE(kernel);
    CUgraphNodeParams parameters = {.type = CU_GRAPH_NODE_TYPE_KERNEL,
                                    .kernel = NEWEST_KERNEL_PARAMETERS(kernel, kernel->kern)};
    return cuGraphAddNode(node, graph, after, count, &parameters);
}

CUresult cuGraphAddMemcpyNode(CUgraphNode *node, CUgraph graph, const CUgraphNode *after, size_t count,
                              const CUDA_MEMCPY3D *copy, CUcontext context) {
    REQUIRE(copy);
    CUgraphNodeParams parameters = {.type = CU_GRAPH_NODE_TYPE_MEMCPY,
                                    .memcpy = {.copyCtx = context, .copyParams = *copy}};
    return cuGraphAddNode(node, graph, after, count, &parameters);
}

CUresult cuGraphAddMemAllocNode(CUgraphNode *node, CUgraph graph, const CUgraphNode *after, size_t count,
                                CUDA_MEM_ALLOC_NODE_PARAMS *allocation) {
    REQUIRE(allocation);
    CUgraphNodeParams parameters = {
        .type = CU_GRAPH_NODE_TYPE_MEM_ALLOC,
        .alloc = {.poolProps = allocation->poolProps, .bytesize = allocation->bytesize}};
    TRY(cuGraphAddNode(node, graph, after, count, &parameters));
    allocation->dptr = parameters.alloc.dptr;
    return CUDA_SUCCESS;
}

CUresult cuGraphAddMemFreeNode(CUgraphNode *node, CUgraph graph, const CUgraphNode *after, size_t count,
                               CUdeviceptr address) {
    CUgraphNodeParams parameters = {.type = CU_GRAPH_NODE_TYPE_MEM_FREE, .free.dptr = address};
    return cuGraphAddNode(node, graph, after, count, &parameters);
}

CUresult cuGraphGetNodes(CUgraph handle, CUgraphNode *nodes, size_t *count) {
    ENTER();
    REQUIRE(count);
    FIND_OR(graph, KIND_GRAPH, handle, CUDA_ERROR_INVALID_VALUE);
    size_t found = 0;
    for (struct object *node = LIST_FIRST(&graph->object.children); node; node = LIST_NEXT(node, siblings)) {
        if (nodes && found == *count)
            break;
        if (nodes)
            nodes[found] = node->handle;
        found++;
    }
    for (size_t i = found; nodes && i < *count; i++)
        nodes[i] = NULL;
    *count = found;
    return CUDA_SUCCESS;
}

#define NODE_GETTER(name, pointer_type, condition, value)                                                    \
    CUresult name(CUgraphNode handle, pointer_type out) {                                                    \
        ENTER();                                                                                             \
        const struct graph_node *node = object_find(KIND_GRAPH_NODE, handle);                                \
        REQUIRE(out && node && (condition));                                                                 \
        *out = value;                                                                                        \
        return CUDA_SUCCESS;                                                                                 \
    }
// clang-format off
NODE_GETTER(cuGraphNodeGetType, CUgraphNodeType *, true, node->type)
NODE_GETTER(cuGraphMemAllocNodeGetParams, CUDA_MEM_ALLOC_NODE_PARAMS *,
            node->type == CU_GRAPH_NODE_TYPE_MEM_ALLOC, node->allocation)
NODE_GETTER(cuGraphChildGraphNodeGetGraph, CUgraph *,
            node->type == CU_GRAPH_NODE_TYPE_GRAPH, LIST_FIRST(&node->object.children)->handle)
// clang-format on
