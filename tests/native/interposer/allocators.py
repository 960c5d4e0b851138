"""Every way to take device memory, behind one signature: `take(size_bytes)` gives the driver's error, and a
function that frees the memory. Sizes are multiples of 32 MiB, which each allocator can give exactly."""

import functools

from cuda.bindings import driver as cu

from tests.native.simgpu.client import error, ok, synchronize

Location = cu.CUmemLocationType
DEVICE = Location.CU_MEM_LOCATION_TYPE_DEVICE
PINNED = cu.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
MANAGED = cu.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_MANAGED
NOWHERE = Location.CU_MEM_LOCATION_TYPE_NONE
DESCRIPTOR = cu.CUmemAllocationHandleType.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR
ROW_BYTES = 32768


def pool_properties(kind=PINNED, location=DEVICE, device=0):
    properties = cu.CUmemPoolProps()
    properties.allocType, properties.location.type, properties.location.id = kind, location, device
    return properties


def hoarding(pool):
    """The pool, set never to give memory back by itself, as frameworks set theirs."""
    threshold = cu.CUmemPool_attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD
    ok(cu.cuMemPoolSetAttribute(pool, threshold, cu.cuuint64_t(2**64 - 1)))
    return pool


def create_physical(size_bytes, location=DEVICE, device=0, usage=0):
    properties = cu.CUmemAllocationProp()
    properties.requestedHandleTypes, properties.allocFlags.usage = DESCRIPTOR, usage
    properties.type, properties.location.type, properties.location.id = PINNED, location, device
    return cu.cuMemCreate(size_bytes, properties, 0)


def array_shape(size_bytes, descriptor=cu.CUDA_ARRAY3D_DESCRIPTOR):
    shape = descriptor()
    shape.Format, shape.NumChannels = cu.CUarray_format.CU_AD_FORMAT_FLOAT, 2
    shape.Width, shape.Height = ROW_BYTES // 8, size_bytes // ROW_BYTES
    return shape


def free_in_stream(pointer):
    reply = cu.cuMemFreeAsync(pointer, 0)
    synchronize()
    return reply


def _taken(reply, free):
    return error(reply), lambda: ok(free(reply[1]))


def add_allocation(graph, size_bytes, after=()):
    """The new node and its address."""
    parameters = cu.CUDA_MEM_ALLOC_NODE_PARAMS()
    parameters.poolProps, parameters.bytesize = pool_properties(), size_bytes
    return ok(cu.cuGraphAddMemAllocNode(graph, list(after), len(after), parameters)), parameters.dptr


def captured(record, mode=cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL):
    """The graph of what `record(stream)` does, and what that returned."""
    stream = ok(cu.cuStreamCreate(cu.CUstream_flags.CU_STREAM_NON_BLOCKING))
    ok(cu.cuStreamBeginCapture(stream, mode))
    result = record(stream)
    return ok(cu.cuStreamEndCapture(stream)), result


def _launched(graph, pointer):
    return *cu.cuGraphLaunch(ok(cu.cuGraphInstantiate(graph, 0)), 0), pointer


def _from_node(size_bytes):
    graph = ok(cu.cuGraphCreate(0))
    return _taken(_launched(graph, add_allocation(graph, size_bytes)[1]), free_in_stream)


def _from_capture(size_bytes):
    return _taken(
        _launched(*captured(lambda stream: ok(cu.cuMemAllocAsync(size_bytes, stream)))), free_in_stream
    )


def _from_pool(find_pool):
    pool = functools.cache(lambda: hoarding(ok(find_pool())))
    return lambda size_bytes: _taken(cu.cuMemAllocFromPoolAsync(size_bytes, pool(), 0), free_in_stream)


def _place(location):
    place = cu.CUmemLocation()
    place.type = location
    return place


def _from_current_pool(size_bytes):
    ok(cu.cuMemSetMemPool(_place(DEVICE), PINNED, ok(cu.cuMemPoolCreate(pool_properties()))))
    return _taken(cu.cuMemAllocAsync(size_bytes, 0), free_in_stream)


ALLOCATORS = {
    "plain": lambda size: _taken(cu.cuMemAlloc(size), cu.cuMemFree),
    "pitched": lambda size: _taken(cu.cuMemAllocPitch(ROW_BYTES - 100, size // ROW_BYTES, 4), cu.cuMemFree),
    "managed": lambda size: _taken(cu.cuMemAllocManaged(size, 1), cu.cuMemFree),
    "stream-ordered": lambda size: _taken(cu.cuMemAllocAsync(size, 0), free_in_stream),
    "custom-pool": _from_pool(lambda: cu.cuMemPoolCreate(pool_properties())),
    "current-pool": _from_current_pool,
    "default-pool": _from_pool(lambda: cu.cuDeviceGetDefaultMemPool(0)),
    "managed-pool": _from_pool(lambda: cu.cuMemPoolCreate(pool_properties(MANAGED))),
    "homeless-managed-pool": _from_pool(lambda: cu.cuMemPoolCreate(pool_properties(MANAGED, NOWHERE))),
    "default-managed-pool": _from_pool(lambda: cu.cuMemGetDefaultMemPool(_place(NOWHERE), MANAGED)),
    "current-managed-pool": _from_pool(lambda: cu.cuMemGetMemPool(_place(DEVICE), MANAGED)),
    "graph-node": _from_node,
    "captured": _from_capture,
    "virtual": lambda size: _taken(create_physical(size), cu.cuMemRelease),
    "array": lambda size: _taken(
        cu.cuArrayCreate(array_shape(size, cu.CUDA_ARRAY_DESCRIPTOR)), cu.cuArrayDestroy
    ),
    "3d-array": lambda size: _taken(cu.cuArray3DCreate(array_shape(size)), cu.cuArrayDestroy),
    "mipmapped-array": lambda size: _taken(
        cu.cuMipmappedArrayCreate(array_shape(size), 1), cu.cuMipmappedArrayDestroy
    ),
}
