/* Makes seeded random calls to take and free memory, mistakes included, from the given number of threads.
 * After each round it prints the bytes that it is told it has, and waits for a line. It ends by printing 0.
 */
#include <cuda.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

enum { ROUNDS = 20, MAX_THREADS = 8, SLOTS = 256, MIB = 1 << 20 };
enum kind { PLAIN, PITCHED, POOLED, PHYSICAL, ARRAY, KINDS };

static struct worker {
    pthread_t thread;
    unsigned seed;
    struct slot {
        enum kind kind;
        unsigned long long key;
    } slots[SLOTS];
} workers[MAX_THREADS];
static int thread_count, calls_per_turn;
static CUcontext context;

static CUresult take(struct slot *slot, size_t bytes) {
    size_t pitch;
    CUmemAllocationProp on_card = {.type = CU_MEM_ALLOCATION_TYPE_PINNED,
                                   .location.type = CU_MEM_LOCATION_TYPE_DEVICE};
    CUDA_ARRAY_DESCRIPTOR shape = {4096, bytes / 4096, CU_AD_FORMAT_UNSIGNED_INT8, 1};
    switch (slot->kind) {
    case PLAIN:
        return cuMemAlloc(&slot->key, bytes);
    case PITCHED:
        return cuMemAllocPitch(&slot->key, &pitch, 4000, bytes / 4096, 4);
    case POOLED:
        return cuMemAllocAsync(&slot->key, bytes, 0);
    case PHYSICAL: /* half of these sizes are not whole pages */
        return cuMemCreate(&slot->key, bytes / MIB * MIB, &on_card, 0);
    default:
        return cuArrayCreate((CUarray *)&slot->key, &shape);
    }
}

static void give_back(const struct slot *slot, int in_stream) {
    if (slot->kind == PHYSICAL)
        cuMemRelease(slot->key);
    else if (slot->kind == ARRAY)
        cuArrayDestroy((CUarray)slot->key);
    else if (in_stream)
        cuMemFreeAsync(slot->key, 0);
    else
        cuMemFree(slot->key);
}

static void *work(void *argument) {
    struct worker *worker = argument;
    cuCtxSetCurrent(context);
    for (int call = 0; call < calls_per_turn; call++) {
        struct slot *slot = &worker->slots[rand_r(&worker->seed) % (SLOTS / thread_count)];
        int choice = rand_r(&worker->seed) % 100;
        if (choice == 0) {
            cuCtxSynchronize();
        } else if (slot->key) {
            give_back(slot, choice % 2);
            if (choice < 10 && thread_count == 1) /* among threads, it might by now be another's */
                give_back(slot, 0);
            slot->key = 0;
        } else {
            slot->kind = choice % KINDS;
            if (take(slot, 2 * MIB + rand_r(&worker->seed) % (24 * MIB)) != CUDA_SUCCESS)
                slot->key = 0;
        }
    }
    return NULL;
}

static void reset(void) {
    cuDevicePrimaryCtxReset(0);
    cuDevicePrimaryCtxRetain(&context, 0);
    for (int i = 0; i < thread_count; i++)
        for (struct slot *slot = workers[i].slots; slot < workers[i].slots + SLOTS; slot++)
            if (slot->kind != POOLED && slot->kind != PHYSICAL)
                slot->key = 0;
}

static void report(void) {
    size_t free_bytes, total_bytes;
    cuMemGetInfo(&free_bytes, &total_bytes);
    cuDeviceTotalMem(&total_bytes, 0); /* the first total leaves out a context */
    printf("%zu\n", total_bytes - free_bytes);
    fflush(stdout);
    getchar();
}

int main(int count, char **arguments) {
    if (count != 3 || cuInit(0) || cuDevicePrimaryCtxRetain(&context, 0) || cuCtxSetCurrent(context))
        return 1;
    thread_count = atoi(arguments[1]);
    calls_per_turn = atoi(arguments[2]) / ROUNDS / thread_count;
    for (int round = 0; round < ROUNDS; round++) {
        for (int i = 0; i < thread_count; i++) {
            workers[i].seed = round * MAX_THREADS + i;
            pthread_create(&workers[i].thread, NULL, work, &workers[i]);
        }
        for (int i = 0; i < thread_count; i++)
            pthread_join(workers[i].thread, NULL);
        if (round % 4 == 1)
            reset();
        report();
    }
    for (int i = 0; i < thread_count; i++)
        for (struct slot *slot = workers[i].slots; slot < workers[i].slots + SLOTS; slot++)
            if (slot->key)
                give_back(slot, 0);
    cuCtxSynchronize();
    report();
    puts("0");
    return 0;
}
