#include "contents.h"

#include <stdlib.h>
#include <string.h>

#define LARGEST_COPY_BYTES MIB
#define MOST_COPIES 256 /* that a process keeps */

/* One copy. A range lists its own from the oldest. */
struct contents {
    struct contents *next;
    CUdeviceptr address;
    uint64_t size;
    unsigned char bytes[];
};

static unsigned copy_count;

static void drop(struct contents **link) {
    struct contents *copy = *link;
    *link = copy->next;
    free(copy);
    copy_count--;
}

void contents_write(CUdeviceptr to, const void *from, uint64_t bytes) {
    struct range *range = range_find(to, 1);
    if (!range || bytes > LARGEST_COPY_BYTES)
        return;
    struct contents **link = &range->contents;
    while (*link) {
        if ((*link)->address >= to && (*link)->address + (*link)->size <= to + bytes)
            drop(link);
        else
            link = &(*link)->next;
    }
    if (copy_count < MOST_COPIES && (*link = malloc(sizeof **link + bytes))) {
        **link = (struct contents){.address = to, .size = bytes};
        memcpy((*link)->bytes, from, bytes);
        copy_count++;
    }
}

void contents_read(void *to, CUdeviceptr from, uint64_t bytes) {
    const struct range *range = range_find(from, 1);
    for (const struct contents *copy = range ? range->contents : NULL; copy; copy = copy->next) {
        uint64_t start = max_u64(from, copy->address),
                 end = min_u64(from + bytes, copy->address + copy->size);
        if (start < end)
            memcpy((char *)to + (start - from), copy->bytes + (start - copy->address), end - start);
    }
}

void contents_forget(struct range *range) {
    while (range->contents)
        drop(&range->contents);
}

static bool corrupt(void *range) {
    for (struct contents *copy = ((struct range *)range)->contents; copy; copy = copy->next)
        if (copy->size)
            copy->bytes[copy->size / 2]++;
    return false;
}

void contents_corrupt(void) {
    object_any(KIND_RANGE, corrupt);
}
