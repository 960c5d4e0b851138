/* This process as a client of MPS. The other end is sim/machine/mps_control.py; NVIDIA's own protocol is
 * private. */
#pragma once

#include "device.h"

/* If a control daemon answers, becomes its client and keeps only the cards that its server has. */
CUresult mps_connect(struct card *cards[], int *count);
/* Gives the devices the server's limits, or the environment's where those are lower. */
void mps_limit(struct device devices[], int count);
void mps_disconnect(void);

/* A kernel has failed fatally: so does all that follows, here and in the server's other clients. */
void fault_raise(void);
/* Also fails once the server has gone. Makes a system call only in a client. */
CUresult fault_check(void);
