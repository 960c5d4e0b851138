"""The one rule for choosing among the GPUs of a node. `placement.policy.cheapest_gpus` applies it to all
nodes at once, and a test holds the two together."""

from collections.abc import Sequence

# Slices, and parts per million of the time.
Amounts = tuple[int, int]


def choose_gpus(
    free: Sequence[Amounts], needed: Sequence[Amounts], count: int = 1, costs: Sequence[float] = ()
) -> list[int] | None:
    """The positions of `count` GPUs on which what is needed is free, or None if there are too few.

    The cheapest come first. Among equals the fullest do, which keeps large pieces for large requests.
    """
    fitting = [
        (costs[at] if costs else 0, slices, time_ppm, at)
        for at, (slices, time_ppm) in enumerate(free)
        if slices >= needed[at][0] and time_ppm >= needed[at][1]
    ]
    return [each[-1] for each in sorted(fitting)[:count]] if len(fitting) >= count else None
