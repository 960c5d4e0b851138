#pragma once

#include "base/driver.h"

uint64_t context_bytes(CUdevice device);
void contexts_after_fork(void);
