/* The account that all of a tenant's processes share. It needs neither agent nor arbiter. */
#pragma once

#include "process/limits.h"

/* Joins the tenant's other processes. Everything below needs this to have succeeded. */
bool ledger_open(void);
/* Shows the agent that this process may take memory. It must read its limits again afterwards. */
bool ledger_note_start(void);
void ledger_after_fork(void);

/* Takes `bytes` for this process if the tenant then stays within `quota_bytes`. */
bool ledger_reserve(int gpu, uint64_t bytes, uint64_t quota_bytes);
/* Records memory that the process has already, whether or not it fits. */
void ledger_charge(int gpu, uint64_t bytes);
void ledger_refund(int gpu, uint64_t bytes);
uint64_t ledger_used_bytes(int gpu);

/* Refunds the processes that have died. It makes system calls. */
void ledger_reap(void);

/* True if another of the tenant's processes has called this since this one last did. */
bool ledger_note_launch(void);
/* Records that this process's work ran on the GPU in this interval. Returns how much of the interval no
 * process had recorded yet. */
int64_t ledger_cover(int gpu, int64_t from_ns, int64_t to_ns);

/* With no arbiter, the time before which none of the tenant's processes may launch. */
_Atomic int64_t *ledger_paced_until_ns(void);
