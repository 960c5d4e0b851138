/* Settings of a function's shared memory and cache. No kernel's length depends on them, so they are checked
 * and not kept. */
#include "module.h"
#include "properties.h"

CUresult cuFuncSetAttribute(CUfunction handle, CUfunction_attribute attribute, int value) {
    ENTER();
    FIND(function, KIND_FUNCTION, handle);
    switch (attribute) {
    case CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES:
        REQUIRE(value >= 0 && value <= MAX_SHARED_BYTES_PER_BLOCK);
        return CUDA_SUCCESS;
    case CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT:
        REQUIRE(value >= CU_SHAREDMEM_CARVEOUT_DEFAULT && value <= CU_SHAREDMEM_CARVEOUT_MAX_SHARED);
        return CUDA_SUCCESS;
    default: /* The others can only be read, or are about clusters, which this card lacks. */
        return CUDA_ERROR_INVALID_VALUE;
    }
}
