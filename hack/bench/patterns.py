"""The ways of using the driver that a gate can slow or deadlock. `patterns.c` has the programs."""

import select
import statistics
from collections.abc import Callable
from functools import partial

from hack.bench.cases import Figures
from hack.bench.systems import Bench, Claim, System

RUNS = 5
DEADLOCK_S = 120
IDLE, BUSY = "per_second=1", "kernel_us=1000"


def pattern(arguments: str, claim: Claim, neighbour: str | None, bench: Bench, system: System) -> Figures:
    """The median of several runs; of a longest step, the worst."""
    if neighbour:
        bench.start(system, Claim(0.3), neighbour)
    environment, runs = system.environment(claim), []
    for _ in range(RUNS):
        program = bench.node.bare(str(bench.patterns), *arguments.split(), **environment)
        assert program.stdout
        if not select.select([program.stdout], [], [], DEADLOCK_S)[0]:
            return {"deadlocks": 1}
        runs.append(program.hear())
        program.wait()
    return {
        name: (max if name.startswith("longest") else statistics.median)([run[name] for run in runs])
        for name in runs[0]
    }


TWO_GPUS = Claim(0.5, gpus="0,1")

CASES: dict[str, Callable[[Bench, System], Figures]] = {
    "pattern: launch-bound, alone": partial(pattern, "launch_bound", Claim(0.5), None),
    "pattern: launch-bound, beside an idle neighbour": partial(pattern, "launch_bound", Claim(0.5), IDLE),
    "pattern: the same, with a kernel waiting on a side stream": partial(
        pattern, "launch_bound side=1", Claim(0.5), IDLE
    ),
    "pattern: an autotuner, alone": partial(pattern, "autotune", Claim(0.5), None),
    "pattern: an autotuner, beside an idle neighbour": partial(pattern, "autotune", Claim(0.5), IDLE),
    "pattern: an autotuner, beside a busy neighbour": partial(pattern, "autotune", Claim(0.3), BUSY),
    "pattern: a lazy warm-up, with a limit of 0.2": partial(pattern, "warm_up", Claim(0.2, limit=0.2), None),
    "pattern: two GPUs, beside an idle neighbour": partial(pattern, "two_gpus", TWO_GPUS, IDLE),
    "pattern: two GPUs, beside a busy neighbour": partial(pattern, "two_gpus", TWO_GPUS, BUSY),
}
