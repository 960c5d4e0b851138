#include "memory/block_table.h"

#include "memory/quota.h"
#include "memory/vmm.h"

#include <pthread.h>
#include <string.h>

/* Most blocks are freed soon. They never leave a table that is small enough to stay in the processor's
 * cache, so their cost does not grow with the number that live long. */
#define MAX_YOUNG_BLOCKS 256

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct blocks {
    struct table young, old; /* owner: the context, with which the block ends; or its pool */
} blocks_of[ROUTES];

/* A sparse array costs nothing by itself: its memory is mapped into it later. */
static bool is_sparse(const struct entry *block) {
    return block->bytes == 0;
}

/* Refunds a block that was freed without a hooked call. */
static void refund_lost(const struct entry *block) {
    quota_refund(block->gpu, block->bytes);
    if (is_sparse(block))
        vmm_note_array_destroyed(block->key);
}

/* The driver reuses only addresses that were freed. An older block with the same key must therefore have been
 * freed with its context, or by a call that we do not hook. */
static void drop_stale(struct table *table, uint64_t key) {
    struct entry stale;
    if (table_take(table, key, &stale))
        refund_lost(&stale);
}

/* If the host has no memory to record the block, it stays charged, which errs on the safe side. */
static void put(struct table *table, const struct entry *block) {
    drop_stale(table, block->key);
    table_put(table, *block);
}

static bool promote(const struct entry *block, void *old) {
    put(old, block);
    return true;
}

void block_table_put(struct entry block) {
    struct blocks *blocks = &blocks_of[driver_route()];
    pthread_mutex_lock(&lock);
    if (blocks->young.count == MAX_YOUNG_BLOCKS)
        table_sweep(&blocks->young, promote, &blocks->old);
    if (is_sparse(&block)) /* or dropping it later would release this array's tiles */
        drop_stale(&blocks->old, block.key);
    put(&blocks->young, &block);
    pthread_mutex_unlock(&lock);
}

struct entry block_table_take(uint64_t key) {
    struct blocks *blocks = &blocks_of[driver_route()];
    struct entry block = {0};
    pthread_mutex_lock(&lock);
    if (!table_take(&blocks->young, key, &block))
        table_take(&blocks->old, key, &block);
    pthread_mutex_unlock(&lock);
    return block;
}

struct sweep {
    int gpu;
    bool (*ended)(CUcontext, void *);
    void *argument;
};

static bool refund_if_ended(const struct entry *block, void *argument) {
    const struct sweep *sweep = argument;
    if (block->gpu != sweep->gpu || !sweep->ended((CUcontext)block->owner, sweep->argument))
        return false;
    refund_lost(block);
    return true;
}

void block_table_sweep(int gpu, bool (*ended)(CUcontext, void *), void *argument) {
    struct blocks *blocks = &blocks_of[driver_route()];
    pthread_mutex_lock(&lock);
    table_sweep(&blocks->young, promote, &blocks->old);
    table_sweep(&blocks->old, refund_if_ended, &(struct sweep){gpu, ended, argument});
    pthread_mutex_unlock(&lock);
}

void block_table_after_fork(void) {
    lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    memset(blocks_of, 0, sizeof blocks_of);
}
