/* This process's membership of its tenant, from its first use of the GPU until it exits or forks. */
#pragma once

#include "process/limits.h"

/* Valid once `process_join` has succeeded. */
extern struct limits process_limits;
extern struct status *process_status;

/* Every check and report of the quota reads it here, so that it could change while the process runs. The
 * exception is the driver's own limit under MPS, which can be set only once (mps.c). */
static inline uint64_t process_quota_bytes(int gpu) {
    return process_limits.gpus[gpu].quota_bytes;
}

/* Reads the limits and joins the ledger. If that fails the process gets no GPU: it never runs unlimited. */
bool process_join(void);

/* Keeps the selected copy of the driver loaded. The first time, the caller must hold no lock of ours. */
void process_pin_driver(void);

/* Pins the driver, joins the ledger and connects to the arbiter. A program that only asks for sizes never
 * needs this. */
bool process_start(void);
