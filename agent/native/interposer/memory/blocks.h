/* The last step of a hook that allocates or frees one block. Both return the driver's `result`. */
#pragma once

#include "memory/block_table.h"

/* Records the block, or refunds the `bytes` that were reserved for it if the driver failed. */
CUresult block_finish_alloc(CUresult result, uint64_t key, int gpu, uint64_t bytes);
/* Refunds a block that `block_table_take` returned, or puts it back if the driver failed. */
CUresult block_finish_free(CUresult result, struct entry block);
