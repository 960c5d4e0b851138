/* The benchmark's tenant: an ordinary CUDA program, shaped by NAME=NUMBER arguments.
 *
 *   kernel_us    the length of a kernel           depth      launches between synchronisations
 *   spread       lengths vary by this part        gap_us     mean think time between launches
 *   graph        kernels in each graph launched   seconds    how long to serve requests
 *   pause_us     a pause after each synchronisation
 *   nonsense     at each synchronisation, write some to every socket that the process has
 *   greed_mib    at each synchronisation, free a block of this size and allocate more until refused
 *   per_second   serve requests, each of `depth` kernels, that arrive at random at this rate
 *
 * It prints a line of JSON when it is ready. Serving requests, it then waits for a line on its input, and
 * ends by printing their latencies. */
#include "program.h"

#include <math.h>
#include <signal.h>
#include <sys/prctl.h>
#include <sys/socket.h>

static CUfunction kernel;
static CUstream stream;

static void sleep_until(int64_t ns) {
    clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &(struct timespec){ns / 1000000000, ns % 1000000000},
                    NULL);
}

/* Sleeps where a real program would compute, to leave the few cores free. Overshoot is carried forward. */
static void think(int64_t ns) {
    static int64_t overshoot_ns;
    int64_t until_ns = now_ns() + ns - overshoot_ns;
    sleep_until(until_ns);
    overshoot_ns = now_ns() - until_ns;
}

static void launch(uint64_t ns) {
    check(cuLaunchKernel(kernel, 1, 1, 1, 1, 1, 1, 0, stream, (void *[]){&ns}, NULL));
}

static CUgraphExec record_graph(int kernels, uint64_t kernel_ns) {
    CUgraph graph;
    CUgraphExec executable;
    check(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
    for (int i = 0; i < kernels; i++)
        launch(kernel_ns);
    check(cuStreamEndCapture(stream, &graph));
    check(cuGraphInstantiate(&executable, graph, 0));
    return executable;
}

static void press_on_quota(size_t block_bytes) {
    static CUdeviceptr last;
    if (last)
        check(cuMemFree(last));
    last = 0;
    for (CUdeviceptr block; cuMemAlloc(&block, block_bytes) == CUDA_SUCCESS;)
        last = block;
}

static void saturate(double kernel_ns, int depth) {
    double spread = option("spread", 0), gap_ns = option("gap_us", 0) * 1000;
    double pause_ns = option("pause_us", 0) * 1000, nonsense = option("nonsense", 0);
    CUgraphExec graph = option("graph", 0) ? record_graph((int)option("graph", 0), kernel_ns) : NULL;
    size_t greed_bytes = (size_t)option("greed_mib", 0) << 20;
    for (;;) {
        if (greed_bytes)
            press_on_quota(greed_bytes);
        for (int i = 0; i < depth; i++) {
            if (graph)
                check(cuGraphLaunch(graph, stream));
            else
                launch(kernel_ns * (1 + spread * (2 * drand48() - 1)));
            if (gap_ns)
                think(gap_ns * (0.1 + 1.8 * drand48()));
        }
        check(cuStreamSynchronize(stream));
        if (pause_ns)
            think(pause_ns);
        for (int fd = 3; nonsense && fd < 32; fd++)
            send(fd, "nonsense", 8, MSG_NOSIGNAL);
    }
}

static void serve(double kernel_ns, int depth, double per_second) {
    getchar();
    int64_t arrival_ns = now_ns(), end_ns = arrival_ns + (int64_t)(option("seconds", 10) * 1e9);
    for (const char *mark = "["; (arrival_ns += -log(1 - drand48()) / per_second * 1e9) < end_ns;
         mark = ",") {
        sleep_until(arrival_ns);
        for (int i = 0; i < depth; i++)
            launch(kernel_ns);
        check(cuStreamSynchronize(stream));
        printf("%s%lld", mark, (long long)(now_ns() - arrival_ns));
    }
    puts("]");
}

int main(int count, char **words) {
    CUcontext context;
    CUmodule module;
    arguments = words + (count > 0);
    srand48((long)option("seed", 0));
    prctl(PR_SET_TIMERSLACK, 1);
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    check(cuInit(0));
    check(cuDevicePrimaryCtxRetain(&context, 0));
    check(cuCtxSetCurrent(context));
    check(cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING));
    check(cuModuleLoadData(&module, "spin"));
    check(cuModuleGetFunction(&kernel, module, "spin"));
    puts("{}");
    fflush(stdout);

    double kernel_ns = option("kernel_us", 1000) * 1000;
    int depth = (int)option("depth", 4000);
    if (option("per_second", 0))
        serve(kernel_ns, depth, option("per_second", 0));
    else
        saturate(kernel_ns, depth);
}
