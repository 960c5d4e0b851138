"""One process of a replayed mix. It is told its part, says that it is ready, and is told when to begin."""

import ctypes
import json
import sys
import time

from fairslice.core.units import SECOND, US
from fairslice.sim import workload
from fairslice.sim.gpu import programs
from fairslice.sim.gpu.hardware import Meeting
from fairslice.sim.gpu.scenario import TenantPlan
from fairslice.sim.sharing.player import Stopwatch, play

PR_SET_TIMERSLACK = 29


def play_rank(gpu: workload.Gpu, steps: programs.Program, job: int, ranks: int, clock: Stopwatch) -> None:
    """It has no end, as a rank that stopped would leave its peers spinning."""
    module, meet = ctypes.c_void_p(), ctypes.c_void_p()
    gpu.call("cuModuleLoadData", ctypes.byref(module), b"any image")
    gpu.call("cuModuleGetFunction", ctypes.byref(meet), module, b"meet")
    values = ctypes.c_uint64(), ctypes.c_uint64(job << 32), ctypes.c_uint32(ranks)
    parameters = (ctypes.c_void_p * 3)(*map(ctypes.addressof, values))
    time.sleep(max(0, -clock.now_ns) / SECOND)
    for step in steps:
        assert isinstance(step, programs.Launch)
        if step.meeting:
            values[0].value = step.duration_ns
            values[1].value += 1
            gpu.call("cuLaunchKernel", meet, 1, 1, 1, 1, 1, 1, 0, None, parameters, None)
        else:
            gpu.launch(step.duration_ns, None, 100)


def main() -> None:
    ctypes.CDLL(None).prctl(PR_SET_TIMERSLACK, 1)
    part = json.loads(input())
    plan, gpu = TenantPlan.model_validate(part["plan"]), workload.Gpu()
    rng = programs.random_for(part["seed"], plan, part["gpu"], part["copy"])
    workload.say()
    clock = Stopwatch(int(input()))
    if len(plan.gpus) > 1:
        steps = programs.rank(round(plan.kernel_us * US), lambda _: Meeting(0), rng)
        play_rank(gpu, steps, part["job"], len(plan.gpus), clock)
    else:
        play(gpu, plan, programs.of(plan, rng, clock, (), lambda _: None), clock, part["end_ns"])
    sys.stdin.read()


if __name__ == "__main__":
    main()
