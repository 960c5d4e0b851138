"""What fits, what is said when it does not, and the ledger behind both."""

import random
from collections import Counter

import pytest

from fairslice.core.placement.fit import FitFailure, Lack
from fairslice.core.placement.model import WHOLE_PPM, GpuCapacity, Node, Placement, Request
from tests.core.placement.builders import GIB, chosen, hold, node, placer_of, pod


def test_free_memory_on_two_cards_does_not_add_up_and_the_largest_piece_is_named():
    placer = placer_of(node("a", 16, 16))
    hold(placer, "a0", pod(11))
    hold(placer, "a1", pod(10))
    assert chosen(placer, pod(10)) is None
    assert placer.refusals(pod(10), ["a"]) == {"a": FitFailure(Lack.GPU_MEMORY, 6 * GIB, 375_000)}


def test_memory_and_time_must_be_free_on_the_same_card():
    placer = placer_of(node("a", 16, 16))
    hold(placer, "a0", pod(2, time=0.9))
    hold(placer, "a1", pod(14, time=0.1))
    assert placer.refusals(pod(4, time=0.5), ["a"]) == {"a": FitFailure(Lack.GPU_TIME, 14 * GIB, 100_000)}
    assert chosen(placer, pod(4, time=0.1)) == ("a0",)
    assert chosen(placer, pod(2, time=0.5)) == ("a1",)


@pytest.mark.parametrize(
    ("request_", "lack"),
    [
        (pod(17), Lack.CARDS),
        (pod(1, gpus=3), Lack.CARDS),
        (pod(1, models=frozenset({"A100"})), Lack.CARDS),
        (pod(1, card_slices=frozenset({24 * GIB})), Lack.CARDS),
        (pod(1, cores=65), Lack.CPU),
        (pod(1, host_memory_mib=2**20), Lack.HOST_MEMORY),
    ],
)
def test_a_refusal_names_what_is_lacking(request_, lack):
    placer = placer_of(node("a", 16, 16))
    assert chosen(placer, request_) is None
    assert placer.refusals(request_, ["a"])["a"].lack is lack


def test_an_unknown_node_is_refused_and_left_out_of_the_ranking():
    placer = placer_of(node("a", 16))
    assert placer.refusals(pod(1), ["z", "a"]) == {"z": FitFailure(Lack.NODE, 0, 0)}
    assert placer.rank(pod(1), 0, placer.cluster.columns(["z", "a"])).names() == ["a"]
    assert chosen(placer_of(), pod(1)) is None


def test_several_gpus_are_distinct_and_each_large_enough():
    placer = placer_of(node("a", 80, 16, 40))
    assert sorted(chosen(placer, pod(20, gpus=2))) == ["a0", "a2"]
    assert placer.refusals(pod(20, gpus=3), ["a"])["a"].slices == 16 * GIB


@pytest.mark.parametrize("parts", [3, 6, 7])
def test_default_time_shares_never_refuse_what_fits_by_memory(parts):
    placer = placer_of(node("a", parts))
    assert len(placer.fit_together([pod(1)] * parts, "a", 0)) == parts
    assert placer.fit_together([pod(1)] * (parts + 1), "a", 0) == ()


@pytest.mark.parametrize("policy", ["pack", "spread"])
def test_a_burst_of_halves_puts_exactly_two_on_each_card(policy):
    placer = placer_of(node("a", *[16] * 8), policy=policy)
    cards = Counter(each.gpus for each in placer.fit_together([pod(8)] * 16, "a", 0))
    assert list(cards.values()) == [2] * 8
    assert placer.fit_together([pod(8)] * 17, "a", 0) == ()


def test_the_parts_of_a_pod_fit_together_or_not_at_all_and_a_trial_books_nothing():
    placer = placer_of(node("a", 16, 16))
    assert placer.fit_together([pod(10)] * 3, "a", 0) == ()
    assert {each.gpus for each in placer.fit_together([pod(10)] * 2, "a", 0)} == {("a0",), ("a1",)}
    assert chosen(placer, pod(16, gpus=2))


def test_a_reservation_counts_if_it_comes_before_its_node_or_the_node_returns():
    placer = placer_of()
    hold(placer, "a0", pod(10))
    for _ in range(2):
        placer.cluster.set_node(node("a", 16))
        assert (chosen(placer, pod(7)), chosen(placer, pod(6))) == (None, ("a0",))
        placer.cluster.remove_node("a")
        assert chosen(placer, pod(1)) is None


def test_a_reservation_follows_its_card_when_another_fails():
    placer = placer_of(whole := node("a", 16, 16))
    hold(placer, "a1", pod(10))
    placer.cluster.set_node(Node("a", whole.cpu_milli, whole.host_memory_mib, whole.gpus[1:]))
    assert (chosen(placer, pod(7)), chosen(placer, pod(6))) == (None, ("a1",))


def _fitting_gpus(host: Node, held: list[Placement], request: Request) -> set[str] | None:
    """The rule of fit, written the slow and plain way. None if the node does not fit."""
    here = [placement for placement in held if placement.node == host.name]
    fitting = set()
    for gpu in host.gpus:
        requests = [request, *(placement.request for placement in here if gpu.uuid in placement.gpus)]
        if (
            sum(each.slices for each in requests) <= gpu.slices
            and sum(each.time_ppm_on(gpu.slices) for each in requests) <= WHOLE_PPM
            and gpu.model in (request.models or {gpu.model})
        ):
            fitting.add(gpu.uuid)
    has_cpu = request.cpu_milli + sum(placement.request.cpu_milli for placement in here) <= host.cpu_milli
    return fitting if has_cpu and len(fitting) >= request.gpus else None


@pytest.mark.parametrize("policy", ["pack", "spread"])
def test_fit_agrees_with_a_plain_count_while_pods_nodes_and_reports_change(policy):
    rng, placer = random.Random(7), placer_of(policy=policy)
    names, nodes, held, answers = list("abcdef"), {}, {}, Counter()
    for step in range(600):
        name, event = rng.choice(names), rng.random()
        if event < 0.08:
            uuids = rng.sample(range(5), rng.randint(0, 5))
            gpus = tuple(
                GpuCapacity(f"{name}{n}", rng.choice("XY"), rng.choice([0, 61, 64, 95])) for n in uuids
            )
            nodes[name] = Node(name, rng.choice([8000, 32000]), 1024, gpus)
            placer.cluster.set_node(nodes[name])
        elif event < 0.1:
            nodes.pop(name, None)
            placer.cluster.remove_node(name)
        elif event < 0.2:
            placer.cluster.report(name, {f"{name}{n}": rng.random() for n in range(4)}, step)
        elif event < 0.8 and held:
            key = rng.choice(list(held))
            assert placer.cluster.release(key) == held.pop(key)

        models, time = frozenset(rng.choice(["", "", "X"])), rng.choice([None, None, 0, 0.3, 0.8])
        request = pod(
            rng.randint(1, 20), rng.choice([0, 1, 1, 1, 2, 3]), time, rng.randint(0, 6), models=models
        )
        placer.observe(request)
        fitting = {name: _fitting_gpus(host, list(held.values()), request) for name, host in nodes.items()}
        fitting = {name: gpus for name, gpus in fitting.items() if gpus is not None}
        ranking = placer.rank(request, step)
        assert set(ranking.names()) == set(fitting) == set(names) - set(placer.refusals(request, names))
        for placement in map(ranking.placement, range(len(ranking))):
            assert len(fitting[placement.node] & set(placement.gpus)) == request.gpus
        if best := ranking.best():
            assert placer.fit_together([request], best.node, step) == (best,)
            placer.cluster.reserve(step, best)
            held[step] = best
        answers[bool(best)] += 1
    assert min(answers[True], answers[False]) > 50
