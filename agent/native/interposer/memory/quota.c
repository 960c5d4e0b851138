#include "memory/memory.h"
#include "process/ledger.h"
#include "process/process.h"
#include "process/unseen.h"

#include <stdio.h>
#include <string.h>

/* NVML puts "GPU" or "MIG" before the digits, and CUDA does not say which. */
int gpu_by_uuid(const char *uuid) {
    if (process_join())
        for (int gpu = 0; gpu < process_limits.gpu_count; gpu++)
            if (strcmp(strchrnul(process_limits.gpus[gpu].uuid, '-'), strchrnul(uuid, '-')) == 0)
                return gpu;
    return FOREIGN_GPU;
}

static void format_uuid(const CUuuid *uuid, char text[static 41]) {
    for (int i = 0; i < 16; i++) {
        bool dash = i == 0 || i == 4 || i == 6 || i == 8 || i == 10;
        text += sprintf(text, dash ? "-%02x" : "%02x", (unsigned char)uuid->bytes[i]);
    }
}

/* Ordinals follow CUDA_VISIBLE_DEVICES, so only the UUID says which card is meant. */
int gpu_of_device(CUdevice device) {
    static atomic_int known_to[ROUTES][MAX_DEVICES]; /* gpu + 1; 0 until found */
    atomic_int *known = known_to[driver_route()];
    if (device < 0 || device >= MAX_DEVICES)
        return NO_GPU;
    if (PEEK(known[device]) && process_join())
        return PEEK(known[device]) - 1;
    CUuuid uuid;
    char text[41];
    /* The first version names a MIG instance's card. */
    if ((driver.cuDeviceGetUuid_v2 ?: driver.cuDeviceGetUuid)(&uuid, device) != CUDA_SUCCESS)
        return NO_GPU;
    format_uuid(&uuid, text);
    int gpu = gpu_by_uuid(text);
    if (driver_is_kept()) /* or the route may come to lead to a copy that sees other cards */
        POKE(known[device], gpu + 1);
    return gpu;
}

CUdevice device_of_location(const CUmemLocation *location) {
    switch (location->type) {
    case CU_MEM_LOCATION_TYPE_DEVICE:
        return location->id;
    case CU_MEM_LOCATION_TYPE_DEVICE_LOCALITY_DOMAIN:
        return location->localized.deviceId;
    default:
        return CU_DEVICE_INVALID;
    }
}

int gpu_of_location(const CUmemLocation *location) {
    return gpu_of_device(device_of_location(location));
}

int current_gpu(void) {
    CUdevice device;
    return driver.cuCtxGetDevice(&device) == CUDA_SUCCESS ? gpu_of_device(device) : NO_GPU;
}

/* Threads may race for the peak, and the loser's is then within one allocation of the winner's. */
static void count_taken(int gpu, uint64_t bytes) {
    uint64_t used_bytes = process_status->gpus[gpu].used_bytes += bytes;
    uint64_t all_bytes = used_bytes + PEEK(process_status->gpus[gpu].unseen_bytes);
    unseen_note(gpu, used_bytes);
    if (all_bytes > PEEK(process_status->gpus[gpu].peak_bytes))
        POKE(process_status->gpus[gpu].peak_bytes, all_bytes);
}

bool quota_try(int gpu, uint64_t bytes) {
    if (gpu == NO_GPU)
        return true;
    if (gpu == FOREIGN_GPU || !process_start() ||
        !ledger_reserve(gpu, bytes, process_limits.gpus[gpu].quota_bytes))
        return false;
    count_taken(gpu, bytes);
    return true;
}

CUresult quota_reserve(int gpu, uint64_t bytes) {
    if (quota_try(gpu, bytes))
        return CUDA_SUCCESS;
    quota_reclaim(gpu);
    return quota_try(gpu, bytes) ? CUDA_SUCCESS : quota_refuse(gpu, bytes);
}

void quota_reclaim(int gpu) {
    if (gpu < 0 || !process_join())
        return;
    ledger_reap();
    virtual_refresh();
    pools_trim(gpu);
    graphs_trim(gpu);
}

CUresult quota_refuse(int gpu, uint64_t bytes) {
    if (gpu < 0 || !process_start())
        return CUDA_ERROR_NOT_PERMITTED;
    process_status->gpus[gpu].refused_bytes = bytes;
    process_status->gpus[gpu].used_at_refusal_bytes = ledger_used_bytes(gpu);
    process_status->total.refusals[gpu]++;
    return CUDA_ERROR_OUT_OF_MEMORY;
}

bool quota_charge(int gpu, uint64_t bytes) {
    if (gpu < 0 || !process_start())
        return false;
    ledger_charge(gpu, bytes);
    count_taken(gpu, bytes);
    return true;
}

void quota_refund(int gpu, uint64_t bytes) {
    if (gpu >= 0 && bytes) {
        ledger_refund(gpu, bytes);
        unseen_note(gpu, process_status->gpus[gpu].used_bytes -= bytes);
    }
}

bool quota_is_exceeded(int gpu) {
    return ledger_used_bytes(gpu) > process_limits.gpus[gpu].quota_bytes;
}

void memory_refresh(int gpu) {
    pools_refresh(gpu);
    graphs_refresh(gpu);
    virtual_refresh();
}

void memory_refresh_unless_busy(void) {
    virtual_refresh();
    for (int gpu = 0; gpu < process_limits.gpu_count; gpu++)
        pools_refresh(gpu);
}

/* Tables are dropped, not freed: another thread may have been changing them at the fork. */
void memory_forget_after_fork(void) {
    blocks_forget();
    pools_forget();
    graphs_forget();
    contexts_forget();
    virtual_forget();
}
