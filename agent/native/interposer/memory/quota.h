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

#include "process/gpus.h"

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

/* The driver backs large blocks with 2 MiB pages of their own, and packs small ones. */
static inline uint64_t footprint(uint64_t bytes) {
    return round_up(bytes, bytes > MIB ? 2 * MIB : 512);
}
