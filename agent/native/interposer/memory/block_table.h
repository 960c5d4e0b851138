/* The allocations that the program has not freed. Pointers of every kind and array handles share one table,
 * because any call that frees accepts any pointer. */
#pragma once

#include "base/driver.h"
#include "base/table.h"

#define IN_POOL (-3) /* the `gpu` of a block that costs nothing by itself, because its pool is charged */

void block_table_put(struct entry block);
/* Removes a block, before the driver is asked to free it. The key of the result is 0 if it was not there. */
struct entry block_table_take(uint64_t key);
/* Refunds the current copy's blocks on `gpu` whose context has ended. */
void block_table_sweep(int gpu, bool (*ended)(CUcontext, void *), void *argument);
void block_table_after_fork(void);
