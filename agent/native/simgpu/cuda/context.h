#pragma once

#include "device.h"
#include "object.h"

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
    uint64_t ticket;          /* the last of any stream */
    uint64_t blocking_ticket; /* the last of the legacy stream and the streams that synchronise with it */
};

/* The calling thread's context, if it can be used. */
CUresult context_current(struct context **context);

#define CURRENT_CONTEXT()                                                                                    \
    struct context *context;                                                                                 \
    TRY(context_current(&context))
