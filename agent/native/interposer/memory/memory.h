/* The memory quota, and what the files that hook each family of allocators need from one another.
 *
 * Every hook follows one order: reserve, call the driver, and refund if it fails. To free: forget the
 * block, call the driver, and refund if it succeeds. The block is forgotten first because another
 * thread can be given its address as soon as the driver has it back.
 *
 * No lock is held while the driver is called. The driver may block with a context's lock held until work on
 * another card is done, so a thread also never calls it about a card other than the one that it works on.
 * Locks are taken in this order: contexts, pools, graphs, blocks, virtual memory. */
#pragma once

#include "base/driver.h"
#include "base/table.h"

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
/* Takes back what dead processes held, and what this one holds of the card but does not use. */
void quota_reclaim(int gpu);
/* Counts a refusal, and gives the error for it. */
CUresult quota_refuse(int gpu, uint64_t bytes);
/* Records memory that the process has already, whether or not it fits. False if it has no account there. */
bool quota_charge(int gpu, uint64_t bytes);
void quota_refund(int gpu, uint64_t bytes);
bool quota_is_exceeded(int gpu);

/* A thread that was cancelled in the wait would end with the lock held. */
static inline void wait_for_change(pthread_cond_t *changed, pthread_mutex_t *lock) {
    int cancellation;
    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancellation);
    pthread_cond_wait(changed, lock);
    pthread_setcancelstate(cancellation, NULL);
}

/* The driver backs large blocks with 2 MiB pages of their own, and packs small ones. */
static inline uint64_t footprint(uint64_t bytes) {
    return round_up(bytes, bytes > MIB ? 2 * MIB : 512);
}

/* Some memory goes back with no call that we see: pools shrink at any synchronisation, and descriptors are
 * closed. These bring the charges up to date, on one card or on all. The second is for a thread of our own:
 * it needs no copy of the driver selected, and may wait inside the driver. */
void memory_refresh(int gpu);
void memory_refresh_unless_busy(void);
void memory_forget_after_fork(void);

/* blocks.c. Pointers of every kind and array handles share one table: any free accepts any pointer. */

void block_remember(struct entry block);
/* Completes an allocation for which `bytes` were reserved. */
CUresult block_made(CUresult result, uint64_t key, int gpu, uint64_t bytes);
/* Brackets a call that frees. The key is 0 if the block is not one of ours. */
struct entry block_freeing(uint64_t key);
CUresult block_freed(CUresult result, struct entry block);
/* Refunds the current copy's blocks on `gpu` whose context has ended. */
void blocks_sweep(int gpu, bool (*ended)(CUcontext, void *), void *argument);
void blocks_forget(void);

/* mempool.c */

void pool_block_freed(const struct entry *block);
void pools_refresh(int gpu);
void pools_trim(int gpu);
void pools_forget(void);

/* graphs.c */

extern atomic_bool graphs_allocate; /* false until the process instantiates a graph with memory nodes */
/* Launches the graph if the memory of its nodes fits. */
CUresult graph_launch_within_quota(PFN_cuGraphLaunch_v10000 launch, CUgraphExec graph, CUstream stream);
void graphs_refresh(int gpu);
void graphs_trim(int gpu);
void graphs_forget(void);

/* graph_size.c */

struct graph_need {
    uint64_t bytes[MAX_DEVICES]; /* the least that the graph's memory nodes need on each device */
    bool outlasts;               /* some of that stays allocated when the graph has run */
};

/* False if the host is out of memory. */
bool graph_measure(CUgraph graph, struct graph_need *need);

/* vmm.c */

/* Bracket a call that destroys an array, and let go of the memory that was mapped into it. */
struct table virtual_array_ending(uint64_t array);
CUresult virtual_tiles_freed(CUresult result, struct table *tiles);
/* The same for an array that has ended already. */
void virtual_array_ended(uint64_t array);
/* Lets go of the memory whose exported descriptors have been closed. It does not call the driver. */
void virtual_refresh(void);
void virtual_forget(void);

/* contexts.c */

uint64_t context_bytes(CUdevice device);
void contexts_forget(void);
