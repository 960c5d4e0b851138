"""One process of a mix, in real time: the program that the model runs, on whatever `libcuda.so.1` it finds.

It reads a line that describes its part, says that it is ready, reads the moment at which to begin, and at
the end says how long its requests took.
"""

import json
import os
import sys
import time

from fairslice.core.units import SECOND
from fairslice.sim import workload
from fairslice.sim.contention import MULTIPROCESSORS
from fairslice.sim.gpu import programs
from fairslice.sim.gpu.scenario import TenantPlan


class Stopwatch:
    def __init__(self, began_ns: int) -> None:
        self._began_ns = began_ns

    @property
    def now_ns(self) -> int:
        return time.monotonic_ns() - self._began_ns


def play(
    gpu: workload.Gpu, plan: TenantPlan, program: programs.Program, clock: Stopwatch, end_ns: int
) -> None:
    streams = [None, *(gpu.new_stream() for _ in range(plan.streams - 1))]
    time.sleep(max(0, -clock.now_ns) / SECOND)
    for step in program:
        if (now_ns := clock.now_ns) >= end_ns:
            return
        if isinstance(step, programs.Launch):
            shape = plan.shape_at(now_ns)
            width, percent = round(shape.width * MULTIPROCESSORS), round(shape.bandwidth * 100)
            gpu.launch(step.duration_ns, streams[step.stream], width, percent)
        elif isinstance(step, programs.Sleep):
            time.sleep(max(0, min(step.duration_ns, end_ns - now_ns)) / SECOND)
        else:
            gpu.synchronize()


def main() -> None:
    part = json.loads(input())
    plan, gpu = TenantPlan.model_validate(part["plan"]), workload.Gpu()
    workload.say(pid=os.getpid())
    clock, latencies_ns = Stopwatch(int(input())), list[int]()
    rng = programs.random_for(part["seed"], plan, plan.gpus[0], 0)
    program = programs.of(plan, rng, clock, part["arrivals_ns"], latencies_ns.append)
    play(gpu, plan, program, clock, part["end_ns"])
    workload.say(latencies_ns=latencies_ns)
    sys.stdin.read()  # its queued work would die with it


if __name__ == "__main__":
    main()
