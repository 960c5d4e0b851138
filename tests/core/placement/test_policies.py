"""Which of the places that fit is taken."""

import pytest

from fairslice.core.placement.cluster import Cluster
from fairslice.core.placement.model import GpuCapacity, Node, Placement, Request
from fairslice.core.placement.pack import REMEMBERED_PODS
from fairslice.core.placement.policy import REPORT_HALF_LIFE_NS
from tests.core.placement.builders import chosen, hold, node, placer_of, pod


def test_pack_finishes_a_card_and_spread_opens_another():
    for policy, gpu in [("pack", "b1"), ("spread", "a0")]:
        placer = placer_of(node("b", 16, 16), node("a", 16, 16), policy=policy, seen=(pod(4),))
        hold(placer, "b1", pod(4))
        assert chosen(placer, pod(4)) == (gpu,)


@pytest.mark.parametrize(("usual_gib", "gpu"), [(6, "a1"), (7, "a0")])
def test_pack_leaves_the_rooms_that_the_usual_pod_fits(usual_gib, gpu):
    placer = placer_of(node("a", 20, 20), seen=(pod(usual_gib),) * 8)
    hold(placer, "a0", pod(14))  # 6 GiB free
    hold(placer, "a1", pod(12))  # 8 GiB free
    assert chosen(placer, pod(2)) == (gpu,)


def test_pack_forgets_a_workload_that_has_ended():
    placer = placer_of(node("a", 20, 20), seen=(pod(6),) * REMEMBERED_PODS)
    hold(placer, "a0", pod(14))
    hold(placer, "a1", pod(12))
    assert chosen(placer, pod(2)) == ("a1",)
    for _ in range(REMEMBERED_PODS):
        placer.observe(pod(7))
    assert chosen(placer, pod(2)) == ("a0",)


def test_pack_pairs_a_pod_that_needs_time_with_one_that_needs_memory():
    placer = placer_of(node("a", 16, 16), seen=(pod(4),))
    hold(placer, "a0", pod(2, time=0.5))
    hold(placer, "a1", pod(8, time=0.1))
    assert chosen(placer, pod(2, time=0.4)) == ("a1",)


def test_pack_strands_no_gpu_for_want_of_cpu():
    placer = placer_of(node("a", 16, 16, cores=16), node("b", 16, 16, cores=64), seen=(pod(16, cores=8),))
    assert chosen(placer, pod(16, cores=16)) == ("b0",)


@pytest.mark.parametrize("choosy", [pod(39, models=frozenset({"A100"})), pod(40)])
def test_pack_keeps_scarce_cards_for_the_pods_that_need_them(choosy):
    placer = placer_of(node("a", 40, model="A100"), node("b", 39), seen=(choosy,))
    assert chosen(placer, pod(8)) == ("b0",)


def test_pack_keeps_whole_the_only_node_that_holds_the_largest_pod():
    nodes = node("a", *[16] * 8, cores=128), node("b", *[16] * 8, cores=96)
    usual, hungry = (pod(16, cores=14),) * 7, pod(16, cores=24)
    assert chosen(placer_of(*nodes, seen=usual), hungry) == ("a0",)
    assert chosen(placer_of(*nodes, seen=(*usual, pod(16, gpus=8, cores=120))), hungry) == ("b0",)


@pytest.mark.parametrize(("usual", "gpu"), [(pod(16, gpus=8), "b0"), (pod(16), "a7")])
def test_pack_fills_small_nodes_first_only_if_large_pods_come(usual, gpu):
    placer = placer_of(node("a", *[16] * 8), node("b", 16, 16), seen=(usual,))
    for held in range(7):
        hold(placer, f"a{held}", pod(16))
    assert chosen(placer, pod(16)) == (gpu,)


def test_pack_weighs_a_type_of_card_that_came_after_its_forecast():
    placer = placer_of(node("a", 16), seen=(pod(4),))
    assert chosen(placer, pod(4)) == ("a0",)
    placer.cluster.set_node(node("a", 16, 80))
    assert chosen(placer, pod(40)) == ("a1",)


@pytest.mark.parametrize("policy", ["pack", "spread"])
@pytest.mark.parametrize("nodes", [[node("a", 16, 16)], [node("a", 16), node("b", 16)]])
def test_of_two_gpus_reserved_alike_the_idle_one_is_taken_and_the_choice_follows_the_load(policy, nodes):
    placer = placer_of(*nodes, policy=policy, seen=(pod(4),))
    gpus = [gpu.uuid for each in nodes for gpu in each.gpus]
    for gpu in gpus:
        hold(placer, gpu, pod(4))
    for idle in gpus:
        for each in nodes:
            placer.cluster.report(each.name, {gpu: 0.0 if gpu == idle else 0.9 for gpu in gpus}, at_ns=0)
        assert chosen(placer, pod(4)) == (idle,)


def test_only_a_latency_sensitive_pod_opens_a_gpu_for_quiet_and_only_while_the_report_is_fresh():
    placer = placer_of(node("a", 16, 16), seen=(pod(4),))
    hold(placer, "a0", pod(4))
    placer.cluster.report("a", {"a0": 1.0, "a1": 0.0}, at_ns=0)
    assert chosen(placer, pod(4)) == ("a0",)
    assert chosen(placer, pod(4, latency_sensitive=True)) == ("a1",)
    assert chosen(placer, pod(4, latency_sensitive=True), now_ns=5 * REPORT_HALF_LIFE_NS) == ("a0",)


def test_a_node_that_fell_silent_while_idle_loses_to_one_known_to_be_quiet():
    placer, now_ns = placer_of(node("a", 16), node("b", 16)), 10 * REPORT_HALF_LIFE_NS
    placer.cluster.report("a", {"a0": 0.0}, at_ns=0)
    placer.cluster.report("b", {"b0": 0.2}, at_ns=now_ns)
    assert chosen(placer, pod(4), now_ns) == ("b0",)


def test_measured_use_never_decides_fit():
    placer = placer_of(node("a", 16, 16))
    hold(placer, "a0", pod(16))
    placer.cluster.report("a", {"a0": 0.0, "a1": 1.0}, at_ns=0)
    assert chosen(placer, pod(16, latency_sensitive=True)) == ("a1",)


def test_the_best_node_alone_scores_ten_and_the_rest_keep_their_order():
    names = "abcdefghijklmnopqrstuvwxyz"
    placer = placer_of(*(node(name, 32) for name in names), policy="spread")
    for gib, name in enumerate(names[2:], 1):
        hold(placer, f"{name}0", pod(gib))
    ranking = placer.rank(pod(1), 0, placer.cluster.columns(reversed(names)))
    scores = ranking.scores().tolist()
    assert ranking.names() == list(reversed(names))
    assert scores == sorted(scores)
    assert (scores[0], scores[-2], scores[-1]) == (0, 9, 10)


def test_the_part_of_other_schedulers_follows_pods_and_counts_only_nodes_with_gpus():
    cluster, gpu = Cluster(), GpuCapacity("GPU-0", "T4", 64)
    cluster.reserve("early", Placement(Request(1000, gpus=0), "n", ()), by_another_scheduler=True)
    for name, gpus in ("n", (gpu,)), ("plain", ()), ("n", (gpu,)):
        cluster.set_node(Node(name, 64_000, 1000, gpus))
    cluster.reserve("elsewhere", Placement(Request(9000, gpus=0), "plain", ()), by_another_scheduler=True)
    cluster.reserve("ours", Placement(Request(3000, slices=1), "n", ("GPU-0",)))
    assert cluster.others_part() == 0.25
    cluster.release("ours")
    assert cluster.others_part() == 1
    cluster.remove_node("n")
    assert cluster.others_part() == 0
