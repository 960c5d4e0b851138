/* The ways in which real programs use the driver that a gate can slow or deadlock. The first argument names
 * one. Each prints a line of JSON. */
#include "program.h"

#include <pthread.h>
#include <stdatomic.h>

#define US INT64_C(1000)
#define MS (1000 * US)

static __thread CUmodule module;
static __thread CUstream stream;

static CUstream new_stream(void) {
    CUstream made;
    check(cuStreamCreate(&made, CU_STREAM_NON_BLOCKING));
    return made;
}

static void open_device(CUdevice device) {
    CUcontext context;
    check(cuDevicePrimaryCtxRetain(&context, device));
    check(cuCtxSetCurrent(context));
    check(cuModuleLoadData(&module, "any image"));
    stream = new_stream();
}

static CUfunction kernel(const char *kind, int number) {
    char name[32];
    CUfunction function;
    snprintf(name, sizeof name, "%s%d", kind, number);
    check(cuModuleGetFunction(&function, module, name));
    return function;
}

static void spin(CUfunction function, uint64_t ns) {
    check(cuLaunchKernel(function, 64, 1, 1, 1024, 1, 1, 0, stream, (void *[]){&ns}, NULL));
}

static atomic_uint *new_flag(void) {
    void *flag;
    check(cuMemAllocHost(&flag, sizeof(atomic_uint)));
    return flag;
}

static void wait_for(atomic_uint *flag, CUstream on, uint64_t timeout_ns) {
    check(cuLaunchKernel(kernel("wait", 0), 1, 1, 1, 1, 1, 1, 0, on, (void *[]){&flag, &timeout_ns}, NULL));
}

/* Twenty kernels that are shorter than their launches. With `side`, another waits on a stream of its own. */
static void launch_bound(void) {
    CUfunction kernels[20];
    for (int i = 0; i < 20; i++)
        spin(kernels[i] = kernel("spin", i), 2 * US);
    atomic_uint *flag = new_flag();
    if (option("side", 0))
        wait_for(flag, new_stream(), UINT64_MAX);
    int64_t launches = 0, began_ns = now_ns();
    while (now_ns() - began_ns < option("seconds", 1) * 1e9) {
        for (int i = 0; i < 1000; i++, launches++)
            spin(kernels[i % 20], 2 * US);
        check(cuStreamSynchronize(stream));
    }
    printf("{\"launches_per_ms\": %f}\n", (double)launches * MS / (double)(now_ns() - began_ns));
    *flag = 1;
}

/* As XLA times its candidates: each is queued behind a kernel that spins until the host has queued it all, so
 * that the host's own time stays out of the figure. That kernel gives up after 100 ms. */
static void autotune(void) {
    atomic_uint *flag = new_flag();
    CUevent begin, end;
    check(cuEventCreate(&begin, 0));
    check(cuEventCreate(&end, 0));
    int64_t began_ns = now_ns();
    for (int candidate = 0; candidate < 60; candidate++) {
        CUfunction function = kernel("spin", candidate);
        uint64_t ns = (uint64_t)(300 + 100 * (candidate % 9)) * US;
        spin(function, ns);
        check(cuStreamSynchronize(stream));
        *flag = 0;
        wait_for(flag, stream, 100 * MS);
        check(cuEventRecord(begin, stream));
        for (int i = 0; i < 10; i++)
            spin(function, ns);
        check(cuEventRecord(end, stream));
        *flag = 1;
        check(cuEventSynchronize(end));
    }
    printf("{\"seconds\": %f}\n", (double)(now_ns() - began_ns) / 1e9);
}

/* A first step, in which each of 500 kernels loads. */
static void warm_up(void) {
    int64_t began_ns = now_ns();
    for (int i = 0; i < 500; i++)
        spin(kernel("spin", i), 20 * US);
    check(cuStreamSynchronize(stream));
    printf("{\"seconds\": %f}\n", (double)(now_ns() - began_ns) / 1e9);
}

static int64_t longest_step_ns[2];

/* In each step a kernel and a collective. The two threads take turns to free a block, which waits for the
 * collective with the context's lock held. */
static void *rank(void *argument) {
    CUdevice device = (CUdevice)(intptr_t)argument;
    open_device(device);
    CUfunction work = kernel("spin", 0), collective = kernel("meet", 0);
    uint64_t ns = 50 * US;
    uint32_t parties = 2;
    for (uint64_t step = 0; step < (uint64_t)option("steps", 10000); step++) {
        int64_t began_ns = now_ns();
        CUdeviceptr block;
        check(cuMemAlloc(&block, 4096));
        spin(work, 100 * US);
        check(cuLaunchKernel(collective, 8, 1, 1, 512, 1, 1, 0, stream, (void *[]){&ns, &step, &parties},
                             NULL));
        check((int)(step % 2) == device ? cuMemFree(block) : cuMemFreeAsync(block, stream));
        if (now_ns() - began_ns > longest_step_ns[device])
            longest_step_ns[device] = now_ns() - began_ns;
    }
    check(cuStreamSynchronize(stream));
    return NULL;
}

static void two_gpus(void) {
    pthread_t other;
    int64_t began_ns = now_ns();
    pthread_create(&other, NULL, rank, (void *)1);
    rank((void *)0);
    pthread_join(other, NULL);
    printf("{\"seconds\": %f, \"longest_step_ms\": %f}\n", (double)(now_ns() - began_ns) / 1e9,
           (double)longest_step_ns[longest_step_ns[1] > longest_step_ns[0]] / MS);
}

int main(int count, char **words) {
    const struct {
        const char *name;
        void (*run)(void);
    } patterns[] = {
        {"launch_bound", launch_bound}, {"autotune", autotune}, {"warm_up", warm_up}, {"two_gpus", two_gpus}};
    arguments = words;
    check(cuInit(0));
    open_device(0);
    for (size_t i = 0; count > 1 && i < sizeof patterns / sizeof *patterns; i++) {
        if (strcmp(words[1], patterns[i].name) == 0) {
            patterns[i].run();
            return 0;
        }
    }
    fputs("patterns: the first argument names no pattern\n", stderr);
    return 2;
}
