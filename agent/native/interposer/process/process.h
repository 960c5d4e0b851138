/* This process's membership of its tenant, from its first use of the GPU until it exits or forks. */
#pragma once

#include "process/limits.h"

/* Valid once `process_join` has succeeded. The quotas that are in force are in allowance.h. */
extern struct limits process_limits;
extern struct status *process_status;

/* Reads the limits and joins the ledger. If that fails the process gets no GPU: it never runs unlimited. */
bool process_join(void);

/* Keeps the selected copy of the driver loaded. The first time, the caller must hold no lock of ours. */
void process_pin_driver(void);

/* Whether more than one copy is pinned. */
bool process_has_several_drivers(void);

/* Pins the driver, joins the ledger and connects to the arbiter. A program that only asks for sizes never
 * needs this. */
bool process_start(void);
