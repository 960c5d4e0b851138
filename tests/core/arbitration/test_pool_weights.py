"""Spare time on a GPU goes by pool, in virtual time."""

import statistics

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fairslice.core.arbitration.lag import LagAccount, Parts
from fairslice.core.shares import Share, divide
from fairslice.core.units import MS
from tests.core.arbitration.modelled import LAUNCH_BOUND, busy, run, tenant
from tests.core.arbitration.waterfill import water_fill

GPU = frozenset(["0"])


def entitled(shares, awake):
    """Water-filling twice over: among the pools, and then within each."""
    pools = {share.pool: share.pool_weight for share in shares}
    ceilings = [share.limit * wants for share, wants in zip(shares, awake, strict=True)]
    places = [[n for n, share in enumerate(shares) if share.pool == pool] for pool in pools]
    floors = [sum(min(shares[n].guarantee, ceilings[n]) for n in each) for each in places]
    parts = water_fill(floors, pools.values(), [sum(ceilings[n] for n in each) for each in places])
    due = {}
    for each, part in zip(places, parts, strict=True):
        columns = zip(*((shares[n].guarantee, shares[n].weight, ceilings[n]) for n in each), strict=True)
        due |= zip(each, water_fill(*columns, capacity=part + 1e-12), strict=True)
    return [due[n] for n in range(len(shares))]


@st.composite
def mixes(draw):
    weights = {pool: draw(st.sampled_from([0.1, 1, 3, 10])) for pool in "abc"}
    shares = []
    for _ in range(draw(st.integers(3, 7))):
        pool, part = draw(st.sampled_from("abc")), draw(st.sampled_from([0, 0.02, 0.05, 0.14]))
        limit = draw(st.sampled_from([1, 1, max(part, 0.02), part + 0.1, part + 0.3]))
        shares.append(Share(part, max(part, 0.01), limit, pool=pool, pool_weight=weights[pool]))
    return shares


class Bench:
    """Lags alone: the latest tenant has a turn of 1 ms, and fills it exactly."""

    def __init__(self, shares):
        self.claims = [LagAccount(share, GPU) for share in shares]

    def received(self, awake, turns=3000):
        parts, counts = Parts(), dict.fromkeys(self.claims, 0)
        for claim, wants in zip(self.claims, awake, strict=True):
            claim.active = wants
        for _ in range(turns):
            rates = parts.assign(self.claims)
            eligible = [claim for claim in self.claims if claim.active and not claim.capped]
            latest = max(eligible, key=lambda claim: claim.late_ns, default=None)
            for claim, rate in zip(self.claims, rates, strict=True):
                claim.elapse(MS, rate, MS * (claim is latest), MS * (claim is latest))
                claim.advance_for_free(MS * (not claim.active))
                counts[claim] += claim is latest
        return [count / turns for count in counts.values()]


@pytest.mark.slow
@settings(max_examples=20)
@given(mixes(), st.data())
def test_the_queue_agrees_with_water_filling_as_tenants_sleep_wake_and_reach_their_limits(shares, data):
    bench, some = Bench(shares), [data.draw(st.booleans()) for _ in shares]
    for awake in (some, [True] * len(shares)):
        assert bench.received(awake) == pytest.approx(entitled(shares, awake), abs=0.01)


@given(mixes())
def test_the_products_own_arithmetic_agrees_too(shares):
    expected = entitled(shares, [True] * len(shares))
    parts = divide(dict(enumerate(shares)))
    assert [parts[n] for n in range(len(shares))] == pytest.approx(expected, abs=1e-9)


def test_a_tenant_moves_to_its_pool_once_that_is_known_and_follows_its_weight():
    bench, awake = Bench([Share.of_time(0)] * 4), [True] * 4
    assert bench.received(awake, 1000) == pytest.approx([0.25] * 4, abs=0.01)
    for weight, part in ((1, 0.5), (1e6, 1), (0.001, 0), (3, 0.75)):
        bench.claims[0].change_share(Share(0, 0.01, pool="a", pool_weight=weight))
        assert bench.received(awake, 1000)[0] == pytest.approx(part, abs=0.01)


def modelled(tenants, seconds=3, **weights):
    return run(tenants, seconds, pools=[{"name": name, "weight": weight} for name, weight in weights.items()])


@pytest.mark.parametrize("program", [{}, LAUNCH_BOUND], ids=["saturating", "launch-bound"])
def test_more_pods_win_a_pool_nothing(program):
    def part(pods):
        return busy(
            modelled([tenant(0, pool="b"), *[tenant(0, pool="a", **program)] * pods], 6, a=1, b=3)[1:]
        )

    assert 0.15 < part(8) < part(1) + 0.01 < 0.27


def test_what_a_pools_idle_or_capped_tenants_leave_goes_first_to_its_others():
    tenants = [tenant(0.1, pool="a", timeLimit=0.1), tenant(0.2, pool="a", active=[[1.5, 3]])]
    outcomes = modelled([*tenants, tenant(0.1, pool="a"), tenant(0.2, pool="b")], a=1, b=1)
    halves = [
        [statistics.fmean(each.timeline[start : start + 100]) for each in outcomes] for start in (0, 100)
    ]
    assert halves[0] == pytest.approx([0.1, 0, 0.4, 0.5], abs=0.02)
    assert halves[1] == pytest.approx([0.1, 0.333, 0.167, 0.4], abs=0.02)


def test_a_guest_from_the_same_pool_does_not_eat_its_hosts_part():
    tenants = [tenant(0.05, pool="a", **LAUNCH_BOUND), tenant(0.05, pool="a"), tenant(0.05, pool="b")]
    host, guest, _ = modelled(tenants, a=1, b=1)
    assert host.received == pytest.approx(guest.received, abs=0.02)


def test_a_job_on_two_gpus_counts_for_its_pool_on_each():
    tenants = [tenant(0.1, pool="a", gpus=[0, 1]), tenant(0.1, pool="b"), tenant(0.1, pool="b", gpus=[1])]
    assert [each.received for each in modelled(tenants, a=3, b=1)] == pytest.approx([0.7, 0.3, 0.3], abs=0.02)
