"""Every way to take device memory, behind one signature: `take(size_bytes)` gives the driver's error, and a
function that frees the memory. Sizes are multiples of 32 MiB, which each allocator can give exactly."""

import functools

from cuda.bindings import driver as cu

from tests.simgpu.client import error, ok, synchronize

Location = cu.CUmemLocationType
DEVICE = Location.CU_MEM_LOCATION_TYPE_DEVICE
PINNED = cu.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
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


def create_physical(size_bytes, location=DEVICE, device=0):
    properties = cu.CUmemAllocationProp()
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


@functools.cache
def _custom_pool():
    return hoarding(ok(cu.cuMemPoolCreate(pool_properties())))


ALLOCATORS = {
    "plain": lambda size: _taken(cu.cuMemAlloc(size), cu.cuMemFree),
    "pitched": lambda size: _taken(cu.cuMemAllocPitch(ROW_BYTES - 100, size // ROW_BYTES, 4), cu.cuMemFree),
    "managed": lambda size: _taken(cu.cuMemAllocManaged(size, 1), cu.cuMemFree),
    "stream-ordered": lambda size: _taken(cu.cuMemAllocAsync(size, 0), free_in_stream),
    "custom-pool": lambda size: _taken(cu.cuMemAllocFromPoolAsync(size, _custom_pool(), 0), free_in_stream),
    "virtual": lambda size: _taken(create_physical(size), cu.cuMemRelease),
    "array": lambda size: _taken(
        cu.cuArrayCreate(array_shape(size, cu.CUDA_ARRAY_DESCRIPTOR)), cu.cuArrayDestroy
    ),
    "3d-array": lambda size: _taken(cu.cuArray3DCreate(array_shape(size)), cu.cuArrayDestroy),
    "mipmapped-array": lambda size: _taken(
        cu.cuMipmappedArrayCreate(array_shape(size), 1), cu.cuMipmappedArrayDestroy
    ),
}
