#include "memory/vmm.h"

#include "memory/descriptor.h"
#include "memory/quota.h"

#include <pthread.h>
#include <string.h>

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

/* In each table the owner is a struct memory. It cannot be the handle, which the driver may give out again
 * once it is released, while the memory lives on. */
static struct tables {
    struct table handles;  /* bytes: the number of references */
    struct table mappings; /* key: the first address; bytes: the length */
    struct table tiles;    /* key: a hash of an array and a region of it; bytes: the array */
} tables_of[ROUTES];

static struct export {
    struct export *next;
    struct descriptor descriptor;
    uint64_t owner;
} *exports;

struct memory {
    int gpu;
    uint64_t bytes;
    size_t holders; /* references, mappings, tiles and exports, also while a call is ending one */
};

static struct tables *tables(void) {
    return &tables_of[driver_route()];
}

static uint64_t add_holder(uint64_t owner) {
    if (owner)
        ((struct memory *)owner)->holders++;
    return owner;
}

static void remove_holders(uint64_t owner, size_t holders) {
    struct memory *memory = (struct memory *)owner;
    if (memory && (memory->holders -= holders) == 0) {
        quota_refund(memory->gpu, memory->bytes);
        free(memory);
    }
}

static void drop(struct table *table, uint64_t key) {
    struct entry holder;
    if (table_take(table, key, &holder))
        remove_holders(holder.owner, 1);
}

/* Replaces any holder with the same key. If the host has no room to note it, the memory stays charged. */
static void hold(struct table *table, uint64_t key, uint64_t bytes, uint64_t owner) {
    if (!add_holder(owner))
        return;
    drop(table, key);
    table_put(table, (struct entry){.key = key, .bytes = bytes, .owner = owner});
}

/* A call that ends holders takes them out of their table first, since their keys can be another thread's as
 * soon as the driver has them back. Afterwards we release them, or puts them back if the call failed. */
struct ending {
    struct table *table;
    bool succeeded;
};

static bool end_holder(const struct entry *holder, void *argument) {
    const struct ending *ending = argument;
    if (ending->succeeded || table_find(ending->table, holder->key))
        remove_holders(holder->owner, 1);
    else
        table_put(ending->table, *holder);
    return true;
}

static CUresult end_holders(CUresult result, struct table *taken, struct table *table) {
    pthread_mutex_lock(&lock);
    table_sweep(taken, end_holder, &(struct ending){table, result == CUDA_SUCCESS});
    pthread_mutex_unlock(&lock);
    table_clear(taken);
    return result;
}

/* Returns 0 for memory that another process pays for. */
static uint64_t memory_of(CUmemGenericAllocationHandle handle) {
    const struct entry *entry = table_find(&tables()->handles, handle);
    return entry ? entry->owner : 0;
}

/* Records one more reference to the handle. The caller has already counted it among the memory's holders. */
static void put_reference(CUmemGenericAllocationHandle handle, uint64_t owner) {
    struct entry *entry = table_find(&tables()->handles, handle), stale;
    if (entry && entry->owner == owner) {
        entry->bytes++;
        return;
    }
    if (table_take(&tables()->handles, handle, &stale)) /* released by a call that we did not see */
        remove_holders(stale.owner, stale.bytes);
    if (owner)
        table_put(&tables()->handles, (struct entry){.key = handle, .bytes = 1, .owner = owner});
}

/* Removes one reference to the handle, but leaves it counted among the memory's holders. */
static uint64_t take_reference(CUmemGenericAllocationHandle handle) {
    struct entry *entry = table_find(&tables()->handles, handle), last;
    uint64_t owner = entry ? entry->owner : 0;
    if (entry && --entry->bytes == 0)
        table_take(&tables()->handles, handle, &last);
    return owner;
}

void vmm_note_created(CUmemGenericAllocationHandle handle, int gpu, uint64_t bytes) {
    pthread_mutex_lock(&lock);
    struct memory *memory = malloc(sizeof *memory);
    if (memory)
        *memory = (struct memory){.gpu = gpu, .bytes = bytes, .holders = 1};
    put_reference(handle, (uintptr_t)memory);
    pthread_mutex_unlock(&lock);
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
    const struct entry *mapping = table_find(&tables()->mappings, address);
    struct search search = {address, mapping ? mapping->owner : 0};
    if (!mapping)
        table_sweep(&tables()->mappings, note_if_covering, &search);
    return search.owner;
}

/* Holders that are being taken out of a table. */
struct taking {
    uint64_t key, bytes;
    struct table taken;
};

static bool take_if_within(const struct entry *mapping, void *argument) {
    struct taking *range = argument;
    return mapping->key >= range->key && mapping->key - range->key < range->bytes &&
           table_put(&range->taken, *mapping);
}

/* One call may cover many mappings. They nearly always lie end to end; a gap needs the whole table. */
static struct table take_mappings(struct taking range) {
    struct entry mapping;
    while (range.bytes && table_take(&tables()->mappings, range.key, &mapping)) {
        table_put(&range.taken, mapping);
        range.key += mapping.bytes;
        range.bytes = sub_sat(range.bytes, mapping.bytes);
    }
    if (range.bytes)
        table_sweep(&tables()->mappings, take_if_within, &range);
    return range.taken;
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
void vmm_note_tiles(const CUarrayMapInfo *list, unsigned count) {
    pthread_mutex_lock(&lock);
    for (const CUarrayMapInfo *tile = list; tile < list + count; tile++) {
        if (tile->memOperationType == CU_MEM_OPERATION_TYPE_MAP)
            hold(&tables()->tiles, tile_key(tile), (uintptr_t)tile->resource.array,
                 memory_of(tile->memHandle.memHandle));
        else
            drop(&tables()->tiles, tile_key(tile));
    }
    pthread_mutex_unlock(&lock);
}

static bool take_if_in_array(const struct entry *tile, void *argument) {
    struct taking *array = argument;
    return tile->bytes == array->key && table_put(&array->taken, *tile);
}

struct table vmm_take_tiles(uint64_t array) {
    struct taking taking = {.key = array};
    pthread_mutex_lock(&lock);
    table_sweep(&tables()->tiles, take_if_in_array, &taking);
    pthread_mutex_unlock(&lock);
    return taking.taken;
}

CUresult vmm_finish_tiles(CUresult result, struct table *tiles) {
    return end_holders(result, tiles, &tables()->tiles);
}

void vmm_note_array_destroyed(uint64_t array) {
    struct table tiles = vmm_take_tiles(array);
    vmm_finish_tiles(CUDA_SUCCESS, &tiles);
}

/* `reused_fd` is a number that the driver has just given out, and so was closed. */
static void drop_closed_exports(int reused_fd) {
    for (struct export **link = &exports, *export; (export = *link);) {
        const struct descriptor *descriptor = &export->descriptor;
        if ((descriptor->observer || descriptor->fd != reused_fd) && descriptor_is_open(descriptor)) {
            link = &export->next;
            continue;
        }
        *link = export->next;
        descriptor_unwatch(descriptor);
        remove_holders(export->owner, 1);
        free(export);
    }
}

/* The other kinds of shareable handle are only names, and keep nothing alive. */
static void note_export(const void *shared, CUmemGenericAllocationHandle handle,
                        CUmemAllocationHandleType type) {
    if (type != CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR || !memory_of(handle))
        return;
    uint64_t owner = add_holder(memory_of(handle));
    struct descriptor descriptor = descriptor_watch(*(const int *)shared);
    if (!descriptor.observer)
        drop_closed_exports(descriptor.fd);
    struct export *export = malloc(sizeof *export);
    if (export) {
        *export = (struct export){exports, descriptor, owner};
        exports = export;
    }
}

/* An import costs nothing, but one of the process's own memory keeps that alive, under any handle. */
void vmm_note_import(CUmemGenericAllocationHandle handle, void *shared, CUmemAllocationHandleType type) {
    pthread_mutex_lock(&lock);
    uint64_t owner = memory_of(handle);
    if (type == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR)
        for (const struct export *export = exports; export && !owner; export = export->next)
            if (descriptor_is(&export->descriptor, (int)(intptr_t)shared))
                owner = export->owner;
    put_reference(handle, add_holder(owner));
    pthread_mutex_unlock(&lock);
}

void vmm_note_export(const void *shared, CUmemGenericAllocationHandle handle,
                     CUmemAllocationHandleType type) {
    pthread_mutex_lock(&lock);
    note_export(shared, handle, type);
    pthread_mutex_unlock(&lock);
}

void vmm_note_retained(CUmemGenericAllocationHandle handle, void *address) {
    pthread_mutex_lock(&lock);
    put_reference(handle, add_holder(memory_of(handle) ?: memory_at((uintptr_t)address)));
    pthread_mutex_unlock(&lock);
}

void vmm_note_mapping(CUdeviceptr address, size_t size, CUmemGenericAllocationHandle handle) {
    pthread_mutex_lock(&lock);
    hold(&tables()->mappings, address, size, memory_of(handle));
    pthread_mutex_unlock(&lock);
}

CUresult vmm_release(CUmemGenericAllocationHandle handle) {
    pthread_mutex_lock(&lock);
    uint64_t owner = take_reference(handle);
    pthread_mutex_unlock(&lock);
    CUresult result = driver.cuMemRelease(handle);
    pthread_mutex_lock(&lock);
    if (result == CUDA_SUCCESS)
        remove_holders(owner, 1);
    else if (owner)
        put_reference(handle, owner);
    pthread_mutex_unlock(&lock);
    return result;
}

CUresult vmm_unmap(CUdeviceptr address, size_t size) {
    pthread_mutex_lock(&lock);
    struct table mappings = take_mappings((struct taking){.key = address, .bytes = size});
    pthread_mutex_unlock(&lock);
    return end_holders(driver.cuMemUnmap(address, size), &mappings, &tables()->mappings);
}

void vmm_refresh(void) {
    pthread_mutex_lock(&lock);
    drop_closed_exports(-1);
    pthread_mutex_unlock(&lock);
}

void vmm_after_fork(void) {
    lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    memset(tables_of, 0, sizeof tables_of);
    exports = NULL;
    descriptors_after_fork();
}
