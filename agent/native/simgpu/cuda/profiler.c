/* The calls by which a program tells a profiler what to record. With no profiler attached they do nothing. */
#include "profiler.h"

#include "context.h"

static CUresult check_context(void) {
    ENTER();
    CURRENT_CONTEXT();
    return CUDA_SUCCESS;
}

CUresult cuProfilerStart(void) {
    return check_context();
}

CUresult cuProfilerStop(void) {
    return check_context();
}

/* It set up the command-line profiler, which NVIDIA has removed. */
CUresult cuProfilerInitialize(void) {
    return CUDA_ERROR_NOT_SUPPORTED;
}
