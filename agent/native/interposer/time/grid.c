#include "time/grid.h"

#include "process/mps.h"
#include "process/process.h"

#define WARP_THREADS 32

struct capacity capacity_read(void) {
    struct capacity capacity = {0};
    CUdevice device;
    if (driver.cuCtxGetDevice(&device) != CUDA_SUCCESS)
        return capacity;
    driver.cuDeviceGetAttribute(&capacity.multiprocessors, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, device);
    driver.cuDeviceGetAttribute(&capacity.threads, CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR,
                                device);
    driver.cuDeviceGetAttribute(&capacity.blocks, CU_DEVICE_ATTRIBUTE_MAX_BLOCKS_PER_MULTIPROCESSOR, device);
    if (mps_is_client() && process_limits.mps_percent) /* an MPS client sees only its own share of the SMs */
        capacity.multiprocessors = capacity.multiprocessors * 100 / (int)process_limits.mps_percent;
    return capacity;
}

double grid_width(struct grid grid, struct capacity capacity) {
    uint64_t threads = (grid.block_threads + WARP_THREADS - 1) / WARP_THREADS * WARP_THREADS;
    if (!grid.blocks || !threads || capacity.multiprocessors <= 0 || capacity.threads <= 0 ||
        capacity.blocks <= 0)
        return 0;
    uint64_t resident =
        (uint64_t)max64(1, min64(capacity.blocks, (int64_t)((uint64_t)capacity.threads / threads)));
    double width = (double)((grid.blocks - 1) / resident + 1) / capacity.multiprocessors;
    return width < 1 ? width : 1;
}
