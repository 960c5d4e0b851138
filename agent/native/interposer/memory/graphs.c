#include "memory/graphs.h"

#include "base/table.h"
#include "memory/cache.h"
#include "memory/graph_size.h"
#include "memory/loans.h"
#include "memory/quota.h"

#include <pthread.h>
#include <string.h>

atomic_bool graphs_allocate;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct graphs {
    struct table executables; /* only those that allocate; owner: the struct graph_need */
    struct cache caches[MAX_DEVICES];
    unsigned outlasting[MAX_DEVICES]; /* announced graphs whose allocations outlast them */
} graphs_of[ROUTES];

static struct graphs *graphs(void) {
    return &graphs_of[driver_route()];
}

/* Returns false if the cache holds more than the quota has room for. */
static bool update_charge(CUdevice device) {
    struct reading reading = cache_begin_reading();
    CUstreamCaptureMode mode = capture_relax();
    reading.failed = driver.cuDeviceGetGraphMemAttribute(device, CU_GRAPH_MEM_ATTR_RESERVED_MEM_CURRENT,
                                                         &reading.held_bytes) != CUDA_SUCCESS;
    capture_restore(mode);
    pthread_mutex_lock(&lock);
    bool fits = cache_note(&graphs()->caches[device], reading);
    pthread_mutex_unlock(&lock);
    return fits;
}

static void trim(CUdevice device) {
    CUstreamCaptureMode mode = capture_relax();
    driver.cuDeviceGraphMemTrim(device);
    capture_restore(mode);
}

/* The device by which a copy of the driver holds graph memory on the GPU, or CU_DEVICE_INVALID. */
static CUdevice device_with_cache(int route, int gpu) {
    CUdevice found = CU_DEVICE_INVALID;
    pthread_mutex_lock(&lock);
    for (CUdevice device = 0; device < MAX_DEVICES; device++)
        if (graphs_of[route].caches[device].charged_bytes && graphs_of[route].caches[device].gpu == gpu)
            found = device;
    pthread_mutex_unlock(&lock);
    return found;
}

static void update_charges_on(int gpu, bool trimming) {
    struct driver_copy *own = driver_current();
    for (int route = 1; route <= MAX_COPIES && LOAD_RELAXED(graphs_allocate); route++) {
        CUdevice device = device_with_cache(route, gpu);
        if (device == CU_DEVICE_INVALID)
            continue;
        driver_select(&driver_copies[route]);
        if (trimming)
            trim(device);
        update_charge(device);
    }
    driver_select(own);
}

void graphs_refresh(int gpu) {
    update_charges_on(gpu, false);
}

void graphs_trim(int gpu) {
    update_charges_on(gpu, true);
}

void graphs_after_fork(void) {
    lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    memset(graphs_of, 0, sizeof graphs_of);
    graphs_allocate = false;
}

static bool announce_on(const struct graph_need *need, CUdevice device) {
    int gpu = gpu_of_device(device);
    pthread_mutex_lock(&lock);
    struct cache *cache = &graphs()->caches[device];
    cache->gpu = gpu;
    /* An upload cannot allow for memory that another thread's graph is about to keep. If either graph keeps
     * some, this one does not count on the cache's spare room. */
    bool shares = !cache->announced_bytes || !(need->outlasts || graphs()->outlasting[device]);
    uint64_t bytes = need->bytes[device];
    bool fits = cache_announce(cache, bytes, shares ? sub_sat(bytes, cache->charged_bytes) : bytes);
    graphs()->outlasting[device] += fits && need->outlasts;
    pthread_mutex_unlock(&lock);
    return fits;
}

/* Withdraws the graph's announcements on the devices before `end`. */
static void withdraw(const struct graph_need *need, CUdevice end) {
    pthread_mutex_lock(&lock);
    for (CUdevice device = 0; device < end; device++) {
        if (need->bytes[device]) {
            cache_withdraw(&graphs()->caches[device], need->bytes[device]);
            graphs()->outlasting[device] -= need->outlasts;
        }
    }
    pthread_mutex_unlock(&lock);
}

/* These return the device on which the graph does not fit, or CU_DEVICE_INVALID if it fits on all. */

static CUdevice announce(const struct graph_need *need) {
    for (CUdevice device = 0; device < MAX_DEVICES; device++) {
        if (need->bytes[device] && !announce_on(need, device)) {
            withdraw(need, device);
            return device;
        }
    }
    return CU_DEVICE_INVALID;
}

static CUdevice update_charges_for(const struct graph_need *need) {
    CUdevice full = CU_DEVICE_INVALID;
    for (CUdevice device = 0; device < MAX_DEVICES; device++)
        if (need->bytes[device] && !update_charge(device))
            full = device;
    return full;
}

/* The graph stays announced through its launch, since another thread's trim may undo the upload. */
static CUdevice attempt(const struct graph_need *need, PFN_cuGraphLaunch_v10000 launch, CUgraphExec graph,
                        CUstream stream, CUresult *result) {
    CUdevice full = announce(need);
    if (full != CU_DEVICE_INVALID)
        return full;
    *result = driver.cuGraphUpload(graph, stream);
    full = update_charges_for(need);
    if (launch && full == CU_DEVICE_INVALID && *result == CUDA_SUCCESS) {
        *result = launch(graph, stream);
        update_charges_for(need);
    }
    withdraw(need, MAX_DEVICES);
    return full;
}

/* Uploads the graph, and launches it too unless `launch` is NULL. */
static CUresult upload_and_launch(const struct graph_need *need, PFN_cuGraphLaunch_v10000 launch,
                                  CUgraphExec graph, CUstream stream) {
    CUdevice full;
    for (int round = 0; round < 2; round++) {
        CUresult result = CUDA_SUCCESS;
        if ((full = attempt(need, launch, graph, stream, &result)) == CU_DEVICE_INVALID)
            return result;
        for (CUdevice device = 0; device < MAX_DEVICES; device++)
            if (need->bytes[device])
                quota_reclaim(gpu_of_device(device)); /* which also undoes the upload */
    }
    return quota_refuse(gpu_of_device(full), need->bytes[full]);
}

/* Returns false if running this graph on this stream takes no memory. */
static bool find_need(CUgraphExec graph, CUstream stream, struct graph_need *need) {
    pthread_mutex_lock(&lock);
    const struct entry *entry = table_find(&graphs()->executables, (uintptr_t)graph);
    if (entry)
        *need = *(const struct graph_need *)entry->owner;
    pthread_mutex_unlock(&lock);
    return entry && !stream_is_capturing(stream);
}

CUresult graph_launch_within_quota(PFN_cuGraphLaunch_v10000 launch, CUgraphExec graph, CUstream stream) {
    struct graph_need need;
    return find_need(graph, stream, &need) ? upload_and_launch(&need, launch, graph, stream)
                                           : launch(graph, stream);
}

CUresult graph_await_room(CUgraphExec graph, CUstream stream) {
    struct graph_need need;
    if (!find_need(graph, stream, &need))
        return CUDA_SUCCESS;
    for (CUdevice device = 0; device < MAX_DEVICES; device++) {
        int gpu = need.bytes[device] ? gpu_of_device(device) : NO_GPU;
        if (!loans_may_come(gpu))
            continue;
        CUresult result = CUDA_SUCCESS;
        int64_t end_ns = 0;
        if (attempt(&need, NULL, graph, stream, &result) != device)
            continue;
        quota_reclaim(gpu);
        if (!loans_await(gpu, need.bytes[device], &end_ns))
            return quota_refuse(gpu, need.bytes[device]);
    }
    return CUDA_SUCCESS;
}

CUresult graph_upload_within_quota(CUgraphExec graph, CUstream stream) {
    struct graph_need need;
    CUresult refusal = graph_await_room(graph, stream);
    if (refusal != CUDA_SUCCESS)
        return refusal;
    return find_need(graph, stream, &need) ? upload_and_launch(&need, NULL, graph, stream)
                                           : driver.cuGraphUpload(graph, stream);
}

static void forget_locked(CUgraphExec graph) {
    struct entry entry;
    if (table_take(&graphs()->executables, (uintptr_t)graph, &entry))
        free((void *)entry.owner);
}

static bool remember(CUgraphExec graph, const struct graph_need *need) {
    static const struct graph_need nothing;
    if (memcmp(need->bytes, nothing.bytes, sizeof nothing.bytes) == 0)
        return true;
    struct graph_need *copy = malloc(sizeof *copy);
    if (!copy)
        return false;
    *copy = *need;
    pthread_mutex_lock(&lock);
    forget_locked(graph);
    bool kept =
        table_put(&graphs()->executables, (struct entry){.key = (uintptr_t)graph, .owner = (uintptr_t)copy});
    pthread_mutex_unlock(&lock);
    graphs_allocate = true;
    if (!kept)
        free(copy);
    return kept;
}

bool graph_register(CUgraphExec executable, CUgraph graph) {
    struct graph_need need = {0};
    return graph_measure(graph, &need) && remember(executable, &need);
}

void graph_unregister(CUgraphExec executable) {
    pthread_mutex_lock(&lock);
    forget_locked(executable);
    pthread_mutex_unlock(&lock);
}

void graphs_note_trim(CUdevice device) {
    if (device_with_cache(driver_route(), gpu_of_device(device)) == device)
        update_charge(device);
}
