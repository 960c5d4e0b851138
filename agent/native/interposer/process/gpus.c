#include "process/gpus.h"

#include "process/process.h"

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

/* Ordinals follow CUDA_VISIBLE_DEVICES, so only the UUID says which GPU is meant. */
int gpu_of_device(CUdevice device) {
    static atomic_int known_to[ROUTES][MAX_DEVICES]; /* gpu + 1; 0 until found */
    atomic_int *known = known_to[driver_route()];
    if (device < 0 || device >= MAX_DEVICES)
        return NO_GPU;
    if (LOAD_RELAXED(known[device]) && process_join())
        return LOAD_RELAXED(known[device]) - 1;
    CUuuid uuid;
    char text[41];
    /* The first version names a MIG instance's GPU. */
    if ((driver.cuDeviceGetUuid_v2 ?: driver.cuDeviceGetUuid)(&uuid, device) != CUDA_SUCCESS)
        return NO_GPU;
    format_uuid(&uuid, text);
    int gpu = gpu_by_uuid(text);
    if (driver_is_pinned()) /* an unpinned route may later lead to a copy that sees other GPUs */
        STORE_RELAXED(known[device], gpu + 1);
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
