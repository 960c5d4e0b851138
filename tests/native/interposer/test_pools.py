"""Stream-ordered allocation: a process pays for what its pools hold."""

import os

from cuda.bindings import driver as cu

from fairslice.core.units import GIB, MIB
from hack.cluster.waiting import wait_until
from tests.native.interposer.allocators import Location, free_in_stream, hoarding, pool_properties
from tests.native.interposer.rig import (
    QUOTA_BYTES,
    accounted_mib,
    in_both_stream_modes,
    in_tenant,
    peak_bytes,
)
from tests.native.simgpu.client import MS, allocate, error, ok, open_context, spin, synchronize


def default_pool():
    return ok(cu.cuDeviceGetDefaultMemPool(0))


def fill_and_drain_the_pool():
    open_context()
    ok(free_in_stream(ok(cu.cuMemAllocAsync(GIB, 0))))


@in_both_stream_modes
def test_a_pool_is_charged_once_for_what_it_holds_however_its_blocks_cycle(machine):
    open_context()
    for pool in (default_pool(), ok(cu.cuMemPoolCreate(pool_properties()))):
        hoarding(pool)
        for _ in range(20):
            blocks = [ok(cu.cuMemAllocFromPoolAsync(100 * MIB, pool, 0)) for _ in range(10)]
            ok(cu.cuMemFree(blocks.pop()))
            for block in blocks:
                ok(cu.cuMemFreeAsync(block, 0))
        synchronize()
        assert accounted_mib(machine) == 1024
        ok(cu.cuMemPoolTrimTo(pool, 0))
        assert accounted_mib(machine) == 0


@in_tenant
def test_idle_pools_are_trimmed_before_anything_is_refused(machine):
    open_context()
    hoarding(default_pool())
    fill_and_drain_the_pool()
    assert allocate(1536 * MIB) == "SUCCESS"
    assert accounted_mib(machine) == 1536


def test_what_an_idle_process_s_pool_gave_back_becomes_free_for_its_siblings(admit):
    tenant = admit("--memory 2Gi")
    sibling = tenant.process()
    tenant.first.call(fill_and_drain_the_pool)
    sibling.call(open_context)
    wait_until("the pool is refunded", lambda: sibling.call(allocate, GIB) == "SUCCESS")


@in_both_stream_modes
def test_a_free_that_is_still_queued_serves_the_next_allocation(machine):
    open_context()
    block = ok(cu.cuMemAllocAsync(GIB, 0))
    spin(60_000 * MS)
    ok(cu.cuMemFreeAsync(block, 0))
    ok(cu.cuMemAllocAsync(1536 * MIB, 0))
    assert accounted_mib(machine) == 1536
    assert peak_bytes(machine) <= QUOTA_BYTES


@in_tenant
def test_a_pool_that_grows_although_it_has_spare_room_is_refused_and_shrunk(machine):
    open_context()
    may_wait = cu.CUmemPool_attribute.CU_MEMPOOL_ATTR_REUSE_ALLOW_INTERNAL_DEPENDENCIES
    ok(cu.cuMemPoolSetAttribute(default_pool(), may_wait, 0))
    busy, other = (ok(cu.cuStreamCreate(0)) for _ in range(2))
    block = ok(cu.cuMemAllocAsync(GIB, busy))
    spin(60_000 * MS, stream=busy)
    ok(cu.cuMemFreeAsync(block, busy))
    assert error(cu.cuMemAllocAsync(GIB, other)) == "OUT_OF_MEMORY"
    assert accounted_mib(machine) == 1024
    ok(cu.cuMemAllocAsync(512 * MIB, other))
    assert accounted_mib(machine) == 1536


@in_tenant
def test_a_destroyed_pool_is_charged_until_its_last_block_is_freed(machine):
    open_context()
    pool = ok(cu.cuMemPoolCreate(pool_properties()))
    blocks = [ok(cu.cuMemAllocFromPoolAsync(256 * MIB, pool, 0)) for _ in range(2)]
    ok(cu.cuMemPoolDestroy(pool))
    for expected_mib in (512, 0):
        ok(cu.cuMemFree(blocks.pop()))
        assert accounted_mib(machine) == expected_mib


@in_tenant
def test_a_pool_can_come_and_go_in_a_process_that_has_no_context(machine):
    ok(cu.cuInit(0))
    ok(cu.cuMemPoolDestroy(ok(cu.cuMemPoolCreate(pool_properties()))))
    assert os.getpid() not in [process.pid for process in machine.snapshot().processes]


@in_tenant
def test_a_pool_of_host_memory_is_not_charged(machine):
    open_context()
    pool = ok(cu.cuMemPoolCreate(pool_properties(location=Location.CU_MEM_LOCATION_TYPE_HOST)))
    ok(cu.cuMemAllocFromPoolAsync(8 * GIB, pool, 0))
    assert accounted_mib(machine) == 0


@in_both_stream_modes
def test_either_free_takes_either_kind_of_pointer_and_unknown_ones_reach_the_driver(machine):
    open_context()
    ok(free_in_stream(ok(cu.cuMemAlloc(GIB))))
    ok(cu.cuMemFree(ok(cu.cuMemAllocAsync(GIB, 0))))
    ok(cu.cuMemFree(0))
    assert error(cu.cuMemFree(4096)) == error(cu.cuMemFreeAsync(4096, 0)) == "INVALID_VALUE"
    synchronize()
    assert accounted_mib(machine) == 0
