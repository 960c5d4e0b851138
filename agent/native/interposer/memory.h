/* The memory quota, and what the files that hook each family of allocators need from one another.
 *
 * Every hook follows one order: reserve, call the driver, and refund if it fails. To free: forget the
 * block, call the driver, and refund if it succeeds. The block is forgotten first because another
 * thread can be given its address as soon as the driver has it back.
 *
 * Locks are taken in this order: contexts, pools, graphs, blocks, virtual memory. */
#pragma once

#include "driver.h"
#include "table.h"

#include <pthread.h>

/* quota.c. A `gpu` is an index into the limits file. */

#define FOREIGN_GPU (-1) /* a card that the tenant was not given: its quota there is zero */
#define NO_GPU (-2)      /* host memory, or arguments that the driver will refuse by itself */
#define IN_POOL (-3)     /* a block that costs nothing by itself, since its pool is charged */
#define MAX_DEVICES 64

int gpu_by_uuid(const char *uuid);
int gpu_of_device(CUdevice device);
CUdevice device_of_location(const CUmemLocation *location); /* CU_DEVICE_INVALID for the host */
int gpu_of_location(const CUmemLocation *location);
int current_gpu(void);

/* Fails with the standard out-of-memory error, after taking back whatever can be taken back. */
CUresult quota_reserve(int gpu, uint64_t bytes);
/* One quick try, which counts no refusal. */
bool quota_try(int gpu, uint64_t bytes);
/* Takes back what dead processes held, and what this one holds but does not use. */
void quota_reclaim(void);
/* Counts a refusal, and gives the error for it. */
CUresult quota_refuse(int gpu, uint64_t bytes);
void quota_charge(int gpu, uint64_t bytes);
void quota_refund(int gpu, uint64_t bytes);

/* Memory that the driver holds for the process in amounts of its own choosing: a pool, or the store behind
 * a device's graphs. It is charged by what the driver says that it holds. The caller locks. */
struct cache {
    int gpu;
    uint64_t charged_bytes;
};

/* Charges for growth to come, if it fits. */
bool cache_try(struct cache *cache, uint64_t bytes);
/* Makes the charge what the cache holds. False if that took the tenant over its quota. */
bool cache_settle(struct cache *cache, uint64_t held_bytes);

static inline bool lock_if(pthread_mutex_t *lock, bool patient) {
    return (patient ? pthread_mutex_lock(lock) : pthread_mutex_trylock(lock)) == 0;
}

/* The driver backs large blocks with 2 MiB pages of their own, and packs small ones. */
static inline uint64_t footprint(uint64_t bytes) {
    return round_up(bytes, bytes > MIB ? 2 * MIB : 512);
}

/* Some memory goes back with no call that we see: pools shrink at any synchronisation, and descriptors are
 * closed. These bring the charges up to date; the second never waits for a lock. */
void memory_refresh(void);
void memory_refresh_unless_busy(void);
void memory_forget_after_fork(void);

/* blocks.c. Pointers of every kind and array handles share one table: any free accepts any pointer. */

void block_remember(struct entry block);
/* Completes an allocation for which `bytes` were reserved. */
CUresult block_made(CUresult result, uint64_t key, int gpu, uint64_t bytes);
/* Brackets a call that frees. The key is 0 if the block is not one of ours. */
struct entry block_freeing(uint64_t key);
CUresult block_freed(CUresult result, struct entry block);
/* Refunds the blocks on `gpu` whose context has ended. */
void blocks_sweep(int gpu, bool (*ended)(CUcontext, void *), void *argument);
void blocks_forget(void);

/* pools.c */

void pool_block_freed(const struct entry *block);
void pools_refresh(bool patient);
void pools_trim(void);
void pools_forget(void);

/* graphs.c */

extern atomic_bool graphs_allocate; /* false until the process instantiates a graph with memory nodes */
/* Launches the graph if the memory of its nodes fits. */
CUresult graph_launch_within_quota(PFN_cuGraphLaunch_v10000 launch, CUgraphExec graph, CUstream stream);
void graphs_refresh(void);
void graphs_trim(void);
void graphs_forget(void);

/* graph_size.c: adds to each device's entry the least that the graph's memory nodes need there. False if the
 * host is out of memory. */
bool graph_measure(CUgraph graph, uint64_t bytes[MAX_DEVICES]);

/* virtual.c */

/* Lets go of the memory that was mapped into an array which has ended. */
void virtual_array_ended(uint64_t array);
void virtual_refresh(bool patient);
void virtual_forget(void);

void contexts_forget(void);
