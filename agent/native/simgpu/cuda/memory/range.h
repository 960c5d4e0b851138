/* The process's unified address space. Every allocation, reservation and mapping is a range of it. */
#pragma once

#include "../device.h"
#include "../object.h"

#define ALIGNMENT_BYTES UINT64_C(512)

enum range_use {
    RANGE_PLAIN,
    RANGE_MANAGED,
    RANGE_HOST,
    RANGE_REGISTERED,
    RANGE_IMPORTED, /* from another process, by cuIpcOpenMemHandle */
    RANGE_POOL,
    RANGE_GRAPH,
    RANGE_RESERVATION,
    RANGE_MAPPING, /* lies inside a reservation */
};

/* The first member of each struct that describes an allocation. */
struct range {
    struct object object;
    enum range_use use;
    uint64_t id; /* never reused */
    CUdeviceptr address;
    uint64_t bytes;
    struct device *device; /* NULL on the host */
    bool owns_address;
    bool is_exported; /* by cuIpcGetMemHandle */
    struct contents *contents;
    void (*finalize)(void *range); /* optional */
};

/* Both return `size` zeroed bytes that begin with the range, or NULL. object_destroy ends it.
 * The first picks a device address, aligned to the next power of two above `bytes`. */
void *range_create(enum range_use use, size_t size, struct object *owner, uint64_t bytes);
void *range_create_at(enum range_use use, size_t size, struct object *owner, CUdeviceptr address,
                      uint64_t bytes);

/* Any range that overlaps the given bytes. The first passes over reservations; the second finds only them. */
struct range *range_find(CUdeviceptr address, uint64_t bytes);
struct range *reservation_find(CUdeviceptr address);

static inline bool range_holds(const struct range *range, CUdeviceptr address, uint64_t bytes) {
    return range && address >= range->address && bytes <= range->bytes &&
           address - range->address <= range->bytes - bytes;
}
