/* Stream-ordered allocation. A freed block stays in its pool, where no neighbour can use it, so a
 * process pays for what its pools hold and not for the blocks that are in use. */
#pragma once

#include "base/driver.h"
#include "base/table.h"

struct request {
    CUdeviceptr *pointer;
    size_t size;
    CUstream stream;
    CUmemoryPool pool;
    bool names_pool;
};

CUresult mempool_allocate(struct request request);
void pool_block_freed(const struct entry *block);

/* Starts to track a pool, unless it is known already. Returns false if the host is out of memory. */
bool meet(CUmemoryPool handle, int gpu, CUmemAllocationType type, bool is_new);
void mempool_note_trim(CUmemoryPool handle);
CUresult mempool_destroy(CUmemoryPool handle);

void pools_refresh(int gpu);
void pools_trim(int gpu);
void pools_forget(void);
