/* The bytes that small blocking copies have put on the card, which such copies read back. Nothing else moves
 * data: a simulated card may be far larger than the host's memory. The caller holds the driver's mutex. */
#pragma once

#include "range.h"

void contents_write(CUdeviceptr to, const void *from, uint64_t bytes);
void contents_read(void *to, CUdeviceptr from, uint64_t bytes);
void contents_forget(struct range *range);
void contents_corrupt(void);
