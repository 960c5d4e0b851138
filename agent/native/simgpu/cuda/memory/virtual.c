/* Virtual memory management. */
#include "virtual.h"

struct reservation {
    struct range range; /* widened to its alignment */
    uint64_t asked_bytes;
};

struct mapping {
    struct range range;
    struct physical *physical;
};

static bool is_whole_blocks(uint64_t bytes) {
    return bytes > 0 && bytes % BLOCK_BYTES == 0;
}

void physical_end_if_unused(struct physical *physical) {
    if (physical->references > 0 || physical->mappings > 0)
        return;
    if (physical->exported || physical->imported) {
        sharing_let_go(physical);
        return;
    }
    device_give_back(physical->device, physical->bytes);
    object_destroy(&physical->object);
}

static CUresult locate(const CUmemAllocationProp *properties, struct device **device) {
    REQUIRE(properties && properties->type == CU_MEM_ALLOCATION_TYPE_PINNED);
    return device_at(&properties->location, device);
}

CUresult cuMemGetAllocationGranularity(size_t *granularity, const CUmemAllocationProp *properties,
                                       CUmemAllocationGranularity_flags option) {
    ENTER();
    REQUIRE(granularity && (unsigned)option <= CU_MEM_ALLOC_GRANULARITY_RECOMMENDED);
    struct device *device;
    TRY(locate(properties, &device));
    *granularity = BLOCK_BYTES;
    return CUDA_SUCCESS;
}

CUresult cuMemCreate(CUmemGenericAllocationHandle *handle, size_t bytes,
                     const CUmemAllocationProp *properties, unsigned long long flags) {
    ENTER_TO_ALLOCATE();
    REQUIRE(handle && is_whole_blocks(bytes) && flags == 0);
    struct device *device;
    TRY(locate(properties, &device));
    TRY(device_begin_allocation(device, bytes));
    TRY(device_take(device, bytes));
    struct physical *physical = object_create(KIND_PHYSICAL, sizeof *physical, NULL);
    if (!physical) {
        device_give_back(device, bytes);
        return CUDA_ERROR_OUT_OF_MEMORY;
    }
    physical->device = device;
    physical->properties = *properties;
    physical->bytes = bytes;
    physical->references = 1;
    *handle = (uintptr_t)physical->object.handle;
    return CUDA_SUCCESS;
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
    ENTER();
    FIND_PHYSICAL(handle);
    physical->references--;
    physical_end_if_unused(physical);
    return CUDA_SUCCESS;
}

CUresult cuMemGetAllocationPropertiesFromHandle(CUmemAllocationProp *properties,
                                                CUmemGenericAllocationHandle handle) {
    ENTER();
    REQUIRE(properties);
    FIND_PHYSICAL(handle);
    *properties = physical->properties;
    return CUDA_SUCCESS;
}

/* The wished-for address is only a hint, and is never followed. */
CUresult cuMemAddressReserve(CUdeviceptr *address, size_t bytes, size_t alignment, CUdeviceptr hint,
                             unsigned long long flags) {
    ENTER();
    REQUIRE(address && is_whole_blocks(bytes) && hint % BLOCK_BYTES == 0 && flags == 0);
    REQUIRE((alignment & (alignment - 1)) == 0);
    struct reservation *reservation =
        range_create(RANGE_RESERVATION, sizeof *reservation, NULL, max_u64(bytes, alignment));
    REQUIRE_OR(reservation, CUDA_ERROR_OUT_OF_MEMORY);
    reservation->asked_bytes = bytes;
    *address = reservation->range.address;
    return CUDA_SUCCESS;
}

CUresult cuMemAddressFree(CUdeviceptr address, size_t bytes) {
    ENTER();
    struct reservation *reservation = (struct reservation *)reservation_find(address);
    REQUIRE(reservation && reservation->range.address == address && reservation->asked_bytes == bytes);
    REQUIRE(!range_find(address, bytes));
    object_destroy(&reservation->range.object);
    return CUDA_SUCCESS;
}

CUresult cuMemMap(CUdeviceptr address, size_t bytes, size_t offset, CUmemGenericAllocationHandle handle,
                  unsigned long long flags) {
    ENTER();
    REQUIRE(address % BLOCK_BYTES == 0 && is_whole_blocks(bytes) && offset == 0 && flags == 0);
    FIND_PHYSICAL(handle);
    REQUIRE(bytes <= physical->bytes);
    REQUIRE(range_holds(reservation_find(address), address, bytes) && !range_find(address, bytes));
    struct mapping *mapping = range_create_at(RANGE_MAPPING, sizeof *mapping, NULL, address, bytes);
    REQUIRE_OR(mapping, CUDA_ERROR_OUT_OF_MEMORY);
    mapping->range.device = physical->device;
    mapping->physical = physical;
    physical->mappings++;
    return CUDA_SUCCESS;
}

static struct mapping *mapping_at(CUdeviceptr address) {
    struct range *range = range_find(address, 1);
    return range && range->use == RANGE_MAPPING ? (struct mapping *)range : NULL;
}

/* One call may cover several mappings, but no gap and no part of one. */
static CUresult check_whole_mappings(CUdeviceptr address, uint64_t bytes) {
    REQUIRE(bytes > 0);
    for (uint64_t offset = 0; offset < bytes;) {
        const struct mapping *mapping = mapping_at(address + offset);
        REQUIRE(mapping && mapping->range.address == address + offset &&
                mapping->range.bytes <= bytes - offset);
        offset += mapping->range.bytes;
    }
    return CUDA_SUCCESS;
}

CUresult cuMemUnmap(CUdeviceptr address, size_t bytes) {
    ENTER();
    TRY(check_whole_mappings(address, bytes));
    for (uint64_t offset = 0; offset < bytes;) {
        struct mapping *mapping = mapping_at(address + offset);
        offset += mapping->range.bytes;
        mapping->physical->mappings--;
        physical_end_if_unused(mapping->physical);
        object_destroy(&mapping->range.object);
    }
    return CUDA_SUCCESS;
}

/* No kernel touches memory, so access rights are checked for form and then have nothing to govern. */
CUresult cuMemSetAccess(CUdeviceptr address, size_t bytes, const CUmemAccessDesc *rights, size_t count) {
    ENTER();
    REQUIRE(rights && count > 0);
    struct device *device;
    for (size_t i = 0; i < count; i++)
        TRY(device_at(&rights[i].location, &device));
    return check_whole_mappings(address, bytes);
}

CUresult cuMemRetainAllocationHandle(CUmemGenericAllocationHandle *handle, void *address) {
    ENTER();
    struct mapping *mapping = mapping_at((uintptr_t)address);
    REQUIRE(handle && mapping);
    mapping->physical->references++;
    *handle = (uintptr_t)mapping->physical->object.handle;
    return CUDA_SUCCESS;
}
