/* What the driver says about an address. */
#include "../peers.h"
#include "range.h"

/* Pools, graphs and virtual memory belong to no context. */
static const struct context *context_of(const struct range *range) {
    const struct object *owner = range ? range->object.owner : NULL;
    return owner && owner->kind == KIND_CONTEXT ? (const struct context *)owner : NULL;
}

static bool is_on_host(const struct range *range) {
    return range &&
           (range->use == RANGE_HOST || range->use == RANGE_REGISTERED || range->use == RANGE_MANAGED);
}

static CUdevice ordinal_of(const struct range *range) {
    if (range && range->device)
        return range->device->ordinal;
    return context_of(range) ? context_of(range)->device->ordinal : CU_DEVICE_INVALID;
}

#define ANSWER(attribute, type, answer)                                                                      \
    case CU_POINTER_ATTRIBUTE_##attribute:                                                                   \
        *(type *)value = (answer);                                                                           \
        return CUDA_SUCCESS

static CUresult read_attribute(void *value, CUpointer_attribute attribute, CUdeviceptr address) {
    REQUIRE(value);
    const struct range *range = range_find(address, 1), *reservation = reservation_find(address);
    const struct range *whole = reservation ? reservation : range;
    switch (attribute) {
        ANSWER(CONTEXT, CUcontext, context_of(range) ? context_of(range)->object.handle : NULL);
        ANSWER(MEMORY_TYPE, unsigned, !range ? 0 : range->device ? CU_MEMORYTYPE_DEVICE : CU_MEMORYTYPE_HOST);
        ANSWER(DEVICE_POINTER, CUdeviceptr, range ? address : 0);
        ANSWER(HOST_POINTER, void *, is_on_host(range) ? (void *)address : NULL);
        ANSWER(BUFFER_ID, unsigned long long, range ? range->id : 0);
        ANSWER(IS_MANAGED, unsigned, range && range->use == RANGE_MANAGED);
        ANSWER(DEVICE_ORDINAL, int, ordinal_of(range));
        ANSWER(IS_LEGACY_CUDA_IPC_CAPABLE, unsigned, range && range->use == RANGE_PLAIN);
        ANSWER(RANGE_START_ADDR, CUdeviceptr, whole ? whole->address : 0);
        ANSWER(RANGE_SIZE, size_t, whole ? whole->bytes : 0);
        ANSWER(MAPPED, unsigned, range != NULL);
    default:
        return CUDA_ERROR_NOT_SUPPORTED;
    }
}

CUresult cuPointerGetAttribute(void *value, CUpointer_attribute attribute, CUdeviceptr address) {
    ENTER();
    const struct range *range = range_find(address, 1);
    REQUIRE(range || reservation_find(address));
    if (attribute == CU_POINTER_ATTRIBUTE_HOST_POINTER)
        REQUIRE(is_on_host(range));
    if (attribute == CU_POINTER_ATTRIBUTE_DEVICE_POINTER) {
        CURRENT_CONTEXT();
        REQUIRE(range && (range->use != RANGE_PLAIN || context_reaches(context, context_of(range))));
    }
    return read_attribute(value, attribute, address);
}

/* Here an address that the driver does not know is no error: its attributes read as nothing. */
CUresult cuPointerGetAttributes(unsigned count, CUpointer_attribute *attributes, void **values,
                                CUdeviceptr address) {
    ENTER();
    REQUIRE(attributes && values);
    for (unsigned i = 0; i < count; i++)
        TRY(read_attribute(values[i], attributes[i], address));
    return CUDA_SUCCESS;
}
