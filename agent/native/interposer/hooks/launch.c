/* The calls that start kernels. The kernels' parameters are passed on unread. */
#include "hooks/launch.h"

#include "memory/graphs.h"

#define SHAPE                                                                                                \
    CUfunction f, unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by, unsigned bz,              \
        unsigned shared, CUstream stream
#define SHAPE_ARGUMENTS f, gx, gy, gz, bx, by, bz, shared, stream
#define SHAPE_KEY kernel_key(f, (uint64_t)gx * gy * gz)
#define SHAPE_GRID grid_of(gx, gy, gz, bx, by, bz)
#define GRID_KEY kernel_key(f, (uint64_t)gx *(uint64_t)gy)

static inline uint64_t config_key(const CUlaunchConfig *config, CUfunction f) {
    return kernel_key(f, config ? (uint64_t)config->gridDimX * config->gridDimY * config->gridDimZ : 0);
}

static inline struct grid config_grid(const CUlaunchConfig *config) {
    return config ? grid_of(config->gridDimX, config->gridDimY, config->gridDimZ, config->blockDimX,
                            config->blockDimY, config->blockDimZ)
                  : no_grid();
}

static inline CUresult prepare_graph(CUgraphExec graph, CUstream stream) {
    return LOAD_RELAXED(graphs_allocate) && (driver.cuGraphLaunch || driver_find())
               ? graph_await_room(graph, stream)
               : CUDA_SUCCESS;
}

static inline CUresult launch_graph(PFN_cuGraphLaunch_v10000 launch, CUgraphExec graph, CUstream stream) {
    return LOAD_RELAXED(graphs_allocate) ? graph_launch_within_quota(launch, graph, stream)
                                         : launch(graph, stream);
}

// clang-format off
GATED_WITH_PTSZ(cuLaunchKernel, (SHAPE, void **values, void **extra), (SHAPE_ARGUMENTS, values, extra),
                SHAPE_KEY, SHAPE_GRID, stream)
GATED_WITH_PTSZ(cuLaunchCooperativeKernel, (SHAPE, void **values), (SHAPE_ARGUMENTS, values),
                SHAPE_KEY, SHAPE_GRID, stream)
GATED_WITH_PTSZ(cuLaunchKernelEx, (const CUlaunchConfig *config, CUfunction f, void **values, void **extra),
                (config, f, values, extra), config_key(config, f), config_grid(config),
                (config ? config->hStream : NULL))

GATED(cuLaunch, (CUfunction f), (f), kernel_key(f, 1), no_grid(), CU_STREAM_LEGACY)
GATED(cuLaunchGrid, (CUfunction f, int gx, int gy), (f, gx, gy), GRID_KEY, no_grid(), CU_STREAM_LEGACY)
GATED(cuLaunchGridAsync, (CUfunction f, int gx, int gy, CUstream stream), (f, gx, gy, stream), GRID_KEY,
      no_grid(), stream)

GATED_CALL(cuGraphLaunch, (CUgraphExec graph, CUstream stream), (graph, stream), kernel_key(graph, 0),
           no_grid(), stream, prepare_graph(graph, stream), launch_graph(driver.cuGraphLaunch, graph, stream))
GATED_CALL(cuGraphLaunch_ptsz, (CUgraphExec graph, CUstream stream), (graph, stream), kernel_key(graph, 0),
           no_grid(), per_thread_stream(stream), prepare_graph(graph, per_thread_stream(stream)),
           launch_graph(driver.cuGraphLaunch_ptsz, graph, per_thread_stream(stream)))
// clang-format on

/* One turn covers all the tenant's GPUs, and the launches are alike and run together, so the first stands
 * for all. */
CUresult cuLaunchCooperativeKernelMultiDevice(CUDA_LAUNCH_PARAMS *launches, unsigned count, unsigned flags) {
    REQUIRE(cuLaunchCooperativeKernelMultiDevice);
    struct admission admission = {0};
    if (launches && count > 0) {
        uint64_t blocks = (uint64_t)launches->gridDimX * launches->gridDimY * launches->gridDimZ;
        admission = gate_enter(kernel_key(launches->function, blocks), no_grid(), launches->hStream);
    }
    return gate_leave(admission, driver.cuLaunchCooperativeKernelMultiDevice(launches, count, flags));
}
