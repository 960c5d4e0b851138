"""The hybrid, in the model. Work is judged by the modelled GPU."""

import itertools
import random

import pytest

from fairslice.core.arbitration.hybrid import BEHIND_NS
from fairslice.core.arbitration.lag import UNMATCHED_NS
from fairslice.core.arbitration.protocol import KernelTotals
from fairslice.core.shares import Share
from fairslice.core.units import MS, SECOND
from fairslice.sim.gpu.process import Process
from tests.core.arbitration.modelled import LAUNCH_BOUND, busy, model, run, tenant

NARROW = {"width": 0.2}
HUNGRY = {"width": 0.2, "bandwidth": 1}  # the grid shows room that the memory does not have
SERVER = {"latencySensitive": True, "requests": {"workMs": 5, "perSecond": 20}, "kernelUs": 500, "width": 0.2}
BURSTY = {"bursts": {"workMs": 40, "pauseMs": 60}}


def hybrid(tenants, seconds=1, **settings):
    return run(tenants, seconds, sharing="hybrid", **settings)


def received(outcomes):
    return [outcome.received for outcome in outcomes]


def trials_s(tenants, seconds):
    """When all the tenants began to run side by side."""
    world, together = model(tenants, seconds, sharing="hybrid"), []
    for step in range(seconds * 500):
        world.clock.run_until(step * 2 * MS)
        together.append(any(len(party) == len(tenants) for party in world._turns._selection.parties))
    return [step / 500 for step, (was, now) in enumerate(itertools.pairwise(together)) if now and not was]


@pytest.mark.parametrize("guests", [True, False])
def test_narrow_tenants_run_side_by_side_and_need_no_share_for_it(guests):
    outcomes = hybrid([tenant(0.6, **NARROW), tenant(0.3, **NARROW), tenant(0, **NARROW)], guests=guests)
    assert min(received(outcomes)) > 0.85


def test_wide_tenants_get_turns_alone_and_their_exact_shares():
    tenants = [tenant(0.1), tenant(0.2), tenant(0.4)]
    assert received(hybrid(tenants, 2)) == pytest.approx([1 / 7, 2 / 7, 4 / 7], abs=0.01)
    assert not trials_s(tenants[:2], 1)


@pytest.mark.slow
@pytest.mark.parametrize(
    "tenants", [[tenant(0.5, **LAUNCH_BOUND)] * 2, [tenant(0.8, **LAUNCH_BOUND), tenant(0.2)]]
)
def test_wide_tenants_that_leave_gaps_have_them_filled_as_under_turns(tenants):
    assert busy(hybrid(tenants, 5)) > 0.97 * busy(run(tenants, 5))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("share", "neighbours"),
    [(0.8, [tenant(0.2, width=0.3)]), (0.6, [tenant(0.2, width=0.7, kernelUs=20_000)] * 2)],
)
def test_a_tenant_that_often_falls_idle_keeps_its_guarantee(share, neighbours):
    halting = tenant(share, kernelUs=300, gapUs=900, width=0.3)
    assert hybrid([halting, *neighbours], 5)[0].received > share * busy(run([halting], 2))


@pytest.mark.parametrize("width", [0.2, 1])
def test_a_newcomer_does_not_pay_for_its_pool_mates_free_rides(width):
    pools = [{"name": "a", "weight": 2}, {"name": "b"}]
    tenants = [tenant(0, pool="a", **NARROW), tenant(0, pool="b", **NARROW)]
    tenants += [tenant(0, pool="b", width=width, bandwidth=1, active=[[1, 3]])]
    assert hybrid(tenants, 3, pools=pools)[2].received > run(tenants, 3, pools=pools)[2].received


def test_a_party_does_not_take_the_spare_time_of_one_that_is_left_out():
    pair = [tenant(0.25, timeLimit=0.3, width=0.8, pool="a")] * 2
    tenants, pools = [*pair, tenant(0, bandwidth=1, pool="b")], [{"name": "a"}, {"name": "b"}]
    assert hybrid(tenants, 3, pools=pools)[2].received > run(tenants, 3, pools=pools)[2].received - 0.02


def test_kernels_that_vary_are_not_taken_for_contention():
    assert busy(hybrid([tenant(0.5, **NARROW, kernelUs=5000, kernelSpread=1)] * 2, 10)) > 1.85


def test_a_limit_holds_with_kernels_that_outlast_a_drain():
    capped = tenant(0.2, timeLimit=0.3, **NARROW, kernelUs=2e6)
    outcomes = hybrid([capped, tenant(0.3, **NARROW, kernelUs=5000)], 27)
    assert outcomes[0].received < 0.35
    assert outcomes[1].received > 0.9


def test_even_mild_company_gives_way_to_a_latency_sensitive_tenants_guarantee():
    tenants = [tenant(0.95, width=0.6, latencySensitive=True), tenant(0.05, width=0.5)]
    assert hybrid(tenants, 4)[0].received > 0.94


def test_with_more_than_fit_the_places_go_by_share():
    tenants = [tenant(0.05, width=0.5)] * 4 + [tenant(0.1, width=0.5)] * 2
    outcomes = hybrid(tenants, 3)
    assert busy(outcomes) > 1.6
    assert received(outcomes) == pytest.approx(
        [busy(outcomes) * part / 8 for part in (1, 1, 1, 1, 2, 2)], abs=0.005
    )


@pytest.mark.parametrize("kernel_us", [1000, 20_000])
def test_company_that_would_break_a_guarantee_is_sent_away_for_long_enough(kernel_us):
    tenants = [tenant(0.85, width=0.7, kernelUs=kernel_us), tenant(0.05, width=0.7)]  # 2/3 of their speeds
    large, small = hybrid(tenants, 4)
    assert large.received > 0.93  # its part under plain turns, less the time to find that out
    assert small.received > 0.07


def test_a_limit_holds_side_by_side():
    capped, free = hybrid([tenant(0.2, timeLimit=0.3, **NARROW), tenant(0.5, **NARROW)], 2)
    assert capped.received == pytest.approx(0.3, abs=0.02)
    assert free.received > 0.9


def test_a_free_ride_is_no_debt_once_the_room_has_gone():
    widening = {**NARROW, "alternate": {"everySeconds": 2, "width": 1}}
    light, _ = hybrid([tenant(0, weight=1, **widening), tenant(0, weight=9, **widening)], 4)
    assert sum(light.timeline[:100]) / 100 > 0.9
    assert sum(light.timeline[150:]) / 50 == pytest.approx(0.1, abs=0.02)


def test_it_finds_who_does_not_suit_whom_by_measuring():
    tenants = [tenant(0.3, **HUNGRY), tenant(0.3, **HUNGRY), tenant(0.3, **NARROW, bandwidth=0.1)]
    assert busy(hybrid(tenants, 2)) > 1.5
    assert busy(run(tenants, 1, sharing="mps")) < 1.4


@pytest.mark.slow
def test_it_tries_again_ever_more_seldom_and_does_not_flap():
    began_s = trials_s([tenant(0.5, **HUNGRY)] * 2, 30)
    assert 3 <= len(began_s) <= 16
    assert len([each for each in began_s if each > 14]) <= 4


def test_it_finds_out_when_they_suit_each_other_again():
    reformed = {**HUNGRY, "alternate": {"everySeconds": 1, **NARROW}}
    for outcome in hybrid([tenant(0.5, **reformed)] * 2, 2):
        assert sum(outcome.timeline[:100]) / 100 == pytest.approx(0.5, abs=0.03)
        assert sum(outcome.timeline[-20:]) / 20 > 0.9


def test_graphs_show_no_grid_and_are_judged_by_trial(monkeypatch):
    monkeypatch.setattr(
        Process, "kernel_totals", lambda self: self._kernel_totals._replace(sized_ns=0, filled_ns=0)
    )
    assert busy(hybrid([tenant(0.3, **NARROW)] * 3)) > 2.6
    assert busy(hybrid([tenant(0.3)] * 3)) > 0.97


@pytest.mark.parametrize(("neighbour", "least_work"), [(NARROW, 1.85), ({}, 0.88), (HUNGRY, 0.85)])
def test_a_server_has_only_company_that_it_can_bear(neighbour, least_work):
    server = tenant(0.3, **SERVER, bandwidth=0.5)
    (alone,), (served, *others) = run([server], 3), hybrid([server, *[tenant(0.3, **neighbour)] * 2], 3)
    assert served.latency_ns(90) < 1.25 * alone.latency_ns(90)
    assert busy(others) > least_work


def test_a_burst_that_has_begun_is_finished():
    tenants = [tenant(0.3, **BURSTY)] * 2
    assert busy(hybrid(tenants, 20)) > 1.06 * busy(run(tenants, 20))


def test_finishing_bursts_leaves_the_weights_of_pools_in_force():
    tenants = [tenant(0.1, pool=pool, bursts={"workMs": 60, "pauseMs": 3}) for pool in "ab"]
    pools = [{"name": "a", "weight": 9}, {"name": "b"}]
    in_turns = received(run(tenants, 5, pools=pools))
    assert received(hybrid(tenants, 5, pools=pools)) == pytest.approx(in_turns, abs=0.04)


def test_short_bursts_with_a_large_share_do_not_wait_for_long_ones():
    tenants = [tenant(0.9, bursts={"workMs": 8, "pauseMs": 8}), tenant(0.1, **BURSTY)]
    assert hybrid(tenants, 2)[0].received > 0.97 * run(tenants, 2)[0].received


def test_the_bills_add_up_to_the_time_and_show_no_shortfall():
    world = model([tenant(0.4), *[tenant(0.2, **NARROW)] * 2, tenant(0.2, **SERVER)], 2, sharing="hybrid")
    outcomes = world.run()
    usages = list(world.usages.values())
    assert sum(usage.gpu_ns for usage in usages) / (2 * SECOND) == pytest.approx(world.utilisation, abs=0.02)
    for usage, outcome in zip(usages, outcomes.values(), strict=True):
        assert usage.gpu_ns / (2 * SECOND) < outcome.received + 0.01
        assert -UNMATCHED_NS <= usage.entitled_ns - usage.gpu_ns <= BEHIND_NS
    together = usages[0].traits
    assert together.together_ns / together.together_work_ns == pytest.approx(1.45, abs=0.1)


def test_a_process_that_writes_nonsense_costs_its_neighbours_no_more_than_turns(monkeypatch):
    rng, honest, processes = random.Random(1), Process.kernel_totals, []

    def kernel_totals(self):
        processes.append(self)
        return (
            KernelTotals(*(rng.choice([0, -1, 2**63 - 1]) for _ in KernelTotals()))
            if self is processes[0]
            else honest(self)
        )

    monkeypatch.setattr(Process, "kernel_totals", kernel_totals)
    assert min(received(hybrid([tenant(0.3), *[tenant(0.3, **NARROW)] * 2], 2))[1:]) > 0.32


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(12))
def test_nobody_gets_less_than_under_turns_or_more_than_its_limit(seed):
    rng = random.Random(seed)
    parts = [rng.random() for _ in range(rng.randint(2, 6))]
    tenants = [
        tenant(
            share := int(100 * part / sum(parts)) / 100,
            timeLimit=rng.choice([1, 1, min(1, share + 0.05)]),
            width=rng.choice([0.1, 0.3, 0.5, 1]),
            bandwidth=rng.choice([0, 0.1, 0.4, 1]),
            kernelUs=rng.choice([1000, 3000, 20_000]),
        )
        for part in parts
    ]
    for each, in_turns, outcome in zip(tenants, run(tenants, 4), hybrid(tenants, 4), strict=True):
        assert in_turns.received - 0.02 < outcome.received < each["timeLimit"] + 0.02


@pytest.mark.parametrize("seed", range(4))
def test_the_counters_stay_sound_while_processes_come_and_go_and_shares_change(seed):
    rng = random.Random(seed)
    shapes = [NARROW, HUNGRY, {}, BURSTY, {**LAUNCH_BOUND, **NARROW}, SERVER, {"kernelUs": 20_000, **NARROW}]
    world = model([tenant(0.2, processes=2, **shape) for shape in rng.sample(shapes, 4)], sharing="hybrid")
    turns, hear, billed_ns = world._turns, world._hear, 0
    world._hear = lambda name, peer, report: (
        peer in turns._tenants[name].processes and hear(name, peer, report)
    )
    peers = [(name, peer) for name, member in turns._tenants.items() for peer in member.processes]
    for _ in range(100):
        world.clock.run_until(now_ns := world.clock.now_ns + rng.randrange(15 * MS))
        (name, peer), luck = rng.choice(peers), rng.random()
        if luck < 0.1:
            share = Share.of_time(rng.choice([0, 0.2]), rng.choice([0.3, 1]), rng.random() < 0.3)
            turns.set_share(name, frozenset("0"), share, now_ns)
        elif luck < 0.3:
            peer.concurrent = rng.random() < 0.7  # or it has missed the daemon
            (turns.leave if peer in turns._tenants[name].processes else turns.join)(name, peer, now_ns)
        world._send_orders(turns)
        for usage in (turns.take_usage(name, now_ns) for name in world.outcomes):
            assert all(0 <= each <= SECOND for each in (usage.gpu_ns, usage.entitled_ns, usage.wait_ns))
            billed_ns += usage.gpu_ns
    assert 0 < billed_ns < 1.03 * world.clock.now_ns
