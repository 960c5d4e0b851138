"""Contexts cost memory, and take their blocks with them."""

import random

import pytest
from cuda.bindings import driver as cu

from fairslice.core.units import GIB, MIB
from fairslice.sim.machine.ledger import LIBRARIES
from hack.harness.standalone import Program
from tests.native.interposer.allocators import ALLOCATORS
from tests.native.interposer.rig import QUOTA_BYTES, accounted_mib, in_tenant
from tests.native.simgpu.client import CONTEXT_BYTES, MS, allocate, error, ok, open_context, spin


@in_tenant
def test_each_context_counts_and_one_too_many_is_refused(machine):
    ok(cu.cuInit(0))
    contexts = [ok(cu.cuCtxCreate(None, 0, 0)) for _ in range(QUOTA_BYTES // CONTEXT_BYTES)]
    assert error(cu.cuCtxCreate(None, 0, 0)) == error(cu.cuDevicePrimaryCtxRetain(0)) == "OUT_OF_MEMORY"
    ok(cu.cuCtxDestroy(contexts.pop()))
    open_context()
    assert accounted_mib(machine) == 5 * 300


@in_tenant
def test_a_context_takes_its_own_blocks_with_it_but_not_pools_or_virtual_memory(machine):
    open_context()
    assert allocate(2 * MIB) == "SUCCESS"
    context = ok(cu.cuCtxCreate(None, 0, 0))
    for name in ("plain", "pitched", "managed", "array", "mipmapped-array", "stream-ordered", "virtual"):
        assert ALLOCATORS[name](64 * MIB)[0] == "SUCCESS"
    spin(MS)
    ok(cu.cuCtxDestroy(context))
    assert accounted_mib(machine) == 2 + 2 * 64


@in_tenant
def test_blocks_old_and_new_are_each_refunded_by_their_free_or_by_their_context(machine):
    open_context()
    context = ok(cu.cuCtxCreate(None, 0, 0))
    blocks = [ok(cu.cuMemAlloc(2 * MIB)) for _ in range(700)]
    random.Random(0).shuffle(blocks)
    for block in blocks[:400]:
        ok(cu.cuMemFree(block))
    assert accounted_mib(machine) == 300 + 600
    ok(cu.cuCtxDestroy(context))
    assert accounted_mib(machine) == 0


@in_tenant
def test_the_primary_context_ends_at_its_last_release_or_at_a_reset(machine):
    for _ in range(2):
        open_context()
    assert allocate(GIB) == "SUCCESS"
    ok(cu.cuDevicePrimaryCtxRelease(0))
    assert accounted_mib(machine) == 1024
    for end in (cu.cuDevicePrimaryCtxRelease, cu.cuDevicePrimaryCtxReset):
        spin_once = ok(cu.cuModuleGetFunction(ok(cu.cuModuleLoadData(b"any")), b"any"))
        ok(cu.cuLaunchKernel(spin_once, 1, 1, 1, 1, 1, 1, 0, 0, 0, 0))
        ok(end(0))
        open_context()
        assert accounted_mib(machine) == 0
        assert allocate(GIB) == "SUCCESS"


@in_tenant
def test_an_attached_context_ends_at_its_last_detach(machine):
    open_context()
    context = ok(cu.cuCtxCreate(None, 0, 0))
    assert allocate(GIB) == "SUCCESS"
    ok(cu.cuCtxAttach(0))
    for expected_mib in (1324, 0):
        ok(cu.cuCtxDetach(context))
        assert accounted_mib(machine) == expected_mib


@in_tenant
def test_green_contexts_share_the_primary_context_and_its_charge(machine):
    ok(cu.cuInit(0))
    resource = ok(cu.cuDeviceGetDevResource(0, cu.CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM))
    description = ok(cu.cuDevResourceGenerateDesc([resource], 1))
    flags = cu.CUgreenCtxCreate_flags.CU_GREEN_CTX_DEFAULT_STREAM
    first, second = (ok(cu.cuGreenCtxCreate(description, 0, flags)) for _ in range(2))
    ok(cu.cuCtxSetCurrent(ok(cu.cuCtxFromGreenCtx(first))))
    assert allocate(GIB) == "SUCCESS"
    ok(cu.cuGreenCtxDestroy(second))
    assert accounted_mib(machine) == 1024
    ok(cu.cuGreenCtxDestroy(first))
    open_context()
    assert accounted_mib(machine) == 0


@pytest.mark.slow
@pytest.mark.parametrize(("threads", "calls"), [(1, 1_000_000), (8, 200_000)])
def test_after_random_calls_mistakes_and_resets_the_count_is_the_cards(tenant, build, threads, calls):
    churner = build("churner", str(LIBRARIES / "libcuda.so.1"), "-lpthread")
    program = Program([churner, str(threads), str(calls)], tenant.environment)
    try:
        charges = []
        while charged := program.hear():
            assert charged == tenant.machine.snapshot().process(program.pid).memory_bytes <= QUOTA_BYTES
            charges.append(charged)
            tenant.machine.fail_allocations(0, 10)
            program.tell()
    finally:
        tenant.machine.fail_allocations(0, 0)
        program.end()
    assert max(charges) > 0.8 * QUOTA_BYTES
    assert charges[-1] == CONTEXT_BYTES
