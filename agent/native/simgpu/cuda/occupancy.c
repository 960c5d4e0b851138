/* How many blocks of a kernel a multiprocessor holds at once. No kernel here runs short of registers. */
#include "module.h"
#include "properties.h"

static int resident_blocks(int threads, size_t shared_bytes) {
    if (threads > MAX_THREADS_PER_BLOCK || shared_bytes > MAX_SHARED_BYTES_PER_BLOCK)
        return 0;
    uint64_t by_threads = MAX_THREADS_PER_MULTIPROCESSOR / round_up((uint64_t)threads, WARP_SIZE);
    uint64_t by_memory = SHARED_BYTES_PER_MULTIPROCESSOR / max_u64(shared_bytes, 1);
    return (int)min_u64(MAX_BLOCKS_PER_MULTIPROCESSOR, min_u64(by_threads, by_memory));
}

static CUresult count_multiprocessors(CUfunction handle, unsigned flags, int *count) {
    ENTER();
    REQUIRE(flags <= CU_OCCUPANCY_DISABLE_CACHING_OVERRIDE);
    CURRENT_CONTEXT();
    FIND_OR(function, KIND_FUNCTION, handle, CUDA_ERROR_INVALID_VALUE);
    *count = (int)device_multiprocessors(context->device);
    return CUDA_SUCCESS;
}

CUresult cuOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *blocks, CUfunction function, int threads,
                                                              size_t shared_bytes, unsigned flags) {
    int multiprocessors;
    TRY(count_multiprocessors(function, flags, &multiprocessors));
    REQUIRE(blocks && threads > 0);
    *blocks = resident_blocks(threads, shared_bytes);
    return CUDA_SUCCESS;
}

CUresult cuOccupancyMaxActiveBlocksPerMultiprocessor(int *blocks, CUfunction function, int threads,
                                                     size_t shared_bytes) {
    return cuOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(blocks, function, threads, shared_bytes, 0);
}

/* The most threads at once, in the fewest blocks. The program's function is called without the mutex. */
CUresult cuOccupancyMaxPotentialBlockSizeWithFlags(int *grid, int *block, CUfunction function,
                                                   CUoccupancyB2DSize shared_bytes_for, size_t shared_bytes,
                                                   int limit, unsigned flags) {
    int multiprocessors, most_threads = 0;
    TRY(count_multiprocessors(function, flags, &multiprocessors));
    REQUIRE(grid && block && limit >= 0);
    *grid = *block = 0;
    int threads = limit && limit < MAX_THREADS_PER_BLOCK ? limit : MAX_THREADS_PER_BLOCK;
    for (; threads > 0; threads = (threads - 1) / WARP_SIZE * WARP_SIZE) {
        int blocks = resident_blocks(threads, shared_bytes_for ? shared_bytes_for(threads) : shared_bytes);
        if (blocks * threads > most_threads) {
            most_threads = blocks * threads;
            *grid = blocks * multiprocessors;
            *block = threads;
        }
    }
    return CUDA_SUCCESS;
}

CUresult cuOccupancyMaxPotentialBlockSize(int *grid, int *block, CUfunction function,
                                          CUoccupancyB2DSize shared_bytes_for, size_t shared_bytes,
                                          int limit) {
    return cuOccupancyMaxPotentialBlockSizeWithFlags(grid, block, function, shared_bytes_for, shared_bytes,
                                                     limit, 0);
}
