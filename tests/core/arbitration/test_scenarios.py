"""Scenarios that tell sharing schemes apart, in virtual time. Each has a bound on the share error, in points,
and on the busy time as a part of the bare driver's."""

import itertools
import random
import statistics

import pytest

from tests.core.arbitration.modelled import LAUNCH_BOUND, busy, entitled, error_points, run, tenant

pytestmark = pytest.mark.slow

SATURATING = {
    "1:2:4 with deep queues": (
        [tenant(0.1, kernelUs=50_000), tenant(0.2), tenant(0.4, kernelUs=10)],
        1.2,
        0.98,
    ),
    "1:2:4 with a sync after every kernel": (
        [tenant(0.1, kernelUs=50_000, depth=1), tenant(0.2, depth=1), tenant(0.4, kernelUs=500, depth=1)],
        2.2,
        0.96,
    ),
    "weights unlike guarantees": (
        [tenant(0.1, weight=4, kernelUs=50_000), tenant(0.2, weight=2), tenant(0.3, weight=1)],
        1.1,
        0.98,
    ),
    "caps": (
        [tenant(0.1, timeLimit=0.15, kernelUs=20_000), tenant(0.2, timeLimit=0.3), tenant(0.2)],
        1.1,
        0.98,
    ),
    "one process against 16": ([tenant(0.3), tenant(0.3, processes=16)], 1.7, 0.97),
    "32 tenants": ([tenant(0.0125 * (1 + place % 4)) for place in range(32)], 1.1, 0.98),
    "a kernel whose length varies unseen": (
        [tenant(share, kernelUs=5000, kernelSpread=0.98) for share in (0.1, 0.2, 0.4)],
        1.0,
        0.98,
    ),
}
LAUNCH_BOUND_MIXES = {
    "two": ([tenant(0.5, **LAUNCH_BOUND)] * 2, 1.1, 0.95),
    "three, equal": ([tenant(0.3, **LAUNCH_BOUND)] * 3, 1.2, 0.93),
    "three, 1:2:4": ([tenant(share, **LAUNCH_BOUND) for share in (0.1, 0.2, 0.4)], 3.2, 0.84),
    "beside a saturating one": ([tenant(0.5, **LAUNCH_BOUND), tenant(0.5)], 2.1, 0.95),
}


def check(tenants, worst_error, least_busy, seconds, demands=None):
    outcomes = run(tenants, seconds)
    assert error_points(tenants, outcomes, demands) <= worst_error
    assert busy(outcomes) / busy(run(tenants, 1, bare=True)) >= least_busy


@pytest.mark.parametrize("name", SATURATING)
def test_saturating_tenants_get_their_shares_and_waste_nothing(name):
    check(*SATURATING[name], seconds=10)


def test_the_bare_driver_fails_the_same_check():
    tenants, _, _ = SATURATING["1:2:4 with deep queues"]
    assert error_points(tenants, run(tenants, 2, bare=True)) > 20


@pytest.mark.parametrize("name", LAUNCH_BOUND_MIXES)
def test_launch_bound_tenants_fill_each_others_gaps(name):
    tenants = LAUNCH_BOUND_MIXES[name][0]
    check(*LAUNCH_BOUND_MIXES[name], seconds=10, demands=[0.4 if "gapUs" in each else 1 for each in tenants])


def test_a_guest_keeps_to_its_limit_whatever_its_hosts_pay_for():
    capped = tenant(0.17, timeLimit=0.22)
    hosts = [tenant(0.48, bursts={"workMs": 5, "pauseMs": 10}), *[tenant(0.01, kernelUs=416, gapUs=820)] * 2]
    assert run([capped, *hosts, tenant(0.11), tenant(0.19, kernelUs=3000)], 3)[0].received < 0.23


def test_a_tenant_whose_gaps_often_end_its_turn_keeps_its_guarantee():
    halting = tenant(0.8, kernelUs=300, gapUs=900)
    assert run([halting, tenant(0.2)], 5)[0].received > 0.8 * busy(run([halting], 2))


def test_without_guests_they_lose_half_their_throughput():
    tenants = [tenant(0.5, **LAUNCH_BOUND)] * 2
    assert busy(run(tenants, 2, guests=False)) == pytest.approx(0.4, abs=0.02)


def test_a_tenant_that_syncs_after_every_small_kernel_keeps_its_part_of_its_own_speed():
    chatty = tenant(0.5, kernelUs=104, gapUs=150, depth=1)
    tenants = [chatty, tenant(0.5)]
    promised, outcomes = 0.5 * busy(run([chatty], 1, bare=True)), run(tenants, 5)
    assert outcomes[0].received > 0.93 * promised
    assert run(tenants, 1, bare=True)[0].received < 0.3 * promised
    assert busy(outcomes) > 0.70


@pytest.mark.parametrize(("shortest_s", "longest_s", "worst_error"), [(0.4, 1.5, 1.7), (0.07, 0.3, 7.2)])
def test_idle_time_is_lent_and_taken_back_between_bursts(shortest_s, longest_s, worst_error):
    rng, tenants = random.Random(1), []
    for share in (0.1, 0.2, 0.4):
        edges = list(itertools.accumulate(rng.uniform(shortest_s, longest_s) for _ in range(200)))
        tenants.append(tenant(share, depth=4, active=list(zip(edges[::2], edges[1::2], strict=True))))
    due = [
        entitled(tenants, demands=[any(a <= ms / 1000 < b for a, b in each["active"]) for each in tenants])
        for ms in range(0, 10_000, 10)
    ]
    outcomes, means = run(tenants), list(map(statistics.fmean, zip(*due, strict=True)))
    assert [each.received for each in outcomes] == pytest.approx(means, abs=worst_error / 100)
    assert busy(outcomes) / busy(run(tenants, bare=True)) >= 0.98


@pytest.mark.parametrize("shares", [(0.5, 0.5), (0.25, 0.75)])
def test_two_jobs_whose_ranks_wait_for_each_other_share_two_gpus(shares):
    check([tenant(share, gpus=[0, 1]) for share in shares], worst_error=1.4, least_busy=0.97, seconds=5)


def test_a_job_that_spans_two_gpus_is_not_starved_by_those_on_each():
    tenants = [tenant(0.5, gpus=[0, 1]), tenant(0.25, gpus=[0]), tenant(0.5, gpus=[1])]
    assert [each.received for each in run(tenants, 5)] == pytest.approx([0.5] * 3, abs=0.02)


@pytest.mark.parametrize(("kernel_us", "worst_ratio"), [(1000, 1.2), (5000, 1.6), (50_000, 3.3)])
def test_latency_sensitive_requests_go_first(kernel_us, worst_ratio):
    server = tenant(0.3, latencySensitive=True, requests={"perSecond": 30})
    tenants = [server, *[tenant(0.3, kernelUs=kernel_us)] * 2]

    def p95_ns(outcomes):
        return statistics.quantiles(outcomes[0].latencies_ns, n=20)[-1]

    alone_ns, outcomes = p95_ns(run([server], 20, bare=True)), run(tenants, 20)
    assert p95_ns(outcomes) / alone_ns < worst_ratio
    assert p95_ns(run(tenants, 20, bare=True)) / alone_ns > 4
    assert busy(outcomes) > 0.96


def test_latency_sensitivity_buys_no_more_than_the_share():
    greedy, _ = run([tenant(0.2, latencySensitive=True), tenant(0.8)], 10)
    assert greedy.received == pytest.approx(0.2, abs=0.03)  # and its one burst of 250 ms
