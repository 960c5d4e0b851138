#pragma once

#include "device.h"
#include "object.h"
#include "streams/queue.h"

/* It owns its streams, events, modules, arrays and plain allocations. */
struct context {
    struct object object;
    struct device *device;
    unsigned flags;
    unsigned references; /* retains of a primary context; attachments to another */
    bool active;         /* a primary context keeps its handle while it is not */
    bool green;          /* only a name for its device's primary context */
    uint64_t id;
    size_t limits[CU_LIMIT_MAX];
    struct heap *heap;

    struct stream *legacy_stream;
    LIST_HEAD(, stream) thread_streams;
    struct tickets tickets;          /* of all its streams */
    struct tickets blocking_tickets; /* of the legacy stream and the streams that synchronise with it */
    bool locked;
};

/* The calling thread's context, if it can be used. */
CUresult context_current(struct context **context);

/* Takes the context's lock, and sleeps until the tickets are done and for `duration_ns` more. Meanwhile other
 * threads' calls in that context wait. Only the synchronising calls block without it. */
CUresult context_block(struct context *context, struct tickets tickets, uint64_t duration_ns);

#define CURRENT_CONTEXT()                                                                                    \
    struct context *context;                                                                                 \
    TRY(context_current(&context))
