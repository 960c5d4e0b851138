/* Graph memory. A graph's allocations cost nothing until it is uploaded or launched. The driver then backs
 * them from a cache that all the process's graphs on that device share, and keeps the cache until it is
 * trimmed. A launch cannot be undone but an upload can, so we upload first and launch only what fits. */
#include "memory.h"

#include <stdlib.h>
#include <string.h>

struct need {
    uint64_t bytes[MAX_DEVICES];
};

atomic_bool graphs_allocate;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct table executables; /* only those that allocate; owner: the struct need */
static struct cache caches[MAX_DEVICES];

static bool settle(CUdevice device) {
    cuuint64_t held_bytes;
    CUstreamCaptureMode mode = capture_relax();
    CUresult result =
        driver.cuDeviceGetGraphMemAttribute(device, CU_GRAPH_MEM_ATTR_RESERVED_MEM_CURRENT, &held_bytes);
    capture_restore(mode);
    return result != CUDA_SUCCESS || cache_settle(&caches[device], held_bytes);
}

static void settle_all(bool trim) {
    pthread_mutex_lock(&lock);
    for (CUdevice device = 0; device < MAX_DEVICES; device++) {
        if (!caches[device].charged_bytes)
            continue;
        if (trim) {
            CUstreamCaptureMode mode = capture_relax();
            driver.cuDeviceGraphMemTrim(device);
            capture_restore(mode);
        }
        settle(device);
    }
    pthread_mutex_unlock(&lock);
}

void graphs_refresh(void) {
    settle_all(false);
}

void graphs_trim(void) {
    settle_all(true);
}

void graphs_forget(void) {
    lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    executables = (struct table){0};
    memset(caches, 0, sizeof caches);
    graphs_allocate = false;
}

/* These return the device on which the graph does not fit, or CU_DEVICE_INVALID if it fits on all. */

static CUdevice reserve(const struct need *need) {
    for (CUdevice device = 0; device < MAX_DEVICES; device++) {
        if (!need->bytes[device])
            continue;
        caches[device].gpu = gpu_of_device(device);
        if (!cache_try(&caches[device], less(need->bytes[device], caches[device].charged_bytes)))
            return device;
    }
    return CU_DEVICE_INVALID;
}

static CUdevice settle_for(const struct need *need, CUdevice last) {
    CUdevice full = CU_DEVICE_INVALID;
    for (CUdevice device = 0; device <= last; device++)
        if (need->bytes[device] && !settle(device))
            full = device;
    return full;
}

static CUdevice attempt(const struct need *need, CUgraphExec graph, CUstream stream, CUresult *result) {
    pthread_mutex_lock(&lock);
    CUdevice full = reserve(need);
    if (full == CU_DEVICE_INVALID) {
        *result = driver.cuGraphUpload(graph, stream);
        full = settle_for(need, MAX_DEVICES - 1);
    } else {
        settle_for(need, full);
    }
    pthread_mutex_unlock(&lock);
    return full;
}

static CUresult upload_within_quota(const struct need *need, CUgraphExec graph, CUstream stream) {
    CUdevice full;
    for (int round = 0; round < 2; round++) {
        CUresult result = CUDA_SUCCESS;
        if ((full = attempt(need, graph, stream, &result)) == CU_DEVICE_INVALID)
            return result;
        quota_reclaim(); /* which also undoes the upload */
    }
    return quota_refuse(gpu_of_device(full), need->bytes[full]);
}

/* False if putting this graph on this stream takes no memory. */
static bool find_need(CUgraphExec graph, CUstream stream, struct need *need) {
    pthread_mutex_lock(&lock);
    const struct entry *entry = table_find(&executables, (uintptr_t)graph);
    if (entry)
        *need = *(const struct need *)entry->owner;
    pthread_mutex_unlock(&lock);
    return entry && !stream_is_capturing(stream);
}

CUresult graph_launch_within_quota(PFN_cuGraphLaunch_v10000 launch, CUgraphExec graph, CUstream stream) {
    struct need need;
    if (!find_need(graph, stream, &need))
        return launch(graph, stream);
    CUresult result = upload_within_quota(&need, graph, stream);
    if (result != CUDA_SUCCESS)
        return result;
    result = launch(graph, stream); /* without the lock: it blocks while the queue is full */
    pthread_mutex_lock(&lock);
    settle_for(&need, MAX_DEVICES - 1);
    pthread_mutex_unlock(&lock);
    return result;
}

static CUresult upload(CUgraphExec graph, CUstream stream) {
    struct need need;
    return find_need(graph, stream, &need) ? upload_within_quota(&need, graph, stream)
                                           : driver.cuGraphUpload(graph, stream);
}

CUresult cuGraphUpload(CUgraphExec graph, CUstream stream) {
    REQUIRE(cuGraphUpload);
    return upload(graph, stream);
}

CUresult cuGraphUpload_ptsz(CUgraphExec graph, CUstream stream) {
    REQUIRE(cuGraphUpload_ptsz);
    return upload(graph, own_stream(stream));
}

static void forget_locked(CUgraphExec graph) {
    struct entry entry;
    if (table_take(&executables, (uintptr_t)graph, &entry))
        free((void *)entry.owner);
}

static bool remember(CUgraphExec graph, const struct need *need) {
    static const struct need nothing;
    if (memcmp(need, &nothing, sizeof nothing) == 0)
        return true;
    struct need *copy = malloc(sizeof *copy);
    if (!copy)
        return false;
    *copy = *need;
    pthread_mutex_lock(&lock);
    forget_locked(graph);
    bool kept = table_put(&executables, (struct entry){.key = (uintptr_t)graph, .owner = (uintptr_t)copy});
    pthread_mutex_unlock(&lock);
    graphs_allocate = true;
    if (!kept)
        free(copy);
    return kept;
}

static CUresult instantiated(CUresult result, const CUgraphExec *executable, CUgraph graph) {
    struct need need = {0};
    if (result != CUDA_SUCCESS || (graph_measure(graph, need.bytes) && remember(*executable, &need)))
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

/* An upload that is asked for with the instantiation is made apart from it, so that it can be refused. */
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
    result = upload(*executable, options->hUploadStream ? options->hUploadStream : default_stream);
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
    pthread_mutex_lock(&lock);
    forget_locked(graph);
    pthread_mutex_unlock(&lock);
    return driver.cuGraphExecDestroy(graph);
}

CUresult cuDeviceGraphMemTrim(CUdevice device) {
    REQUIRE(cuDeviceGraphMemTrim);
    CUresult result = driver.cuDeviceGraphMemTrim(device);
    graphs_refresh();
    return result;
}
