/* Settings of shared memory and of the cache. No kernel's length depends on them, so they are checked and not
 * kept. The card answers as one whose cache and banks have fixed sizes. */
#include "../module.h"
#include "../properties.h"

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

CUresult cuFuncSetSharedSize(CUfunction function, unsigned bytes) {
    return cuFuncSetAttribute(function, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, (int)bytes);
}

CUresult cuKernelSetAttribute(CUfunction_attribute attribute, int value, CUkernel kernel, CUdevice ordinal) {
    TRY(cuDeviceGet(&ordinal, ordinal));
    return cuFuncSetAttribute((CUfunction)kernel, attribute, value);
}

CUresult cuFuncSetCacheConfig(CUfunction handle, CUfunc_cache preference) {
    ENTER();
    FIND(function, KIND_FUNCTION, handle);
    REQUIRE((unsigned)preference <= CU_FUNC_CACHE_PREFER_EQUAL);
    return CUDA_SUCCESS;
}

CUresult cuKernelSetCacheConfig(CUkernel kernel, CUfunc_cache preference, CUdevice ordinal) {
    TRY(cuDeviceGet(&ordinal, ordinal));
    return cuFuncSetCacheConfig((CUfunction)kernel, preference);
}

static CUresult check_in_context(bool is_valid) {
    ENTER();
    CURRENT_CONTEXT();
    REQUIRE(is_valid);
    return CUDA_SUCCESS;
}

CUresult cuCtxSetCacheConfig(CUfunc_cache preference) {
    return check_in_context((unsigned)preference <= CU_FUNC_CACHE_PREFER_EQUAL);
}

CUresult cuCtxGetCacheConfig(CUfunc_cache *preference) {
    TRY(check_in_context(preference));
    *preference = CU_FUNC_CACHE_PREFER_NONE;
    return CUDA_SUCCESS;
}

CUresult cuCtxSetSharedMemConfig(CUsharedconfig banks) {
    return check_in_context((unsigned)banks <= CU_SHARED_MEM_CONFIG_EIGHT_BYTE_BANK_SIZE);
}

CUresult cuCtxGetSharedMemConfig(CUsharedconfig *banks) {
    TRY(check_in_context(banks));
    *banks = CU_SHARED_MEM_CONFIG_FOUR_BYTE_BANK_SIZE;
    return CUDA_SUCCESS;
}
