/* Physical memory from cuMemCreate. It lives until its last reference, mapping, exported descriptor and
 * import are gone, and needs no context. */
#pragma once

#include "range.h"

struct physical {
    struct object object;
    struct device *device; /* NULL on the host */
    CUmemAllocationProp properties;
    uint64_t bytes;
    unsigned references, mappings;

    /* See sharing.c. */
    bool exported, imported;
    off_t record; /* of an export */
    int share_fd; /* of an import */
    LIST_ENTRY(physical) lingering_link;
};

void physical_end_if_unused(struct physical *physical);

/* Takes over shared memory that this process no longer uses. */
void sharing_let_go(struct physical *physical);
/* Frees the memory that others have since let go of too. */
void sharing_collect(void);

#define FIND_PHYSICAL(handle)                                                                                \
    struct physical *physical = object_find(KIND_PHYSICAL, (void *)(handle));                                \
    REQUIRE(physical && physical->references > 0)
