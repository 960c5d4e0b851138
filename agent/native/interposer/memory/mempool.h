/* Stream-ordered allocation. A freed block stays in its pool, where no neighbour can use it, so a
 * process pays for what its pools hold and not for the blocks that are in use. */
#pragma once

#include "base/driver.h"
#include "base/table.h"

struct pool_request {
    CUdeviceptr *pointer;
    size_t size;
    CUstream stream;
    CUmemoryPool pool;
    bool names_pool;
};

CUresult mempool_allocate(struct pool_request request);
void mempool_note_free(const struct entry *block);

/* Starts to track a pool, unless it is known already. Returns false if the host is out of memory. */
bool mempool_register(CUmemoryPool handle, int gpu, CUmemAllocationType type, bool is_new);
void mempool_note_trim(CUmemoryPool handle);
CUresult mempool_destroy(CUmemoryPool handle);

void mempool_refresh(int gpu);
void mempool_trim(int gpu);
void mempool_after_fork(void);
