/* Virtual memory management. Memory from cuMemCreate lives until its last handle reference, mapping and
 * exported descriptor are gone, in any order, and outlives its context. Its creator pays for it. */
#include "memory.h"

#include <stdlib.h>
#include <sys/stat.h>

/* Held across the driver's call, so that the tables never lag a handle or address that is reused. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

/* In each table the owner is a struct memory. It cannot be the handle, which the driver may give out again
 * once it is released, while the memory lives on. */
static struct table handles;  /* bytes: the number of references */
static struct table mappings; /* key: the first address; bytes: the length */
static struct table tiles;    /* key: a hash of an array and a region of it; bytes: the array */
static struct table exports;  /* key: the descriptor + 1; bytes: its file's identity */

struct memory {
    int gpu;
    uint64_t bytes;
    size_t holders; /* entries in the tables */
};

static void let_go(uint64_t owner) {
    struct memory *memory = (struct memory *)owner;
    if (--memory->holders == 0) {
        quota_refund(memory->gpu, memory->bytes);
        free(memory);
    }
}

static void drop(struct table *table, uint64_t key) {
    struct entry holder;
    if (table_take(table, key, &holder))
        let_go(holder.owner);
}

/* Replaces any holder with the same key. If the host has no room to note it, the memory stays charged. */
static void hold(struct table *table, uint64_t key, uint64_t bytes, uint64_t owner) {
    if (!owner)
        return;
    ((struct memory *)owner)->holders++;
    drop(table, key);
    table_put(table, (struct entry){.key = key, .bytes = bytes, .owner = owner});
}

/* 0 for memory that another process pays for. */
static uint64_t memory_of(CUmemGenericAllocationHandle handle) {
    const struct entry *entry = table_find(&handles, handle);
    return entry ? entry->owner : 0;
}

static void note_created(CUmemGenericAllocationHandle handle, int gpu, uint64_t bytes) {
    struct memory *memory = malloc(sizeof *memory);
    if (memory)
        *memory = (struct memory){.gpu = gpu, .bytes = bytes};
    hold(&handles, handle, 1, (uintptr_t)memory);
}

static void note_released(CUmemGenericAllocationHandle handle) {
    struct entry *entry = table_find(&handles, handle);
    if (entry && --entry->bytes == 0)
        drop(&handles, handle);
}

struct search {
    uint64_t address, owner;
};

static bool note_if_covering(const struct entry *mapping, void *argument) {
    struct search *search = argument;
    if (search->address - mapping->key < mapping->bytes)
        search->owner = mapping->owner;
    return false;
}

static uint64_t memory_at(uint64_t address) {
    const struct entry *mapping = table_find(&mappings, address);
    struct search search = {address, mapping ? mapping->owner : 0};
    if (!mapping)
        table_sweep(&mappings, note_if_covering, &search);
    return search.owner;
}

/* A further reference. If the handle had been released, `address` says whose it is. */
static void note_retained(CUmemGenericAllocationHandle handle, uint64_t address) {
    struct entry *entry = table_find(&handles, handle);
    if (entry)
        entry->bytes++;
    else if (address)
        hold(&handles, handle, 1, memory_at(address));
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

static uint64_t mix(uint64_t hash, uint64_t value) {
    hash = (hash ^ value) * UINT64_C(0x9E3779B97F4A7C15);
    return hash ^ hash >> 29;
}

static uint64_t tile_key(const CUarrayMapInfo *tile) {
    uint64_t hash = mix(mix(0, (uintptr_t)tile->resource.array), tile->subresourceType);
    if (tile->subresourceType == CU_ARRAY_SPARSE_SUBRESOURCE_TYPE_MIPTAIL) {
        const __typeof__(tile->subresource.miptail) *tail = &tile->subresource.miptail;
        return mix(mix(mix(hash, tail->layer), tail->offset), tail->size) | 1;
    }
    const __typeof__(tile->subresource.sparseLevel) *box = &tile->subresource.sparseLevel;
    const unsigned fields[] = {box->level,   box->layer,       box->offsetX,      box->offsetY,
                               box->offsetZ, box->extentWidth, box->extentHeight, box->extentDepth};
    for (size_t i = 0; i < COUNT(fields); i++)
        hash = mix(hash, fields[i]);
    return hash | 1;
}

/* A region that is unmapped in other pieces than it was mapped in stays charged until its array ends. */
static void map_tiles(const CUarrayMapInfo *list, unsigned count) {
    for (const CUarrayMapInfo *tile = list; tile < list + count; tile++) {
        if (tile->memOperationType == CU_MEM_OPERATION_TYPE_MAP)
            hold(&tiles, tile_key(tile), (uintptr_t)tile->resource.array,
                 memory_of(tile->memHandle.memHandle));
        else
            drop(&tiles, tile_key(tile));
    }
}

static bool unmap_if_in_array(const struct entry *tile, void *array) {
    if (tile->bytes != (uintptr_t)array)
        return false;
    let_go(tile->owner);
    return true;
}

void virtual_array_ended(uint64_t array) {
    pthread_mutex_lock(&lock);
    table_sweep(&tiles, unmap_if_in_array, (void *)array);
    pthread_mutex_unlock(&lock);
}

/* 0 if the descriptor is closed. close() is not hooked, so this is how we learn of it. */
static uint64_t file_identity(int fd) {
    struct stat file;
    return fstat(fd, &file) == 0 ? mix(mix(0, file.st_dev), file.st_ino) | 1 : 0;
}

/* The other kinds of shareable handle are only names, and keep nothing alive. */
static void note_export(const void *shared, CUmemGenericAllocationHandle handle,
                        CUmemAllocationHandleType type) {
    if (type != CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR)
        return;
    int fd = *(const int *)shared;
    hold(&exports, (uint64_t)fd + 1, file_identity(fd), memory_of(handle));
}

static bool let_go_if_closed(const struct entry *export, void *unused) {
    (void)unused;
    if (file_identity((int)(export->key - 1)) == export->bytes)
        return false;
    let_go(export->owner);
    return true;
}

void virtual_refresh(bool patient) {
    if (lock_if(&lock, patient)) {
        table_sweep(&exports, let_go_if_closed, NULL);
        pthread_mutex_unlock(&lock);
    }
}

void virtual_forget(void) {
    lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    handles = mappings = tiles = exports = (struct table){0};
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
    LOCKED(driver.cuMemCreate(handle, size, properties, flags), note_created(*handle, gpu, size));
    if (result != CUDA_SUCCESS)
        quota_refund(gpu, size);
    return result;
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
    REQUIRE(cuMemRelease);
    LOCKED(driver.cuMemRelease(handle), note_released(handle));
    return result;
}

CUresult cuMemRetainAllocationHandle(CUmemGenericAllocationHandle *handle, void *address) {
    REQUIRE(cuMemRetainAllocationHandle);
    LOCKED(driver.cuMemRetainAllocationHandle(handle, address), note_retained(*handle, (uintptr_t)address));
    return result;
}

CUresult cuMemExportToShareableHandle(void *shared, CUmemGenericAllocationHandle handle,
                                      CUmemAllocationHandleType type, unsigned long long flags) {
    REQUIRE(cuMemExportToShareableHandle);
    LOCKED(driver.cuMemExportToShareableHandle(shared, handle, type, flags),
           note_export(shared, handle, type));
    return result;
}

/* An import costs nothing, but one of the process's own memory may come back as a handle that we know. */
CUresult cuMemImportFromShareableHandle(CUmemGenericAllocationHandle *handle, void *shared,
                                        CUmemAllocationHandleType type) {
    REQUIRE(cuMemImportFromShareableHandle);
    LOCKED(driver.cuMemImportFromShareableHandle(handle, shared, type), note_retained(*handle, 0));
    return result;
}

CUresult cuMemMap(CUdeviceptr address, size_t size, size_t offset, CUmemGenericAllocationHandle handle,
                  unsigned long long flags) {
    REQUIRE(cuMemMap);
    LOCKED(driver.cuMemMap(address, size, offset, handle, flags),
           hold(&mappings, address, size, memory_of(handle)));
    return result;
}

CUresult cuMemUnmap(CUdeviceptr address, size_t size) {
    REQUIRE(cuMemUnmap);
    LOCKED(driver.cuMemUnmap(address, size), unmap((struct entry){.key = address, .bytes = size}));
    return result;
}

CUresult cuMemMapArrayAsync(CUarrayMapInfo *list, unsigned count, CUstream stream) {
    REQUIRE(cuMemMapArrayAsync);
    LOCKED(driver.cuMemMapArrayAsync(list, count, stream), map_tiles(list, count));
    return result;
}

CUresult cuMemMapArrayAsync_ptsz(CUarrayMapInfo *list, unsigned count, CUstream stream) {
    REQUIRE(cuMemMapArrayAsync_ptsz);
    LOCKED(driver.cuMemMapArrayAsync_ptsz(list, count, stream), map_tiles(list, count));
    return result;
}
