#pragma once

#include "../context.h"
#include "host_steps.h"

enum { MAX_CAPTURE_STREAMS = 32 };

/* A place in a capture: how many operations of each of its streams come before. */
struct capture_point {
    uint32_t operations[MAX_CAPTURE_STREAMS];
};

struct stream {
    struct object object;
    struct context *context;
    unsigned flags;
    int priority;
    uint64_t ticket;         /* of its last job */
    struct tickets followed; /* all that this job comes after, and itself */

    uint64_t thread_id; /* of a per-thread default stream; else 0 */
    LIST_ENTRY(stream) thread_link;

    struct capture *capture;
    unsigned capture_index;
    struct capture_point capture_point;
};

/* Stream 0 must have been through STREAM(). */
CUresult stream_find(CUstream handle, struct stream **stream);
/* The same, for a call that puts something on the stream: capture may forbid that. */
CUresult stream_find_to_use(CUstream handle, struct stream **stream);
/* Makes the stream's later work follow `ticket` of its own card, and whatever the legacy stream's rules add
 * to that. Like those below, it sleeps with the context's lock while the stream's channel is full. */
CUresult stream_follow(CUstream handle, uint64_t ticket);
/* Makes the stream's later work wait until the host has taken the step. */
CUresult stream_pause(CUstream handle, struct host_step step);
/* Queues the work, or captures it. */
CUresult stream_submit(CUstream handle, struct work work);
/* The same, then sleeps with the context's lock until the work is done. */
CUresult stream_run(CUstream handle, struct work work);

static inline bool stream_is_blocking(const struct stream *stream) {
    return !(stream->flags & CU_STREAM_NON_BLOCKING);
}

static inline struct queue *stream_queue(const struct stream *stream) {
    return stream->context->device->queue;
}

#define FIND_STREAM(handle)                                                                                  \
    struct stream *stream;                                                                                   \
    TRY(stream_find(handle, &stream))
#define USE_STREAM(handle)                                                                                   \
    struct stream *stream;                                                                                   \
    TRY(stream_find_to_use(handle, &stream))
