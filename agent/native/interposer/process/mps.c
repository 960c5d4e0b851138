/* The driver reads an MPS client's pipe and limits from the environment in cuInit. A pod can set those
 * variables as it likes and ssh drops them, so we set them from the limits file just before that call. */
#include "process/mps.h"

#include "process/limits.h"

#include <inttypes.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

static enum { UNTOUCHED, SET, FAILED } environment;
static atomic_bool is_client;

/* In a container the agent has set all three, so `environ` does not move under other threads. */
static void set_environment(void) {
    struct limits limits;
    if (!limits_read(&limits) || limits.mps_percent == 0)
        return;
    char percent[16], memory[32];
    snprintf(percent, sizeof percent, "%" PRIu32, limits.mps_percent);
    /* Some drivers ignore a limit that names a UUID. A daemon has one GPU, so that is its clients' first. */
    snprintf(memory, sizeof memory, "0=%" PRIu64 "M", limits.gpus[0].quota_bytes / MIB);
    bool set = setenv("CUDA_MPS_ACTIVE_THREAD_PERCENTAGE", percent, true) == 0 &&
               setenv("CUDA_MPS_PINNED_DEVICE_MEM_LIMIT", memory, true) == 0 &&
               setenv("CUDA_MPS_PIPE_DIRECTORY", limits.mps_pipes, true) == 0;
    environment = set ? SET : FAILED;
}

CUresult mps_init_driver(unsigned flags) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, set_environment);
    CUresult result = environment == FAILED ? CUDA_ERROR_OUT_OF_MEMORY : driver.cuInit(flags);
    int enabled = 0; /* a driver that finds no daemon goes on without one, and says nothing */
    if (result == CUDA_SUCCESS && environment == SET &&
        driver.cuDeviceGetAttribute(&enabled, CU_DEVICE_ATTRIBUTE_MPS_ENABLED, 0) == CUDA_SUCCESS)
        is_client = enabled;
    return result;
}

bool mps_is_client(void) {
    return is_client;
}
