/* NVIDIA declares these in cudaProfiler.h, which is not among the runtime's headers. */
#pragma once

#include "driver.h"

#pragma GCC visibility push(default)
CUresult cuProfilerStart(void);
CUresult cuProfilerStop(void);
CUresult cuProfilerInitialize(void); /* it reads none of its arguments */
#pragma GCC visibility pop
