"""The order in which a trace's pods arrive and leave. Its timestamps are not used."""

import random
from collections.abc import Sequence
from typing import NamedTuple

from fairslice.core.errors import InputError
from fairslice.core.placement.model import Request
from fairslice.sim.placement.trace import gpu_milli

FILL_PERCENT = 130
MAX_ARRIVALS = 5_000_000


class Arrival(NamedTuple):
    request: Request
    leaving: Sequence[int] = ()  # earlier arrivals, by index, that leave just before this one comes


def fill(pods: Sequence[Request], capacity_milli: int, rng: random.Random) -> list[Arrival]:
    """The FGD paper's experiment: pods in random order, until they ask for 130% of the GPUs. None leaves.

    A list that asks for more loses random pods. One that asks for less is followed by random repeats.
    """
    target_milli = capacity_milli * FILL_PERCENT // 100
    total_milli = sum(map(gpu_milli, pods))
    if len(pods) * target_milli > MAX_ARRIVALS * total_milli:
        raise InputError(
            f"it would take more than {MAX_ARRIVALS:,} of these pods to fill these nodes: "
            "use fewer nodes, or check that gpu_milli is in thousandths of a GPU"
        )
    order = rng.sample(pods, len(pods))
    if total_milli > target_milli:
        while total_milli > target_milli:
            total_milli -= gpu_milli(order.pop())
    else:
        while (total_milli := total_milli + gpu_milli(pod := rng.choice(pods))) <= target_milli:
            order.append(pod)
    if not any(pod.gpus for pod in order):
        raise InputError(f"one pod asks for more than {FILL_PERCENT}% of all the GPUs: add nodes")
    return [Arrival(pod) for pod in order]


def churn(pods: Sequence[Request], offered_milli: int, count: int, rng: random.Random) -> list[Arrival]:
    """`count` random pods. Random earlier ones leave so that those present ask for at most `offered_milli`.

    A refused pod is present like any other until it leaves. So every policy meets the same events, and none
    is sent easier pods for having refused hard ones.
    """
    arrivals: list[Arrival] = []
    present: list[int] = []
    total_milli = 0
    for index, pod in enumerate(rng.choices(pods, k=count)):
        total_milli += gpu_milli(pod)
        leaving = []
        while total_milli > offered_milli and present:
            at = rng.randrange(len(present))
            present[at], present[-1] = present[-1], present[at]
            leaving.append(present.pop())
            total_milli -= gpu_milli(arrivals[leaving[-1]].request)
        present.append(index)
        arrivals.append(Arrival(pod, leaving))
    return arrivals
