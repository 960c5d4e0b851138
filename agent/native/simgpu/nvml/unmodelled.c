/* Readings that this card, like many real ones, does not have. Monitors ask for them, and take
 * NOT_SUPPORTED in their stride but not a missing function. */
#include "session.h"

#define UNMODELLED(name, ...)                                                                                \
    nvmlReturn_t name(nvmlDevice_t device, __VA_ARGS__) {                                                    \
        ENTER(device);                                                                                       \
        return NVML_ERROR_NOT_SUPPORTED;                                                                     \
    }

#pragma GCC diagnostic ignored "-Wunused-parameter"
UNMODELLED(nvmlDeviceGetClockInfo, nvmlClockType_t type, unsigned *megahertz)
UNMODELLED(nvmlDeviceGetDecoderUtilization, unsigned *percent, unsigned *period_us)
UNMODELLED(nvmlDeviceGetDisplayActive, nvmlEnableState_t *active)
UNMODELLED(nvmlDeviceGetDriverModel, nvmlDriverModel_t *current, nvmlDriverModel_t *pending)
UNMODELLED(nvmlDeviceGetEncoderUtilization, unsigned *percent, unsigned *period_us)
UNMODELLED(nvmlDeviceGetFanSpeed, unsigned *percent)
UNMODELLED(nvmlDeviceGetNumaNodeId, unsigned *node) /* only for a card that is itself a NUMA node */
UNMODELLED(nvmlDeviceGetNvLinkCapability, unsigned link, nvmlNvLinkCapability_t capability, unsigned *result)
UNMODELLED(nvmlDeviceGetNvLinkRemotePciInfo, unsigned link, nvmlPciInfo_t *pci)
UNMODELLED(nvmlDeviceGetPerformanceState, nvmlPstates_t *state)
UNMODELLED(nvmlDeviceGetPersistenceMode, nvmlEnableState_t *mode)
