/* Finds which of the tenant's GPUs a call is about. A `gpu` is an index into the limits file, or one of the
 * negative values below; a `device` is the driver's ordinal. */
#pragma once

#include "base/driver.h"

#define FOREIGN_GPU (-1) /* a GPU that the tenant was not given: its quota there is zero */
#define NO_GPU (-2)      /* host memory, or arguments that the driver will refuse by itself */
#define MAX_DEVICES 64

int gpu_by_uuid(const char *uuid);
int gpu_of_device(CUdevice device);
CUdevice device_of_location(const CUmemLocation *location); /* CU_DEVICE_INVALID for the host */
int gpu_of_location(const CUmemLocation *location);
int current_gpu(void);
