/* What a device says about itself. */
#include "properties.h"

#include <stdio.h>
#include <string.h>

#include "device.h"

#define ATTRIBUTE(name) [CU_DEVICE_ATTRIBUTE_##name]

/* A plausible data-centre card. Whatever is not listed is 0, which for a feature means "absent". */
static const int attributes[CU_DEVICE_ATTRIBUTE_MAX] = {
    ATTRIBUTE(MAX_THREADS_PER_MULTIPROCESSOR) = MAX_THREADS_PER_MULTIPROCESSOR,
    ATTRIBUTE(MAX_BLOCKS_PER_MULTIPROCESSOR) = MAX_BLOCKS_PER_MULTIPROCESSOR,
    ATTRIBUTE(MAX_THREADS_PER_BLOCK) = MAX_THREADS_PER_BLOCK,
    ATTRIBUTE(MAX_BLOCK_DIM_X) = 1024,
    ATTRIBUTE(MAX_BLOCK_DIM_Y) = 1024,
    ATTRIBUTE(MAX_BLOCK_DIM_Z) = 64,
    ATTRIBUTE(MAX_GRID_DIM_X) = INT32_MAX,
    ATTRIBUTE(MAX_GRID_DIM_Y) = 65535,
    ATTRIBUTE(MAX_GRID_DIM_Z) = 65535,
    ATTRIBUTE(WARP_SIZE) = WARP_SIZE,
    ATTRIBUTE(MAX_REGISTERS_PER_BLOCK) = 65536,
    ATTRIBUTE(MAX_REGISTERS_PER_MULTIPROCESSOR) = 65536,
    ATTRIBUTE(MAX_SHARED_MEMORY_PER_BLOCK) = 48 * KIB,
    ATTRIBUTE(MAX_SHARED_MEMORY_PER_BLOCK_OPTIN) = MAX_SHARED_BYTES_PER_BLOCK,
    ATTRIBUTE(MAX_SHARED_MEMORY_PER_MULTIPROCESSOR) = SHARED_BYTES_PER_MULTIPROCESSOR,
    ATTRIBUTE(TOTAL_CONSTANT_MEMORY) = 64 * KIB,
    ATTRIBUTE(L2_CACHE_SIZE) = 48 * MIB,
    ATTRIBUTE(MAX_PITCH) = INT32_MAX,
    ATTRIBUTE(TEXTURE_ALIGNMENT) = 512,
    ATTRIBUTE(CLOCK_RATE) = 1500000,
    ATTRIBUTE(MEMORY_CLOCK_RATE) = 1500000,
    ATTRIBUTE(GLOBAL_MEMORY_BUS_WIDTH) = 4096,
    ATTRIBUTE(COMPUTE_CAPABILITY_MAJOR) = COMPUTE_MAJOR,
    ATTRIBUTE(COMPUTE_CAPABILITY_MINOR) = COMPUTE_MINOR,
    ATTRIBUTE(COMPUTE_PREEMPTION_SUPPORTED) = 1,
    ATTRIBUTE(COOPERATIVE_LAUNCH) = 1,
    ATTRIBUTE(STREAM_PRIORITIES_SUPPORTED) = 1,
    ATTRIBUTE(UNIFIED_ADDRESSING) = 1,
    ATTRIBUTE(CAN_MAP_HOST_MEMORY) = 1,
    ATTRIBUTE(HOST_REGISTER_SUPPORTED) = 1,
    ATTRIBUTE(MANAGED_MEMORY) = 1,
    ATTRIBUTE(CONCURRENT_MANAGED_ACCESS) = 1,
    ATTRIBUTE(MEMORY_POOLS_SUPPORTED) = 1,
    ATTRIBUTE(VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED) = 1,
    ATTRIBUTE(HOST_NUMA_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED) = 1,
    ATTRIBUTE(HOST_NUMA_MEMORY_POOLS_SUPPORTED) = 1,
};

CUresult cuDeviceGet(CUdevice *handle, int ordinal) {
    ENTER();
    REQUIRE(handle);
    FIND_DEVICE(ordinal);
    *handle = device->ordinal;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice ordinal) {
    ENTER();
    REQUIRE(value && attribute > 0 && attribute < CU_DEVICE_ATTRIBUTE_MAX);
    FIND_DEVICE(ordinal);
    if (attribute == CU_DEVICE_ATTRIBUTE_PCI_BUS_ID)
        *value = (int)card_pci_bus(&ledger, device->card);
    else if (attribute == CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)
        *value = (int)device_multiprocessors(device);
    else if (attribute == CU_DEVICE_ATTRIBUTE_MPS_ENABLED)
        *value = device->mps.server != 0;
    else
        *value = attributes[attribute];
    return CUDA_SUCCESS;
}

CUresult cuDeviceComputeCapability(int *major, int *minor, CUdevice ordinal) {
    TRY(cuDeviceGetAttribute(major, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, ordinal));
    return cuDeviceGetAttribute(minor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, ordinal);
}

CUresult cuDeviceGetName(char *name, int length, CUdevice ordinal) {
    ENTER();
    REQUIRE(name && length > 0);
    FIND_DEVICE(ordinal);
    snprintf(name, (size_t)length, "%s", device->card->spec.name);
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetPCIBusId(char *bus_id, int length, CUdevice ordinal) {
    ENTER();
    REQUIRE(bus_id && length > 0);
    FIND_DEVICE(ordinal);
    snprintf(bus_id, (size_t)length, "0000:%02X:00.0", card_pci_bus(&ledger, device->card));
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetByPCIBusId(CUdevice *handle, const char *bus_id) {
    ENTER();
    REQUIRE(handle && bus_id);
    unsigned domain, bus, slot;
    if (sscanf(bus_id, "%x:%x:%x", &domain, &bus, &slot) != 3) {
        REQUIRE(sscanf(bus_id, "%x:%x.", &bus, &slot) == 2);
        domain = 0;
    }
    for (CUdevice ordinal = 0;; ordinal++) {
        FIND_DEVICE(ordinal);
        if (domain == 0 && slot == 0 && bus == card_pci_bus(&ledger, device->card)) {
            *handle = ordinal;
            return CUDA_SUCCESS;
        }
    }
}

static CUresult give_uuid(CUuuid *uuid, CUdevice ordinal, bool of_parent) {
    ENTER();
    REQUIRE(uuid);
    FIND_DEVICE(ordinal);
    const struct card *card = of_parent ? card_parent(&ledger, device->card) : device->card;
    memcpy(uuid->bytes, card->spec.uuid, sizeof uuid->bytes);
    return CUDA_SUCCESS;
}

/* The first version predates MIG, and names an instance's card. */
CUresult cuDeviceGetUuid(CUuuid *uuid, CUdevice ordinal) {
    return give_uuid(uuid, ordinal, true);
}

CUresult cuDeviceGetUuid_v2(CUuuid *uuid, CUdevice ordinal) {
    return give_uuid(uuid, ordinal, false);
}

/* CUDA's total leaves out the driver's reserve; NVML's includes it. */
CUresult cuDeviceTotalMem_v2(size_t *bytes, CUdevice ordinal) {
    ENTER();
    REQUIRE(bytes);
    FIND_DEVICE(ordinal);
    *bytes = card_usable_bytes(device->card);
    return CUDA_SUCCESS;
}
