/* Where the cards sit. Each is a board of its own. Those of one NUMA node share a PCIe host bridge, and a
 * pair that NVLink joins also shares a PCIe switch. Every processor is near every card. */
#include <limits.h>
#include <string.h>
#include <unistd.h>

#include "session.h"

enum { BITS_PER_WORD = CHAR_BIT * sizeof(unsigned long), LINKS = 12 };

static unsigned processor_count(void) {
    return (unsigned)sysconf(_SC_NPROCESSORS_CONF);
}

static bool are_linked(const struct card *card, const struct card *other) {
    return card != other && card->spec.nvlink_group && card->spec.nvlink_group == other->spec.nvlink_group &&
           !card->spec.mig && !other->spec.mig;
}

/* Returns how many cards its links reach. */
static unsigned find_peers(const struct card *card, const struct card **peers) {
    unsigned count = 0;
    for (unsigned i = 0; i < session.card_count; i++)
        if (are_linked(card, session.cards[i]))
            peers[count++] = session.cards[i];
    return count;
}

static nvmlGpuTopologyLevel_t distance(const struct card *card, const struct card *other) {
    const struct card *peers[MAX_CARDS];
    if (card == other)
        return NVML_TOPOLOGY_INTERNAL;
    if (card->spec.numa_node != other->spec.numa_node)
        return NVML_TOPOLOGY_SYSTEM;
    return are_linked(card, other) && find_peers(card, peers) == 1 ? NVML_TOPOLOGY_SINGLE
                                                                   : NVML_TOPOLOGY_HOSTBRIDGE;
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
    *level = distance(card, other);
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
    *status =
        (over_pcie && whole) || are_linked(card, other) ? NVML_P2P_STATUS_OK : NVML_P2P_STATUS_NOT_SUPPORTED;
    return NVML_SUCCESS;
}

/* Declares `card`. */
#define ENTER_LINK(device, link)                                                                             \
    ENTER(device);                                                                                           \
    REQUIRE(link < NVML_NVLINK_MAX_LINKS);                                                                   \
    TRY(card->spec.nvlink_group &&link < LINKS ? NVML_SUCCESS : NVML_ERROR_NOT_SUPPORTED)

/* The card at the far end, or NULL if that is a switch or nothing. The links are divided among the peers. */
static const struct card *far_end(const struct card *card, unsigned link) {
    const struct card *peers[MAX_CARDS];
    unsigned count = card->spec.clique ? 0 : find_peers(card, peers);
    return count ? peers[link % count] : NULL;
}

nvmlReturn_t nvmlDeviceGetNvLinkState(nvmlDevice_t device, unsigned link, nvmlEnableState_t *active) {
    ENTER_LINK(device, link);
    REQUIRE(active);
    *active = (card->spec.clique && !card->spec.mig) || far_end(card, link) ? NVML_FEATURE_ENABLED
                                                                            : NVML_FEATURE_DISABLED;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetNvLinkRemoteDeviceType(nvmlDevice_t device, unsigned link,
                                                 nvmlIntNvLinkDeviceType_t *type) {
    ENTER_LINK(device, link);
    REQUIRE(type);
    *type = card->spec.clique     ? NVML_NVLINK_DEVICE_TYPE_SWITCH
            : far_end(card, link) ? NVML_NVLINK_DEVICE_TYPE_GPU
                                  : NVML_NVLINK_DEVICE_TYPE_UNKNOWN;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetNvLinkRemotePciInfo_v2(nvmlDevice_t device, unsigned link, nvmlPciInfo_t *pci) {
    ENTER_LINK(device, link);
    const struct card *peer = far_end(card, link);
    return peer ? nvmlDeviceGetPciInfo_v3((nvmlDevice_t)peer, pci) : NVML_ERROR_NOT_SUPPORTED;
}

/* Switches that join one machine's cards alone give a cluster UUID of zeros. Those are clique 1 here. */
nvmlReturn_t nvmlDeviceGetGpuFabricInfoV(nvmlDevice_t device, nvmlGpuFabricInfoV_t *fabric) {
    ENTER(device);
    REQUIRE(fabric);
    TRY(fabric->version == nvmlGpuFabricInfo_v2 || fabric->version == nvmlGpuFabricInfo_v3
            ? NVML_SUCCESS
            : NVML_ERROR_ARGUMENT_VERSION_MISMATCH);
    TRY(card->spec.clique ? NVML_SUCCESS : NVML_ERROR_NOT_SUPPORTED);
    memset(fabric->clusterUuid, card->spec.clique > 1 ? 0x5f : 0, sizeof fabric->clusterUuid);
    fabric->status = NVML_SUCCESS;
    fabric->cliqueId = card->spec.clique - 1u;
    fabric->state = NVML_GPU_FABRIC_STATE_COMPLETED;
    fabric->healthMask = 0;
    return NVML_SUCCESS;
}

/* Lists the others within `level` of `from`, or with NULL all. A count of 0 asks how many there are. */
static nvmlReturn_t list_cards(const struct card *from, nvmlGpuTopologyLevel_t level, unsigned *count,
                               nvmlDevice_t *devices) {
    REQUIRE(count && (devices || *count == 0));
    unsigned room = *count, found = 0;
    for (unsigned i = 0; i < session.card_count; i++) {
        if (from && (session.cards[i] == from || distance(from, session.cards[i]) > level))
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
    return list_cards(card, level, count, devices);
}

nvmlReturn_t nvmlSystemGetTopologyGpuSet(unsigned processor, unsigned *count, nvmlDevice_t *devices) {
    TRY(session_check());
    REQUIRE(processor < processor_count());
    return list_cards(NULL, NVML_TOPOLOGY_SYSTEM, count, devices);
}

static nvmlReturn_t set_bits(unsigned first, unsigned end, unsigned words, unsigned long *set,
                             nvmlAffinityScope_t scope) {
    REQUIRE(set && words > 0 && scope <= NVML_AFFINITY_SCOPE_SOCKET);
    memset(set, 0, words * sizeof *set);
    for (unsigned bit = first; bit < end && bit / BITS_PER_WORD < words; bit++)
        set[bit / BITS_PER_WORD] |= 1UL << bit % BITS_PER_WORD;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetCpuAffinityWithinScope(nvmlDevice_t device, unsigned words,
                                                 unsigned long *processors, nvmlAffinityScope_t scope) {
    ENTER(device);
    return set_bits(0, processor_count(), words, processors, scope);
}

nvmlReturn_t nvmlDeviceGetCpuAffinity(nvmlDevice_t device, unsigned words, unsigned long *processors) {
    return nvmlDeviceGetCpuAffinityWithinScope(device, words, processors, NVML_AFFINITY_SCOPE_NODE);
}

nvmlReturn_t nvmlDeviceGetMemoryAffinity(nvmlDevice_t device, unsigned words, unsigned long *nodes,
                                         nvmlAffinityScope_t scope) {
    ENTER(device);
    return set_bits(card->spec.numa_node, card->spec.numa_node + 1u, words, nodes, scope);
}
