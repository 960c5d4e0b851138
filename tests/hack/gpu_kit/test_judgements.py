"""What the kit makes of figures that only a card would give, and how it divides its time."""

import pytest

from fairslice.core.units import GIB, MIB, MS, US
from fairslice.doctor.report import Verdict
from hack.gpu_kit import supervisor
from hack.gpu_kit.checks import allocators, habits, launches, overhead, pairs, suspension, trainers
from hack.gpu_kit.probes import measurements
from hack.gpu_kit.steps import STEPS


@pytest.mark.parametrize("installing_s", [2, 200])
def test_steps_that_all_hang_take_at_most_60_s_each_and_under_10_minutes_in_all(installing_s: float) -> None:
    steps, taken_s = list(STEPS.values()), []
    for place in range(len(steps)):
        left_s = supervisor.TOTAL_S - installing_s - sum(taken_s)
        limit_s = supervisor.time_limit_s(left_s, steps[place + 1 :], supervisor.STEP_S)
        taken_s.append(limit_s + supervisor.KILLING_S if limit_s >= supervisor.SHORTEST_S else 0)

    assert max(taken_s) <= 60 and installing_s + sum(taken_s) < 600
    if installing_s == 2:
        assert all(seconds >= step.kept_s for seconds, step in zip(taken_s, steps, strict=True))


@pytest.mark.parametrize(("units_per_s", "verdict"), [(98, Verdict.PASS), (96, Verdict.FAIL)])
def test_a_program_must_keep_its_speed(units_per_s: float, verdict: Verdict) -> None:
    finding = overhead.judge("jax", "alone", overhead.Run(2, 100, 0), overhead.Run(3, units_per_s, 0), 0.97)
    assert finding.verdict is verdict and finding.figures["start_over_bare"] == 1.5


@pytest.mark.parametrize(
    ("small", "large", "verdict"), [(10, 31, Verdict.PASS), (10, 28, Verdict.FAIL), (30, 10, Verdict.FAIL)]
)
def test_trainers_must_complete_steps_one_to_three(small: float, large: float, verdict: Verdict) -> None:
    assert trainers.judge("trainers", 40, small, large).verdict is verdict


@pytest.mark.parametrize(
    ("speed", "bill", "verdict"),
    [(0.47, 1.05, Verdict.PASS), (0.45, 1, Verdict.FAIL), (0.5, 1.2, Verdict.FAIL), (0.5, 0.8, Verdict.FAIL)],
)
def test_each_of_a_pair_must_have_its_part_and_a_true_bill(speed, bill, verdict):
    assert pairs.judge("pairs/a+b", 0.5, speed, 0.5, bill, 1).verdict is verdict


@pytest.mark.parametrize(
    ("bare", "shared", "verdict"),
    [(2.0, 2.001, "pass"), (2.0, 2.1, "fail"), (2.0, "it crashed", "fail"), ("it crashed", "too", "skip")],
)
def test_a_habit_must_give_the_answer_that_it_gives_bare(bare, shared, verdict):
    assert habits.judge("habit/nccl", bare, shared).verdict == verdict


@pytest.mark.parametrize(
    ("granted_bytes", "held_bytes", "verdict"),
    [
        (2400 * MIB, 2900 * MIB, Verdict.PASS),
        (2400 * MIB, 4 * GIB, Verdict.FAIL),
        (6 * GIB, 3 * GIB, Verdict.FAIL),
        (GIB, GIB, Verdict.FAIL),
    ],
)
def test_an_allocator_must_stop_near_its_quota(granted_bytes: int, held_bytes: int, verdict: Verdict) -> None:
    assert allocators.judge("cupy", granted_bytes, held_bytes).verdict is verdict


@pytest.mark.parametrize(
    ("hooked", "counted", "verdict"),
    [(1990, 2000, Verdict.PASS), (2000, 6000, Verdict.FAIL), (9, 0, Verdict.SKIP)],
)
def test_the_hooks_must_see_what_the_profiler_sees(hooked: int, counted: int, verdict: Verdict) -> None:
    assert launches.judge("cuDNN", hooked, counted, "the profiler").verdict is verdict


def test_the_slice_and_the_switch_are_found_from_the_gaps_between_events() -> None:
    turn = [20 * US] * 49 + [20 * US + MS + 2 * 40 * US]
    assert measurements.slice_and_switch([turn * 4]) == {"SLICE_NS": MS, "SWITCH_NS": 40 * US}
    assert measurements.slice_and_switch([[20 * US] * 400]) == {"SLICE_NS": None, "SWITCH_NS": None}


@pytest.mark.parametrize(
    ("frames", "words"),
    [
        (["libc", "libcuda", "libfairslice:cuLaunchKernel", "libcudart"], "reaches a hook"),
        (["libc:sem_wait", "libcuda", "libcudart", "libcudart:cudaMalloc"], "beneath libcudart:cudaMalloc"),
        (["libc:sem_wait", "python3"], "does not block"),
        ([], "stack is unknown"),
    ],
)
def test_a_stack_shows_whether_a_sleeper_reached_a_hook(frames: list[str], words: str) -> None:
    assert words in suspension.describe_stack("cuBLAS", frames).summary
