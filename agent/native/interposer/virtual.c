/* Virtual memory management. Memory from cuMemCreate lives until its last handle reference and its last
 * mapping are gone, in either order, and outlives its context. Its creator pays for it. */
#include "memory.h"

#include <pthread.h>

/* Held across the driver's call, so that the tables never lag a handle or address that is reused. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct table handles;  /* owner: the number of references and mappings */
static struct table mappings; /* key: the first address; bytes: the length; owner: the handle */

static void hold(CUmemGenericAllocationHandle handle) {
    struct entry *memory = table_find(&handles, handle);
    if (memory)
        memory->owner++;
}

static void let_go(CUmemGenericAllocationHandle handle) {
    struct entry *memory = table_find(&handles, handle), last;
    if (memory && --memory->owner == 0 && table_take(&handles, handle, &last))
        quota_refund(last.gpu, last.bytes);
}

static bool unmap_if_within(const struct entry *mapping, void *argument) {
    const struct entry *range = argument;
    if (mapping->key < range->key || mapping->key - range->key >= range->bytes)
        return false;
    let_go(mapping->owner);
    return true;
}

/* One call may cover many mappings. They nearly always lie end to end; a gap needs the whole table. */
static void unmap(struct entry range) {
    struct entry mapping;
    while (range.bytes && table_take(&mappings, range.key, &mapping)) {
        let_go(mapping.owner);
        range.key += mapping.bytes;
        range.bytes = less(range.bytes, mapping.bytes);
    }
    if (range.bytes)
        table_sweep(&mappings, unmap_if_within, &range);
}

void virtual_forget(void) {
    lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    handles = mappings = (struct table){0};
}

#define LOCKED(call, on_success)                                                                             \
    pthread_mutex_lock(&lock);                                                                               \
    CUresult result = call;                                                                                  \
    if (result == CUDA_SUCCESS)                                                                              \
        on_success;                                                                                          \
    pthread_mutex_unlock(&lock)

CUresult cuMemCreate(CUmemGenericAllocationHandle *handle, size_t size, const CUmemAllocationProp *properties,
                     unsigned long long flags) {
    REQUIRE(cuMemCreate);
    /* The properties name the device: the calling thread need have no context. */
    int gpu = properties ? gpu_of_location(&properties->location) : NO_GPU;
    CUresult refusal = quota_reserve(gpu, size);
    if (refusal != CUDA_SUCCESS)
        return refusal;
    LOCKED(driver.cuMemCreate(handle, size, properties, flags),
           table_put(&handles, (struct entry){.key = *handle, .bytes = size, .owner = 1, .gpu = gpu}));
    if (result != CUDA_SUCCESS)
        quota_refund(gpu, size);
    return result;
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
    REQUIRE(cuMemRelease);
    LOCKED(driver.cuMemRelease(handle), let_go(handle));
    return result;
}

CUresult cuMemRetainAllocationHandle(CUmemGenericAllocationHandle *handle, void *address) {
    REQUIRE(cuMemRetainAllocationHandle);
    LOCKED(driver.cuMemRetainAllocationHandle(handle, address), hold(*handle));
    return result;
}

/* An import costs nothing, but one of the process's own memory may come back as a handle that we know. */
CUresult cuMemImportFromShareableHandle(CUmemGenericAllocationHandle *handle, void *shared,
                                        CUmemAllocationHandleType type) {
    REQUIRE(cuMemImportFromShareableHandle);
    LOCKED(driver.cuMemImportFromShareableHandle(handle, shared, type), hold(*handle));
    return result;
}

CUresult cuMemMap(CUdeviceptr address, size_t size, size_t offset, CUmemGenericAllocationHandle handle,
                  unsigned long long flags) {
    REQUIRE(cuMemMap);
    struct entry mapping = {.key = address, .bytes = size, .owner = handle};
    LOCKED(driver.cuMemMap(address, size, offset, handle, flags),
           (hold(handle), table_put(&mappings, mapping)));
    return result;
}

CUresult cuMemUnmap(CUdeviceptr address, size_t size) {
    REQUIRE(cuMemUnmap);
    LOCKED(driver.cuMemUnmap(address, size), unmap((struct entry){.key = address, .bytes = size}));
    return result;
}
