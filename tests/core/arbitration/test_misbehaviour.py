"""Tenants that stop, die or flood, in virtual time, where the bound on their neighbours' wait is exact."""

import itertools
import random
from collections import Counter
from functools import partial

import pytest

from fairslice.core.arbitration.cpu_budget import BURST_NS, PART_OF_A_CORE, CpuBudget
from fairslice.core.arbitration.protocol import Progress
from fairslice.core.tenants.usage import Histogram
from fairslice.core.units import MS, SECOND, US
from fairslice.sim.gpu import programs
from fairslice.sim.gpu.model import MESSAGE_NS, Model
from fairslice.sim.gpu.scenario import Scenario
from tests.core.arbitration.modelled import LAUNCH_BOUND, error_points, model, run, tenant

BOUND_NS = 200 * MS
STEPS = 24

VICTIMS = {
    "saturating": {},
    "long kernels": {"kernelUs": 50_000},
    "launch-bound": LAUNCH_BOUND,
    "with a permit": {"latencySensitive": True, "requests": {"workMs": 2, "perSecond": 100}},
    "three processes": {"processes": 3},
    "ranks on two GPUs": {"gpus": [0, 1]},
}


class Misfortune(Model):
    """The victim's processes stop or die just before so many of their messages, either way, have arrived.

    What they had queued runs on.
    """

    def __init__(self, victim, step, dies):
        tenants = [tenant(0.6, name="victim", **victim), tenant(0.3, name="neighbour", kernelUs=500)]
        self.struck_ns, self._steps_left, self._dies = None, step, dies
        super().__init__(Scenario.model_validate({"version": 1, "seconds": 60, "tenants": tenants}))
        self._victims = list(self._turns._tenants["victim"].processes)
        for process in self._victims:
            process.obey = lambda order, obey=process.obey: self._goes_on() and obey(order)

    def _hear(self, name, process, report):
        if name != "victim" or self._goes_on():
            super()._hear(name, process, report)

    def _goes_on(self):
        self._steps_left -= 1
        if self._steps_left == -1:
            self.struck_ns = self.clock.now_ns
            for process in self._victims:
                process._admits = lambda _: False
                if self._dies:
                    self._turns.leave("victim", process, self.clock.now_ns)
            self._send_orders(self._turns)
        return self._steps_left >= 0

    def longest_wait_ns(self):
        """The neighbour's, from the moment of the misfortune until it has the GPU to itself."""
        while self.struck_ns is None:
            self.clock.run_until(self.clock.now_ns + MS)
        meter = self._meters["neighbour"]
        meter.ran_until_ns, meter.longest_stall_ns = self.struck_ns, 0
        self.clock.run_until(self.struck_ns + 2 * BOUND_NS)
        self._gpus[0].advance()
        assert self.clock.now_ns - meter.ran_until_ns < 3 * MS
        return meter.longest_stall_ns


@pytest.mark.slow
@pytest.mark.parametrize("dies", [False, True], ids=["stops", "dies"])
@pytest.mark.parametrize("victim", VICTIMS)
def test_a_neighbour_advances_within_200_ms_at_whichever_step_a_tenant(victim, dies):
    waits_ns = [Misfortune(VICTIMS[victim], step, dies).longest_wait_ns() for step in range(STEPS)]
    assert max(waits_ns) <= (10 * MS if dies else BOUND_NS)


@pytest.fixture
def hand_overs_ns(monkeypatch):
    """How long each drain took."""
    took_ns, histogram_of = [], Histogram.of
    monkeypatch.setattr(Histogram, "of", lambda ns, bounds: took_ns.append(ns) or histogram_of(ns, bounds))
    return took_ns


class BusyCpus(Model):
    """One report in three is up to 3 ms late, and holds up its process's later ones."""

    def __init__(self, tenants):
        self._rng, self._arrival_ns = random.Random(1), Counter()
        named = [{"name": f"t{place}", **each} for place, each in enumerate(tenants)]
        super().__init__(Scenario.model_validate({"version": 1, "seconds": 4, "tenants": named}))

    def _carry(self, name, process, report):
        delay_ns = MESSAGE_NS + self._rng.choice([0, 0, self._rng.randrange(3 * MS)])
        self._arrival_ns[process] = max(self._arrival_ns[process] + 1, self.clock.now_ns + delay_ns)
        self.clock.after(
            self._arrival_ns[process] - self.clock.now_ns, partial(self._hear, name, process, report)
        )


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [2, 4, 8])
def test_ranks_whose_reports_are_late_still_hand_their_gpus_over_promptly(ranks, hand_overs_ns):
    tenants = [tenant(share, gpus=list(range(ranks))) for share in (0.25, 0.75)]
    outcomes = list(BusyCpus(tenants).run().values())
    assert max(hand_overs_ns) < 100 * MS
    assert error_points(tenants, outcomes) < 3


def beside_a_job(monkeypatch, kernel_counts, syncs):
    """Each rank runs so many kernels of 200 us between collectives."""
    counts = iter(kernel_counts)

    def rank(_kernel_ns, meeting, _rng):
        work = [programs.Launch(200 * US, 200 * US)] * next(counts)
        for step in itertools.count():
            yield from [*work, programs.Launch(200 * US, 200 * US, meeting(step))]
            yield from [programs.Sync()] * syncs

    monkeypatch.setattr(programs, "rank", rank)
    run([tenant(0.5, gpus=list(range(len(kernel_counts)))), tenant(0.5)], 3)


@pytest.mark.slow
def test_a_rank_that_syncs_after_its_step_does_not_hold_up_the_others(monkeypatch, hand_overs_ns):
    beside_a_job(monkeypatch, [20, 40, 60, 80], syncs=True)
    assert max(hand_overs_ns) < 35 * MS


@pytest.mark.slow
def test_a_rank_that_is_far_behind_catches_up_at_a_steady_pace(monkeypatch, hand_overs_ns):
    beside_a_job(monkeypatch, [4, 300], syncs=False)
    assert max(hand_overs_ns) < 300 * MS


@pytest.mark.slow
@pytest.mark.parametrize(
    "tenants",
    [[tenant(0.5), tenant(0.5, processes=64)], [tenant((1 + n % 3) / 128) for n in range(64)]],
    ids=["one process against many", "64 tenants"],
)
def test_shares_hold_in_a_crowd(tenants):
    outcomes = run(tenants, seconds=5)
    assert error_points(tenants, outcomes) < 1.5
    assert min(outcome.received for outcome in outcomes) > 0.004
    assert max(outcome.longest_stall_ns for outcome in outcomes) < SECOND


def test_a_flood_gets_a_quarter_of_a_core_and_a_rest_saves_up_only_one_burst():
    cpu_budget, now_ns, served_ns, cost_ns = CpuBudget(), 3600 * SECOND, 0, 100 * US
    while now_ns < 3610 * SECOND:
        now_ns, served_ns = now_ns + cost_ns, served_ns + cost_ns
        now_ns = max(now_ns, cpu_budget.spend(cost_ns, now_ns))
    assert served_ns == pytest.approx(10 * SECOND * PART_OF_A_CORE + BURST_NS, rel=0.001)


def test_a_tenant_within_its_allowance_never_waits():
    cpu_budget = CpuBudget()
    assert all(cpu_budget.spend(200 * US, now_ns) <= now_ns for now_ns in range(0, 10 * SECOND, MS))


def test_a_tenant_that_shows_no_work_is_charged_by_the_clock(monkeypatch):
    world = model([tenant(0.2), tenant(0.8), tenant(0.2, timeLimit=0.2, gpus=[1])], 4)
    for name in ("t0", "t2"):
        monkeypatch.setattr(world._meters[name].processes[0], "progress", Progress)
    assert [each.received for each in world.run().values()] == pytest.approx([0.2, 0.8, 0.2], abs=0.02)
