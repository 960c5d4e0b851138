"""Whether the driver can move a process's GPU memory to the host and back, as lending memory needs."""

import os
import signal
import time
from collections.abc import Callable, Iterator
from typing import Any

from fairslice.core.units import GIB, MIB, format_bytes
from fairslice.doctor.gpu import checkpoints, memory
from fairslice.doctor.gpu.harness import Harness
from fairslice.doctor.gpu.probe import Probe, ProbeError, step_together
from fairslice.doctor.report import Finding, Verdict

# Each size, and how many processes sleep at once.
SIZES = ((GIB, 1), (GIB, 2), (16 * GIB, 1), (16 * GIB, 2), (64 * GIB, 1))
# The room that a wake is given beyond NVML's last figure for the process.
MARGINS_BYTES = (256 * MIB, 64 * MIB, 8 * MIB, 0, -64 * MIB, -512 * MIB)
NVML_LAG_S = 2
ENDING_S = 8


def where_possible(
    name: str, *checks: Callable[[Harness], Iterator[Finding]]
) -> Callable[[Harness], Iterator[Finding]]:
    def run(harness: Harness) -> Iterator[Finding]:
        if reason := harness.bare(checkpoints.obstacle).step():
            yield Finding(name, Verdict.SKIP, reason)
        for check in () if reason else checks:
            harness.end_probes()
            yield from check(harness)

    return run


def check_self(harness: Harness) -> Iterator[Finding]:
    probe = harness.tenant(checkpoints.hold, GIB)
    awake, free_bytes = probe.step(), harness.survey.free_bytes()
    asleep = _succeeded(probe.step())
    freed_bytes = _freed_bytes(harness, free_bytes, GIB)
    woken = _succeeded(probe.step())
    yield Finding(
        "suspend/self",
        Verdict.of(woken["intact"] and freed_bytes >= GIB),
        f"A tenant with 1Gi suspended itself, NVML showed {format_bytes(freed_bytes)} more free, and another "
        f"thread woke it with its bytes {'intact' if woken['intact'] else 'changed'}.",
        {"freed_bytes": freed_bytes, "intact": woken["intact"]},
    )
    growth = {
        state: {kind: size - awake["host"][kind] for kind, size in reading["host"].items()}
        for state, reading in (("asleep", asleep), ("woken", woken))
    }
    told = [
        f"the {kind} by {growth['asleep'][kind] / MIB:+.0f}Mi asleep "
        f"and {growth['woken'][kind] / MIB:+.0f}Mi woken"
        for kind in ("process", "cgroup")
        if kind in growth["asleep"]
    ]
    yield Finding("suspend/host-memory", Verdict.NOTE, f"Host memory changed for {'; '.join(told)}.", growth)


def check_speed(harness: Harness) -> Iterator[Finding]:
    neighbour, seconds_per_byte = harness.bare(checkpoints.watch_pauses), 0.0
    neighbour.step()
    for size_bytes, count in SIZES:
        name, all_bytes = f"suspend/{count}x{format_bytes(size_bytes)}", count * (size_bytes + GIB)
        lacks = {
            "free memory on the card": all_bytes > harness.survey.free_bytes(),
            "host memory": all_bytes > 0.8 * checkpoints.host_memory()["available"],
            "time left in this step": seconds_per_byte * all_bytes + 4 > harness.seconds_left(),
        }
        if lacking := [what for what, is_short in lacks.items() if is_short]:
            yield Finding(name, Verdict.SKIP, f"There is too little {' and '.join(lacking)}.")
            continue
        sleepers = [harness.bare(checkpoints.hold, size_bytes) for _ in range(count)]
        step_together(sleepers)
        neighbour.step()
        out_s, in_s = (max(_succeeded(each)["seconds"] for each in step_together(sleepers)) for _ in range(2))
        pause_s, seconds_per_byte = neighbour.step(), (out_s + in_s) / all_bytes
        summary = (
            f"Out in {out_s:.2f} s and back in {in_s:.2f} s. A neighbour's longest pause was {pause_s:.3f} s."
        )
        yield Finding(name, Verdict.NOTE, summary, {"out_s": out_s, "in_s": in_s, "pause_s": pause_s})
        for sleeper in sleepers:
            sleeper.end()


def check_room(harness: Harness) -> Iterator[Finding]:
    free_bytes, sleeper = harness.survey.free_bytes(), harness.bare(checkpoints.hold, GIB)
    sleeper.step()
    held_bytes = memory.held_by(harness, sleeper, free_bytes)
    crowd = harness.bare(checkpoints.crowd, [held_bytes + margin for margin in MARGINS_BYTES])
    crowd.step()
    outcomes = {}
    for _ in MARGINS_BYTES:
        _succeeded(sleeper.step())
        margin = f"{(crowd.step() - held_bytes) / MIB:+.0f}Mi"
        error = sleeper.step()["error"]
        outcomes[margin] = error or "woke"
        crowd.step()
        if error:
            again = sleeper.step()["error"]
            summary = (
                f"With {margin} of room beyond NVML's last figure, {error}. "
                f"With room again, {again or 'it woke'}."
            )
            break
    else:
        summary = f"It woke even with {margin} of room beyond NVML's last figure."
    yield Finding("suspend/room", Verdict.NOTE, summary, {"held_bytes": held_bytes, **outcomes})


def check_endings(harness: Harness) -> Iterator[Finding]:
    free_bytes = harness.survey.free_bytes()
    cases = [(how, asleep) for asleep in (False, True) for how in ("exit", "fork", "kill")]
    probes = [harness.bare(checkpoints.end, *case) for case in cases]
    step_together(probes)
    for (how, asleep), probe in zip(cases, probes, strict=True):
        if how == "kill":
            os.kill(probe.pid, signal.SIGKILL)
        else:
            probe.begin_step()
        status, due = _status(probe), -signal.SIGKILL if how == "kill" else 0
        summary = f"It did not end in {ENDING_S} s." if status is None else f"It ended with status {status}."
        yield Finding(f"{how}/{'asleep' if asleep else 'woken'}", Verdict.of(status == due), summary)
    kept_bytes = 64 * MIB - _freed_bytes(harness, free_bytes - 64 * MIB, 64 * MIB)
    summary = f"After them all, {format_bytes(max(0, kept_bytes))} of the card had not come back."
    yield Finding("suspend/returned", Verdict.of(kept_bytes < 64 * MIB), summary, {"kept_bytes": kept_bytes})


def _succeeded(attempt: dict[str, Any]) -> dict[str, Any]:
    if attempt["error"]:
        raise ProbeError(attempt["error"])
    return attempt


def _freed_bytes(harness: Harness, free_bytes_before: int, expected_bytes: int) -> int:
    until_s = time.monotonic() + NVML_LAG_S
    while (
        freed := harness.survey.free_bytes() - free_bytes_before
    ) < expected_bytes and time.monotonic() < until_s:
        time.sleep(0.05)
    return max(0, freed)


def _status(probe: Probe) -> int | None:
    """As `subprocess` gives it. The process is left for the rig to reap."""
    until_s = time.monotonic() + ENDING_S
    while time.monotonic() < until_s:
        if ended := os.waitid(os.P_PID, probe.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
            return ended.si_status if ended.si_code == os.CLD_EXITED else -ended.si_status
        time.sleep(0.02)
    return None
