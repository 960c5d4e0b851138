#include "graph.h"

#include <stdlib.h>

#include "capture.h"

static void finalize(void *graph) {
    graph_memory_release(((struct graph *)graph)->memory);
    free(((struct graph *)graph)->nodes);
}

static struct graph *create(enum kind kind) {
    struct graph *graph = object_create(kind, sizeof *graph, NULL);
    if (graph)
        graph->object.finalize = finalize;
    return graph;
}

struct graph *graph_create(void) {
    return create(KIND_GRAPH);
}

static CUresult destroy(enum kind kind, const void *handle) {
    ENTER();
    FIND_OR(graph, kind, handle, CUDA_ERROR_INVALID_VALUE);
    REQUIRE(!graph->object.owner); /* a child graph is its parent's to destroy */
    object_destroy(&graph->object);
    return CUDA_SUCCESS;
}

CUresult cuGraphDestroy(CUgraph handle) {
    return destroy(KIND_GRAPH, handle);
}

CUresult cuGraphExecDestroy(CUgraphExec handle) {
    return destroy(KIND_GRAPH_EXEC, handle);
}

static bool copy_nodes(struct graph *executable, const struct graph *graph) {
    executable->nodes = calloc(graph->node_count + 1, sizeof *executable->nodes);
    if (!executable->nodes)
        return false;
    executable->node_count = graph->node_count;
    for (struct object *each = LIST_FIRST(&graph->object.children); each; each = LIST_NEXT(each, siblings)) {
        const struct graph_node *node = (struct graph_node *)each;
        executable->nodes[node->index] = (struct instantiated_node){each->handle, node->work};
    }
    return true;
}

static struct work sum_of_nodes(struct graph *executable) {
    if (executable->updated) {
        executable->work = (struct work){0};
        for (size_t i = 0; i < executable->node_count; i++)
            graph_extend(&executable->work, executable->nodes[i].work);
        executable->updated = false;
    }
    return executable->work;
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec *handle, CUgraph graph_handle, unsigned long long flags) {
    ENTER();
    REQUIRE(handle);
    FIND_OR(graph, KIND_GRAPH, graph_handle, CUDA_ERROR_INVALID_VALUE);
    CURRENT_CONTEXT();
    struct graph *executable = create(KIND_GRAPH_EXEC);
    REQUIRE_OR(executable, CUDA_ERROR_OUT_OF_MEMORY);
    if (!copy_nodes(executable, graph)) {
        object_destroy(&executable->object);
        return CUDA_ERROR_OUT_OF_MEMORY;
    }
    executable->work = graph->work;
    executable->memory = graph_memory_retain(graph->memory);
    executable->frees_on_launch = flags & CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH;
    *handle = executable->object.handle;
    return CUDA_SUCCESS;
}

CUresult cuGraphInstantiate_v2(CUgraphExec *handle, CUgraph graph, CUgraphNode *error_node, char *log,
                               size_t log_size) {
    if (error_node)
        *error_node = NULL;
    if (log && log_size > 0)
        *log = '\0';
    return cuGraphInstantiateWithFlags(handle, graph, 0);
}

CUresult cuGraphInstantiate(CUgraphExec *handle, CUgraph graph, CUgraphNode *error_node, char *log,
                            size_t log_size) {
    return cuGraphInstantiate_v2(handle, graph, error_node, log, log_size);
}

static CUresult upload(CUgraphExec handle, CUstream stream_handle) {
    ENTER();
    FIND_OR(graph, KIND_GRAPH_EXEC, handle, CUDA_ERROR_INVALID_VALUE);
    USE_STREAM(stream_handle);
    TRY(capture_forbid_on(stream));
    return graph_memory_back(graph->memory);
}

static CUresult launch(CUgraphExec handle, CUstream stream_handle) {
    ENTER_FOR(stream_handle, LAUNCH_CALL_NS);
    FIND_OR(graph, KIND_GRAPH_EXEC, handle, CUDA_ERROR_INVALID_VALUE);
    USE_STREAM(stream_handle);
    TRY(capture_forbid_on(stream));
    TRY(graph_memory_launch(graph->memory, graph->frees_on_launch));
    bool allocates = graph->memory;
    TRY(stream_submit(stream_handle, sum_of_nodes(graph)));
    if (allocates && stream_find(stream_handle, &stream) == CUDA_SUCCESS)
        graph_memory_hold(stream->context->device, stream->ticket);
    return CUDA_SUCCESS;
}

static CUresult instantiate(CUgraphExec *handle, CUgraph graph, CUDA_GRAPH_INSTANTIATE_PARAMS *options,
                            CUstream default_stream) {
    REQUIRE(options);
    CUresult result = cuGraphInstantiateWithFlags(handle, graph, options->flags);
    if (result == CUDA_SUCCESS && options->flags & CUDA_GRAPH_INSTANTIATE_FLAG_UPLOAD) {
        result = upload(*handle, STREAM(options->hUploadStream));
        if (result != CUDA_SUCCESS)
            cuGraphExecDestroy(*handle);
    }
    options->hErrNode_out = NULL;
    options->result_out =
        result == CUDA_SUCCESS ? CUDA_GRAPH_INSTANTIATE_SUCCESS : CUDA_GRAPH_INSTANTIATE_ERROR;
    return result;
}

WITH_TWIN(cuGraphUpload, _ptsz, (CUgraphExec graph, CUstream stream), upload(graph, STREAM(stream)))
WITH_TWIN(cuGraphLaunch, _ptsz, (CUgraphExec graph, CUstream stream), launch(graph, STREAM(stream)))
WITH_TWIN(cuGraphInstantiateWithParams, _ptsz,
          (CUgraphExec * handle, CUgraph graph, CUDA_GRAPH_INSTANTIATE_PARAMS *options),
          instantiate(handle, graph, options, default_stream))
