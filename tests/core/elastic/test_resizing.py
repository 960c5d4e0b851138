import random
from dataclasses import replace

import pytest

from fairslice.core.allocation.slices import slice_ids
from fairslice.core.devices.gpus import Gpu, Instance
from fairslice.core.elastic import eligibility
from fairslice.core.elastic.eligibility import SwapSpeed
from fairslice.core.elastic.processes import UNHEARD, Obstacle, ProcessMemory, TenantMemory
from fairslice.core.elastic.resizing import resize
from fairslice.core.errors import InputError
from fairslice.core.requests.memory import MemoryRequest, parse_memory
from fairslice.core.shares import Share
from fairslice.core.tenants.elasticity import Allowance
from fairslice.core.tenants.grants import Grant
from fairslice.core.tenants.limits import Limits, limits_text
from fairslice.core.units import GIB, SLICE_BYTES
from tests.tenants import tenant_of_slices

GPU = "GPU-1"
CARD = Gpu(GPU, 0, 0, "model", 80 * GIB)
TENANT = tenant_of_slices("t", 1, 0, tuple(slice_ids(GPU, 16)), 0.05, Share.of_time(0.05))


def asking(tenant, size_gib=0, limit_gib=0, **fields):
    return tenant.with_elasticity(request=MemoryRequest(size_gib * GIB, limit_gib * GIB), **fields)


@pytest.mark.parametrize("seed", range(10))
def test_a_guarantee_never_passes_what_is_free_or_booked_and_never_falls_below_its_use(seed):
    chance, tenant, sizes = random.Random(seed), TENANT, set()
    for _ in range(300):
        if chance.random() < 0.3:
            tenant = asking(tenant, chance.randrange(16), booked_bytes=chance.randrange(20) * GIB)
        before, free_bytes = tenant.quota_bytes[GPU], chance.randrange(8) * GIB
        memory = TenantMemory(chance.random() < 0.7, used_bytes=chance.randrange(before))
        held_to_bytes = tenant.elasticity.shrinking_to_bytes
        tenant, _ = resize(tenant, memory, {GPU: free_bytes}, "", has_controller=True)
        after = tenant.quota_bytes[GPU]
        assert max(4 * GIB, memory.used_bytes) <= after <= before + free_bytes
        assert after <= max(before, tenant.elasticity.booked_bytes)
        assert after >= before or (memory.is_confirmed and held_to_bytes == after)
        assert (tenant.share, tenant.memory_part) == (TENANT.share, TENANT.memory_part)
        sizes.add((after > before) - (after < before))
    assert sizes == {-1, 0, 1}


def test_a_pool_is_billed_for_growth_and_not_for_a_loan():
    tenant = TENANT.with_elasticity(resized_bytes=8 * GIB, allowances=(Allowance(GPU, 16 * GIB, 16 * GIB),))
    assert (tenant.booked_part(GPU), tenant.allowed_bytes(GPU)) == (0.1, 16 * GIB)


def test_mps_refuses_growth_and_processes_of_version_1_hold_up_a_shrink():
    _, status = resize(replace(asking(TENANT, 8), sharing="mps"), TenantMemory(), {GPU: 80 * GIB}, "", False)
    assert status.state == "refused" and "MPS" in status.note
    old = TenantMemory.of([ProcessMemory(7, (GIB,))], {7}, 1, GIB)
    tenant, status = resize(TENANT.with_elasticity(resized_bytes=8 * GIB), old, {}, "", False)
    assert (tenant.quota_bytes[GPU], status.state, old.can_sleep) == (8 * GIB, "waiting", False)


@pytest.mark.parametrize(
    ("revisions", "pids", "stored", "is_confirmed"),
    [
        ([3, 3], {0, 1}, 3, True),
        ([3, 2], {0, 1}, 3, False),
        ([3], {0, 1}, 3, False),
        ([], set(), None, False),
    ],
)
def test_limits_are_confirmed_once_stored_and_in_force_in_every_process(
    revisions, pids, stored, is_confirmed
):
    processes = [ProcessMemory(pid, (0,), revision) for pid, revision in enumerate(revisions)]
    assert TenantMemory.of(processes, pids, stored, 0).is_confirmed is is_confirmed
    assert not UNHEARD.is_confirmed


def test_the_limits_file_alone_gives_back_the_growth_and_the_loan():
    loan = Allowance(GPU, 12 * GIB, 12 * GIB)
    tenant = asking(
        TENANT,
        8,
        16,
        resized_bytes=8 * GIB,
        consents=True,
        ceiling_bytes=16 * GIB,
        allowances=(loan,),
        revision=4,
    )
    limits = Limits.parse(text := limits_text(tenant, None))
    assert limits.grants == (Grant(GPU, 4 * GIB),)
    assert (limits.elasticity.resized_bytes, limits.elasticity.allowances, limits.elasticity.revision) == (
        8 * GIB,
        (loan,),
        5,
    )
    assert [line for line in text.splitlines() if line.startswith(("gpu", "mps"))] == [
        f"gpu {GPU} {12 * GIB}"
    ]


@pytest.mark.parametrize(
    ("limit_gib", "ratio", "recall_s", "ceiling_gib"),
    [(12, 4, 30, 12), (40, 4, 30, 16), (40, 100, 11, 10), (2, 4, 30, 4), (200, 100, 999, 79.75)],
)
def test_a_loan_is_bounded_by_the_limit_the_ratio_the_time_of_a_recall_and_the_gpu(
    limit_gib, ratio, recall_s, ceiling_gib
):
    speed = SwapSpeed(0.5, 1 / GIB, 1 / GIB, 0.5)
    assert (
        eligibility.ceiling_bytes(asking(TENANT, 0, limit_gib), CARD, ratio, speed, recall_s)
        == ceiling_gib * GIB
    )


def test_only_gpus_and_tenants_that_can_sleep_are_eligible():
    cards = [
        {"instance": Instance(GPU, 1, 1, 0.5)},
        {"sharing": "mps"},
        {"sharing": "hybrid"},
        {"integrated": True},
    ]
    assert all(eligibility.gpu_obstacle(replace(CARD, **each), "620.00", False) for each in cards)
    drivers = [("570.86", False), ("580.65", False), ("580.65", True), ("595.1", True)]
    assert [bool(eligibility.gpu_obstacle(CARD, *each)) for each in drivers] == [True, False, True, False]
    tenants = [
        replace(TENANT, granted_bytes=(Grant(GPU, GIB), Grant("GPU-2", GIB))),
        replace(TENANT, share=Share.of_time(0.1, 1, True)),
        TENANT.with_elasticity(in_gang=True),
    ]
    assert all(eligibility.tenant_obstacle(each, Obstacle.NONE) for each in tenants)
    assert not eligibility.tenant_obstacle(TENANT, Obstacle.NONE)


def test_sizes_are_read_as_people_write_them_and_rounded_up_to_slices():
    values = {"gpu-memory-resize": " 1.1 GiB", "gpu-memory-limit": "8G", "gpu-memory-shown": "Limit"}
    assert parse_memory(values) == MemoryRequest(5 * SLICE_BYTES, 30 * SLICE_BYTES, True)


@pytest.mark.parametrize(
    ("values", "words"),
    [
        ({"gpu-memory-resize": "16"}, "gpu-memory-resize: '16' is less than 1Mi"),
        ({"gpu-memory-limit": "16Ti"}, "check the unit"),
        ({"gpu-memory-limit": ""}, "is not a size"),
        ({"gpu-memory-shown": "all"}, "write guarantee or limit"),
        ({"gpu-memory-shown": "limit"}, "set fairslice.io/gpu-memory-limit"),
    ],
)
def test_a_mistake_is_named(values, words):
    with pytest.raises(InputError, match=words):
        parse_memory(values)
