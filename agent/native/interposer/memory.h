/* The memory quota, and what the files that hook each family of allocators need from one another.
 *
 * Every hook follows one order: reserve, call the driver, and refund if it fails. To free: forget the
 * block, call the driver, and refund if it succeeds. The block is forgotten first because another
 * thread can be given its address as soon as the driver has it back. */
#pragma once

#include "driver.h"
#include "table.h"

/* quota.c. A `gpu` is an index into the limits file. */

#define FOREIGN_GPU (-1) /* a card that the tenant was not given: its quota there is zero */
#define NO_GPU (-2)      /* host memory, or arguments that the driver will refuse by itself */
#define MAX_DEVICES 64

int gpu_by_uuid(const char *uuid);
int gpu_of_device(CUdevice device);
int gpu_of_location(const CUmemLocation *location);
int current_gpu(void);

/* Fails with the standard out-of-memory error, after taking back whatever can be taken back. */
CUresult quota_reserve(int gpu, uint64_t bytes);
/* One quick try, which counts no refusal. */
bool quota_try(int gpu, uint64_t bytes);
CUresult quota_refuse(int gpu, uint64_t bytes);
void quota_charge(int gpu, uint64_t bytes);
void quota_refund(int gpu, uint64_t bytes);

/* The driver backs large blocks with 2 MiB pages of their own, and packs small ones. */
static inline uint64_t footprint(uint64_t bytes) {
    return round_up(bytes, bytes > MIB ? 2 * MIB : 512);
}

void memory_forget_after_fork(void);

/* blocks.c: memory that belongs to a context. Pointers and array handles share one table. */

/* Completes an allocation for which `bytes` were reserved. */
CUresult block_made(CUresult result, uint64_t key, int gpu, uint64_t bytes);
/* Brackets a call that frees. The key is 0 if the block is not one of ours. */
struct entry block_freeing(uint64_t key);
CUresult block_freed(CUresult result, struct entry block);
/* Refunds the blocks on `gpu` whose context has ended. */
void blocks_sweep(int gpu, bool (*ended)(CUcontext, void *), void *argument);
void blocks_forget(void);

/* pools.c */

/* Brackets a call that frees a pointer which may be a pool's. */
struct entry pool_block_freeing(uint64_t key);
CUresult pool_block_freed(CUresult result, struct entry block);
/* Pools give memory back by themselves, at any synchronisation. This reads their sizes again. */
void pools_refresh(void);
void pools_refresh_unless_busy(void);
void pools_trim(void);
void pools_forget(void);

void contexts_forget(void);
void virtual_forget(void);
