"""The search for mixes that fail, and the model that it runs on."""

import re
from pathlib import Path

import pytest

from fairslice.core import units
from fairslice.core.arbitration.selection import SLACK_NS
from fairslice.core.arbitration.timers import TURN_NS
from fairslice.sim.gpu import timing
from fairslice.sim.gpu.scenario import Scenario
from hack.mixes.generate import mix
from hack.mixes.judge import AMPLE, Verdict, judge, listed_cases, misses
from hack.mixes.shrink import as_document, shrink
from tests.core.arbitration.modelled import model, run, tenant

HEADER = Path(__file__).parents[3] / "agent/native/interposer/time/timing.h"
MIXES = [mix(seed) for seed in range(300)]


def test_the_model_has_the_interposers_constants():
    defined = re.findall(r"^#define (\w+) \(?(\d+)(?: \* (\w+))?", HEADER.read_text(), re.M)
    in_c = {name: int(number) * (getattr(units, unit) if unit else 1) for name, number, unit in defined}
    assert in_c == {name: value for name, value in vars(timing).items() if name.isupper() and "_" in name}


def test_each_stream_of_a_modelled_process_takes_a_launch_however_long():
    def stall_ms(streams):
        long = tenant(0.5, kernelUs=20_000, streams=streams)
        return run([long, tenant(0.5)], seconds=2)[1].longest_stall_ns / units.MS

    assert stall_ms(1) < 45 and stall_ms(4) >= 80


def test_a_seed_gives_one_mix_and_its_file_gives_it_back():
    assert mix(7) == MIXES[7] != MIXES[8]
    assert all(Scenario.model_validate(as_document(each)) == each for each in MIXES)


def test_mixes_have_every_size_and_every_kind_of_tenant():
    assert {len(each.tenants) for each in MIXES} == set(range(2, 17))
    assert {len({gpu for plan in each.tenants for gpu in plan.gpus}) for each in MIXES} == {1, 2, 3, 4}
    plans = [plan for each in MIXES for plan in as_document(each)["tenants"]]
    keys = "kernelSpread depth gapUs bursts requests streams processes timeLimit pool latencySensitive"
    assert {key for plan in plans for key in plan} >= set(keys.split())
    assert any(len(plan.get("gpus", ())) > 1 for plan in plans)


def test_a_verdict_names_who_is_slow_and_who_is_billed_wrongly():
    verdict = Verdict({"a": 0.94, "b": 0.96}, {"a": 1.09, "b": 1.11, "c": 0.89}, 1)
    assert verdict.faults() == {("a", "promise"), ("b", "bill"), ("c", "bill")}


def test_steady_tenants_get_their_promises_and_true_bills_and_so_does_one_that_is_alone():
    tenants = [tenant(0.25), tenant(0.75, streams=2), tenant(0.5, gpus=[1])]
    verdict = judge(model(tenants, seconds=2).scenario)
    assert verdict.speeds == pytest.approx({"t0": 1, "t1": 1, "t2": AMPLE}, abs=0.03)
    assert verdict.bills == pytest.approx({"t0": 1, "t1": 1, "t2": 1}, abs=0.03)
    assert verdict.throughput == pytest.approx(1, abs=0.02)


def test_a_promise_that_cannot_be_kept_is_found():
    """Any two of these jobs have a GPU in common, so only one can run at a time."""
    scenario = model([tenant(0.5, gpus=gpus) for gpus in ([0, 1], [1, 2], [0, 2])], seconds=2).scenario
    assert judge(scenario).faults() == {(name, "promise") for name in ("t0", "t1", "t2")}
    assert [misses(scenario, "t0", "promise"), misses(scenario, "t0", "bill")] == [True, False]
    assert not misses(scenario, "absent", "promise")


def test_the_usage_of_a_tenant_whose_promise_is_missed_shows_it():
    world = model([tenant(0.5, gpus=gpus) for gpus in ([0, 1], [1, 2], [0, 2])], seconds=3)
    for name, outcome in world.run().items():
        usage = world.usages[name]
        assert 1 - usage.wait_ns / (3 * units.SECOND) == pytest.approx(outcome.received, abs=0.02)
        assert usage.entitled_ns / (3 * units.SECOND) == pytest.approx(0.5, abs=0.02)


@pytest.mark.slow
@pytest.mark.parametrize("name", listed_cases())
def test_the_listed_cases_keep_their_promises_and_are_billed_their_work(name):
    verdict = judge(listed_cases()[name])
    assert min(verdict.speeds.values()) > 0.98
    assert verdict.bills == pytest.approx(dict.fromkeys(verdict.bills, 1), abs=0.02)


@pytest.mark.parametrize("pause_ms", [0.5, 3, 20])
def test_nobody_is_later_than_the_slack_and_one_round(pause_ms):
    pausing = tenant(0.7, bursts={"workMs": 10, "pauseMs": pause_ms})
    world = model([pausing, tenant(0.2, kernelUs=50_000), tenant(0.1, kernelUs=5000)])
    round_ns, latest_ns = 3 * TURN_NS + (2 + 50 + 5 + 2) * units.MS, 0
    for ms in range(2000):
        world.clock.run_until(ms * units.MS)
        latest_ns = max(latest_ns, *(member.late_ns for member in world._turns._tenants.values()))
    assert SLACK_NS < latest_ns < SLACK_NS + round_ns


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(12))
def test_a_sample_of_mixes_keeps_every_promise(seed):
    verdict = judge(MIXES[seed])
    # A tenant is also billed for the switches between its own processes.
    crowds = {(plan.name, "bill") for plan in MIXES[seed].tenants if plan.processes > 1}
    assert verdict.faults() <= crowds


def test_kernels_that_outlast_a_latency_sensitive_burst_take_nothing_from_a_neighbour():
    """With only the burst's own time charged to it, the neighbour has 0.41 of its promise."""
    assert judge(mix(730)).faults() == set()


def test_tenants_that_sync_after_each_small_kernel_lose_no_guarantee_to_switching():
    tenants = [tenant(0.4, kernelUs=21, depth=1), tenant(0.3, kernelUs=48, depth=1), tenant(0.3)]
    assert min(judge(model(tenants, seconds=2).scenario).speeds.values()) > 0.95


def test_requests_of_one_kernel_that_never_run_alone_are_billed_their_work():
    server = tenant(0.3, latencySensitive=True, kernelUs=3300, requests={"workMs": 3.3, "perSecond": 20})
    outcome, _ = run([server, tenant(0.7, kernelUs=50_000)], seconds=4)
    assert outcome.billed == pytest.approx(outcome.received, rel=0.1)


@pytest.mark.parametrize("guests", [True, False])
def test_a_turn_that_is_left_empty_is_not_billed_and_does_not_count_against_a_limit(guests):
    eager = tenant(0.05, timeLimit=0.05, gapUs=500, kernelUs=50)  # 0.1 of the GPU alone
    (outcome,) = run([eager], seconds=2, guests=guests)
    assert (outcome.received, outcome.billed) == pytest.approx((0.05, 0.05), abs=0.005)


def test_shrinking_leaves_only_what_the_failure_needs():
    def fails(scenario):
        plans = scenario.tenants
        return any(a.streams > 1 and b.bursts and a is not b for a in plans for b in plans)

    crowded = max(filter(fails, MIXES), key=lambda each: len(each.tenants))
    plans = as_document(shrink(crowded, fails))["tenants"]
    assert sorted(key for plan in plans for key in plan.keys() - {"name", "timeShare"}) == [
        "bursts",
        "streams",
    ]
