#include "range.h"

#include <search.h>
#include <stdlib.h>

#include "contents.h"

/* Linux puts nothing of a process's here: programs lie below and above, and mappings grow down from the top.
 */
#define FIRST_ADDRESS (UINT64_C(1) << 44)
#define END_ADDRESS (UINT64_C(5) << 44)

struct spare {
    CUdeviceptr address;
    struct spare *next;
};

/* Freed addresses, by the power of two of their size. The last freed is the next given, so that code which
 * forgets that a driver reuses addresses at once is caught out here too. */
static struct spare *spares[64];
static CUdeviceptr next_address = FIRST_ADDRESS;

static uint64_t last_id;

/* Balanced trees of disjoint ranges. */
static void *allocations, *reservations;

static int size_class(uint64_t bytes) {
    return 64 - __builtin_clzll(max_u64(bytes, ALIGNMENT_BYTES) - 1);
}

static CUdeviceptr take_address(uint64_t bytes) {
    struct spare *spare = spares[size_class(bytes)];
    if (spare) {
        CUdeviceptr address = spare->address;
        spares[size_class(bytes)] = spare->next;
        free(spare);
        return address;
    }
    uint64_t span = UINT64_C(1) << size_class(bytes), address = round_up(next_address, span);
    if (address + span > END_ADDRESS)
        return 0;
    next_address = address + span;
    return address;
}

static void return_address(CUdeviceptr address, uint64_t bytes) {
    struct spare *spare = malloc(sizeof *spare);
    if (spare) {
        *spare = (struct spare){.address = address, .next = spares[size_class(bytes)]};
        spares[size_class(bytes)] = spare;
    }
}

/* Ranges that overlap compare equal. */
static int compare(const void *left, const void *right) {
    const struct range *a = left, *b = right;
    if (a->address < b->address)
        return b->address - a->address < a->bytes ? 0 : -1;
    return a->address - b->address < b->bytes ? 0 : 1;
}

static void **tree_for(enum range_use use) {
    return use == RANGE_RESERVATION ? &reservations : &allocations;
}

static void finalize(void *object) {
    struct range *range = object;
    if (range->finalize)
        range->finalize(range);
    contents_forget(range);
    tdelete(range, tree_for(range->use), compare);
    if (range->owns_address)
        return_address(range->address, range->bytes);
}

void *range_create_at(enum range_use use, size_t size, struct object *owner, CUdeviceptr address,
                      uint64_t bytes) {
    struct range *range = object_create(KIND_RANGE, size, owner);
    if (!range)
        return NULL;
    range->use = use;
    range->id = ++last_id;
    range->address = address;
    range->bytes = bytes;
    struct range **entry = tsearch(range, tree_for(use), compare);
    if (!entry || *entry != range) {
        object_destroy(&range->object);
        return NULL;
    }
    range->object.finalize = finalize;
    return range;
}

void *range_create(enum range_use use, size_t size, struct object *owner, uint64_t bytes) {
    CUdeviceptr address = bytes < MAX_ALLOCATION_BYTES ? take_address(bytes) : 0;
    struct range *range = address ? range_create_at(use, size, owner, address, bytes) : NULL;
    if (range)
        range->owns_address = true;
    else if (address)
        return_address(address, bytes);
    return range;
}

static struct range *find_in(void **tree, CUdeviceptr address, uint64_t bytes) {
    struct range **entry = tfind(&(struct range){.address = address, .bytes = bytes}, tree, compare);
    return entry ? *entry : NULL;
}

struct range *range_find(CUdeviceptr address, uint64_t bytes) {
    return find_in(&allocations, address, bytes);
}

struct range *reservation_find(CUdeviceptr address) {
    return find_in(&reservations, address, 1);
}

CUresult cuMemGetAddressRange_v2(CUdeviceptr *base, size_t *bytes, CUdeviceptr address) {
    ENTER();
    const struct range *range = range_find(address, 1);
    REQUIRE_OR(range, CUDA_ERROR_NOT_FOUND);
    if (base)
        *base = range->address;
    if (bytes)
        *bytes = range->bytes;
    return CUDA_SUCCESS;
}
