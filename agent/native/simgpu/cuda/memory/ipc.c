/* Plain memory shared through IPC handles. A handle describes the allocation, which stays on its creator's
 * account. NVIDIA leaves undefined what follows a free of memory that another process has open. */
#include <string.h>
#include <unistd.h>

#include "../peers.h"
#include "range.h"

struct description {
    uint64_t magic;
    uint64_t process, allocation_id, bytes;
    uint8_t card_uuid[16];
};
_Static_assert(sizeof(struct description) <= sizeof(CUipcMemHandle), "a description must fit in a handle");

struct import {
    struct range range; /* owned by the context that opened it */
    struct description description;
    unsigned references;
    LIST_ENTRY(import) link;
};

static LIST_HEAD(, import) imports;

/* A PID alone would not do, since processes in different containers can have the same one. */
static uint64_t this_process(void) {
    static uint64_t name;
    if (name == 0)
        name = monotonic_ns() << 22 | (uint64_t)getpid();
    return name;
}

static void finalize(void *import) {
    LIST_REMOVE((struct import *)import, link);
}

CUresult cuIpcGetMemHandle(CUipcMemHandle *handle, CUdeviceptr address) {
    ENTER();
    CURRENT_CONTEXT();
    struct range *range = range_find(address, 1);
    REQUIRE(handle && range && range->use == RANGE_PLAIN);
    range->is_exported = true;
    struct description description = {LEDGER_MAGIC, this_process(), range->id, range->bytes, {0}};
    memcpy(description.card_uuid, range->device->card->spec.uuid, sizeof description.card_uuid);
    memset(handle, 0, sizeof *handle);
    memcpy(handle, &description, sizeof description);
    return CUDA_SUCCESS;
}

static CUresult find_home(const struct description *description, struct device **device) {
    for (CUdevice ordinal = 0; device_find(ordinal, device) == CUDA_SUCCESS; ordinal++)
        if (memcmp((*device)->card->spec.uuid, description->card_uuid, sizeof description->card_uuid) == 0)
            return CUDA_SUCCESS;
    return CUDA_ERROR_INVALID_VALUE;
}

static struct import *find_import(const struct description *description, const struct device *opened_on) {
    for (struct import *each = LIST_FIRST(&imports); each; each = LIST_NEXT(each, link))
        if (((struct context *)each->range.object.owner)->device == opened_on &&
            memcmp(&each->description, description, sizeof *description) == 0)
            return each;
    return NULL;
}

CUresult cuIpcOpenMemHandle_v2(CUdeviceptr *address, CUipcMemHandle handle, unsigned flags) {
    ENTER();
    REQUIRE(address && flags == CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS);
    CURRENT_CONTEXT();
    struct description description;
    memcpy(&description, &handle, sizeof description);
    REQUIRE_OR(description.magic == LEDGER_MAGIC, CUDA_ERROR_INVALID_HANDLE);
    REQUIRE_OR(description.process != this_process(), CUDA_ERROR_INVALID_CONTEXT);
    struct device *home;
    TRY(find_home(&description, &home));
    REQUIRE_OR(home == context->device || devices_are_peers(context->device, home),
               CUDA_ERROR_PEER_ACCESS_UNSUPPORTED);
    struct import *import = find_import(&description, context->device);
    if (!import) {
        import = range_create(RANGE_IMPORTED, sizeof *import, &context->object, description.bytes);
        REQUIRE_OR(import, CUDA_ERROR_OUT_OF_MEMORY);
        import->range.device = home;
        import->range.finalize = finalize;
        import->description = description;
        LIST_INSERT_HEAD(&imports, import, link);
    }
    /* Only one context on each device may have it open. */
    REQUIRE_OR(import->range.object.owner == &context->object, CUDA_ERROR_INVALID_CONTEXT);
    import->references++;
    *address = import->range.address;
    return CUDA_SUCCESS;
}

CUresult cuIpcCloseMemHandle(CUdeviceptr address) {
    ENTER();
    CURRENT_CONTEXT();
    struct import *import = (struct import *)range_find(address, 1);
    REQUIRE(import && import->range.use == RANGE_IMPORTED && import->range.address == address);
    if (--import->references == 0)
        object_destroy(&import->range.object);
    return CUDA_SUCCESS;
}
