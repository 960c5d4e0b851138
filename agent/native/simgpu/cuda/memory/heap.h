/* What a context's plain allocations cost the card. Those over 1 MiB get whole blocks. Smaller ones share
 * blocks, and a block goes back when its last user does. Every operation takes constant time. */
#pragma once

#include "../context.h"

struct backing {
    uint64_t bytes;      /* of whole blocks */
    struct piece *piece; /* or else a part of one */
};

CUresult heap_take(struct context *context, uint64_t bytes, struct backing *backing);
void heap_give_back(struct context *context, struct backing backing);
/* It must be empty, or NULL. */
void heap_destroy(struct heap *heap);
