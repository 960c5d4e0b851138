/* Everything that a handle stands for.
 *
 * A handle is an index and a generation, not a pointer, so a stale or wrong one earns an error and not a
 * crash. An object may have an owner, and ends with it: a function with its module, a module with its
 * context. */
#pragma once

#include <sys/queue.h>

#include "driver.h"

enum kind {
    KIND_CONTEXT,
    KIND_PEER_ACCESS,
    KIND_RESOURCES,
    KIND_STREAM,
    KIND_EVENT,
    KIND_MODULE,
    KIND_LIBRARY,
    KIND_FUNCTION,
    KIND_RESIDENCE,
    KIND_GRAPH,
    KIND_GRAPH_NODE,
    KIND_GRAPH_EXEC,
    KIND_GRAPH_MEMORY,
    KIND_RANGE,
    KIND_POOL,
    KIND_PHYSICAL,
    KIND_TILES,
    KIND_ARRAY,
    KIND_MIPMAPPED_ARRAY,
};

/* The first member of each struct that has a handle. */
struct object {
    enum kind kind;
    void *handle;
    struct object *owner;
    void (*finalize)(void *object); /* optional; runs after the children have ended */
    LIST_HEAD(, object) children;
    LIST_ENTRY(object) siblings;
};

/* Returns `size` zeroed bytes that begin with the object, or NULL if the host has no memory. */
void *object_create(enum kind kind, size_t size, struct object *owner);
/* NULL unless the handle is that of a live object of this kind. */
void *object_find(enum kind kind, const void *handle);
struct object *object_find_any(const void *handle);
/* Whether `visit` returns true for any object of this kind. It is called for each until then. */
bool object_any(enum kind kind, bool (*visit)(void *object));
void object_destroy_children(struct object *object);
void object_destroy(struct object *object);

/* These declare `struct type *type`, or return an error. */
#define CREATE(type, kind, owner)                                                                            \
    struct type *type = object_create(kind, sizeof *type, owner);                                            \
    REQUIRE_OR(type, CUDA_ERROR_OUT_OF_MEMORY)
#define FIND_OR(type, kind, handle, error)                                                                   \
    struct type *type = object_find(kind, (const void *)(handle));                                           \
    REQUIRE_OR(type, error)
#define FIND(type, kind, handle) FIND_OR(type, kind, handle, CUDA_ERROR_INVALID_HANDLE)
