#include "memory/graphs.h"

CUresult cuGraphUpload(CUgraphExec graph, CUstream stream) {
    REQUIRE(cuGraphUpload);
    return graph_upload_within_quota(graph, stream);
}

CUresult cuGraphUpload_ptsz(CUgraphExec graph, CUstream stream) {
    REQUIRE(cuGraphUpload_ptsz);
    return graph_upload_within_quota(graph, per_thread_stream(stream));
}

static CUresult instantiated(CUresult result, const CUgraphExec *executable, CUgraph graph) {
    if (result != CUDA_SUCCESS || graph_register(*executable, graph))
        return result;
    driver.cuGraphExecDestroy(*executable);
    return CUDA_ERROR_OUT_OF_MEMORY;
}

CUresult cuGraphInstantiate(CUgraphExec *executable, CUgraph graph, CUgraphNode *culprit, char *log,
                            size_t log_size) {
    REQUIRE(cuGraphInstantiate);
    return instantiated(driver.cuGraphInstantiate(executable, graph, culprit, log, log_size), executable,
                        graph);
}

CUresult cuGraphInstantiate_v2(CUgraphExec *executable, CUgraph graph, CUgraphNode *culprit, char *log,
                               size_t log_size) {
    REQUIRE(cuGraphInstantiate_v2);
    return instantiated(driver.cuGraphInstantiate_v2(executable, graph, culprit, log, log_size), executable,
                        graph);
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec *executable, CUgraph graph, unsigned long long flags) {
    REQUIRE(cuGraphInstantiateWithFlags);
    return instantiated(driver.cuGraphInstantiateWithFlags(executable, graph, flags), executable, graph);
}

/* If the flags ask for an upload, we make it as a separate call, so that the quota can refuse it. */
static CUresult instantiate(PFN_cuGraphInstantiateWithParams_v12000 call, CUgraphExec *executable,
                            CUgraph graph, CUDA_GRAPH_INSTANTIATE_PARAMS *options, CUstream default_stream) {
    if (!options || !(options->flags & CUDA_GRAPH_INSTANTIATE_FLAG_UPLOAD))
        return instantiated(call(executable, graph, options), executable, graph);
    CUDA_GRAPH_INSTANTIATE_PARAMS without_upload = *options;
    without_upload.flags &= ~(cuuint64_t)CUDA_GRAPH_INSTANTIATE_FLAG_UPLOAD;
    CUresult result = instantiated(call(executable, graph, &without_upload), executable, graph);
    options->hErrNode_out = without_upload.hErrNode_out;
    options->result_out = without_upload.result_out;
    if (result != CUDA_SUCCESS)
        return result;
    result = graph_upload_within_quota(*executable,
                                       options->hUploadStream ? options->hUploadStream : default_stream);
    if (result != CUDA_SUCCESS) {
        cuGraphExecDestroy(*executable);
        options->result_out = CUDA_GRAPH_INSTANTIATE_ERROR;
    }
    return result;
}

CUresult cuGraphInstantiateWithParams(CUgraphExec *executable, CUgraph graph,
                                      CUDA_GRAPH_INSTANTIATE_PARAMS *options) {
    REQUIRE(cuGraphInstantiateWithParams);
    return instantiate(driver.cuGraphInstantiateWithParams, executable, graph, options, CU_STREAM_LEGACY);
}

CUresult cuGraphInstantiateWithParams_ptsz(CUgraphExec *executable, CUgraph graph,
                                           CUDA_GRAPH_INSTANTIATE_PARAMS *options) {
    REQUIRE(cuGraphInstantiateWithParams_ptsz);
    return instantiate(driver.cuGraphInstantiateWithParams_ptsz, executable, graph, options,
                       CU_STREAM_PER_THREAD);
}

CUresult cuGraphExecDestroy(CUgraphExec graph) {
    REQUIRE(cuGraphExecDestroy);
    graph_unregister(graph);
    return driver.cuGraphExecDestroy(graph);
}

CUresult cuDeviceGraphMemTrim(CUdevice device) {
    REQUIRE(cuDeviceGraphMemTrim);
    CUresult result = driver.cuDeviceGraphMemTrim(device);
    if (result == CUDA_SUCCESS)
        graphs_note_trim(device);
    return result;
}
