"""The simulator's method, its baselines and its model of the scheduler."""

import math
import random
from collections import Counter

import numpy as np
import pytest

from fairslice.core.errors import InputError
from fairslice.core.placement.model import GpuCapacity, Node, Request
from fairslice.core.placement.placer import Placer
from fairslice.sim.placement import workload
from fairslice.sim.placement.baselines import Fgd
from fairslice.sim.placement.replay import POLICY_NAMES, Churn, Outcome, replay
from fairslice.sim.placement.scheduler import Scheduler, Scheduling, sample_size
from fairslice.sim.placement.trace import gpu_milli, read_nodes, read_pods
from tests.core.placement.builders import hold, node, placer_of, pod, write_trace

CARD = Node("n", 8000, 1024, (GpuCapacity("0", "T4", 1000),))


@pytest.fixture
def trace(tmp_path):
    nodes, pods = write_trace(tmp_path)
    return read_nodes(nodes), read_pods(pods)


@pytest.mark.parametrize("capacity_milli", [10_000, 200_000])
def test_a_fill_stops_just_short_of_130_percent_whether_the_list_is_long_or_short(trace, capacity_milli):
    _, pods = trace
    arrived = [arrival.request for arrival in workload.fill(pods, capacity_milli, random.Random(1))]
    assert 0 <= 1.3 * capacity_milli - sum(map(gpu_milli, arrived)) < max(map(gpu_milli, pods))
    assert Counter(arrived[: len(pods)]) <= Counter(pods)


def test_a_fill_that_would_never_end_is_refused():
    with pytest.raises(InputError, match="use fewer nodes"):
        workload.fill([Request(slices=1)], 10**9, random.Random(1))


def test_churn_holds_the_demand_of_the_pods_present_at_the_load(trace):
    _, pods = trace
    present = {}
    for index, (request, leaving) in enumerate(workload.churn(pods, 20_000, 500, random.Random(1))):
        for left in leaving:
            del present[left]
        present[index] = gpu_milli(request)
        assert (16_000 if index > 100 else 0) <= sum(present.values()) <= 20_000


@pytest.mark.parametrize("policy", POLICY_NAMES)
def test_pods_of_three_tenths_fill_nine_tenths_of_a_card(policy):
    outcome = replay([CARD], [Request(slices=300)], policy)
    allocated = outcome.allocated_percent()
    assert [allocated[percent] for percent in (0, 30, 59, 100, 130)] == [0, 30, 30, 90, 90]
    assert (outcome.first_refusal_percent(), outcome.refused_percent()) == (120, {"one_gpu": 25})


def test_a_pod_that_leaves_makes_room():
    outcome = replay([CARD], [Request(slices=500)], churn=Churn(arrivals=20))
    assert not outcome.refused.any()
    assert outcome.steady_allocated_percent() == 100


def test_a_percent_is_the_mean_of_the_arrivals_that_round_to_it():
    outcome = Outcome(
        np.array([99.4, 99.6, 100.4, 100.6]),
        np.array([1, 2, 4, 8]),
        np.ones(4),
        np.zeros(4, bool),
        np.zeros(4, bool),
    )
    assert outcome.allocated_percent()[100] == 3


def test_a_seed_fixes_the_arrivals_for_every_policy(trace):
    first, again, fgd, other = (
        replay(*trace, *run) for run in [("pack", 1), ("pack", 1), ("fgd", 1), ("pack", 2)]
    )
    assert first.allocated.tolist() == again.allocated.tolist()
    assert first.arrived.tolist() == fgd.arrived.tolist() != other.arrived.tolist()


def test_pack_allocates_more_than_best_fit_and_spread(trace):
    nodes, _ = trace
    pods = [Request(slices=milli) for milli in (160, 230, 320, 470, 470, 650, 810)]
    allocated = {
        name: sum(replay(nodes, pods, name, seed).allocated_percent()[100] for seed in range(3)) / 3
        for name in ("pack", "best-fit", "spread")
    }
    assert allocated["pack"] > max(allocated["best-fit"], allocated["spread"])


@pytest.mark.parametrize("policy", POLICY_NAMES)
def test_whole_scores_on_all_nodes_give_the_same_run_as_exact_costs_on_one_of_each_state(trace, policy):
    exact, scored = (
        replay(*trace, policy, churn=Churn(300), scheduling=each)
        for each in (Scheduling.EXACT, Scheduling.SCORES)
    )
    assert exact.refused.any()
    assert exact.allocated.tolist() == scored.allocated.tolist()


def test_the_scheduler_samples_as_kubernetes_does():
    assert [sample_size(count) for count in (100, 1213, 5000, 10_000)] == [100, 497, 500, 500]


def test_sampling_misses_the_best_node_until_its_turn_comes():
    placer = placer_of(*(node(f"n{n}", 16) for n in range(199)), node("z", 16))
    hold(placer, "z0", pod(8))
    scheduler = Scheduler(placer, Scheduling.SAMPLED, random.Random(1))
    assert [scheduler.place(pod(8)).node for _ in range(3)] == ["n0", "z", "n0"]


def test_left_to_the_scheduler_a_pod_with_no_gpu_takes_the_least_allocated_node():
    placer = placer_of(node("a", 16, cores=16), node("b", 16, 16, cores=64))
    sampled, stock = (
        Scheduler(placer, s, random.Random(1)) for s in (Scheduling.SAMPLED, Scheduling.GPU_PODS_ONLY)
    )
    assert [each.place(pod(0, gpus=0, cores=8)).node for each in (sampled, stock)] == ["a", "b"]


def _fragmentation(shapes: list[Request], model: str, cpu_milli: int, rooms: list[int]) -> float:
    """The paper's definition, word for word."""
    total = 0
    for shape in shapes:
        runs = shape.cpu_milli <= cpu_milli and model in (shape.models or {model})
        runs = runs and 0 < shape.gpus <= sum(room >= shape.slices for room in rooms)
        total += sum(room for room in rooms if not runs or room < shape.slices)
    return total / len(shapes)


def test_fgd_scores_as_the_paper_defines_it(trace):
    nodes, pods = trace
    shapes = list(dict.fromkeys(pods))  # equally common and few, so that all are typical
    placer, rng = Placer(Fgd(shapes)), random.Random(1)
    for each in nodes:
        placer.cluster.set_node(each)
    for key, request in enumerate(rng.choices(shapes, k=60)):
        ranking = placer.rank(request, 0)
        for index, column in enumerate(ranking.columns):
            host, cpu_milli = placer.cluster.nodes[column], placer.cluster.free_cpu_milli[column]
            rooms = placer.cluster.room_milli[: len(host.gpus), column].tolist()
            taken = ranking.positions[:, index]
            left = [room - request.slices * (at in taken) for at, room in enumerate(rooms)]
            fall = _fragmentation(shapes, host.gpus[0].model, cpu_milli, rooms)
            fall -= _fragmentation(shapes, host.gpus[0].model, cpu_milli - request.cpu_milli, left)
            assert -1e-6 <= 100 / (1 + math.exp(-fall / 1000)) + ranking.costs[index] <= 1
        if best := ranking.best():
            placer.cluster.reserve(key, best)
