/* Virtual memory management. Memory from cuMemCreate lives until its last handle reference, mapping and
 * exported descriptor are gone, in any order, and outlives its context. Its creator pays for it. */
#pragma once

#include "base/driver.h"
#include "base/table.h"

/* These record what a call to the driver has done. */
void vmm_note_created(CUmemGenericAllocationHandle handle, int gpu, uint64_t bytes);
void vmm_note_retained(CUmemGenericAllocationHandle handle, void *address);
void vmm_note_export(const void *shared, CUmemGenericAllocationHandle handle, CUmemAllocationHandleType type);
void vmm_note_import(CUmemGenericAllocationHandle handle, void *shared, CUmemAllocationHandleType type);
void vmm_note_mapping(CUdeviceptr address, size_t size, CUmemGenericAllocationHandle handle);
void vmm_note_tiles(const CUarrayMapInfo *list, unsigned count);

/* These call the driver themselves. */
CUresult vmm_release(CUmemGenericAllocationHandle handle);
CUresult vmm_unmap(CUdeviceptr address, size_t size);

/* These two go around a call that destroys an array, and release the memory that was mapped into it. */
struct table vmm_take_tiles(uint64_t array);
CUresult vmm_finish_tiles(CUresult result, struct table *tiles);
/* Releases the tiles of an array that has been destroyed already. */
void vmm_note_array_destroyed(uint64_t array);
/* Releases the memory whose exported descriptors have been closed. It does not call the driver. */
void vmm_refresh(void);
void vmm_after_fork(void);
