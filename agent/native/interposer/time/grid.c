#include "time/grid.h"

#include "process/mps.h"
#include "process/process.h"

#define WARP_THREADS 32

struct capacity capacity_read(void) {
    struct capacity card = {0};
    CUdevice device;
    if (driver.cuCtxGetDevice(&device) != CUDA_SUCCESS)
        return card;
    driver.cuDeviceGetAttribute(&card.multiprocessors, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, device);
    driver.cuDeviceGetAttribute(&card.threads, CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR, device);
    driver.cuDeviceGetAttribute(&card.blocks, CU_DEVICE_ATTRIBUTE_MAX_BLOCKS_PER_MULTIPROCESSOR, device);
    if (mps_is_client() && process_limits.mps_percent) /* a client is told only of those under its ceiling */
        card.multiprocessors = card.multiprocessors * 100 / (int)process_limits.mps_percent;
    return card;
}

double grid_width(struct grid grid, struct capacity card) {
    uint64_t threads = (grid.block_threads + WARP_THREADS - 1) / WARP_THREADS * WARP_THREADS;
    if (!grid.blocks || !threads || card.multiprocessors <= 0 || card.threads <= 0 || card.blocks <= 0)
        return 0;
    uint64_t resident = (uint64_t)later(1, earlier(card.blocks, (int64_t)((uint64_t)card.threads / threads)));
    double width = (double)((grid.blocks - 1) / resident + 1) / card.multiprocessors;
    return width < 1 ? width : 1;
}
