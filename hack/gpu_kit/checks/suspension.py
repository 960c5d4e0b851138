"""What a suspension does to PyTorch. The doctor has the checks that need only the driver."""

import time
from collections.abc import Iterator

from fairslice.doctor.gpu import checkpoints, pytorch
from fairslice.doctor.gpu.probe import ProbeError
from fairslice.doctor.report import Finding, Verdict
from hack.gpu_kit.checks.allocators import pytorch_variables
from hack.gpu_kit.harness import KitHarness, UnavailableError, load
from hack.gpu_kit.probes import checkpoint

CYCLES = 100
# Under a limit the interposer has events of its own, and a frame on the stack of each launch.
LIMITED = "--time-limit 0.9"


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


def _require_checkpoints(harness: KitHarness) -> None:
    reason = harness.bare(checkpoints.obstacle).step()
    harness.end_probes()
    if reason:
        raise UnavailableError(reason)
