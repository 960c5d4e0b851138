"""Properties of the fair queue over random mixes of tenants, in virtual time."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fairslice.core.shares import Share, divide
from fairslice.core.units import MS
from tests.core.arbitration.modelled import busy, entitled, run, tenant
from tests.core.arbitration.waterfill import water_fill

pytestmark = pytest.mark.slow


@st.composite
def claims(draw, most=6):
    """Guarantees that add up to at most 1, each with a weight and perhaps a limit."""
    parts = draw(st.lists(st.integers(0, 10), min_size=1, max_size=most))
    whole = sum(parts) + draw(st.integers(1 if sum(parts) == 0 else 0, 10))
    made = []
    for part in parts:
        share = part / whole
        limit = draw(st.sampled_from([1, 1, share, share + 0.1, share + 0.3]))
        weight = draw(st.sampled_from([max(share, 0.01), 0.1, 1]))
        made.append(tenant(share, timeLimit=min(1, max(limit, 0.02)), weight=weight))
    return made


@st.composite
def saturating_mixes(draw):
    shapes = st.fixed_dictionaries(
        {
            "kernelUs": st.sampled_from([500, 1000, 3000, 10_000]),
            "processes": st.sampled_from([1, 1, 3]),
            "depth": st.sampled_from([4000, 8]),
        }
    )
    return [claim | draw(shapes) for claim in draw(claims())]


@settings(max_examples=30)
@given(saturating_mixes())
def test_time_is_divided_as_water_filling_says_whatever_the_programs_do(tenants):
    outcomes = run(tenants, seconds=6)
    assert [each.received for each in outcomes] == pytest.approx(entitled(tenants), abs=0.02)


@settings(max_examples=10)
@given(claims(most=4), st.data())
def test_a_tenant_that_slept_comes_back_with_no_credit_and_no_debt(tenants, data):
    sleeper = data.draw(st.integers(0, len(tenants) - 1))
    tenants[sleeper]["active"] = [[0, 1], [3, 6]]
    outcomes = run(tenants, seconds=6)

    def between(start_s, end_s):
        bins = slice(round(start_s / 6 * 200), round(end_s / 6 * 200))
        return [sum(each.timeline[bins]) / len(each.timeline[bins]) for each in outcomes]

    demands = [0 if place == sleeper else 1 for place in range(len(tenants))]
    assert between(1.05, 3) == pytest.approx(entitled(tenants, demands=demands), abs=0.02)
    assert between(3, 4.5) == pytest.approx(entitled(tenants), abs=0.025)


@given(claims(most=12))
def test_the_products_own_arithmetic_agrees_with_water_filling(tenants):
    shares = {
        n: Share(each["timeShare"], each["weight"], each["timeLimit"]) for n, each in enumerate(tenants)
    }
    columns = [
        [getattr(share, name) for share in shares.values()] for name in ("guarantee", "weight", "limit")
    ]
    assert list(divide(shares).values()) == pytest.approx(water_fill(*columns), abs=1e-9)


@pytest.mark.parametrize("kernels_us", [(100, 100_000), (100_000, 100), (5000, 5000), (100_000, 100_000)])
@pytest.mark.parametrize("processes", [(1, 1), (4, 1)])
def test_caps_of_30_and_70_hold_for_any_kernel_length_and_number_of_processes(kernels_us, processes):
    tenants = [
        tenant(cap, timeLimit=cap, kernelUs=kernel_us, processes=count)
        for cap, kernel_us, count in zip((0.3, 0.7), kernels_us, processes, strict=True)
    ]
    seconds = 30 if min(kernels_us) > 100 else 12
    assert [each.received for each in run(tenants, seconds)] == pytest.approx([0.3, 0.7], abs=0.03)


def test_a_lone_tenant_borrows_everything_unless_it_has_a_limit():
    assert busy(run([tenant(0.1)], seconds=2)) > 0.995
    (capped,) = run([tenant(0.1, timeLimit=0.3)], seconds=2)
    assert capped.received == pytest.approx(0.3, abs=0.01)
    assert capped.longest_stall_ns < 40 * MS  # it is slowed evenly, not stopped for long stretches


def test_a_guarantee_is_back_within_25_ms_of_its_tenant():
    _, woken = run([tenant(0.1), tenant(0.9, active=[[1, 2]])], seconds=2)
    assert woken.timeline[100] + woken.timeline[101] + woken.timeline[102] > 0.5  # bins of 10 ms


def test_a_ten_second_kernel_is_repaid():
    hog, neighbour = run([tenant(0.5, kernelUs=10e6), tenant(0.5)], seconds=60)
    assert hog.received == pytest.approx(0.5, abs=0.09)  # within one kernel's half
    assert neighbour.longest_stall_ns < 1100 * MS


def test_no_share_means_best_effort_and_not_starvation():
    best_effort, _ = run([tenant(0), tenant(0.5)], seconds=10)
    assert best_effort.received == pytest.approx(0.5 * 0.01 / 0.51, abs=0.003)


def test_a_gpu_is_not_kept_empty_for_an_owner_that_has_gone_idle_while_it_was_late():
    _, borrower = run([tenant(1, active=[[0.05, 0.5]]), tenant(0, kernelUs=200_000)], seconds=3)
    assert min(borrower.timeline[100:]) > 0.95
