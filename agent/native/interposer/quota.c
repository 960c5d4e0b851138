#include "ledger.h"
#include "memory.h"
#include "process.h"
#include "unseen.h"

#include <stdio.h>
#include <string.h>

int gpu_by_uuid(const char *uuid) {
    if (process_join())
        for (int gpu = 0; gpu < process_limits.gpu_count; gpu++)
            if (strcmp(process_limits.gpus[gpu].uuid, uuid) == 0)
                return gpu;
    return FOREIGN_GPU;
}

static void format_uuid(const CUuuid *uuid, char text[static 41]) {
    text += sprintf(text, "GPU");
    for (int i = 0; i < 16; i++) {
        bool dash = i == 0 || i == 4 || i == 6 || i == 8 || i == 10;
        text += sprintf(text, dash ? "-%02x" : "%02x", (unsigned char)uuid->bytes[i]);
    }
}

/* Ordinals follow CUDA_VISIBLE_DEVICES, so only the UUID says which card is meant. */
int gpu_of_device(CUdevice device) {
    static atomic_int known[MAX_DEVICES]; /* gpu + 1; 0 until found */
    if (device < 0 || device >= MAX_DEVICES)
        return NO_GPU;
    if (PEEK(known[device]) && process_join())
        return PEEK(known[device]) - 1;
    CUuuid uuid;
    char text[41];
    if (driver.cuDeviceGetUuid(&uuid, device) != CUDA_SUCCESS)
        return NO_GPU;
    format_uuid(&uuid, text);
    int gpu = gpu_by_uuid(text);
    POKE(known[device], gpu + 1);
    return gpu;
}

int gpu_of_location(const CUmemLocation *location) {
    switch (location->type) {
    case CU_MEM_LOCATION_TYPE_DEVICE:
        return gpu_of_device(location->id);
    case CU_MEM_LOCATION_TYPE_DEVICE_LOCALITY_DOMAIN:
        return gpu_of_device(location->localized.deviceId);
    default:
        return NO_GPU;
    }
}

int current_gpu(void) {
    CUdevice device;
    return driver.cuCtxGetDevice(&device) == CUDA_SUCCESS ? gpu_of_device(device) : NO_GPU;
}

bool quota_try(int gpu, uint64_t bytes) {
    if (gpu == NO_GPU)
        return true;
    if (gpu == FOREIGN_GPU || !process_start() ||
        !ledger_reserve(gpu, bytes, process_limits.gpus[gpu].quota_bytes))
        return false;
    unseen_note(gpu, process_status->gpus[gpu].used_bytes += bytes);
    return true;
}

CUresult quota_reserve(int gpu, uint64_t bytes) {
    if (quota_try(gpu, bytes))
        return CUDA_SUCCESS;
    if (gpu == FOREIGN_GPU || !process_start())
        return CUDA_ERROR_NOT_PERMITTED;
    ledger_reap();
    pools_trim();
    return quota_try(gpu, bytes) ? CUDA_SUCCESS : quota_refuse(gpu, bytes);
}

CUresult quota_refuse(int gpu, uint64_t bytes) {
    process_status->gpus[gpu].refused_bytes = bytes;
    process_status->gpus[gpu].refusals.total++;
    return CUDA_ERROR_OUT_OF_MEMORY;
}

void quota_charge(int gpu, uint64_t bytes) {
    if (gpu >= 0) {
        ledger_charge(gpu, bytes);
        unseen_note(gpu, process_status->gpus[gpu].used_bytes += bytes);
    }
}

void quota_refund(int gpu, uint64_t bytes) {
    if (gpu >= 0) {
        ledger_refund(gpu, bytes);
        unseen_note(gpu, process_status->gpus[gpu].used_bytes -= bytes);
    }
}

/* Tables are dropped, not freed: another thread may have been changing them at the fork. */
void memory_forget_after_fork(void) {
    blocks_forget();
    pools_forget();
    contexts_forget();
    virtual_forget();
}
