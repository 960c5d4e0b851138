/* Where the cards sit. Each is a board of its own on one PCIe host bridge, in NUMA node 0 with all the
 * processors, and has no NVLink. */
#include <limits.h>
#include <string.h>
#include <unistd.h>

#include "session.h"

enum { BITS_PER_WORD = CHAR_BIT * sizeof(unsigned long) };

static unsigned processor_count(void) {
    return (unsigned)sysconf(_SC_NPROCESSORS_CONF);
}

/* Declares `card` and `other`. */
#define ENTER_PAIR(device, other_device)                                                                     \
    ENTER(device);                                                                                           \
    const struct card *other = (struct card *)(other_device);                                                \
    TRY(session_check_card(other, __func__));                                                                \
    TRY(other->spec.instance_id ? NVML_ERROR_NOT_SUPPORTED : NVML_SUCCESS)

nvmlReturn_t nvmlDeviceGetTopologyCommonAncestor(nvmlDevice_t first, nvmlDevice_t second,
                                                 nvmlGpuTopologyLevel_t *level) {
    ENTER_PAIR(first, second);
    REQUIRE(level);
    *level = card == other ? NVML_TOPOLOGY_INTERNAL : NVML_TOPOLOGY_HOSTBRIDGE;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceOnSameBoard(nvmlDevice_t first, nvmlDevice_t second, int *same) {
    ENTER_PAIR(first, second);
    REQUIRE(same);
    *same = card == other;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetP2PStatus(nvmlDevice_t first, nvmlDevice_t second, nvmlGpuP2PCapsIndex_t capability,
                                    nvmlGpuP2PStatus_t *status) {
    ENTER_PAIR(first, second);
    REQUIRE(status && (unsigned)capability < NVML_P2P_CAPS_INDEX_UNKNOWN);
    bool over_pcie = capability != NVML_P2P_CAPS_INDEX_NVLINK && capability != NVML_P2P_CAPS_INDEX_ATOMICS;
    bool whole = !card->spec.mig && !other->spec.mig;
    *status = over_pcie && whole ? NVML_P2P_STATUS_OK : NVML_P2P_STATUS_NOT_SUPPORTED;
    return NVML_SUCCESS;
}

/* Lists no card, or all but `left_out`. A count of 0 asks how many there are. */
static nvmlReturn_t list_cards(bool any, const struct card *left_out, unsigned *count,
                               nvmlDevice_t *devices) {
    REQUIRE(count && (devices || *count == 0));
    unsigned room = *count, found = 0;
    for (unsigned i = 0; any && i < session.card_count; i++) {
        if (session.cards[i] == left_out)
            continue;
        if (found < room)
            devices[found] = (nvmlDevice_t)session.cards[i];
        found++;
    }
    *count = room && room < found ? room : found;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetTopologyNearestGpus(nvmlDevice_t device, nvmlGpuTopologyLevel_t level,
                                              unsigned *count, nvmlDevice_t *devices) {
    ENTER(device);
    REQUIRE((unsigned)level <= NVML_TOPOLOGY_SYSTEM && level % NVML_TOPOLOGY_SINGLE == 0);
    return list_cards(level >= NVML_TOPOLOGY_HOSTBRIDGE, card, count, devices);
}

nvmlReturn_t nvmlSystemGetTopologyGpuSet(unsigned processor, unsigned *count, nvmlDevice_t *devices) {
    TRY(session_check());
    REQUIRE(processor < processor_count());
    return list_cards(true, NULL, count, devices);
}

static nvmlReturn_t set_first_bits(unsigned bits, unsigned words, unsigned long *set,
                                   nvmlAffinityScope_t scope) {
    REQUIRE(set && words > 0 && scope <= NVML_AFFINITY_SCOPE_SOCKET);
    memset(set, 0, words * sizeof *set);
    for (unsigned bit = 0; bit < bits && bit / BITS_PER_WORD < words; bit++)
        set[bit / BITS_PER_WORD] |= 1UL << bit % BITS_PER_WORD;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetCpuAffinityWithinScope(nvmlDevice_t device, unsigned words,
                                                 unsigned long *processors, nvmlAffinityScope_t scope) {
    ENTER(device);
    return set_first_bits(processor_count(), words, processors, scope);
}

nvmlReturn_t nvmlDeviceGetCpuAffinity(nvmlDevice_t device, unsigned words, unsigned long *processors) {
    return nvmlDeviceGetCpuAffinityWithinScope(device, words, processors, NVML_AFFINITY_SCOPE_NODE);
}

nvmlReturn_t nvmlDeviceGetMemoryAffinity(nvmlDevice_t device, unsigned words, unsigned long *nodes,
                                         nvmlAffinityScope_t scope) {
    ENTER(device);
    return set_first_bits(1, words, nodes, scope);
}
