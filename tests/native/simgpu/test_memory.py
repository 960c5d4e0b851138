"""Every way to take memory, judged by the ledger."""

import ctypes
import os
import time

from cuda.bindings import driver as cu

from fairslice.core.units import GIB, MIB
from tests.native.simgpu.children import in_both_stream_modes, in_child
from tests.native.simgpu.client import (
    CONTEXT_BYTES,
    MS,
    allocate,
    error,
    held_mib,
    kernel,
    ok,
    open_context,
    record,
    spin,
    synchronize,
    tenants,
)

Pool = cu.CUmemPool_attribute
Location = cu.CUmemLocationType
PINNED = cu.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED


def physical_memory(size_bytes, location=Location.CU_MEM_LOCATION_TYPE_DEVICE, device=0):
    properties = cu.CUmemAllocationProp()
    properties.type, properties.location.type, properties.location.id = PINNED, location, device
    return cu.cuMemCreate(size_bytes, properties, 0)


def float_array(width, height, flags=0):
    shape = cu.CUDA_ARRAY3D_DESCRIPTOR()
    shape.Width, shape.Height, shape.NumChannels, shape.Flags = width, height, 1, flags
    shape.Format = cu.CUarray_format.CU_AD_FORMAT_FLOAT
    return shape


@in_child
def test_a_card_gives_out_all_but_its_reserve_and_no_more(machine):
    open_context()
    free, total = ok(cu.cuMemGetInfo())
    assert total == ok(cu.cuDeviceTotalMem(0)) == 16 * GIB - 256 * MIB
    assert free == total - CONTEXT_BYTES
    assert allocate(free + 1) == allocate(2**64 - 1) == "OUT_OF_MEMORY"
    address = ok(cu.cuMemAlloc(free))
    assert allocate(1) == error(cu.cuCtxCreate(None, 0, 0)) == "OUT_OF_MEMORY"

    ok(cu.cuMemFree(address))
    assert error(cu.cuMemFree(address)) == "INVALID_VALUE"
    (process,) = machine.snapshot().processes
    assert (process.memory_bytes, process.peak_memory_bytes) == (CONTEXT_BYTES, total)


@in_child
def test_large_allocations_round_up_to_blocks_and_small_ones_share_them(machine):
    open_context()
    ok(cu.cuMemAlloc(MIB + 1))
    assert held_mib(machine) == 2
    _, pitch = ok(cu.cuMemAllocPitch(513, 4096, 4))
    assert (pitch, held_mib(machine)) == (1024, 6)

    small = [ok(cu.cuMemAlloc(1000)) for _ in range(100_000)]
    assert len(set(map(int, small))) == len(small)
    assert held_mib(machine) == 6 + 98
    for address in small[1:]:
        ok(cu.cuMemFree(address))
    assert held_mib(machine) == 6 + 2


def test_a_killed_process_makes_room_for_the_next_allocation(start):
    hog, neighbour = tenants(start, 2)
    assert hog.call(allocate, 10 * GIB) == "SUCCESS"
    assert neighbour.call(allocate, 10 * GIB) == "OUT_OF_MEMORY"
    hog.kill()
    assert neighbour.call(allocate, 10 * GIB) == "SUCCESS"


@in_child
def test_managed_memory_may_exceed_the_card_and_host_memory_costs_it_nothing(machine):
    open_context()
    everywhere = cu.CUmemAttach_flags.CU_MEM_ATTACH_GLOBAL
    managed = ok(cu.cuMemAllocManaged(4 * MIB, everywhere))
    ok(cu.cuMemAllocManaged(17 * GIB, everywhere))
    pinned = ok(cu.cuMemAllocHost(8 * MIB))
    for address in managed, pinned:
        ctypes.memset(int(address), 1, 4096)
    assert held_mib(machine) == 4
    assert error(cu.cuMemFree(pinned)) == "INVALID_VALUE"
    ok(cu.cuMemFreeHost(pinned))


@in_child
def test_arrays_cost_the_sum_of_their_levels_unless_sparse(machine):
    open_context()
    array = ok(cu.cuArray3DCreate(float_array(2048, 2048)))
    ok(cu.cuArray3DCreate(float_array(2048, 2048, cu.CUDA_ARRAY3D_SPARSE)))
    assert held_mib(machine) == 16
    mipmap = ok(cu.cuMipmappedArrayCreate(float_array(2048, 2048), 2))
    assert held_mib(machine) == 16 + 20
    ok(cu.cuArrayDestroy(array))
    ok(cu.cuMipmappedArrayDestroy(mipmap))
    assert held_mib(machine) == 0


@in_child
def test_a_context_takes_its_objects_with_it_but_not_pool_or_virtual_memory(machine):
    ok(cu.cuInit(0))
    context = ok(cu.cuCtxCreate(None, 0, 0))
    ok(cu.cuMemAlloc(GIB))
    ok(cu.cuMemAlloc(100))
    ok(cu.cuArray3DCreate(float_array(2048, 2048)))
    ok(cu.cuMemAllocAsync(32 * MIB, 0))
    ok(physical_memory(2 * MIB))
    event, stream = record(), ok(cu.cuStreamCreate(0))

    ok(cu.cuCtxDestroy(context))

    assert machine.snapshot().used_bytes == 34 * MIB
    assert allocate(1) == "INVALID_CONTEXT"
    open_context()
    assert error(cu.cuEventQuery(event)) == error(cu.cuStreamQuery(stream)) == "INVALID_HANDLE"


@in_child
def test_the_primary_context_ends_at_its_last_release_and_a_reset_keeps_the_count(machine):
    open_context()
    open_context()
    ok(cu.cuMemAlloc(GIB))
    ok(cu.cuDevicePrimaryCtxRelease(0))
    assert held_mib(machine) == 1024

    ok(cu.cuDevicePrimaryCtxReset(0))
    assert (machine.snapshot().used_bytes, allocate(1)) == (0, "CONTEXT_IS_DESTROYED")

    open_context()
    ok(cu.cuDevicePrimaryCtxRelease(0))
    assert ok(cu.cuDevicePrimaryCtxGetState(0)) == (0, 1)
    ok(cu.cuDevicePrimaryCtxRelease(0))
    assert machine.snapshot().used_bytes == 0
    assert error(cu.cuDevicePrimaryCtxRelease(0)) == "INVALID_CONTEXT"


@in_both_stream_modes
def test_a_pool_keeps_freed_memory_until_a_sync_or_with_a_threshold_until_a_trim(machine):
    open_context()
    pool = ok(cu.cuDeviceGetDefaultMemPool(0))
    ok(cu.cuMemFreeAsync(ok(cu.cuMemAllocAsync(40 * MIB, 0)), 0))
    assert held_mib(machine) == 64
    synchronize()
    assert held_mib(machine) == 0

    ok(cu.cuMemPoolSetAttribute(pool, Pool.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, cu.cuuint64_t(2**64 - 1)))
    machine.advance_clock()
    address = ok(cu.cuMemAllocAsync(40 * MIB, 0))
    spin(MS)
    ok(cu.cuMemFreeAsync(address, 0))
    ok(cu.cuMemPoolTrimTo(pool, 0))  # too early: the kernel may still use the memory
    machine.advance_clock(MS)
    synchronize()
    assert int(ok(cu.cuMemPoolGetAttribute(pool, Pool.CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT))) == 64 * MIB
    ok(cu.cuMemPoolTrimTo(pool, 0))
    assert held_mib(machine) == 0
    assert error(cu.cuMemPoolDestroy(pool)) == "INVALID_VALUE"


@in_child
def test_a_pool_on_another_card_keeps_to_its_maximum_and_ends_with_its_last_block(machine):
    open_context()
    properties = cu.CUmemPoolProps()
    properties.allocType, properties.maxSize = PINNED, 64 * MIB
    properties.location.type, properties.location.id = Location.CU_MEM_LOCATION_TYPE_DEVICE, 1
    pool = ok(cu.cuMemPoolCreate(properties))
    address = ok(cu.cuMemAllocFromPoolAsync(64 * MIB, pool, 0))
    assert error(cu.cuMemAllocFromPoolAsync(1, pool, 0)) == "OUT_OF_MEMORY"

    ok(cu.cuMemPoolDestroy(pool))
    assert (held_mib(machine), machine.snapshot(1).used_bytes) == (0, 64 * MIB)
    ok(cu.cuMemFree(address))
    assert machine.snapshot(1).used_bytes == 0


@in_child
def test_virtual_memory_lives_until_its_last_mapping_and_reference_and_needs_no_context(machine):
    ok(cu.cuInit(0))
    ok(physical_memory(GIB, Location.CU_MEM_LOCATION_TYPE_HOST_NUMA))
    assert error(physical_memory(MIB)) == "INVALID_VALUE"
    base = int(ok(cu.cuMemAddressReserve(GIB, 0, 0, 0)))
    for offset in 0, 4 * MIB:
        handle = ok(physical_memory(4 * MIB))
        ok(cu.cuMemMap(base + offset, 4 * MIB, 0, handle, 0))
        ok(cu.cuMemRelease(handle))
    retained = ok(cu.cuMemRetainAllocationHandle(base + 5))
    assert machine.snapshot().used_bytes == 8 * MIB

    assert error(cu.cuMemUnmap(base, 6 * MIB)) == error(cu.cuMemAddressFree(base, GIB)) == "INVALID_VALUE"
    ok(cu.cuMemUnmap(base, 8 * MIB))
    assert machine.snapshot().used_bytes == 4 * MIB
    ok(cu.cuMemRelease(retained))
    assert machine.snapshot().used_bytes == 0
    ok(cu.cuMemAddressFree(base, GIB))


@in_child
def test_allocations_fail_or_dawdle_and_a_card_is_lost_on_request(machine):
    open_context()
    machine.fail_allocations(0, 2)
    assert [allocate(1) for _ in range(3)] == ["OUT_OF_MEMORY", "OUT_OF_MEMORY", "SUCCESS"]

    machine.set_allocation_delay(0.05)
    began_s = time.monotonic()
    assert allocate(1) == "SUCCESS"
    assert time.monotonic() - began_s >= 0.05

    machine.set_lost(0, True)
    assert allocate(1) == error(cu.cuCtxSynchronize()) == "UNKNOWN"


@in_child
def test_a_module_takes_the_memory_that_its_image_names_until_it_is_unloaded(machine):
    open_context()
    module = ok(cu.cuModuleLoadData(b"memory=%d" % (63 * MIB)))
    assert held_mib(machine) == 64
    assert error(cu.cuModuleLoadData(b"memory=%d" % (16 * GIB))) == "OUT_OF_MEMORY"
    ok(cu.cuModuleUnload(module))
    assert held_mib(machine) == 0


@in_child
def test_a_library_takes_its_memory_at_its_first_use_in_a_context(machine):
    open_context()
    library = ok(cu.cuLibraryLoadData(b"memory=%d" % (64 * MIB), None, None, 0, None, None, 0))
    kernel = ok(cu.cuLibraryGetKernel(library, b"any"))
    assert held_mib(machine) == 0
    for _ in range(2):
        ok(cu.cuKernelGetFunction(kernel))
    assert held_mib(machine) == 64
    ok(cu.cuDevicePrimaryCtxReset(0))
    assert machine.snapshot().used_bytes == 0
    ok(cu.cuLibraryUnload(library))


@in_child
def test_a_larger_stack_is_paid_for_every_thread_that_the_card_can_hold(machine):
    open_context()
    for stack_bytes, expected_mib in [(5 * 1024, 600), (2 * 1024, 150)]:
        ok(cu.cuCtxSetLimit(cu.CUlimit.CU_LIMIT_STACK_SIZE, stack_bytes))
        assert held_mib(machine) == expected_mib
    ok(cu.cuDevicePrimaryCtxReset(0))
    assert machine.snapshot().used_bytes == 0


@in_child
def test_shared_memory_lives_until_its_last_descriptor_and_import_are_gone(machine):
    open_context()
    kind = cu.CUmemAllocationHandleType.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR
    private = ok(create_shareable(0))
    assert error(cu.cuMemExportToShareableHandle(private, kind, 0)) == "INVALID_VALUE"
    ok(cu.cuMemRelease(private))
    descriptor = ok(cu.cuMemExportToShareableHandle(handle := ok(create_shareable(kind)), kind, 0))
    ok(cu.cuMemRelease(handle))
    imported = ok(cu.cuMemImportFromShareableHandle(descriptor, kind))
    os.close(descriptor)
    ok(cu.cuMemGetInfo())
    assert held_mib(machine) == 64
    ok(cu.cuMemRelease(imported))
    assert held_mib(machine) == 0


def create_shareable(kind):
    properties = cu.CUmemAllocationProp()
    properties.type, properties.location.type = PINNED, Location.CU_MEM_LOCATION_TYPE_DEVICE
    properties.requestedHandleTypes = cu.CUmemAllocationHandleType(kind)
    return cu.cuMemCreate(64 * MIB, properties, 0)


@in_child
def test_a_graph_built_node_by_node_runs_its_kernels_and_reuses_the_addresses_that_it_frees(machine):
    open_context()
    graph, last, addresses = ok(cu.cuGraphCreate(0)), [], set()
    allocation, launch = cu.CUDA_MEM_ALLOC_NODE_PARAMS(), cu.CUDA_KERNEL_NODE_PARAMS()
    allocation.poolProps.allocType, allocation.bytesize = PINNED, 64 * MIB
    allocation.poolProps.location.type = Location.CU_MEM_LOCATION_TYPE_DEVICE
    launch.func, launch.kernelParams = kernel(b"spin"), ((MS,), (ctypes.c_uint64,))
    launch.gridDimX = launch.gridDimY = launch.gridDimZ = 1
    launch.blockDimX = launch.blockDimY = launch.blockDimZ = 1
    for _ in range(3):
        last = [ok(cu.cuGraphAddMemAllocNode(graph, last, len(last), allocation))]
        last = [ok(cu.cuGraphAddKernelNode(graph, last, 1, launch))]
        last = [ok(cu.cuGraphAddMemFreeNode(graph, last, 1, allocation.dptr))]
        addresses.add(int(allocation.dptr))
    assert (ok(cu.cuGraphGetNodes(graph))[1], len(addresses), held_mib(machine)) == (9, 1, 0)
    assert error(cu.cuGraphAddMemFreeNode(graph, last, 1, allocation.dptr)) == "INVALID_VALUE"

    ok(cu.cuGraphLaunch(ok(cu.cuGraphInstantiate(graph, 0)), 0))
    synchronize()
    process = machine.snapshot().processes[0]
    assert (process.kernels_done, process.busy_ns // MS, held_mib(machine)) == (3, 3, 64)
