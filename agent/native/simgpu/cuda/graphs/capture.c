#include "capture.h"

#include <stdlib.h>

#include "graph.h"

struct capture {
    LIST_ENTRY(capture) link;
    uint64_t id, thread_id;
    CUstreamCaptureMode mode;
    bool invalidated;
    struct graph *graph;
    struct capture_point end; /* all that has been captured */
    unsigned stream_count;
    struct stream *streams[MAX_CAPTURE_STREAMS]; /* the first began the capture; a destroyed one is NULL */
};

static LIST_HEAD(, capture) captures;
static __thread CUstreamCaptureMode thread_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;

#define EACH_CAPTURE(name)                                                                                   \
    struct capture *name = LIST_FIRST(&captures);                                                            \
    name;                                                                                                    \
    name = LIST_NEXT(name, link)

static CUresult spoil(struct capture *capture, CUresult error) {
    capture->invalidated = true;
    return error;
}

static struct capture *find(uint64_t id) {
    for (EACH_CAPTURE(capture))
        if (capture->id == id)
            return capture;
    return NULL;
}

static bool has_stream_in(const struct capture *capture, const struct context *context, bool only_blocking) {
    for (unsigned i = 0; i < capture->stream_count; i++) {
        const struct stream *stream = capture->streams[i];
        if (stream && stream->context == context && (!only_blocking || stream_is_blocking(stream)))
            return true;
    }
    return false;
}

static bool holds_up(const struct capture *capture, const struct stream *stream) {
    return stream == stream->context->legacy_stream && has_stream_in(capture, stream->context, true);
}

static void enrol(struct capture *capture, struct stream *stream) {
    stream->capture = capture;
    stream->capture_index = capture->stream_count;
    stream->capture_point = (struct capture_point){0};
    capture->streams[capture->stream_count++] = stream;
}

static void dissolve(struct capture *capture) {
    for (unsigned i = 0; i < capture->stream_count; i++)
        if (capture->streams[i])
            capture->streams[i]->capture = NULL;
    if (capture->graph)
        object_destroy(&capture->graph->object);
    LIST_REMOVE(capture, link);
    free(capture);
}

uint64_t capture_id(const struct stream *stream) {
    return stream->capture ? stream->capture->id : 0;
}

struct graph *capture_graph(const struct stream *stream) {
    return stream->capture->graph;
}

CUresult capture_add(struct stream *stream, struct work work) {
    struct capture *capture = stream->capture;
    unsigned index = stream->capture_index;
    stream->capture_point.operations[index] = ++capture->end.operations[index];
    return graph_add_work(capture->graph, work, NULL);
}

CUresult capture_wait(struct stream *stream, uint64_t id, const struct capture_point *point) {
    struct capture *capture = find(id);
    if (!capture)
        return stream->capture ? spoil(stream->capture, CUDA_ERROR_STREAM_CAPTURE_ISOLATION)
                               : CUDA_ERROR_CAPTURED_EVENT;
    if (stream->capture && stream->capture != capture) {
        stream->capture->invalidated = true;
        return spoil(capture, CUDA_ERROR_STREAM_CAPTURE_MERGE);
    }
    if (stream == stream->context->legacy_stream)
        return spoil(capture, CUDA_ERROR_STREAM_CAPTURE_IMPLICIT);
    if (!stream->capture && capture->stream_count == MAX_CAPTURE_STREAMS)
        return spoil(capture, CUDA_ERROR_NOT_SUPPORTED);
    if (!stream->capture)
        enrol(capture, stream);
    for (unsigned i = 0; i < capture->stream_count; i++)
        if (stream->capture_point.operations[i] < point->operations[i])
            stream->capture_point.operations[i] = point->operations[i];
    return CUDA_SUCCESS;
}

void capture_invalidate(uint64_t id) {
    struct capture *capture = find(id);
    if (capture)
        capture->invalidated = true;
}

void capture_drop_stream(struct stream *stream) {
    if (stream->capture && stream->capture_index == 0)
        dissolve(stream->capture);
    else if (stream->capture)
        stream->capture->streams[stream->capture_index] = NULL;
}

CUresult capture_check_use(const struct stream *stream) {
    if (stream->capture && stream->capture->invalidated)
        return CUDA_ERROR_STREAM_CAPTURE_INVALIDATED;
    CUresult result = CUDA_SUCCESS;
    for (EACH_CAPTURE(capture))
        if (holds_up(capture, stream))
            result = spoil(capture, CUDA_ERROR_STREAM_CAPTURE_IMPLICIT);
    return result;
}

static bool restrains_this_thread(const struct capture *capture) {
    if (thread_mode == CU_STREAM_CAPTURE_MODE_RELAXED)
        return false;
    if (capture->thread_id == driver_thread_id())
        return capture->mode != CU_STREAM_CAPTURE_MODE_RELAXED;
    return thread_mode == CU_STREAM_CAPTURE_MODE_GLOBAL && capture->mode == CU_STREAM_CAPTURE_MODE_GLOBAL;
}

CUresult capture_check_unsafe_call(void) {
    CUresult result = CUDA_SUCCESS;
    for (EACH_CAPTURE(capture))
        if (restrains_this_thread(capture))
            result = spoil(capture, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
    return result;
}

CUresult capture_forbid_on(const struct stream *stream) {
    return stream->capture ? spoil(stream->capture, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED) : CUDA_SUCCESS;
}

CUresult capture_forbid_in(const struct context *context) {
    CUresult result = CUDA_SUCCESS;
    for (EACH_CAPTURE(capture))
        if (has_stream_in(capture, context, false))
            result = spoil(capture, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
    return result;
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode *mode) {
    ENTER_THREAD(CALL_NS);
    REQUIRE(mode && (unsigned)*mode <= CU_STREAM_CAPTURE_MODE_RELAXED);
    CUstreamCaptureMode previous = thread_mode;
    thread_mode = *mode;
    *mode = previous;
    return CUDA_SUCCESS;
}

static CUresult begin(CUstream handle, CUstreamCaptureMode mode) {
    static uint64_t last_id;
    ENTER();
    REQUIRE((unsigned)mode <= CU_STREAM_CAPTURE_MODE_RELAXED);
    REQUIRE_OR(handle != CU_STREAM_LEGACY, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
    FIND_STREAM(handle);
    REQUIRE_OR(!stream->capture, CUDA_ERROR_ILLEGAL_STATE);
    struct capture *capture = malloc(sizeof *capture);
    struct graph *graph = capture ? graph_create() : NULL;
    if (!graph) {
        free(capture);
        return CUDA_ERROR_OUT_OF_MEMORY;
    }
    *capture =
        (struct capture){.id = ++last_id, .thread_id = driver_thread_id(), .mode = mode, .graph = graph};
    LIST_INSERT_HEAD(&captures, capture, link);
    enrol(capture, stream);
    return CUDA_SUCCESS;
}

static CUresult verdict(const struct capture *capture) {
    REQUIRE_OR(capture->mode == CU_STREAM_CAPTURE_MODE_RELAXED || capture->thread_id == driver_thread_id(),
               CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD);
    REQUIRE_OR(!capture->invalidated, CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
    for (unsigned i = 0; i < capture->stream_count; i++)
        REQUIRE_OR(capture->streams[0]->capture_point.operations[i] == capture->end.operations[i],
                   CUDA_ERROR_STREAM_CAPTURE_UNJOINED);
    return CUDA_SUCCESS;
}

static CUresult end(CUstream handle, CUgraph *graph) {
    ENTER();
    REQUIRE(graph);
    *graph = NULL;
    FIND_STREAM(handle);
    struct capture *capture = stream->capture;
    REQUIRE_OR(capture, CUDA_ERROR_ILLEGAL_STATE);
    if (stream->capture_index != 0)
        return spoil(capture, CUDA_ERROR_STREAM_CAPTURE_UNMATCHED);
    CUresult result = verdict(capture);
    if (result == CUDA_SUCCESS) {
        *graph = capture->graph->object.handle;
        capture->graph = NULL;
    }
    dissolve(capture);
    return result;
}

/* Unlike a use of the legacy stream, asking about it spoils nothing. */
static CUresult is_capturing(CUstream handle, CUstreamCaptureStatus *status) {
    ENTER();
    REQUIRE(status);
    FIND_STREAM(handle);
    for (EACH_CAPTURE(capture))
        REQUIRE_OR(!holds_up(capture, stream), CUDA_ERROR_STREAM_CAPTURE_IMPLICIT);
    if (!stream->capture)
        *status = CU_STREAM_CAPTURE_STATUS_NONE;
    else if (stream->capture->invalidated)
        *status = CU_STREAM_CAPTURE_STATUS_INVALIDATED;
    else
        *status = CU_STREAM_CAPTURE_STATUS_ACTIVE;
    return CUDA_SUCCESS;
}

WITH_TWIN(cuStreamBeginCapture, _ptsz, (CUstream stream),
          begin(STREAM(stream), CU_STREAM_CAPTURE_MODE_GLOBAL))
WITH_TWIN(cuStreamBeginCapture_v2, _ptsz, (CUstream stream, CUstreamCaptureMode mode),
          begin(STREAM(stream), mode))
WITH_TWIN(cuStreamEndCapture, _ptsz, (CUstream stream, CUgraph *graph), end(STREAM(stream), graph))
WITH_TWIN(cuStreamIsCapturing, _ptsz, (CUstream stream, CUstreamCaptureStatus *status),
          is_capturing(STREAM(stream), status))
