"""What the arbiter counts beside the time that it charges, in the model."""

import json

import pytest

from fairslice.core.accounting.meter import MAX_ENDED, Meter
from fairslice.core.shares import Share
from fairslice.core.tenants.tenant import Owner
from fairslice.core.tenants.usage import KERNEL_BOUNDS_NS, Histogram, Usage
from fairslice.core.units import MS, SECOND
from tests.core.arbitration.modelled import LAUNCH_BOUND, model, tenant
from tests.tenants import tenant_of_slices

SECONDS = 3


def usages(*tenants):
    world = model(tenants, SECONDS)
    return [world.usages[name] for name in world.run()]


def parts(counted, field):
    return [getattr(usage, field) / SECOND / SECONDS for usage in counted]


def test_a_tenant_is_entitled_to_its_part_among_those_with_work_and_to_nothing_while_idle():
    counted = usages(tenant(0.2), tenant(0.6, active=[[0, SECONDS / 2]]))
    assert parts(counted, "entitled_ns") == pytest.approx([(0.25 + 1) / 2, 0.75 / 2], abs=0.01)
    assert parts(counted, "gpu_ns") == pytest.approx(parts(counted, "entitled_ns"), abs=0.02)


def test_a_tenant_that_cannot_fill_its_share_shows_no_drift():
    counted = usages(tenant(0.7, **LAUNCH_BOUND), tenant(0.3))
    assert parts(counted, "entitled_ns")[0] < 0.5
    assert parts(counted, "gpu_ns") == pytest.approx(parts(counted, "entitled_ns"), abs=0.05)


def test_a_turn_with_a_guest_is_billed_once():
    world = model([tenant(0.5, **LAUNCH_BOUND), tenant(0.5, kernelUs=20_000)], SECONDS)
    billed = sum(outcome.billed for outcome in world.run().values())
    assert world.utilisation - 0.01 < billed < world.utilisation + 0.001


def test_time_held_by_a_limit_is_told_from_time_waited_for_others():
    (alone,) = usages(tenant(0.3, timeLimit=0.3))
    assert parts([alone], "throttled_ns") == pytest.approx([0.7], abs=0.02)
    assert not alone.hand_overs.counts
    crowded = usages(tenant(0.2, timeLimit=0.9), tenant(0.8))
    assert parts(crowded, "wait_ns") == pytest.approx([0.8, 0.2], abs=0.02)
    assert parts(crowded, "throttled_ns") == pytest.approx([0, 0], abs=0.02)


@pytest.mark.parametrize("shares", [(0.7, 0.3), (0.2, 0.8)])
def test_time_lost_in_a_shared_turn_is_waiting_and_a_tenants_own_gaps_are_not(shares):
    """Profiles rest on this: with its waiting taken out, each is as busy as it is alone."""
    counted = usages(tenant(shares[0], **LAUNCH_BOUND), tenant(shares[1]))
    alone = [usage.gpu_ns / (SECONDS * SECOND - usage.wait_ns) for usage in counted]
    assert alone == pytest.approx([0.4, 1], abs=0.05)


def test_a_hand_over_lasts_as_long_as_the_holders_work():
    short, long = usages(tenant(0.5, kernelUs=100), tenant(0.5, kernelUs=50_000))
    assert short.hand_overs.sum_ns / sum(short.hand_overs.counts) < 3 * MS
    assert long.hand_overs.sum_ns / sum(long.hand_overs.counts) == pytest.approx(40 * MS, rel=0.2)


def test_usage_adds_up_over_time_and_survives_json():
    kernel = Histogram.of(MS, KERNEL_BOUNDS_NS)
    early = Usage(kernels=kernel, refusals=1, refused_bytes=7, used_at_refusal_bytes=8, used_bytes=9)
    total = Usage().then(early).then(Usage(kernels=kernel, used_bytes=2, context_bytes=1))
    assert total.kernels == ((0, 0, 2, 0, 0, 0, 0, 0), 2 * MS)
    assert (total.refused_bytes, total.used_at_refusal_bytes, total.peak_bytes, total.used_bytes) == (
        7,
        8,
        9,
        2,
    )
    assert Usage.from_json(json.loads(json.dumps(total.as_json()))) == total


def test_of_a_storm_of_ended_containers_only_the_latest_keep_their_series():
    meter, count = Meter(), MAX_ENDED + 500
    for n in range(count):
        owner = Owner("jobs", f"job-{n}", "main")
        meter.retire(
            tenant_of_slices(str(n), n, 0, ("GPU-0::0",), 0.1, Share.of_time(0.1), owner=owner), now_s=n / 100
        )
    meter.expire([], now_s=count / 100)
    assert [account.pod for account in meter.read([])] == [f"job-{n}" for n in range(500, count)]


def test_a_tenant_whose_limit_sets_its_part_is_throttled_even_beside_a_neighbour():
    capped, _ = usages(tenant(0.1, timeLimit=0.1, bursts={"workMs": 30, "pauseMs": 20}), tenant(0.5))
    assert 0.9 * capped.wait_ns < capped.throttled_ns <= capped.wait_ns
