/* Readings taken from the timeline: memory, processes, utilisation, and the heat and power that follow. */
#include <time.h>

#include "session.h"

enum {
    IDLE_CELSIUS = 35,
    BUSY_CELSIUS = 75,
    IDLE_MILLIWATTS = 60000,
    BUSY_MILLIWATTS = 300000,
    UTILIZATION_PROBE_COUNT = 100, /* what real drivers answer a size probe with, whatever the load */
};
#define SAMPLE_LIFETIME_NS (10 * SECOND)
#define NO_INSTANCE UINT32_MAX

static unsigned scale(uint64_t busy_ns, unsigned idle, unsigned busy) {
    return idle + (unsigned)(((busy - idle) * busy_ns + SAMPLE_PERIOD_NS / 2) / SAMPLE_PERIOD_NS);
}

static unsigned unless_set(const struct card *card, enum reading reading, unsigned modelled) {
    uint64_t set = card->set_readings[reading];
    return set ? (unsigned)(set - 1) : modelled;
}

/* What NVML still shows of a process that has just been checkpointed. */
static uint64_t lagging_bytes(struct card *card, const struct lane *lane) {
    const struct checkpoint_record *record = lane_checkpoint(card, lane);
    return record && monotonic_ns() < record->listed_until_ns ? record->host_bytes : 0;
}

static uint64_t shown_bytes(struct card *card, const struct timeline *view) {
    uint64_t bytes = view->used_bytes;
    for (uint32_t i = 0; i < view->lane_count; i++)
        bytes += lagging_bytes(card, &view->lanes[i]);
    return min_u64(bytes, card_usable_bytes(card));
}

/* In the first version, `used` includes the driver's reserve. */
nvmlReturn_t nvmlDeviceGetMemoryInfo(nvmlDevice_t device, nvmlMemory_t *memory) {
    ENTER_UNDIVIDED(device);
    REQUIRE(memory);
    OBSERVE(card);
    memory->total = card->spec.memory_bytes;
    memory->used = card->spec.reserved_bytes + shown_bytes(card, view);
    memory->free = memory->total - memory->used;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetMemoryInfo_v2(nvmlDevice_t device, nvmlMemory_v2_t *memory) {
    ENTER_UNDIVIDED(device);
    REQUIRE(memory);
    if (memory->version != nvmlMemory_v2)
        return NVML_ERROR_ARGUMENT_VERSION_MISMATCH;
    OBSERVE(card);
    memory->total = card->spec.memory_bytes;
    memory->reserved = card->spec.reserved_bytes;
    memory->used = shown_bytes(card, view);
    memory->free = card_usable_bytes(card) - memory->used;
    return NVML_SUCCESS;
}

/* As in recent drivers, PIDs are those of the caller's namespace, and processes outside it are left out.
 * MPS clients have a list of their own; their server is in the other. */
static nvmlReturn_t list_processes(struct card *card, bool clients, unsigned *count,
                                   nvmlProcessInfo_t *infos) {
    REQUIRE(count && (infos || *count == 0));
    OBSERVE(card);
    unsigned room = *count, instance_id = card->spec.instance_id;
    *count = 0;
    for (const struct lane *lane = view->lanes; lane < view->lanes + view->lane_count; lane++) {
        pid_t pid = lane_pid(&session.ledger, lane);
        uint64_t bytes = lane->memory_bytes + lagging_bytes(card, lane);
        if (pid <= 0 || (lane->mps.server != 0) != clients || (lane->contexts == 0 && bytes == 0))
            continue;
        if (*count < room)
            infos[*count] = (nvmlProcessInfo_t){.pid = (unsigned)pid,
                                                .usedGpuMemory = bytes,
                                                .gpuInstanceId = instance_id ? instance_id : NO_INSTANCE,
                                                .computeInstanceId = instance_id ? 0 : NO_INSTANCE};
        ++*count;
    }
    return *count <= room ? NVML_SUCCESS : NVML_ERROR_INSUFFICIENT_SIZE;
}

static nvmlReturn_t list_nobody(unsigned *count) {
    REQUIRE(count);
    *count = 0;
    return NVML_SUCCESS;
}

#define PROCESS_LIST(name, answer)                                                                           \
    nvmlReturn_t name(nvmlDevice_t device, unsigned *count, nvmlProcessInfo_t *infos) {                      \
        ENTER_UNDIVIDED(device);                                                                             \
        (void)infos;                                                                                         \
        return answer;                                                                                       \
    }
PROCESS_LIST(nvmlDeviceGetComputeRunningProcesses_v2, list_processes(card, false, count, infos))
PROCESS_LIST(nvmlDeviceGetComputeRunningProcesses_v3, list_processes(card, false, count, infos))
PROCESS_LIST(nvmlDeviceGetGraphicsRunningProcesses_v2, list_nobody(count))
PROCESS_LIST(nvmlDeviceGetGraphicsRunningProcesses_v3, list_nobody(count))
PROCESS_LIST(nvmlDeviceGetMPSComputeRunningProcesses_v2, list_processes(card, true, count, infos))
PROCESS_LIST(nvmlDeviceGetMPSComputeRunningProcesses_v3, list_processes(card, true, count, infos))

nvmlReturn_t nvmlDeviceGetUtilizationRates(nvmlDevice_t device, nvmlUtilization_t *utilization) {
    ENTER(device);
    REQUIRE(utilization);
    if (card->spec.mig)
        return NVML_ERROR_NOT_SUPPORTED;
    OBSERVE(card);
    *utilization = (nvmlUtilization_t){
        .gpu = unless_set(card, READING_BUSY_PERCENT, scale(view->sample_busy_ns, 0, 100)),
        .memory = unless_set(card, READING_MEMORY_PERCENT, 0)};
    return NVML_SUCCESS;
}

/* Samples bear wall-clock times. The offset is read once, so that a sample's time never changes and a caller
 * who passes it back does not see that sample again. */
static uint64_t wall_clock_us(uint64_t machine_ns) {
    static uint64_t offset_ns;
    if (offset_ns == 0) {
        struct timespec wall;
        clock_gettime(CLOCK_REALTIME, &wall);
        offset_ns = (uint64_t)wall.tv_sec * SECOND + (uint64_t)wall.tv_nsec - monotonic_ns();
    }
    return (machine_ns + offset_ns) / US;
}

/* An MPS client's time is shown as its server's. */
static const struct lane *billed_lane(const struct timeline *view, const struct lane *lane) {
    for (uint32_t i = 0; lane->mps.server && i < view->lane_count; i++)
        if (!view->lanes[i].mps.server && view->lanes[i].pid == lane->mps.server)
            return &view->lanes[i];
    return lane;
}

nvmlReturn_t nvmlDeviceGetProcessUtilization(nvmlDevice_t device, nvmlProcessUtilizationSample_t *samples,
                                             unsigned *count, unsigned long long last_seen_us) {
    ENTER(device);
    REQUIRE(count);
    if (card->spec.mig)
        return NVML_ERROR_NOT_SUPPORTED;
    OBSERVE(card);
    unsigned room = samples ? *count : 0, found = 0;
    for (const struct lane *lane = view->lanes; lane < view->lanes + view->lane_count; lane++) {
        uint64_t time_us = wall_clock_us(lane->sample_end_ns);
        bool fresh = lane->sample_busy_ns > 0 && time_us > last_seen_us &&
                     view->now_ns - lane->sample_end_ns < SAMPLE_LIFETIME_NS;
        pid_t pid = fresh ? lane_pid(&session.ledger, billed_lane(view, lane)) : 0;
        if (pid <= 0)
            continue;
        if (found < room)
            samples[found] = (nvmlProcessUtilizationSample_t){
                .pid = (unsigned)pid, .timeStamp = time_us, .smUtil = scale(lane->sample_busy_ns, 0, 100)};
        found++;
    }
    *count = found > room ? (unsigned)max_u64(found, UTILIZATION_PROBE_COUNT) : found;
    if (found == 0)
        return NVML_ERROR_NOT_FOUND;
    return found > room ? NVML_ERROR_INSUFFICIENT_SIZE : NVML_SUCCESS;
}

static nvmlReturn_t read_gauge(struct card *card, enum reading reading, unsigned *value, unsigned idle,
                               unsigned busy) {
    REQUIRE(value);
    OBSERVE(card);
    *value = unless_set(card, reading, scale(view->sample_busy_ns, idle, busy));
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetTemperature(nvmlDevice_t device, nvmlTemperatureSensors_t sensor,
                                      unsigned *celsius) {
    ENTER(device);
    REQUIRE(sensor == NVML_TEMPERATURE_GPU);
    return read_gauge(card, READING_CELSIUS, celsius, IDLE_CELSIUS, BUSY_CELSIUS);
}

nvmlReturn_t nvmlDeviceGetTemperatureV(nvmlDevice_t device, nvmlTemperature_t *temperature) {
    ENTER(device);
    REQUIRE(temperature && temperature->sensorType == NVML_TEMPERATURE_GPU);
    if (temperature->version != nvmlTemperature_v1)
        return NVML_ERROR_ARGUMENT_VERSION_MISMATCH;
    return read_gauge(card, READING_CELSIUS, (unsigned *)&temperature->temperature, IDLE_CELSIUS,
                      BUSY_CELSIUS);
}

nvmlReturn_t nvmlDeviceGetPowerUsage(nvmlDevice_t device, unsigned *milliwatts) {
    ENTER(device);
    return read_gauge(card, READING_MILLIWATTS, milliwatts, IDLE_MILLIWATTS, BUSY_MILLIWATTS);
}

nvmlReturn_t nvmlDeviceGetEnforcedPowerLimit(nvmlDevice_t device, unsigned *milliwatts) {
    ENTER(device);
    REQUIRE(milliwatts);
    *milliwatts = BUSY_MILLIWATTS;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetPowerManagementLimit(nvmlDevice_t device, unsigned *milliwatts) {
    return nvmlDeviceGetEnforcedPowerLimit(device, milliwatts);
}
