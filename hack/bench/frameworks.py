"""Programs on outside frameworks, unchanged. They are judged by the steps that they complete."""

import statistics
import time
from collections.abc import Callable
from functools import partial

from fairslice.core.units import MS
from hack.bench import outside
from hack.bench.cases import WARM_UP_S, Figures
from hack.bench.outside import Framework, per_second, steps_ns
from hack.bench.systems import Bench, Claim, System
from hack.harness.standalone import Program

Case = Callable[[Bench, System], Figures]


def _start(bench: Bench, system: System, framework: Framework, *tenants: tuple[str, Claim]) -> list[Program]:
    programs = [
        bench.node.bare(*framework.command(task), **framework.environment(), **system.environment(claim))
        for task, claim in tenants
    ]
    for program in programs:
        program.hear()
    time.sleep(WARM_UP_S)
    return programs


def speed(find: Callable[[], Framework], task: str, bench: Bench, system: System) -> Figures:
    """Steps a second of one process, before and after a neighbour comes that has a context and no work."""
    programs = _start(bench, system, find(), (task, Claim(0.5)))
    (busy,) = bench.node.measure(1, [[programs[0].pid]])
    (alone,) = steps_ns(programs, bench.seconds)
    bench.start(system, Claim(0.3), "per_second=1")
    time.sleep(WARM_UP_S)
    (beside,) = steps_ns(programs, bench.seconds)
    return {"alone_per_s": per_second(alone), "beside_idle_per_s": per_second(beside), "busy_%": 100 * busy}


def one_to_three(find: Callable[[], Framework], task: str, bench: Bench, system: System) -> Figures:
    programs = _start(bench, system, find(), (task, Claim(0.2)), (task, Claim(0.6)))
    small, large = map(per_second, steps_ns(programs, bench.seconds))
    return {"ratio": large / small, "small_per_s": small, "large_per_s": large, "total_per_s": small + large}


def decoder_and_trainer(find: Callable[[], Framework], bench: Bench, system: System) -> Figures:
    """The decoder never pauses. It is latency-sensitive and has the larger share."""
    tenants = ("decode", Claim(0.6, latency_sensitive=True)), ("train", Claim(0.2))
    programs = _start(bench, system, find(), *tenants)
    tokens, steps = steps_ns(programs, bench.seconds)
    return {
        "tokens_per_s": per_second(tokens),
        "token_p50_ms": statistics.median(tokens) / MS,
        "token_p99_ms": statistics.quantiles(tokens, n=100)[98] / MS,
        "trainer_per_s": per_second(steps),
    }


def _tinygrad_cases(graphs: bool) -> dict[str, Case]:
    find = partial(outside.tinygrad, graphs=graphs)
    cases: dict[str, Case] = {
        "training": partial(speed, find, "train"),
        "decoding": partial(speed, find, "decode"),
        "two trainers at 1:3": partial(one_to_three, find, "train"),
        "a decoder beside a trainer": partial(decoder_and_trainer, find),
    }
    variant = "with graphs" if graphs else "without graphs"
    return {f"framework: tinygrad, {name}, {variant}": case for name, case in cases.items()}


CASES: dict[str, Case] = {
    **_tinygrad_cases(graphs=True),
    **_tinygrad_cases(graphs=False),
    "framework: Numba, a stencil": partial(speed, outside.numba, "solve 256"),
    "framework: PyCUDA, a map": partial(speed, outside.pycuda, "solve 32"),
    "framework: PyCUDA, two at 1:3": partial(one_to_three, outside.pycuda, "solve 1024"),
}
