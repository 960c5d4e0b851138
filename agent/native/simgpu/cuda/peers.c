/* Peer access. Any two whole cards have it, over the bus; a MIG instance has none. */
#include "peers.h"

/* It ends with the context that was given it. The peer is named by an ID, which is never reused. */
struct access {
    struct object object;
    uint64_t peer_id;
    LIST_ENTRY(access) link;
};

static LIST_HEAD(, access) accesses;

static void finalize(void *access) {
    LIST_REMOVE((struct access *)access, link);
}

static struct access *find_access(const struct context *context, const struct context *peer) {
    for (struct access *each = LIST_FIRST(&accesses); each; each = LIST_NEXT(each, link))
        if (each->object.owner == &context->object && each->peer_id == peer->id)
            return each;
    return NULL;
}

bool devices_are_peers(const struct device *device, const struct device *other) {
    return device != other && !device->card->spec.instance_id && !other->card->spec.instance_id;
}

bool context_reaches(const struct context *context, const struct context *owner) {
    return context->device == owner->device || find_access(context, owner);
}

CUresult cuDeviceCanAccessPeer(int *can_access, CUdevice ordinal, CUdevice peer_ordinal) {
    ENTER();
    REQUIRE(can_access);
    FIND_DEVICE(ordinal);
    struct device *peer;
    TRY(device_find(peer_ordinal, &peer));
    *can_access = devices_are_peers(device, peer);
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetP2PAttribute(int *value, CUdevice_P2PAttribute attribute, CUdevice from, CUdevice to) {
    int can_access;
    TRY(cuDeviceCanAccessPeer(&can_access, from, to));
    REQUIRE_OR(from != to, CUDA_ERROR_INVALID_DEVICE);
    REQUIRE(value && attribute >= CU_DEVICE_P2P_ATTRIBUTE_PERFORMANCE_RANK &&
            attribute <= CU_DEVICE_P2P_ATTRIBUTE_ONLY_PARTIAL_NATIVE_ATOMIC_SUPPORTED);
    *value = attribute == CU_DEVICE_P2P_ATTRIBUTE_ACCESS_SUPPORTED && can_access;
    return CUDA_SUCCESS;
}

static CUresult find_peer(CUcontext handle, const struct context **peer) {
    FIND_OR(context, KIND_CONTEXT, handle, CUDA_ERROR_INVALID_CONTEXT);
    *peer = context->green ? context->device->primary : context;
    return (*peer)->active ? CUDA_SUCCESS : CUDA_ERROR_INVALID_CONTEXT;
}

CUresult cuCtxEnablePeerAccess(CUcontext handle, unsigned flags) {
    ENTER();
    REQUIRE(flags == 0);
    CURRENT_CONTEXT();
    const struct context *peer;
    TRY(find_peer(handle, &peer));
    REQUIRE_OR(peer != context, CUDA_ERROR_INVALID_CONTEXT);
    REQUIRE_OR(devices_are_peers(context->device, peer->device), CUDA_ERROR_PEER_ACCESS_UNSUPPORTED);
    REQUIRE_OR(!find_access(context, peer), CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED);
    CREATE(access, KIND_PEER_ACCESS, &context->object);
    access->object.finalize = finalize;
    access->peer_id = peer->id;
    LIST_INSERT_HEAD(&accesses, access, link);
    return CUDA_SUCCESS;
}

CUresult cuCtxDisablePeerAccess(CUcontext handle) {
    ENTER();
    CURRENT_CONTEXT();
    const struct context *peer;
    TRY(find_peer(handle, &peer));
    struct access *access = find_access(context, peer);
    REQUIRE_OR(access, CUDA_ERROR_PEER_ACCESS_NOT_ENABLED);
    object_destroy(&access->object);
    return CUDA_SUCCESS;
}
