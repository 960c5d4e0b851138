#include "time/marker.h"

struct saved_context context_enter(CUcontext context) {
    CUcontext current = NULL;
    driver.cuCtxGetCurrent(&current);
    return (struct saved_context){current != context && driver.cuCtxPushCurrent_v2(context) == CUDA_SUCCESS,
                                  capture_relax()};
}

void context_leave(struct saved_context before) {
    CUcontext popped;
    capture_restore(before.mode);
    if (before.pushed)
        driver.cuCtxPopCurrent_v2(&popped);
}

struct marker *marker_create(CUcontext context, bool timed) {
    struct marker *marker = calloc(1, sizeof *marker);
    if (!marker)
        return NULL;
    struct saved_context before = context_enter(context);
    bool made = driver.cuEventCreate(&marker->end, timed ? 0 : CU_EVENT_DISABLE_TIMING) == CUDA_SUCCESS &&
                (!timed || driver.cuEventCreate(&marker->begin, 0) == CUDA_SUCCESS);
    context_leave(before);
    if (made)
        return marker;
    free(marker);
    return NULL;
}

void marker_begin(struct marker *marker) {
    if (!marker->work.timed)
        return;
    driver.cuEventRecord(marker->begin, marker->stream);
    marker->opened_ns = now_ns();
}

bool marker_end(struct marker *marker) {
    marker->launched_ns = now_ns();
    bool recorded = driver.cuEventRecord(marker->end, marker->stream) == CUDA_SUCCESS;
    marker->closed_ns = marker->work.timed ? now_ns() : marker->launched_ns;
    return recorded;
}

bool marker_has_started(const struct marker *marker) {
    return marker->work.timed && driver.cuEventQuery(marker->begin) != CUDA_ERROR_NOT_READY;
}

bool marker_has_finished(const struct marker *marker) {
    return driver.cuEventQuery(marker->end) != CUDA_ERROR_NOT_READY;
}

int64_t marker_span_ns(const struct marker *marker) {
    float span_ms;
    if (!marker->work.timed ||
        driver.cuEventElapsedTime(&span_ms, marker->begin, marker->end) != CUDA_SUCCESS)
        return 0;
    return max64(1, (int64_t)(span_ms * (double)MS));
}
