/* stress SEED SECONDS: several processes of several threads use every kind of hook at random, under a quota
 * too small for them. The only errors allowed are refusals, and in the end all memory must be back.
 * It prints what it did as JSON. */
#include <dlfcn.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#include <cuda.h>

enum { PROCESSES = 3, THREADS = 4, BLOCKS = 8, LEAST_STEPS = 200, SETTLING_S = 15 };
#define MIB ((size_t)1 << 20)

#define MUST(call) granted(#call, (call), false)
#define MAY(call) granted(#call, (call), true)

/* The interposer's dlsym. A sanitized one cannot go by its own name: the sanitizer calls it to start up. */
void *sanitized_dlsym(void *library, const char *symbol);

static struct shared {
    pthread_barrier_t barrier;
    atomic_long steps, refusals;
} *shared;

static CUcontext primary;
static CUfunction spin;
static time_t end_s;

struct worker {
    pthread_t thread;
    unsigned seed;
    CUstream stream;
    CUdeviceptr blocks[BLOCKS];
};

static bool granted(const char *call, CUresult result, bool may_be_refused) {
    if (result == CUDA_ERROR_OUT_OF_MEMORY && may_be_refused) {
        shared->refusals++;
    } else if (result != CUDA_SUCCESS) {
        fprintf(stderr, "stress: %s failed with %d\n", call, result);
        _exit(1);
    }
    return result == CUDA_SUCCESS;
}

static unsigned below(struct worker *worker, unsigned bound) {
    return (unsigned)rand_r(&worker->seed) % bound;
}

static size_t some_bytes(struct worker *worker) {
    return below(worker, 3) ? 2 * MIB * (1 + below(worker, 64)) : 1 + below(worker, 4096);
}

static void launch(struct worker *worker, CUstream stream) {
    uint64_t duration_ns = 1000 * (1 + below(worker, 100));
    MUST(
        cuLaunchKernel(spin, 1 + below(worker, 4), 1, 1, 1, 1, 1, 0, stream, (void *[]){&duration_ns}, NULL));
}

static void launch_some(struct worker *worker) {
    CUstream stream = below(worker, 2) ? worker->stream : CU_STREAM_PER_THREAD;
    for (unsigned left = 1 + below(worker, 8); left > 0; left--)
        launch(worker, stream);
}

static void replace_block(struct worker *worker) {
    CUdeviceptr *block = &worker->blocks[below(worker, BLOCKS)];
    if (*block)
        MUST(below(worker, 2) ? cuMemFree(*block) : cuMemFreeAsync(*block, worker->stream));
    size_t bytes = some_bytes(worker), pitch;
    unsigned kind = below(worker, 4);
    if (!MAY(kind == 0   ? cuMemAlloc(block, bytes)
             : kind == 1 ? cuMemAllocPitch(block, &pitch, 1000, 1 + bytes / 1024, 4)
             : kind == 2 ? cuMemAllocManaged(block, bytes, CU_MEM_ATTACH_GLOBAL)
                         : cuMemAllocAsync(block, bytes, worker->stream)))
        *block = 0;
    else
        MUST(cuMemsetD8Async(*block, 0, 1, worker->stream));
}

static void use_own_pool(struct worker *worker) {
    CUmemPoolProps properties = {.allocType = CU_MEM_ALLOCATION_TYPE_PINNED,
                                 .location.type = CU_MEM_LOCATION_TYPE_DEVICE};
    CUmemoryPool pool;
    CUdeviceptr block;
    MUST(cuMemPoolCreate(&pool, &properties));
    bool held = MAY(cuMemAllocFromPoolAsync(&block, some_bytes(worker), pool, worker->stream));
    MUST(cuMemPoolDestroy(pool));
    if (held)
        MUST(cuMemFreeAsync(block, worker->stream));
}

static void use_virtual_memory(struct worker *worker) {
    CUmemAllocationProp properties = {.type = CU_MEM_ALLOCATION_TYPE_PINNED,
                                      .location.type = CU_MEM_LOCATION_TYPE_DEVICE};
    CUmemGenericAllocationHandle handle;
    CUdeviceptr address;
    size_t bytes = 2 * MIB * (1 + below(worker, 64));
    if (!MAY(cuMemCreate(&handle, bytes, &properties, 0)))
        return;
    MUST(cuMemAddressReserve(&address, bytes, 0, 0, 0));
    MUST(cuMemMap(address, bytes, 0, handle, 0));
    MUST(cuMemRelease(handle));
    MUST(cuMemUnmap(address, bytes));
    MUST(cuMemAddressFree(address, bytes));
}

static void use_array(struct worker *worker) {
    CUDA_ARRAY_DESCRIPTOR shape = {1 + below(worker, 4096), 1 + below(worker, 4096), CU_AD_FORMAT_FLOAT, 1};
    CUarray array;
    if (MAY(cuArrayCreate(&array, &shape)))
        MUST(cuArrayDestroy(array));
}

static void use_graph(struct worker *worker) {
    CUgraph graph;
    CUgraphExec executable;
    CUdeviceptr scratch;
    MUST(cuStreamBeginCapture(worker->stream, CU_STREAM_CAPTURE_MODE_THREAD_LOCAL));
    bool allocates = below(worker, 2);
    if (allocates)
        MUST(cuMemAllocAsync(&scratch, some_bytes(worker), worker->stream));
    launch(worker, worker->stream);
    if (allocates)
        MUST(cuMemFreeAsync(scratch, worker->stream));
    MUST(cuStreamEndCapture(worker->stream, &graph));
    MUST(cuGraphInstantiate(&executable, graph, 0));
    MAY(cuGraphLaunch(executable, worker->stream));
    MUST(cuGraphExecDestroy(executable));
    MUST(cuGraphDestroy(graph));
}

/* The context ends with a block still held and a kernel still in flight. */
static void use_own_context(struct worker *worker) {
    CUcontext context;
    CUmodule module;
    CUfunction kernel;
    CUdeviceptr block;
    if (!MAY(cuCtxCreate(&context, NULL, 0, 0)))
        return;
    MAY(cuMemAlloc(&block, some_bytes(worker)));
    if (MAY(cuModuleLoadData(&module, "any image"))) {
        MUST(cuModuleGetFunction(&kernel, module, "brief"));
        MUST(cuLaunchKernel(kernel, 1, 1, 1, 1, 1, 1, 0, NULL, NULL, NULL));
    }
    MUST(cuCtxDestroy(context));
    MUST(cuCtxSetCurrent(primary));
}

static void look_up_and_ask_sizes(struct worker *worker) {
    __typeof__(cuMemGetInfo) *get_info;
    size_t free_bytes, total_bytes;
    if (below(worker, 2))
        get_info = sanitized_dlsym(RTLD_DEFAULT, "cuMemGetInfo_v2");
    else
        MUST(cuGetProcAddress("cuMemGetInfo", (void **)&get_info, CUDA_VERSION, 0, NULL));
    MUST(get_info(&free_bytes, &total_bytes));
}

/* Long enough, now and then, for the turn to be given up. */
static void rest(struct worker *worker) {
    MUST(cuStreamSynchronize(worker->stream));
    usleep(below(worker, 3000));
}

static void fork_a_child(struct worker *worker) {
    if (below(worker, 8))
        return;
    pid_t child = fork();
    if (child == 0)
        _exit(0);
    int status;
    MUST(waitpid(child, &status, 0) == child && status == 0 ? CUDA_SUCCESS : CUDA_ERROR_UNKNOWN);
}

static void *work(void *argument) {
    static void (*const steps[])(struct worker *) = {
        launch_some, launch_some, replace_block,   replace_block,         use_own_pool, use_virtual_memory,
        use_array,   use_graph,   use_own_context, look_up_and_ask_sizes, rest,         fork_a_child};
    struct worker *worker = argument;
    MUST(cuCtxSetCurrent(primary));
    MUST(cuStreamCreate(&worker->stream, CU_STREAM_NON_BLOCKING));
    for (int done = 0; done < LEAST_STEPS || time(NULL) < end_s; done++, shared->steps++)
        steps[below(worker, sizeof steps / sizeof *steps)](worker);
    for (int i = 0; i < BLOCKS; i++)
        if (worker->blocks[i])
            MUST(cuMemFree(worker->blocks[i]));
    MUST(cuStreamSynchronize(worker->stream));
    MUST(cuStreamDestroy(worker->stream));
    return NULL;
}

/* The tenant's free memory, read while all its processes stand still. */
static size_t free_bytes_at_rest(void) {
    size_t free_bytes, total_bytes;
    MUST(cuCtxSynchronize());
    MUST(cuDeviceGraphMemTrim(0));
    MUST(cuMemGetInfo(&free_bytes, &total_bytes)); /* which also brings this process's account up to date */
    pthread_barrier_wait(&shared->barrier);
    MUST(cuMemGetInfo(&free_bytes, &total_bytes));
    pthread_barrier_wait(&shared->barrier);
    return free_bytes;
}

static int run_process(unsigned seed) {
    CUmodule module;
    MUST(cuInit(0));
    MUST(cuDevicePrimaryCtxRetain(&primary, 0));
    MUST(cuCtxSetCurrent(primary));
    MUST(cuModuleLoadData(&module, "any image"));
    MUST(cuModuleGetFunction(&spin, module, "spin"));
    size_t before_bytes = free_bytes_at_rest();

    struct worker workers[THREADS] = {0};
    for (unsigned i = 0; i < THREADS; i++) {
        workers[i].seed = seed * THREADS + i;
        pthread_create(&workers[i].thread, NULL, work, &workers[i]);
    }
    for (int i = 0; i < THREADS; i++)
        pthread_join(workers[i].thread, NULL);

    /* What NVML last saw beyond the hooks' count stays charged until the agent's next readings. */
    size_t after_bytes = free_bytes_at_rest(), total_bytes;
    for (time_t give_up_s = time(NULL) + SETTLING_S; after_bytes < before_bytes && time(NULL) < give_up_s;) {
        usleep(50000);
        MUST(cuMemGetInfo(&after_bytes, &total_bytes));
    }
    pthread_barrier_wait(&shared->barrier); /* a process that left would free its context */
    if (after_bytes < before_bytes)
        fprintf(stderr, "stress: %zu bytes were free before, and %zu after\n", before_bytes, after_bytes);
    return after_bytes < before_bytes;
}

int main(int count, char **arguments) {
    if (count != 3)
        return 2;
    end_s = time(NULL) + atoi(arguments[2]);
    shared = mmap(NULL, sizeof *shared, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    pthread_barrierattr_t between_processes;
    pthread_barrierattr_init(&between_processes);
    pthread_barrierattr_setpshared(&between_processes, PTHREAD_PROCESS_SHARED);
    pthread_barrier_init(&shared->barrier, &between_processes, PROCESSES);

    for (unsigned i = 0; i < PROCESSES; i++) {
        if (fork() == 0) {
            prctl(PR_SET_PDEATHSIG, SIGKILL); /* or it would wait at the barrier for one that failed */
            return run_process((unsigned)atoi(arguments[1]) * PROCESSES + i);
        }
    }
    for (int status; wait(&status) > 0;)
        if (status != 0)
            return 1;
    printf("{\"steps\": %ld, \"refusals\": %ld}\n", shared->steps, shared->refusals);
    return 0;
}
