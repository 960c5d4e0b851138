#include "../graphs/capture.h"
#include "../memory/pool.h"

struct event {
    struct object object;
    struct context *context;
    unsigned flags;
    bool recorded;
    struct timestamp timestamp;
    uint64_t capture_id; /* if it was last recorded inside a capture; else 0 */
    struct capture_point capture_point;
};

static struct queue *event_queue(const struct event *event) {
    return event->context->device->queue;
}

static void finalize(void *event) {
    timestamp_forget(&((struct event *)event)->timestamp);
}

CUresult cuEventCreate(CUevent *handle, unsigned flags) {
    ENTER();
    REQUIRE(handle);
    REQUIRE(!(flags & ~(unsigned)(CU_EVENT_BLOCKING_SYNC | CU_EVENT_DISABLE_TIMING | CU_EVENT_INTERPROCESS)));
    CURRENT_CONTEXT();
    CREATE(event, KIND_EVENT, &context->object);
    event->object.finalize = finalize;
    event->context = context;
    event->flags = flags;
    *handle = event->object.handle;
    return CUDA_SUCCESS;
}

CUresult cuEventDestroy_v2(CUevent handle) {
    ENTER();
    FIND(event, KIND_EVENT, handle);
    object_destroy(&event->object);
    return CUDA_SUCCESS;
}

static CUresult record(CUevent handle, CUstream stream_handle, unsigned flags) {
    ENTER_FOR(handle, RECORD_CALL_NS);
    REQUIRE_OR(flags == CU_EVENT_RECORD_DEFAULT, CUDA_ERROR_NOT_SUPPORTED);
    USE_STREAM(stream_handle);
    if (!stream->capture)
        TRY(stream_follow(stream_handle, 0));
    TRY(stream_find(stream_handle, &stream));
    FIND(event, KIND_EVENT, handle);
    REQUIRE_OR(event->context == stream->context, CUDA_ERROR_INVALID_HANDLE);
    event->recorded = true;
    event->capture_id = capture_id(stream);
    if (stream->capture) {
        event->capture_point = stream->capture_point;
        return CUDA_SUCCESS;
    }
    timestamp_record(&event->timestamp, event_queue(event), stream->ticket);
    return CUDA_SUCCESS;
}

WITH_TWIN(cuEventRecord, _ptsz, (CUevent event, CUstream stream), record(event, STREAM(stream), 0))
WITH_TWIN(cuEventRecordWithFlags, _ptsz, (CUevent event, CUstream stream, unsigned flags),
          record(event, STREAM(stream), flags))

static CUresult wait_event(CUstream stream_handle, CUevent handle, unsigned flags) {
    ENTER_FOR(stream_handle, RECORD_CALL_NS);
    REQUIRE_OR(flags == CU_EVENT_WAIT_DEFAULT, CUDA_ERROR_NOT_SUPPORTED);
    FIND(event, KIND_EVENT, handle);
    USE_STREAM(stream_handle);
    if (!event->recorded)
        return CUDA_SUCCESS;
    if (event->capture_id || stream->capture)
        return capture_wait(stream, event->capture_id, &event->capture_point);
    if (event_queue(event) == stream_queue(stream))
        return stream_follow(stream_handle, event->timestamp.ticket);
    return stream_pause(stream_handle, (struct host_step){STEP_OTHER_CARD, .other = event_queue(event),
                                                          .value = event->timestamp.ticket});
}

WITH_TWIN(cuStreamWaitEvent, _ptsz, (CUstream stream, CUevent event, unsigned flags),
          wait_event(STREAM(stream), event, flags))

static CUresult check_readable(const struct event *event) {
    TRY(device_check(event->context->device));
    if (event->capture_id) {
        capture_invalidate(event->capture_id);
        return CUDA_ERROR_CAPTURED_EVENT;
    }
    return capture_check_unsafe_call();
}

static CUresult query(const struct event *event) {
    TRY(check_readable(event));
    return queue_is_done(event_queue(event), event->timestamp.ticket) ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
}

CUresult cuEventQuery(CUevent handle) {
    ENTER_FOR(handle, QUERY_CALL_NS);
    FIND(event, KIND_EVENT, handle);
    return query(event);
}

CUresult cuEventSynchronize(CUevent handle) {
    ENTER_FOR(handle, QUERY_CALL_NS);
    FIND(event, KIND_EVENT, handle);
    TRY(check_readable(event));
    TRY(queue_wait(event_queue(event), tickets_of(event->timestamp.ticket)));
    pools_release_excess();
    return CUDA_SUCCESS;
}

static bool is_timed(const struct event *event) {
    return event && event->recorded && !(event->flags & CU_EVENT_DISABLE_TIMING);
}

CUresult cuEventElapsedTime_v2(float *elapsed_ms, CUevent start_handle, CUevent end_handle) {
    ENTER_FOR(end_handle, QUERY_CALL_NS);
    REQUIRE(elapsed_ms);
    struct event *start = object_find(KIND_EVENT, start_handle), *end = object_find(KIND_EVENT, end_handle);
    REQUIRE_OR(is_timed(start) && is_timed(end) && start->context == end->context, CUDA_ERROR_INVALID_HANDLE);
    TRY(query(start));
    TRY(query(end));
    uint64_t start_ns = timestamp_read_ns(&start->timestamp, event_queue(start));
    uint64_t end_ns = timestamp_read_ns(&end->timestamp, event_queue(end));
    *elapsed_ms = (float)((double)(int64_t)(end_ns - start_ns) / MS);
    return CUDA_SUCCESS;
}
