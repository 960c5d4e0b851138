/* cuGetProcAddress, and the one table behind both its forms. */
#include <string.h>

#include "driver.h"
#include "profiler.h"

#include <cudaTypedefs.h>

struct entry_point {
    const char *name;
    int version; /* of CUDA, that brought this ABI */
    bool per_thread;
    void *function;
};

/* NVIDIA's typedefs vouch for each row: a wrong version, suffix or signature does not compile. */
#define CHECKED(type, function) _Generic(&function, type: (void *)function)
#define ABI(name, version, suffix) {#name, version, false, CHECKED(PFN_##name##_v##version, name##suffix)}
#define TWIN(name, version, suffix, twin)                                                                    \
    {#name, version, true, CHECKED(PFN_##name##_v##version##twin, name##suffix##twin)}
/* Twins came with CUDA 7, so those of older calls bear its version. */
#define PAIR(name, version, suffix) ABI(name, version, suffix), TWIN(name, version, suffix, _ptsz)
#define OLD_PAIR(name, version, suffix, twin) ABI(name, version, suffix), TWIN(name, 7000, suffix, twin)

// clang-format off
static const struct entry_point entry_points[] = {
    ABI(cuArray3DCreate, 3020, _v2),
    ABI(cuArray3DGetDescriptor, 3020, _v2),
    ABI(cuArrayCreate, 3020, _v2),
    ABI(cuArrayDestroy, 2000, ),
    ABI(cuArrayGetDescriptor, 3020, _v2),
    ABI(cuCheckpointProcessCheckpoint, 12080, ),
    ABI(cuCheckpointProcessGetRestoreThreadId, 12080, ),
    ABI(cuCheckpointProcessGetState, 12080, ),
    ABI(cuCheckpointProcessLock, 12080, ),
    ABI(cuCheckpointProcessRestore, 12080, ),
    ABI(cuCheckpointProcessUnlock, 12080, ),
    ABI(cuCtxAttach, 2000, ),
    ABI(cuCtxCreate, 3020, _v2), ABI(cuCtxCreate, 11040, _v3), ABI(cuCtxCreate, 12050, _v4),
    ABI(cuCtxDestroy, 2000, ), ABI(cuCtxDestroy, 4000, _v2),
    ABI(cuCtxDetach, 2000, ),
    ABI(cuCtxDisablePeerAccess, 4000, ),
    ABI(cuCtxEnablePeerAccess, 4000, ),
    ABI(cuCtxFromGreenCtx, 12040, ),
    ABI(cuCtxGetApiVersion, 3020, ),
    ABI(cuCtxGetCacheConfig, 3020, ),
    ABI(cuCtxGetCurrent, 4000, ),
    ABI(cuCtxGetDevice, 2000, ), ABI(cuCtxGetDevice, 13000, _v2),
    ABI(cuCtxGetFlags, 7000, ),
    ABI(cuCtxGetId, 12000, ),
    ABI(cuCtxGetLimit, 3010, ),
    ABI(cuCtxGetSharedMemConfig, 4020, ),
    ABI(cuCtxGetStreamPriorityRange, 5050, ),
    ABI(cuCtxPopCurrent, 2000, ), ABI(cuCtxPopCurrent, 4000, _v2),
    ABI(cuCtxPushCurrent, 2000, ), ABI(cuCtxPushCurrent, 4000, _v2),
    ABI(cuCtxSetCacheConfig, 3020, ),
    ABI(cuCtxSetCurrent, 4000, ),
    ABI(cuCtxSetLimit, 3010, ),
    ABI(cuCtxSetSharedMemConfig, 4020, ),
    ABI(cuCtxSynchronize, 2000, ), ABI(cuCtxSynchronize, 13000, _v2),
    ABI(cuDevResourceGenerateDesc, 12040, ),
    ABI(cuDeviceCanAccessPeer, 4000, ),
    ABI(cuDeviceComputeCapability, 2000, ),
    ABI(cuDeviceGet, 2000, ),
    ABI(cuDeviceGetAttribute, 2000, ),
    ABI(cuDeviceGetByPCIBusId, 4010, ),
    ABI(cuDeviceGetCount, 2000, ),
    ABI(cuDeviceGetDefaultMemPool, 11020, ),
    ABI(cuDeviceGetDevResource, 12040, ),
    ABI(cuDeviceGetGraphMemAttribute, 11040, ),
    ABI(cuDeviceGetMemPool, 11020, ),
    ABI(cuDeviceGetName, 2000, ),
    ABI(cuDeviceGetP2PAttribute, 8000, ),
    ABI(cuDeviceGetPCIBusId, 4010, ),
    ABI(cuDeviceGetUuid, 9020, ), ABI(cuDeviceGetUuid, 11040, _v2),
    ABI(cuDeviceGraphMemTrim, 11040, ),
    ABI(cuDevicePrimaryCtxGetState, 7000, ),
    ABI(cuDevicePrimaryCtxRelease, 7000, ), ABI(cuDevicePrimaryCtxRelease, 11000, _v2),
    ABI(cuDevicePrimaryCtxReset, 7000, ), ABI(cuDevicePrimaryCtxReset, 11000, _v2),
    ABI(cuDevicePrimaryCtxRetain, 7000, ),
    ABI(cuDevicePrimaryCtxSetFlags, 7000, ), ABI(cuDevicePrimaryCtxSetFlags, 11000, _v2),
    ABI(cuDeviceSetMemPool, 11020, ),
    ABI(cuDeviceTotalMem, 3020, _v2),
    ABI(cuDriverGetVersion, 2020, ),
    ABI(cuEventCreate, 2000, ),
    ABI(cuEventDestroy, 2000, ), ABI(cuEventDestroy, 4000, _v2),
    ABI(cuEventElapsedTime, 2000, ), ABI(cuEventElapsedTime, 12080, _v2),
    ABI(cuEventQuery, 2000, ),
    OLD_PAIR(cuEventRecord, 2000, , _ptsz),
    PAIR(cuEventRecordWithFlags, 11010, ),
    ABI(cuEventSynchronize, 2000, ),
    ABI(cuFuncGetAttribute, 2020, ),
    ABI(cuFuncGetName, 12030, ),
    ABI(cuFuncSetAttribute, 9000, ),
    ABI(cuFuncSetBlockShape, 2000, ),
    ABI(cuFuncSetCacheConfig, 3000, ),
    ABI(cuFuncSetSharedSize, 2000, ),
    ABI(cuGetErrorName, 6000, ),
    ABI(cuGetErrorString, 6000, ),
    ABI(cuGetExportTable, 3000, ),
    ABI(cuGetProcAddress, 11030, ), ABI(cuGetProcAddress, 12000, _v2),
    ABI(cuGraphAddKernelNode, 10000, ), ABI(cuGraphAddKernelNode, 12000, _v2),
    ABI(cuGraphAddMemAllocNode, 11040, ),
    ABI(cuGraphAddMemFreeNode, 11040, ),
    ABI(cuGraphAddMemcpyNode, 10000, ),
    ABI(cuGraphAddNode, 12020, ), ABI(cuGraphAddNode, 12030, _v2), ABI(cuGraphAddNode, 13040, _v3),
    ABI(cuGraphChildGraphNodeGetGraph, 10000, ),
    ABI(cuGraphCreate, 10000, ),
    ABI(cuGraphDestroy, 10000, ),
    ABI(cuGraphExecDestroy, 10000, ),
    ABI(cuGraphExecKernelNodeSetParams, 10010, ), ABI(cuGraphExecKernelNodeSetParams, 12000, _v2),
    ABI(cuGraphExecMemcpyNodeSetParams, 10020, ),
    ABI(cuGraphGetNodes, 10000, ),
    ABI(cuGraphInstantiate, 10000, ), ABI(cuGraphInstantiate, 11000, _v2),
    ABI(cuGraphInstantiateWithFlags, 11040, ),
    PAIR(cuGraphInstantiateWithParams, 12000, ),
    PAIR(cuGraphLaunch, 10000, ),
    ABI(cuGraphMemAllocNodeGetParams, 11040, ),
    ABI(cuGraphNodeGetType, 10000, ),
    PAIR(cuGraphUpload, 11010, ),
    ABI(cuGreenCtxCreate, 12040, ),
    ABI(cuGreenCtxDestroy, 12040, ),
    ABI(cuInit, 2000, ),
    ABI(cuIpcCloseMemHandle, 4010, ),
    ABI(cuIpcGetMemHandle, 4010, ),
    ABI(cuIpcOpenMemHandle, 4010, ), ABI(cuIpcOpenMemHandle, 11000, _v2),
    ABI(cuKernelGetAttribute, 12000, ),
    ABI(cuKernelGetFunction, 12000, ),
    ABI(cuKernelGetName, 12030, ),
    ABI(cuKernelSetAttribute, 12000, ),
    ABI(cuKernelSetCacheConfig, 12000, ),
    ABI(cuLaunch, 2000, ),
    PAIR(cuLaunchCooperativeKernel, 9000, ),
    ABI(cuLaunchCooperativeKernelMultiDevice, 9000, ),
    ABI(cuLaunchGrid, 2000, ),
    ABI(cuLaunchGridAsync, 2000, ),
    PAIR(cuLaunchHostFunc, 10000, ), PAIR(cuLaunchHostFunc, 13010, _v2),
    OLD_PAIR(cuLaunchKernel, 4000, , _ptsz),
    PAIR(cuLaunchKernelEx, 11060, ),
    ABI(cuLibraryGetKernel, 12000, ),
    ABI(cuLibraryLoadData, 12000, ),
    ABI(cuLibraryLoadFromFile, 12000, ),
    ABI(cuLibraryUnload, 12000, ),
    ABI(cuMemAddressFree, 10020, ),
    ABI(cuMemAddressReserve, 10020, ),
    ABI(cuMemAlloc, 3020, _v2),
    PAIR(cuMemAllocAsync, 11020, ),
    PAIR(cuMemAllocFromPoolAsync, 11020, ),
    ABI(cuMemAllocHost, 3020, _v2),
    ABI(cuMemAllocManaged, 6000, ),
    ABI(cuMemAllocPitch, 3020, _v2),
    ABI(cuMemCreate, 10020, ),
    ABI(cuMemExportToShareableHandle, 10020, ),
    ABI(cuMemFree, 3020, _v2),
    PAIR(cuMemFreeAsync, 11020, ),
    ABI(cuMemFreeHost, 2000, ),
    ABI(cuMemGetAddressRange, 3020, _v2),
    ABI(cuMemGetAllocationGranularity, 10020, ),
    ABI(cuMemGetAllocationPropertiesFromHandle, 10020, ),
    ABI(cuMemGetDefaultMemPool, 13000, ),
    ABI(cuMemGetInfo, 3020, _v2),
    ABI(cuMemGetMemPool, 13000, ),
    ABI(cuMemHostAlloc, 2020, ),
    ABI(cuMemHostGetDevicePointer, 3020, _v2),
    ABI(cuMemHostRegister, 6050, _v2),
    ABI(cuMemHostUnregister, 4000, ),
    ABI(cuMemImportFromShareableHandle, 10020, ),
    ABI(cuMemMap, 10020, ),
    PAIR(cuMemMapArrayAsync, 11010, ),
    ABI(cuMemPoolCreate, 11020, ),
    ABI(cuMemPoolDestroy, 11020, ),
    ABI(cuMemPoolGetAttribute, 11020, ),
    ABI(cuMemPoolSetAttribute, 11020, ),
    ABI(cuMemPoolTrimTo, 11020, ),
    ABI(cuMemRelease, 10020, ),
    ABI(cuMemRetainAllocationHandle, 11000, ),
    ABI(cuMemSetAccess, 10020, ),
    ABI(cuMemSetMemPool, 13000, ),
    ABI(cuMemUnmap, 10020, ),
    OLD_PAIR(cuMemcpy, 4000, , _ptds),
    OLD_PAIR(cuMemcpy2D, 3020, _v2, _ptds),
    OLD_PAIR(cuMemcpy2DAsync, 3020, _v2, _ptsz),
    OLD_PAIR(cuMemcpy2DUnaligned, 3020, _v2, _ptds),
    OLD_PAIR(cuMemcpy3D, 3020, _v2, _ptds),
    OLD_PAIR(cuMemcpy3DAsync, 3020, _v2, _ptsz),
    PAIR(cuMemcpy3DBatchAsync, 12080, ), PAIR(cuMemcpy3DBatchAsync, 13000, _v2),
    OLD_PAIR(cuMemcpy3DPeer, 4000, , _ptds),
    OLD_PAIR(cuMemcpy3DPeerAsync, 4000, , _ptsz),
    PAIR(cuMemcpy3DWithAttributesAsync, 13020, ),
    OLD_PAIR(cuMemcpyAsync, 4000, , _ptsz),
    OLD_PAIR(cuMemcpyAtoA, 3020, _v2, _ptds),
    OLD_PAIR(cuMemcpyAtoD, 3020, _v2, _ptds),
    PAIR(cuMemcpyBatchAsync, 12080, ), PAIR(cuMemcpyBatchAsync, 13000, _v2),
    OLD_PAIR(cuMemcpyDtoA, 3020, _v2, _ptds),
    OLD_PAIR(cuMemcpyDtoD, 3020, _v2, _ptds),
    OLD_PAIR(cuMemcpyDtoDAsync, 3020, _v2, _ptsz),
    OLD_PAIR(cuMemcpyDtoH, 3020, _v2, _ptds),
    OLD_PAIR(cuMemcpyDtoHAsync, 3020, _v2, _ptsz),
    OLD_PAIR(cuMemcpyHtoD, 3020, _v2, _ptds),
    OLD_PAIR(cuMemcpyHtoDAsync, 3020, _v2, _ptsz),
    OLD_PAIR(cuMemcpyPeer, 4000, , _ptds),
    OLD_PAIR(cuMemcpyPeerAsync, 4000, , _ptsz),
    PAIR(cuMemcpyWithAttributesAsync, 13020, ),
    OLD_PAIR(cuMemsetD16, 3020, _v2, _ptds),
    OLD_PAIR(cuMemsetD16Async, 3020, , _ptsz),
    OLD_PAIR(cuMemsetD2D16, 3020, _v2, _ptds),
    OLD_PAIR(cuMemsetD2D16Async, 3020, , _ptsz),
    OLD_PAIR(cuMemsetD2D32, 3020, _v2, _ptds),
    OLD_PAIR(cuMemsetD2D32Async, 3020, , _ptsz),
    OLD_PAIR(cuMemsetD2D8, 3020, _v2, _ptds),
    OLD_PAIR(cuMemsetD2D8Async, 3020, , _ptsz),
    OLD_PAIR(cuMemsetD32, 3020, _v2, _ptds),
    OLD_PAIR(cuMemsetD32Async, 3020, , _ptsz),
    OLD_PAIR(cuMemsetD8, 3020, _v2, _ptds),
    OLD_PAIR(cuMemsetD8Async, 3020, , _ptsz),
    ABI(cuMipmappedArrayCreate, 5000, ),
    ABI(cuMipmappedArrayDestroy, 5000, ),
    ABI(cuModuleGetFunction, 2000, ),
    ABI(cuModuleGetLoadingMode, 11070, ),
    ABI(cuModuleLoad, 2000, ),
    ABI(cuModuleLoadData, 2000, ),
    ABI(cuModuleLoadDataEx, 2010, ),
    ABI(cuModuleLoadFatBinary, 2000, ),
    ABI(cuModuleUnload, 2000, ),
    ABI(cuOccupancyMaxActiveBlocksPerMultiprocessor, 6050, ),
    ABI(cuOccupancyMaxActiveBlocksPerMultiprocessorWithFlags, 7000, ),
    ABI(cuOccupancyMaxPotentialBlockSize, 6050, ),
    ABI(cuOccupancyMaxPotentialBlockSizeWithFlags, 7000, ),
    ABI(cuParamSetSize, 2000, ),
    ABI(cuParamSetv, 2000, ),
    ABI(cuPointerGetAttribute, 4000, ),
    ABI(cuPointerGetAttributes, 7000, ),
    PAIR(cuStreamBeginCapture, 10000, ), PAIR(cuStreamBeginCapture, 10010, _v2),
    ABI(cuStreamCreate, 2000, ),
    ABI(cuStreamCreateWithPriority, 5050, ),
    ABI(cuStreamDestroy, 2000, ), ABI(cuStreamDestroy, 4000, _v2),
    PAIR(cuStreamEndCapture, 10000, ),
    PAIR(cuStreamGetCtx, 9020, ), PAIR(cuStreamGetCtx, 12050, _v2),
    PAIR(cuStreamGetDevice, 12080, ),
    OLD_PAIR(cuStreamGetFlags, 5050, , _ptsz),
    PAIR(cuStreamGetId, 12000, ),
    OLD_PAIR(cuStreamGetPriority, 5050, , _ptsz),
    PAIR(cuStreamIsCapturing, 10000, ),
    OLD_PAIR(cuStreamQuery, 2000, , _ptsz),
    OLD_PAIR(cuStreamSynchronize, 2000, , _ptsz),
    OLD_PAIR(cuStreamWaitEvent, 3020, , _ptsz),
    PAIR(cuStreamWaitValue32, 8000, ), PAIR(cuStreamWaitValue32, 11070, _v2),
    PAIR(cuStreamWaitValue64, 9000, ), PAIR(cuStreamWaitValue64, 11070, _v2),
    PAIR(cuStreamWriteValue32, 8000, ), PAIR(cuStreamWriteValue32, 11070, _v2),
    PAIR(cuStreamWriteValue64, 9000, ), PAIR(cuStreamWriteValue64, 11070, _v2),
    ABI(cuThreadExchangeStreamCaptureMode, 10010, ),
    {"cuProfilerStart", 4000, false, cuProfilerStart},
    {"cuProfilerStop", 4000, false, cuProfilerStop},
#define UNMODELLED(name, version, suffix) ABI(name, version, suffix),
#define UNMODELLED_TWIN(name, version, suffix) TWIN(name, version, suffix, _ptsz),
#include "unmodelled.def"
};
// clang-format on

/* The newest ABI that `version` knows. A twin, where one is wanted and there is one, beats its legacy form.
 */
static CUresult look_up(const char *name, void **function, int version, cuuint64_t flags,
                        CUdriverProcAddressQueryResult *status) {
    REQUIRE(name && function && version <= CUDA_VERSION);
    REQUIRE(flags <= CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM);
    const struct entry_point *best = NULL;
    *status = CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND;
    for (const struct entry_point *entry = entry_points; entry < entry_points + COUNT_OF(entry_points);
         entry++) {
        if (strcmp(entry->name, name) != 0)
            continue;
        *status = CU_GET_PROC_ADDRESS_VERSION_NOT_SUFFICIENT;
        bool wanted = !entry->per_thread || flags == CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM;
        if (wanted && entry->version <= version &&
            (!best || entry->version > best->version ||
             (entry->version == best->version && entry->per_thread)))
            best = entry;
    }
    *function = best ? best->function : NULL;
    if (best)
        *status = CU_GET_PROC_ADDRESS_SUCCESS;
    return CUDA_SUCCESS;
}

CUresult cuGetProcAddress_v2(const char *name, void **function, int version, cuuint64_t flags,
                             CUdriverProcAddressQueryResult *status) {
    CUdriverProcAddressQueryResult unwanted;
    return look_up(name, function, version, flags, status ? status : &unwanted);
}

CUresult cuGetProcAddress(const char *name, void **function, int version, cuuint64_t flags) {
    TRY(cuGetProcAddress_v2(name, function, version, flags, NULL));
    return *function ? CUDA_SUCCESS : CUDA_ERROR_NOT_FOUND;
}
