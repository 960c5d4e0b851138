"""A program's speed on the bare driver, alone under fairslice, and beside a neighbour that does nothing."""

import statistics
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass

from fairslice.core.units import GIB, MS
from fairslice.doctor.gpu import loads
from fairslice.doctor.gpu.probe import Probe, ProbeError
from fairslice.doctor.report import Finding, Verdict
from hack.gpu_kit.harness import BARE, TENANT, KitHarness, load, name_of
from hack.gpu_kit.probes import pace

ROUNDS = 5
QUOTA_BYTES = 4 * GIB  # JAX takes three quarters, and its context and libraries must fit in the rest
PLACES = {"alone": "Alone under fairslice", "neighbour": "Beside an idle neighbour"}


@dataclass(frozen=True)
class Run:
    start_s: float | None  # None if the process had started earlier
    units_per_s: float
    spread: float  # from the slowest round to the fastest, over the median


def check(
    harness: KitHarness,
    name: str,
    program: pace.Program,
    least_speed: float = 0.97,
    imports: Sequence[str] = (),
    flags: str = TENANT,
) -> Iterator[Finding]:
    """Each run is a new process while time allows. A tenant is no neighbour until it has used the GPU."""
    order = (pace.repeat, name_of(program), harness.measurement_s, ROUNDS)
    bare, first, second = (
        harness.start(each, *order, imports=imports, quota_bytes=QUOTA_BYTES) for each in (BARE, flags, flags)
    )
    neighbour = harness.start(TENANT, loads.saturate, MS, 0, quota_bytes=GIB)
    load(bare, first, second, neighbour)

    try:
        base = _measure(bare, bare.step())
    except ProbeError as error:
        yield Finding(f"{name}/bare", Verdict.FAIL, f"It does not run even without fairslice: {error}")
        return
    bare.end()
    summary = f"Bare, it starts in {base.start_s:.2f} s and does {base.units_per_s:.1f} units a second."
    yield Finding(f"{name}/bare", Verdict.NOTE, summary, asdict(base))

    can_restart = True
    try:
        alone = _measure(first, start_s := first.step())
        yield judge(name, "alone", base, alone, least_speed)
        can_restart = harness.seconds_left() > 1.5 * start_s + harness.measurement_s + 3
    except ProbeError as error:
        yield _failure(name, "alone", error)
    if can_restart:
        first.end()
    neighbour.step()  # it runs one kernel, and is never asked for more
    try:
        beside = _measure(second, second.step()) if can_restart else _measure(first, None)
        yield judge(name, "neighbour", base, beside, least_speed)
    except ProbeError as error:
        yield _failure(name, "neighbour", error)


def _measure(probe: Probe, start_s: float | None) -> Run:
    rounds = probe.step()
    median = statistics.median(rounds)
    return Run(start_s, median, (max(rounds) - min(rounds)) / median)


def _failure(name: str, place: str, error: ProbeError) -> Finding:
    return Finding(f"{name}/{place}", Verdict.FAIL, f"It runs bare, but not under fairslice: {error}")


def judge(name: str, place: str, base: Run, run: Run, least_speed: float) -> Finding:
    speed = run.units_per_s / base.units_per_s
    start = run.start_s / base.start_s if run.start_s and base.start_s else None
    return Finding(
        f"{name}/{place}",
        Verdict.of(speed >= least_speed),
        f"{PLACES[place]} it runs at {speed:.1%} of its bare speed ({least_speed:.0%} passes); "
        f"the rounds of a run differ by up to {max(base.spread, run.spread):.1%}. "
        + (f"Its start takes {start:.2f} times as long." if start else "No time was left to start it anew."),
        asdict(run) | {"speed": speed, "start_over_bare": start},
    )
