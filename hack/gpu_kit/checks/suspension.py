"""Whether the driver can move a process's GPU memory to the host and back, as lending memory needs."""

import os
import signal
import time
from collections.abc import Iterator
from typing import Any

from fairslice.core.units import GIB, MIB, format_bytes
from fairslice.doctor.gpu import memory, pytorch
from fairslice.doctor.gpu.probe import Probe, ProbeError, step_together
from fairslice.doctor.report import Finding, Verdict
from hack.gpu_kit.checks.allocators import pytorch_variables
from hack.gpu_kit.harness import TENANT, KitHarness, UnavailableError, load
from hack.gpu_kit.probes import checkpoint

# Each size, and how many processes sleep at once.
SIZES = ((GIB, 1), (GIB, 2), (16 * GIB, 1), (16 * GIB, 2), (64 * GIB, 1))
# The room that a wake is given beyond NVML's last figure for the process.
MARGINS_BYTES = (256 * MIB, 64 * MIB, 8 * MIB, 0, -64 * MIB, -512 * MIB)
CYCLES = 100
NVML_LAG_S = 2
ENDING_S = 8
# Under a limit the interposer has events of its own, and a frame on the stack of each launch.
LIMITED = "--time-limit 0.9"


def check_self(harness: KitHarness) -> Iterator[Finding]:
    _require_checkpoints(harness)
    load(probe := harness.start(TENANT, checkpoint.hold, GIB))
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


def check_speed(harness: KitHarness) -> Iterator[Finding]:
    _require_checkpoints(harness)
    neighbour, seconds_per_byte = harness.bare(checkpoint.watch_pauses), 0.0
    neighbour.step()
    for size_bytes, count in SIZES:
        name, all_bytes = f"suspend/{count}x{format_bytes(size_bytes)}", count * (size_bytes + GIB)
        lacks = {
            "free memory on the card": all_bytes > harness.survey.free_bytes(),
            "host memory": all_bytes > 0.8 * checkpoint.host_memory()["available"],
            "time left in this step": seconds_per_byte * all_bytes + 4 > harness.seconds_left(),
        }
        if lacking := [what for what, is_short in lacks.items() if is_short]:
            yield Finding(name, Verdict.SKIP, f"There is too little {' and '.join(lacking)}.")
            continue
        sleepers = [harness.bare(checkpoint.hold, size_bytes) for _ in range(count)]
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


def check_pytorch(harness: KitHarness) -> Iterator[Finding]:
    _require_checkpoints(harness)
    load(probe := harness.start(LIMITED, checkpoint.block_pytorch, imports=["torch"]))
    for operation in probe.step():
        yield describe_stack(operation, probe.step())


def describe_stack(operation: str, frames: list[str]) -> Finding:
    libraries = [frame.partition(":")[0] for frame in frames]
    if not frames:
        summary = "it takes no signal, so its stack is unknown."
    elif "libfairslice" in libraries:
        summary = "it reaches a hook before it blocks."
    elif "libcuda" in libraries:
        callers = frames[len(frames) - libraries[::-1].index("libcuda") :]
        caller = next((frame for frame in callers if ":" in frame), "an unknown caller")
        summary = f"it blocks in the driver with no hook on its stack, beneath {caller}."
    else:
        summary = "it does not block in the driver."
    figures = {"stack": " < ".join(frames[:24])}
    return Finding(f"asleep/{operation}", Verdict.NOTE, f"While PyTorch is suspended, {summary}", figures)


def check_cycles(harness: KitHarness) -> Iterator[Finding]:
    _require_checkpoints(harness)
    probes = {
        name: harness.start(
            LIMITED, checkpoint.cycle_pytorch, imports=["torch"], variables=pytorch_variables(name)
        )
        for name in pytorch.ALLOCATORS
    }
    load(*probes.values())
    for cycle in range(CYCLES + 1):  # the first step only sets each up
        began_s = time.monotonic()
        for probe in probes.values():
            probe.begin_step()
        for name, probe in list(probes.items()):
            try:
                fault = "its results changed" if probe.finish_step() is False else None
            except ProbeError as error:
                fault = str(error)
            if fault:
                del probes[name]
                yield Finding(
                    f"cycles/{name}", Verdict.FAIL, f"At cycle {cycle}, {fault}.", {"cycles": cycle}
                )
        if not probes or (cycle and harness.seconds_left() < 2 * (time.monotonic() - began_s) + 3):
            break
    for name in probes:
        summary = f"PyTorch and its graph gave the same results after each of {cycle} sleeps."
        rest = "" if cycle == CYCLES else f" The step had no time for all {CYCLES}."
        yield Finding(
            f"cycles/{name}", Verdict.NOTE if rest else Verdict.PASS, summary + rest, {"cycles": cycle}
        )


def check_room(harness: KitHarness) -> Iterator[Finding]:
    _require_checkpoints(harness)
    free_bytes, sleeper = harness.survey.free_bytes(), harness.bare(checkpoint.hold, GIB)
    sleeper.step()
    held_bytes = memory.held_by(harness, sleeper, free_bytes)
    crowd = harness.bare(checkpoint.crowd, [held_bytes + margin for margin in MARGINS_BYTES])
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


def check_endings(harness: KitHarness) -> Iterator[Finding]:
    _require_checkpoints(harness)
    free_bytes = harness.survey.free_bytes()
    cases = [(how, asleep) for asleep in (False, True) for how in ("exit", "fork", "kill")]
    probes = [harness.bare(checkpoint.end, *case) for case in cases]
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


def _require_checkpoints(harness: KitHarness) -> None:
    reason = harness.bare(checkpoint.obstacle).step()
    harness.end_probes()
    if reason:
        raise UnavailableError(reason)


def _succeeded(attempt: dict[str, Any]) -> dict[str, Any]:
    if attempt["error"]:
        raise ProbeError(attempt["error"])
    return attempt


def _freed_bytes(harness: KitHarness, free_bytes_before: int, expected_bytes: int) -> int:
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
