#include "stream.h"

#include "../graphs/capture.h"
#include "../memory/pool.h"
#include "../mps.h"

/* Lower is more urgent. Priorities are remembered, and have no effect. */
enum { LEAST_PRIORITY = 0, GREATEST_PRIORITY = -5 };

static void finalize(void *object) {
    struct stream *stream = object;
    capture_drop_stream(stream);
    if (stream->thread_id)
        LIST_REMOVE(stream, thread_link);
}

static CUresult create(struct context *context, struct stream **created) {
    CREATE(stream, KIND_STREAM, &context->object);
    stream->object.finalize = finalize;
    stream->context = context;
    *created = stream;
    return CUDA_SUCCESS;
}

static CUresult find_per_thread(struct context *context, struct stream **stream) {
    uint64_t thread_id = driver_thread_id();
    for (*stream = LIST_FIRST(&context->thread_streams); *stream; *stream = LIST_NEXT(*stream, thread_link))
        if ((*stream)->thread_id == thread_id)
            return CUDA_SUCCESS;
    TRY(create(context, stream));
    (*stream)->thread_id = thread_id;
    LIST_INSERT_HEAD(&context->thread_streams, *stream, thread_link);
    return CUDA_SUCCESS;
}

CUresult stream_find(CUstream handle, struct stream **stream) {
    if (handle != CU_STREAM_LEGACY && handle != CU_STREAM_PER_THREAD) {
        *stream = object_find(KIND_STREAM, handle);
        return *stream ? device_check((*stream)->context->device) : CUDA_ERROR_INVALID_HANDLE;
    }
    CURRENT_CONTEXT();
    if (handle == CU_STREAM_PER_THREAD)
        return find_per_thread(context, stream);
    if (!context->legacy_stream)
        TRY(create(context, &context->legacy_stream));
    *stream = context->legacy_stream;
    return CUDA_SUCCESS;
}

CUresult stream_find_to_use(CUstream handle, struct stream **stream) {
    TRY(stream_find(handle, stream));
    return capture_check_use(*stream);
}

static void note_submitted(struct stream *stream, uint64_t ticket) {
    stream->ticket = ticket;
    tickets_add(&stream->followed, ticket);
    tickets_add(&stream->context->tickets, ticket);
    if (stream_is_blocking(stream))
        tickets_add(&stream->context->blocking_tickets, ticket);
}

/* The legacy stream waits for every blocking stream of its context, and they wait for it. */
static struct tickets implied(const struct stream *stream) {
    const struct context *context = stream->context;
    if (stream == context->legacy_stream)
        return context->blocking_tickets;
    return tickets_of(stream_is_blocking(stream) && context->legacy_stream ? context->legacy_stream->ticket
                                                                           : 0);
}

static bool must_follow(const struct stream *stream, uint64_t ticket) {
    return !tickets_cover(&stream->followed, ticket) && !queue_was_done(stream_queue(stream), ticket);
}

/* Finds the stream a channel with room, and puts in it the barriers that its next job needs. Without
 * `adds_job`, it does nothing unless there are any. */
static CUresult prepare(CUstream handle, uint64_t after, bool adds_job, struct stream **prepared,
                        unsigned *channel) {
    for (;;) {
        FIND_STREAM(handle);
        *prepared = stream;
        struct queue *queue = stream_queue(stream);
        struct tickets before = implied(stream);
        tickets_add(&before, after);
        bool adds = adds_job;
        for (unsigned each = 0; each < CHANNELS; each++)
            adds |= must_follow(stream, before.of[each]);
        if (!adds)
            return CUDA_SUCCESS;
        *channel = queue_choose_channel(queue, stream->ticket);
        uint64_t room = queue_ticket_for_room(queue, *channel);
        if (!queue_is_done(queue, room)) {
            TRY(context_block(stream->context, tickets_of(room), 0));
            continue;
        }
        for (unsigned each = 0; each < CHANNELS; each++) {
            if (must_follow(stream, before.of[each])) {
                tickets_add(&stream->followed, before.of[each]);
                note_submitted(stream, queue_submit_barrier(queue, *channel, before.of[each]));
            }
        }
        return CUDA_SUCCESS;
    }
}

CUresult stream_follow(CUstream handle, uint64_t ticket) {
    struct stream *stream;
    unsigned channel;
    return prepare(handle, ticket, false, &stream, &channel);
}

CUresult stream_pause(CUstream handle, struct host_step step) {
    USE_STREAM(handle);
    REQUIRE_OR(!stream->capture, CUDA_ERROR_NOT_SUPPORTED);
    unsigned channel;
    TRY(prepare(handle, 0, true, &stream, &channel));
    TRY(host_steps_reserve());
    note_submitted(stream, queue_submit_pause(stream_queue(stream), channel));
    host_steps_add(step, stream_queue(stream), stream->ticket);
    return CUDA_SUCCESS;
}

CUresult stream_submit(CUstream handle, struct work work) {
    USE_STREAM(handle);
    REQUIRE_OR(!(stream->capture && work.flag), CUDA_ERROR_NOT_SUPPORTED);
    if (stream->capture)
        return capture_add(stream, work);
    unsigned channel;
    TRY(prepare(handle, 0, true, &stream, &channel));
    if (work.flag)
        TRY(host_steps_reserve());
    note_submitted(stream, queue_submit(stream_queue(stream), channel, work));
    if (work.flag)
        host_steps_add((struct host_step){STEP_SPIN, .address = work.flag, .value = work.timeout_ns},
                       stream_queue(stream), stream->ticket);
    return CUDA_SUCCESS;
}

CUresult stream_run(CUstream handle, struct work work) {
    USE_STREAM(handle);
    TRY(capture_forbid_on(stream));
    TRY(stream_submit(handle, work));
    TRY(stream_find(handle, &stream));
    return context_block(stream->context, tickets_of(stream->ticket), 0);
}

CUresult cuStreamCreateWithPriority(CUstream *handle, unsigned flags, int priority) {
    ENTER();
    REQUIRE(handle && !(flags & ~(unsigned)CU_STREAM_NON_BLOCKING));
    CURRENT_CONTEXT();
    struct stream *stream;
    TRY(create(context, &stream));
    stream->flags = flags;
    stream->priority = priority < GREATEST_PRIORITY ? GREATEST_PRIORITY : priority;
    if (priority > LEAST_PRIORITY)
        stream->priority = LEAST_PRIORITY;
    *handle = stream->object.handle;
    return CUDA_SUCCESS;
}

CUresult cuStreamCreate(CUstream *handle, unsigned flags) {
    return cuStreamCreateWithPriority(handle, flags, LEAST_PRIORITY);
}

/* Work that is already queued still runs. */
CUresult cuStreamDestroy_v2(CUstream handle) {
    ENTER();
    FIND(stream, KIND_STREAM, handle);
    object_destroy(&stream->object);
    return CUDA_SUCCESS;
}

CUresult cuCtxGetStreamPriorityRange(int *least, int *greatest) {
    ENTER();
    CURRENT_CONTEXT();
    if (least)
        *least = LEAST_PRIORITY;
    if (greatest)
        *greatest = GREATEST_PRIORITY;
    return CUDA_SUCCESS;
}

static CUresult await(CUstream handle, bool sleeps) {
    ENTER_FOR(handle, QUERY_CALL_NS);
    USE_STREAM(handle);
    TRY(capture_forbid_on(stream));
    TRY(capture_check_unsafe_call());
    struct context *context = stream->context;
    struct tickets tickets =
        stream == context->legacy_stream ? context->blocking_tickets : tickets_of(stream->ticket);
    if (!sleeps)
        return queue_are_done(stream_queue(stream), &tickets) ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
    TRY(queue_wait(stream_queue(stream), tickets));
    pools_release_excess();
    return CUDA_SUCCESS;
}

WITH_TWIN(cuStreamQuery, _ptsz, (CUstream handle), await(STREAM(handle), false))
WITH_TWIN(cuStreamSynchronize, _ptsz, (CUstream handle), await(STREAM(handle), true))

#define STREAM_GETTER(name, getter, pointer_type, value)                                                     \
    static CUresult getter(CUstream handle, pointer_type out) {                                              \
        ENTER();                                                                                             \
        REQUIRE(out);                                                                                        \
        FIND_STREAM(handle);                                                                                 \
        *out = value;                                                                                        \
        return CUDA_SUCCESS;                                                                                 \
    }                                                                                                        \
    WITH_TWIN(name, _ptsz, (CUstream handle, pointer_type out), getter(STREAM(handle), out))

STREAM_GETTER(cuStreamGetCtx, get_context, CUcontext *, stream->context->object.handle)
STREAM_GETTER(cuStreamGetDevice, get_device, CUdevice *, stream->context->device->ordinal)
STREAM_GETTER(cuStreamGetFlags, get_flags, unsigned *, stream->flags)
STREAM_GETTER(cuStreamGetPriority, get_priority, int *, stream->priority)
STREAM_GETTER(cuStreamGetId, get_id, unsigned long long *, (uintptr_t)stream->object.handle)

static CUresult get_contexts(CUstream handle, CUcontext *context, CUgreenCtx *green_context) {
    if (green_context)
        *green_context = NULL;
    return get_context(handle, context);
}

WITH_TWIN(cuStreamGetCtx_v2, _ptsz, (CUstream handle, CUcontext *context, CUgreenCtx *green_context),
          get_contexts(STREAM(handle), context, green_context))
