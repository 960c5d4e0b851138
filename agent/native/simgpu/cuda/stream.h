#pragma once

#include "context.h"
#include "queue.h"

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
    uint64_t ticket; /* the last job that the stream has to wait for */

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
/* Makes the stream's later work follow `ticket`, and whatever the legacy stream's rules add to that. */
void stream_follow(struct stream *stream, uint64_t ticket);
/* Queues the work, or captures it. Sleeps while the queue is full. */
CUresult stream_submit(CUstream handle, struct work work);
/* The same, then sleeps until the work is done. */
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
