#include "device.h"

#include <stdlib.h>
#include <string.h>

#include "memory/virtual.h"
#include "mps.h"
#include "streams/queue.h"

static struct device devices[MAX_CARDS];
static int device_count;

/* Reads one entry of CUDA_VISIBLE_DEVICES: an index, or enough of a UUID to tell one card. */
static struct card *named_card(const char *entry, size_t length, struct card *const cards[], int count) {
    char *end;
    long index = strtol(entry, &end, 10);
    if (end != entry)
        return index >= 0 && index < count ? cards[index] : NULL;
    struct card *match = NULL;
    for (int i = 0; i < count && length > strlen("GPU-"); i++) {
        char uuid[UUID_TEXT_SIZE];
        card_uuid_text(cards[i], uuid);
        if (strncmp(uuid, entry, length) != 0)
            continue;
        if (match)
            return NULL;
        match = cards[i];
    }
    return match;
}

static CUresult add_device(struct card *card) {
    for (int i = 0; i < device_count; i++)
        REQUIRE_OR(devices[i].card != card, CUDA_ERROR_INVALID_DEVICE);
    devices[device_count] = (struct device){.ordinal = device_count, .card = card, .limit_bytes = UINT64_MAX};
    device_count++;
    return CUDA_SUCCESS;
}

/* A process that sees any MIG instance gets the first, and no other device. */
static void keep_one_instance(void) {
    for (int i = 0; i < device_count; i++) {
        if (devices[i].card->spec.instance_id) {
            device_count = 0;
            add_device(devices[i].card);
        }
    }
}

CUresult devices_choose(struct card *const cards[], int card_count) {
    /* A card in MIG mode offers only its instances. */
    struct card *usable[MAX_CARDS];
    int usable_count = 0;
    for (int i = 0; i < card_count; i++)
        if (!cards[i]->spec.mig && !cards[i]->lost)
            usable[usable_count++] = cards[i];

    device_count = 0;
    const char *list = getenv("CUDA_VISIBLE_DEVICES");
    for (int i = 0; !list && i < usable_count; i++)
        TRY(add_device(usable[i]));
    while (list) {
        size_t length = strcspn(list, ",");
        struct card *card = named_card(list, length, usable, usable_count);
        if (!card)
            break; /* An invalid entry hides itself and all that follow it. */
        TRY(add_device(card));
        list = list[length] ? list + length + 1 : NULL;
    }
    keep_one_instance();
    mps_limit(devices, device_count);
    return device_count > 0 ? CUDA_SUCCESS : CUDA_ERROR_NO_DEVICE;
}

void devices_leave(void) {
    for (int i = 0; i < device_count; i++)
        if (devices[i].seat)
            seat_commit(devices[i].seat,
                        (struct change){.kind = CHANGE_LEAVE, .serial = devices[i].seat->serial});
}

CUresult cuDeviceGetCount(int *count) {
    ENTER();
    REQUIRE(count);
    *count = device_count;
    return CUDA_SUCCESS;
}

CUresult device_find(CUdevice ordinal, struct device **device) {
    REQUIRE_OR(ordinal >= 0 && ordinal < device_count, CUDA_ERROR_INVALID_DEVICE);
    *device = &devices[ordinal];
    return CUDA_SUCCESS;
}

CUresult device_at(const CUmemLocation *location, struct device **device) {
    switch (location->type) {
    case CU_MEM_LOCATION_TYPE_DEVICE:
        return device_find(location->id, device);
    case CU_MEM_LOCATION_TYPE_DEVICE_LOCALITY_DOMAIN:
        return device_find(location->localized.deviceId, device);
    case CU_MEM_LOCATION_TYPE_HOST:
    case CU_MEM_LOCATION_TYPE_HOST_NUMA:
        *device = NULL;
        return CUDA_SUCCESS;
    default:
        return CUDA_ERROR_INVALID_VALUE;
    }
}

CUresult device_check(const struct device *device) {
    return device->card->lost ? CUDA_ERROR_UNKNOWN : fault_check();
}

uint32_t device_multiprocessors(const struct device *device) {
    return device->mps.server ? device->mps.ceiling : card_multiprocessors(device->card);
}

uint64_t device_allowance_bytes(const struct device *device) {
    const struct lane *lane = timeline_lane(&device->seat->view, device->seat->serial);
    return device->limit_bytes - (lane ? lane->memory_bytes : 0);
}

static CUresult join(struct device *device) {
    struct seat *seat = malloc(sizeof *seat);
    struct queue *queue = seat ? queue_create(seat) : NULL;
    if (!queue || !seat_join(seat, &ledger, device->card, device->mps)) {
        free(queue);
        free(seat);
        return CUDA_ERROR_OUT_OF_MEMORY;
    }
    device->seat = seat;
    device->queue = queue;
    return CUDA_SUCCESS;
}

static CUresult commit(struct device *device, enum change_kind kind, int64_t bytes, int contexts) {
    if (!device->seat)
        TRY(join(device));
    REQUIRE_OR(bytes <= 0 || (uint64_t)bytes <= device_allowance_bytes(device), CUDA_ERROR_OUT_OF_MEMORY);
    struct change change = {
        .kind = kind, .serial = device->seat->serial, .amount = bytes, .contexts = contexts};
    if (seat_commit(device->seat, change))
        return CUDA_SUCCESS;
    seat_sweep(device->seat); /* The dead may be holding what is missing. */
    return seat_commit(device->seat, change) ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
}

CUresult device_begin_allocation(struct device *device, uint64_t bytes) {
    REQUIRE_OR(bytes < MAX_ALLOCATION_BYTES, CUDA_ERROR_OUT_OF_MEMORY);
    if (!device)
        return CUDA_SUCCESS;
    TRY(device_check(device));
    sharing_collect();
    for (uint32_t left = device->card->failing_allocations; left > 0;)
        if (atomic_compare_exchange_weak(&device->card->failing_allocations, &left, left - 1))
            return CUDA_ERROR_OUT_OF_MEMORY;
    return CUDA_SUCCESS;
}

CUresult device_take(struct device *device, uint64_t bytes) {
    return device && bytes ? commit(device, CHANGE_MEMORY, (int64_t)bytes, 0) : CUDA_SUCCESS;
}

void device_give_back(struct device *device, uint64_t bytes) {
    if (device && bytes)
        commit(device, CHANGE_MEMORY, -(int64_t)bytes, 0);
}

CUresult device_open_context(struct device *device) {
    TRY(device_check(device));
    return commit(device, CHANGE_CONTEXT, (int64_t)device->card->spec.context_bytes, 1);
}

void device_close_context(struct device *device) {
    commit(device, CHANGE_CONTEXT, -(int64_t)device->card->spec.context_bytes, -1);
}
