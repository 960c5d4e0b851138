/* Changing one node of an executable graph. Launches that are queued, and the original node, stay as they
 * are. */
#include "graph.h"

static CUresult update(CUgraphExec handle, const struct graph_node *node, struct work work) {
    FIND_OR(graph, KIND_GRAPH_EXEC, handle, CUDA_ERROR_INVALID_VALUE);
    REQUIRE(node->index < graph->node_count && graph->nodes[node->index].original == node->object.handle);
    REQUIRE_OR(!work.meeting.party_count && !work.flag, CUDA_ERROR_NOT_SUPPORTED);
    graph->nodes[node->index].work = work;
    graph->updated = true;
    return CUDA_SUCCESS;
}

static CUresult update_kernel(CUgraphExec executable, CUgraphNode node, CUDA_KERNEL_NODE_PARAMS_v3 kernel) {
    ENTER();
    FIND_OR(graph_node, KIND_GRAPH_NODE, node, CUDA_ERROR_INVALID_VALUE);
    REQUIRE(graph_node->type == CU_GRAPH_NODE_TYPE_KERNEL);
    struct work work;
    TRY(graph_kernel_work(&kernel, &work));
    return update(executable, graph_node, work);
}

CUresult cuGraphExecKernelNodeSetParams(CUgraphExec executable, CUgraphNode node,
                                        const CUDA_KERNEL_NODE_PARAMS_v1 *kernel) {
    REQUIRE(kernel);
    return update_kernel(executable, node, NEWEST_KERNEL_PARAMETERS(kernel, NULL));
}

CUresult cuGraphExecKernelNodeSetParams_v2(CUgraphExec executable, CUgraphNode node,
                                           const CUDA_KERNEL_NODE_PARAMS *kernel) {
    REQUIRE(kernel);
    return update_kernel(executable, node, NEWEST_KERNEL_PARAMETERS(kernel, kernel->kern));
}

/* A copy that was captured has no shape on record, and is refused. */
CUresult cuGraphExecMemcpyNodeSetParams(CUgraphExec executable, CUgraphNode node, const CUDA_MEMCPY3D *copy,
                                        CUcontext context) {
    ENTER();
    FIND_OR(graph_node, KIND_GRAPH_NODE, node, CUDA_ERROR_INVALID_VALUE);
    REQUIRE(copy && graph_node->type == CU_GRAPH_NODE_TYPE_MEMCPY);
    struct work work;
    struct copy_shape shape, original = graph_node->copy;
    TRY(graph_copy_work(copy, context, &work, &shape));
    REQUIRE(shape.is_linear && original.is_linear && shape.to == original.to && shape.from == original.from);
    return update(executable, graph_node, work);
}
