/* The names without a version, which programs that call dlsym ask for. */
#include <stddef.h>
#include <stdlib.h>
#include <string.h>

#include "session.h"

nvmlReturn_t nvmlInit(void) {
    return nvmlInit_v2();
}

nvmlReturn_t nvmlDeviceGetCount(unsigned *count) {
    return nvmlDeviceGetCount_v2(count);
}

nvmlReturn_t nvmlDeviceGetHandleByIndex(unsigned index, nvmlDevice_t *device) {
    return nvmlDeviceGetHandleByIndex_v2(index, device);
}

nvmlReturn_t nvmlDeviceGetHandleByPciBusId(const char *bus_id, nvmlDevice_t *device) {
    return nvmlDeviceGetHandleByPciBusId_v2(bus_id, device);
}

nvmlReturn_t nvmlEventSetWait(nvmlEventSet_t set, nvmlEventData_t *data, unsigned timeout_ms) {
    REQUIRE(data);
    nvmlEventData_t event;
    TRY(nvmlEventSetWait_v2(set, &event, timeout_ms));
    memcpy(data, &event, offsetof(nvmlEventData_t, gpuInstanceId)); /* the rest came with MIG */
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetPciInfo_v2(nvmlDevice_t device, nvmlPciInfo_t *pci) {
    nvmlPciInfo_t whole;
    TRY(nvmlDeviceGetPciInfo_v3(device, &whole));
    REQUIRE(pci);
    memcpy(pci, &whole, offsetof(nvmlPciInfo_t, busId)); /* the long ID came with the third version */
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetPciInfo(nvmlDevice_t device, nvmlPciInfo_t *pci) {
    return nvmlDeviceGetPciInfo_v2(device, pci);
}

/* The first version of a process's entry is shorter. */
static nvmlReturn_t list_shortened(nvmlReturn_t (*list)(nvmlDevice_t, unsigned *, nvmlProcessInfo_t *),
                                   nvmlDevice_t device, unsigned *count, nvmlProcessInfo_v1_t *infos) {
    REQUIRE(count && (infos || *count == 0));
    nvmlProcessInfo_t *whole = calloc((size_t)*count + 1, sizeof *whole);
    if (!whole)
        return NVML_ERROR_MEMORY;
    nvmlReturn_t result = list(device, count, whole);
    for (unsigned i = 0; result == NVML_SUCCESS && i < *count; i++)
        infos[i] = (nvmlProcessInfo_v1_t){whole[i].pid, whole[i].usedGpuMemory};
    free(whole);
    return result;
}

#define PROCESS_LIST(name)                                                                                   \
    nvmlReturn_t name(nvmlDevice_t device, unsigned *count, nvmlProcessInfo_v1_t *infos) {                   \
        return list_shortened(name##_v3, device, count, infos);                                              \
    }
PROCESS_LIST(nvmlDeviceGetComputeRunningProcesses)
PROCESS_LIST(nvmlDeviceGetGraphicsRunningProcesses)
PROCESS_LIST(nvmlDeviceGetMPSComputeRunningProcesses)
