"""The main job: two trainers with shares of 0.2 and 0.6, and then a server beside them."""

from collections.abc import Iterator, Sequence

from fairslice.doctor.gpu.probe import step_together
from fairslice.doctor.report import Finding, Verdict
from hack.gpu_kit.harness import KitHarness, load, name_of
from hack.gpu_kit.probes import pace

SHARES = (0.2, 0.6)
TOLERANCE = 0.05


def check(
    harness: KitHarness, name: str, trainer: pace.Program, server: pace.Program, imports: Sequence[str] = ()
) -> Iterator[Finding]:
    seconds = 2 * harness.measurement_s
    trainers = [
        harness.start(f"--time-share {share}", pace.repeat, name_of(trainer), seconds, 1, imports=imports)
        for share in SHARES
    ]
    flags = "--time-share 0.15 --latency-sensitive"
    serving = harness.start(flags, pace.serve, name_of(server), seconds, imports=imports)
    load(*trainers, serving)
    step_together([*trainers, serving])

    (one,), ((small,), (large,)) = trainers[0].step(), step_together(trainers)
    yield judge(f"{name}/shares", one, small, large)
    quiet = serving.step()
    (small,), (large,), busy = step_together([*trainers, serving])
    yield Finding(
        f"{name}/server",
        Verdict.NOTE,
        f"A server answers in a median of {busy['median_ms']:.1f} ms beside them, and in "
        f"{busy['worst_ms']:.1f} ms at worst; while they rest, in {quiet['median_ms']:.1f} and "
        f"{quiet['worst_ms']:.1f} ms. They complete steps 1:{large / small:.2f} meanwhile.",
        {"trainers_idle": quiet, "trainers_busy": busy, "ratio": large / small},
    )


def judge(name: str, one_per_s: float, small_per_s: float, large_per_s: float) -> Finding:
    ratio, due = large_per_s / small_per_s, SHARES[1] / SHARES[0]
    throughput = (small_per_s + large_per_s) / one_per_s
    return Finding(
        name,
        Verdict.of(abs(ratio / due - 1) <= TOLERANCE),
        f"Trainers with shares of {SHARES[0]} and {SHARES[1]} complete steps 1:{ratio:.2f}, "
        f"and together {throughput:.0%} of what one does while the other rests.",
        {
            "steps_per_s": {"one": one_per_s, "small": small_per_s, "large": large_per_s},
            "ratio": ratio,
            "throughput": throughput,
        },
    )
