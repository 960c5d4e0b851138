"""The two assumptions on which launch-bound tenants share a turn. Both are tried on the bare driver."""

import random
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from fairslice.core.units import MS, SECOND, US
from fairslice.doctor.gpu import cuda, loads
from fairslice.doctor.gpu.harness import Harness
from fairslice.doctor.gpu.probe import Steps, step_together
from fairslice.doctor.report import Finding, Verdict
from fairslice.sim.workload import Gpu

VISIT_NS = 100 * US
# Two switches take 50 to 200 us. A GPU that sat out the visitor's slice would lose 1 ms or more.
MOST_LOST_NS = 400 * US
# Kernel and pause: densities of about 0.2, 0.4 and 0.7.
RHYTHMS_NS = ((200 * US, 700 * US), (400 * US, 500 * US), (1 * MS, 300 * US))
DENSITY_TOLERANCE = 0.1


def check_hand_over(harness: Harness) -> Iterator[Finding]:
    resident = harness.bare(loads.saturate, 1 * MS, harness.measurement_s)
    visitor = harness.bare(loads.visit, VISIT_NS, 3 * MS, harness.measurement_s)
    step_together([resident, visitor])
    busy_alone = resident.step()
    yield judge_hand_over(busy_alone, *step_together([resident, visitor]))


def judge_hand_over(busy_alone: float, busy_visited: float, visits_per_s: float) -> Finding:
    lost_ns = (1 - busy_visited / busy_alone) * SECOND / visits_per_s - VISIT_NS
    leaves = lost_ns <= MOST_LOST_NS
    meaning = (
        "the GPU leaves a process as soon as its queue empties"
        if leaves
        else "the GPU stays with an idle process, so tenants that share a turn gain nothing"
    )
    return Finding(
        "hand-over",
        Verdict.of(leaves),
        f"Each brief visit cost a busy neighbour {lost_ns / US:.0f} us beyond its kernel: {meaning}.",
        {
            "busy_alone": busy_alone,
            "busy_visited": busy_visited,
            "visits_per_s": visits_per_s,
            "lost_per_visit_us": lost_ns / US,
        },
    )


def check_density(harness: Harness) -> Iterator[Finding]:
    yield judge_density(harness.bare(sample_density, harness.measurement_s).step())


def judge_density(runs: dict[str, dict[str, float]]) -> Finding:
    error = max(abs(run["sampled"] - run["true"]) for run in runs.values())
    pairs = ", ".join(f"{run['sampled']:.2f} for {run['true']:.2f}" for run in runs.values())
    summary = f"Asking at random whether work is outstanding gave densities of {pairs}."
    return Finding("density", Verdict.of(error <= DENSITY_TOLERANCE), summary, {**runs, "error": error})


def sample_density(seconds: float) -> Steps:
    gpu = loads.warm_gpu()
    yield {
        f"kernels of {kernel_ns // US} us": _sampled_run(gpu, kernel_ns, pause_ns, seconds)
        for kernel_ns, pause_ns in RHYTHMS_NS
    }


def _sampled_run(gpu: Gpu, kernel_ns: int, pause_ns: int, seconds: float) -> dict[str, float]:
    """As in the interposer, an event follows each launch and another thread queries it."""
    event, chance = cuda.create(gpu, "cuEventCreate", 0), random.Random(0)
    began_s = time.monotonic()

    def sample() -> float:
        gpu.call("cuCtxSetCurrent", gpu.context)
        answers: list[bool] = []
        while not answers or time.monotonic() - began_s < seconds:
            time.sleep(chance.uniform(250e-6, 500e-6))
            answers.append(gpu.library.cuEventQuery(event) == cuda.NOT_READY)
        return sum(answers) / len(answers)

    with ThreadPoolExecutor(1) as sampler:
        sampled, launched = sampler.submit(sample), 0
        while not sampled.done():
            gpu.launch(kernel_ns)
            gpu.call("cuEventRecord", event, None)
            launched += 1
            time.sleep((kernel_ns + pause_ns) / SECOND)
    gpu.synchronize()
    return {"true": launched * kernel_ns / SECOND / (time.monotonic() - began_s), "sampled": sampled.result()}
