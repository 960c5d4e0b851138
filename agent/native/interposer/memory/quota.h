/* The memory quota.
 *
 * A hook that allocates reserves the bytes, calls the driver, and refunds them if it fails. A hook that frees
 * removes the block from its table, calls the driver, and refunds the bytes if it succeeds. The block is
 * removed first because the driver can give its address to another thread at once.
 *
 * No lock is held while the driver is called. The driver may block with a context's lock held until work on
 * another GPU is done, so a thread also never calls it about a GPU other than the one that it works on. Locks
 * are taken in this order: contexts, mempool, graphs, block_table, vmm. */
#pragma once

#include "process/gpus.h"

/* Reserves the bytes, if need be after `quota_reclaim` and `loans_await`. Fails with the standard
 * out-of-memory error. */
CUresult quota_reserve(int gpu, uint64_t bytes);
/* Reserves the bytes only if they fit now, and does not count a failure as a refusal. */
bool quota_try(int gpu, uint64_t bytes);
/* Takes back what dead processes held, and what this one holds of the GPU but does not use. */
void quota_reclaim(int gpu);
/* Counts a refusal, and gives the error for it. */
CUresult quota_refuse(int gpu, uint64_t bytes);
/* Returns the driver's answer to a request that the quota allowed. If that is a refusal it is counted, since
 * somebody else then holds more than their share. */
CUresult quota_note_answer(CUresult result, int gpu, uint64_t bytes);
/* Charges memory that the process already holds, even if it does not fit. Returns false if the GPU is not the
 * tenant's, or the process cannot start. */
bool quota_charge(int gpu, uint64_t bytes);
void quota_refund(int gpu, uint64_t bytes);
bool quota_is_exceeded(int gpu);

/* The driver backs large blocks with 2 MiB pages of their own, and packs small ones. */
static inline uint64_t footprint(uint64_t bytes) {
    return round_up(bytes, bytes > MIB ? 2 * MIB : 512);
}
