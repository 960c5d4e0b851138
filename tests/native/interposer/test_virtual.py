"""Virtual memory: its creator pays for as long as anything of its own keeps it alive."""

import itertools
import os
import socket
from pathlib import Path

from cuda.bindings import driver as cu

from fairslice.core.units import GIB, MIB
from tests.native.interposer.allocators import DESCRIPTOR, Location, array_shape, create_physical
from tests.native.interposer.rig import accounted_mib, charged_bytes, forked, in_both_stream_modes, in_tenant
from tests.native.simgpu.client import CONTEXT_BYTES, allocate, error, ok, open_context

SIZE_BYTES = 512 * MIB


def mapped(handle, address=None):
    address = address or int(ok(cu.cuMemAddressReserve(SIZE_BYTES, 0, 0, 0)))
    ok(cu.cuMemMap(address, SIZE_BYTES, 0, handle, 0))
    return address


@in_tenant
def test_memory_is_charged_once_until_its_last_holder_goes_in_whatever_order(machine):
    open_context()
    for order in itertools.permutations(range(4)):
        handle = ok(create_physical(SIZE_BYTES))
        address = mapped(handle)
        holders = [
            (cu.cuMemRelease, handle),
            (cu.cuMemRelease, ok(cu.cuMemRetainAllocationHandle(address))),
            (cu.cuMemUnmap, address, SIZE_BYTES),
            (os.close, ok(cu.cuMemExportToShareableHandle(handle, DESCRIPTOR, 0))),
        ]
        for let_go, *arguments in (holders[index] for index in order):
            assert accounted_mib(machine) == 512
            let_go(*arguments)
        assert accounted_mib(machine) == 0


@in_tenant
def test_a_released_handle_can_be_had_again_from_inside_its_mapping(machine):
    open_context()
    address = mapped(handle := ok(create_physical(SIZE_BYTES)))
    ok(cu.cuMemRelease(handle))
    handle = ok(cu.cuMemRetainAllocationHandle(address + 4096))
    ok(cu.cuMemUnmap(address, SIZE_BYTES))
    assert accounted_mib(machine) == 512
    ok(cu.cuMemRelease(handle))
    assert accounted_mib(machine) == 0


@in_tenant
def test_one_unmap_refunds_every_mapping_that_it_covers(machine):
    open_context()
    start = int(ok(cu.cuMemAddressReserve(3 * SIZE_BYTES, 0, 0, 0)))
    for index in range(3):
        mapped(handle := ok(create_physical(SIZE_BYTES)), start + index * SIZE_BYTES)
        ok(cu.cuMemRelease(handle))
    ok(cu.cuMemUnmap(start + SIZE_BYTES, 2 * SIZE_BYTES))
    assert accounted_mib(machine) == 512


@in_tenant
def test_closed_descriptors_are_noticed_before_anything_is_refused(machine):
    open_context()
    handle = ok(create_physical(GIB))
    descriptor = ok(cu.cuMemExportToShareableHandle(handle, DESCRIPTOR, 0))
    ok(cu.cuMemRelease(handle))
    assert allocate(GIB) == "OUT_OF_MEMORY"
    os.close(descriptor)
    assert allocate(GIB) == "SUCCESS"


def exported():
    """A descriptor that is all that keeps its memory alive."""
    handle = ok(create_physical(SIZE_BYTES))
    descriptor = ok(cu.cuMemExportToShareableHandle(handle, DESCRIPTOR, 0))
    ok(cu.cuMemRelease(handle))
    return descriptor


@in_tenant
def test_memory_is_refunded_though_its_descriptor_s_number_now_stands_for_another_of_the_same_file(machine):
    open_context()
    first, second = exported(), exported()
    assert os.path.sameopenfile(first, second)
    os.dup2(second, first)
    assert accounted_mib(machine) == 512
    os.close(second)
    assert accounted_mib(machine) == 512
    os.close(first)
    assert accounted_mib(machine) == 0


@in_tenant
def test_a_duplicate_or_a_descriptor_in_a_socket_keeps_its_memory_charged(machine):
    open_context()
    ours, theirs = socket.socketpair()
    original = exported()
    duplicate = os.dup(original)
    os.close(original)
    assert exported() == original
    assert accounted_mib(machine) == 1024
    socket.send_fds(ours, [b"!"], [duplicate])
    os.close(duplicate)
    assert accounted_mib(machine) == 1024
    os.close(socket.recv_fds(theirs, 1, 1)[1][0])
    assert accounted_mib(machine) == 512


@in_tenant
def test_exports_leave_no_descriptor_of_the_interposer_s_behind(machine):
    open_context()
    os.close(exported())
    assert accounted_mib(machine) == 0
    before = set(Path("/proc/self/fd").iterdir())
    for _ in range(10):
        os.close(exported())
    assert accounted_mib(machine) == 0
    assert set(Path("/proc/self/fd").iterdir()) == before


@in_tenant
def test_a_process_that_imports_its_own_memory_pays_for_it_until_it_releases_the_import(machine):
    open_context()
    descriptor, _ = exported(), exported()
    handle = ok(cu.cuMemImportFromShareableHandle(descriptor, DESCRIPTOR))
    os.close(descriptor)
    assert accounted_mib(machine) == 1024
    ok(cu.cuMemRelease(handle))
    assert accounted_mib(machine) == 512


@in_tenant
def test_a_call_that_fails_ends_nothing(machine):
    open_context()
    address = mapped(handle := ok(create_physical(SIZE_BYTES)))
    ok(cu.cuMemRelease(handle))
    assert error(cu.cuMemUnmap(address, SIZE_BYTES // 2)) == "INVALID_VALUE"
    assert error(cu.cuMemRelease(handle)) == "INVALID_VALUE"
    assert accounted_mib(machine) == 512
    ok(cu.cuMemUnmap(address, SIZE_BYTES))
    assert accounted_mib(machine) == 0


@in_tenant
def test_a_thread_with_no_context_gets_host_memory_free_and_device_memory_within_the_quota(machine):
    ok(cu.cuInit(0))
    ok(create_physical(8 * GIB, Location.CU_MEM_LOCATION_TYPE_HOST_NUMA))
    assert error(create_physical(3 * MIB, Location.CU_MEM_LOCATION_TYPE_HOST_NUMA)) == "INVALID_VALUE"
    assert error(create_physical(2 * MIB, device=9)) == "INVALID_DEVICE"
    ok(create_physical(2 * GIB, Location.CU_MEM_LOCATION_TYPE_DEVICE_LOCALITY_DOMAIN))
    assert error(create_physical(2 * MIB)) == "OUT_OF_MEMORY"


def import_and_release(channel):
    open_context()
    _, (descriptor,), _, _ = socket.recv_fds(channel, 1, 1)
    address = mapped(handle := ok(cu.cuMemImportFromShareableHandle(descriptor, DESCRIPTOR)))
    os.close(descriptor)
    charges = [charged_bytes()]
    ok(cu.cuMemUnmap(address, SIZE_BYTES))
    ok(cu.cuMemRelease(handle))
    return [*charges, charged_bytes()]


@in_tenant
def test_memory_that_two_ranks_share_is_charged_once(machine):
    ours, theirs = socket.socketpair()
    charges = forked(import_and_release, theirs)
    open_context()
    descriptor = ok(cu.cuMemExportToShareableHandle(ok(create_physical(SIZE_BYTES)), DESCRIPTOR, 0))
    socket.send_fds(ours, [b"!"], [descriptor])
    assert charges() == [2 * CONTEXT_BYTES + SIZE_BYTES] * 2
    assert accounted_mib(machine) == 512


def change_tiles(array, offset, handle=None):
    change, operation = cu.CUarrayMapInfo(), cu.CUmemOperationType
    change.resourceType, change.resource.array = cu.CUresourcetype.CU_RESOURCE_TYPE_ARRAY, array
    change.subresource.sparseLevel.offsetX, change.deviceBitMask = offset, 1
    change.memOperationType = operation.CU_MEM_OPERATION_TYPE_UNMAP
    if handle:
        change.memOperationType, change.memHandle.memHandle = operation.CU_MEM_OPERATION_TYPE_MAP, handle
    ok(cu.cuMemMapArrayAsync([change], 1, 0))


def sparse_array_with_two_tile_pools():
    shape = array_shape(4 * GIB)
    shape.Flags = cu.CUDA_ARRAY3D_SPARSE
    array = ok(cu.cuArray3DCreate(shape))
    for offset in (0, 128):
        handle = ok(create_physical(SIZE_BYTES, usage=cu.CU_MEM_CREATE_USAGE_TILE_POOL))
        change_tiles(array, offset, handle)
        ok(cu.cuMemRelease(handle))
    return array


@in_both_stream_modes
def test_memory_mapped_into_an_array_is_charged_until_it_is_unmapped_or_the_array_ends(machine):
    open_context()
    array = sparse_array_with_two_tile_pools()
    assert accounted_mib(machine) == 1024
    change_tiles(array, 128)
    assert accounted_mib(machine) == 512
    ok(cu.cuArrayDestroy(array))
    assert accounted_mib(machine) == 0

    sparse_array_with_two_tile_pools()
    ok(cu.cuDevicePrimaryCtxReset(0))
    open_context()
    assert accounted_mib(machine) == 0
