"""Unlike programs, two at a time: each one's speed against its part, and its bill against its work."""

import itertools
import pkgutil
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from fairslice.core.units import GIB
from fairslice.doctor.gpu.probe import Probe, Steps, step_together
from fairslice.doctor.report import Finding, Verdict
from hack.gpu_kit.harness import BARE, KitHarness, load, name_of
from hack.gpu_kit.probes import pace, torch_programs

LEAST_SPEED = 0.92
BILL_TOLERANCE = 0.1


@dataclass(frozen=True)
class Tenant:
    program: pace.Program
    share: float
    work_s: float | None = None  # of a unit. If it is not known, PyTorch's profiler measures it.


def check(
    harness: KitHarness, name: str, tenants: Mapping[str, Tenant], imports: Sequence[str] = ()
) -> Iterator[Finding]:
    bare, shared, profiled = (dict[str, Probe]() for _ in range(3))
    for label, tenant in tenants.items():
        program, flags = name_of(tenant.program), f"--name {label} --time-share {tenant.share}"
        for probes, each in ((bare, BARE), (shared, flags)):
            probes[label] = harness.start(
                each, pace.count, program, harness.measurement_s, imports=imports, quota_bytes=2 * GIB
            )
        if tenant.work_s is None:
            profiled[label] = harness.start(BARE, profile, program, imports=imports)
    load(*(everyone := [*bare.values(), *shared.values(), *profiled.values()]))
    step_together(everyone)
    work_s = {label: tenant.work_s or profiled[label].step() for label, tenant in tenants.items()}
    alone = {label: pace.rate(probe.step()) for label, probe in bare.items()}

    for group in (*itertools.combinations(tenants, 1), *itertools.combinations(tenants, 2)):
        unshared = {label: alone[label] for label in group}
        if len(group) > 1:
            runs = step_together([bare[label] for label in group])
            unshared = dict(zip(group, map(pace.rate, runs), strict=True))
        before_s = harness.gpu_seconds()
        runs = step_together([shared[label] for label in group])
        after_s = harness.gpu_seconds()
        for label, run in zip(group, runs, strict=True):
            yield judge(
                f"{name}/{label}" + "".join(f"+{other}" for other in group if other != label),
                part=tenants[label].share / sum(tenants[each].share for each in group),
                speed=pace.rate(run) / alone[label],
                bare_speed=unshared[label] / alone[label],
                bill=(after_s[label] - before_s[label]) / (run["units"] * work_s[label]),
                density=alone[label] * work_s[label],
            )


def judge(name: str, part: float, speed: float, bare_speed: float, bill: float, density: float) -> Finding:
    return Finding(
        name,
        Verdict.of(speed >= LEAST_SPEED * part and abs(bill - 1) <= BILL_TOLERANCE),
        f"With a part of {part:.0%} it runs at {speed:.1%} of its speed alone (bare: {bare_speed:.1%}), "
        f"and is billed {bill:.2f} times its work.",
        {"part": part, "speed": speed, "bare_speed": bare_speed, "bill": bill, "density": density},
    )


def profile(program: str) -> Steps:
    """Says when it is ready; then the seconds of work in a unit. A profiler stays in its process."""
    unit = pkgutil.resolve_name(program)()
    unit()
    yield None
    yield torch_programs.work_s(unit)
