"""What the driver says, beside each of the simulated GPU's constants."""

import itertools
import math
import re
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path

import pynvml

from fairslice.core.units import GIB, MIB, MS, SECOND, US, format_bytes
from fairslice.doctor.gpu import checkpoints, loads, memory
from fairslice.doctor.gpu.harness import Harness
from fairslice.doctor.gpu.probe import ProbeError, Steps
from fairslice.doctor.report import Finding, Verdict
from fairslice.sim.machine import Card
from hack.gpu_kit.harness import KitHarness
from hack.gpu_kit.probes import measurements

HEADER = Path(__file__).with_name("constants.h")  # the archive has a copy here
_UNITS = {"US": US, "MS": MS, "SECOND": SECOND}
# These have a step of their own, among those that suspend a process.
OF_CHECKPOINTS = (
    "CHECKPOINT_LATENCY_NS",
    "CHECKPOINT_BYTES_PER_US",
    "RESTORE_BYTES_PER_US",
    "CHECKPOINT_NVML_LAG_NS",
)
SWAPPED_BYTES = 2 * GIB

Figures = Mapping[str, float | None]


def definitions(header: str) -> dict[str, float]:
    """The macros and enumerators whose values are products of numbers and units of time."""
    found = {}
    pattern = r"^(?:#define +|\s+)([A-Z_]+) +(?:= )?\(?((?:[\d.]+|US|MS|SECOND)(?: \* \w+)*)\)?,? *(?:/\*|$)"
    for name, product in re.findall(pattern, header, re.MULTILINE):
        with suppress(ValueError):
            found[name] = math.prod(_UNITS.get(factor) or float(factor) for factor in product.split(" * "))
    return found


def check(harness: KitHarness) -> Iterator[Finding]:
    unmeasured = {
        name: each for name, each in definitions(HEADER.read_text()).items() if name not in OF_CHECKPOINTS
    }
    subjects: dict[str, Callable[[], Figures]] = {
        "host-costs": lambda: harness.bare(measurements.host_costs).step(),
        "card-costs": lambda: harness.bare(measurements.card_costs).step(),
        "queues": lambda: harness.bare(measurements.queues).step(),
        "slices": lambda: _beside_a_busy_process(harness),
    }
    for subject, measure in subjects.items():
        try:
            for name, value in measure().items():
                if value is not None and name in unmeasured:
                    yield _compare(harness, name, value, unmeasured.pop(name))
        except ProbeError as error:
            yield Finding(f"constants/{subject}", Verdict.FAIL, f"The probe could not finish: {error}")
        harness.end_probes()
    for name, assumed in unmeasured.items():
        summary = f"No probe gave a figure for it; {HEADER.name} has {_show(name, assumed)}."
        yield Finding(name, Verdict.SKIP, summary)

    for name, size_bytes in _sizes(harness).items():
        assumed_bytes = getattr(Card, name)
        summary = (
            f"{_where(harness)} gives {format_bytes(size_bytes)}; cards.py has {format_bytes(assumed_bytes)}."
        )
        yield Finding(name, Verdict.NOTE, summary, {"measured": size_bytes, "constant": assumed_bytes})


def check_checkpoints(harness: Harness) -> Iterator[Finding]:
    """A speed is from the difference between a small process and a large one."""
    assumed = definitions(HEADER.read_text())
    (out_s, in_s, _), (large_out_s, large_in_s, lag_s) = (
        _swap_s(harness, n * SWAPPED_BYTES + 4 * MIB) for n in (0, 1)
    )
    speeds = [SWAPPED_BYTES / 1e6 / max(each, 1e-6) for each in (large_out_s - out_s, large_in_s - in_s)]
    for name, value in zip(
        OF_CHECKPOINTS, ((out_s + in_s) / 2 * SECOND, *speeds, lag_s * SECOND), strict=True
    ):
        yield _compare(harness, name, value, assumed[name])


def _swap_s(harness: Harness, size_bytes: int) -> tuple[float, float, float]:
    """The copy out, the copy in, and the time between them for which NVML still listed the process."""
    probe = harness.bare(checkpoints.hold, size_bytes)
    probe.step()
    out, asleep_s = probe.step(), time.monotonic()
    while probe.pid in harness.survey.processes() and time.monotonic() < asleep_s + 5:
        time.sleep(0.02)
    lag_s, back = time.monotonic() - asleep_s, probe.step()
    probe.end()
    if error := out["error"] or back["error"]:
        raise ProbeError(error)
    return out["seconds"], back["seconds"], lag_s


def _where(harness: Harness) -> str:
    return "The simulated GPU" if harness.simulated else "The card"


def _compare(harness: Harness, name: str, value: float, assumed: float) -> Finding:
    summary = f"{_where(harness)} gives {_show(name, value)}; {HEADER.name} has {_show(name, assumed)}."
    return Finding(name, Verdict.NOTE, summary, {"measured": value, "constant": assumed})


def check_locks(harness: KitHarness) -> Iterator[Finding]:
    for blocker, times_ms in harness.bare(measurements.blocked_calls).step().items():
        yield describe_blocking(blocker, times_ms)


def describe_blocking(blocker: str, times_ms: dict[str, float]) -> Finding:
    slow = [call for call, ms in times_ms.items() if ms > measurements.BLOCKED_NS / MS / 2]
    held = ", ".join(call for call in slow if call != "itself") or "no call"
    waits = f"waits for a running kernel, and holds up {held} in another thread"
    summary = f"{blocker} {waits if 'itself' in slow else 'does not wait for a running kernel'}."
    return Finding(
        f"lock/{blocker}", Verdict.NOTE, summary, {f"{call}_ms": ms for call, ms in times_ms.items()}
    )


def _beside_a_busy_process(harness: KitHarness) -> Figures:
    busy, sampling = harness.bare(keep_busy), harness.bare(measurements.slices, harness.measurement_s)
    sampling.step()
    busy.step()
    busy.begin_step()
    figures: Figures = sampling.step()
    return {**figures, "SAMPLE_PERIOD_NS": _sample_period_ns(harness)}


def keep_busy() -> Steps:
    """Its queue is never empty, so it uses each of its slices in full."""
    gpu = loads.warm_gpu()
    yield None
    while True:
        gpu.launch(MS)


def _sample_period_ns(harness: KitHarness) -> float | None:
    """How often NVML has a new sample of a busy process."""
    handle, stamps_us = pynvml.nvmlDeviceGetHandleByUUID(harness.survey.card.uuid), [0]
    until_s = time.monotonic() + 3.5  # three of the longest period that nvml.h allows
    while len(stamps_us) < 6 and time.monotonic() < until_s:
        with suppress(pynvml.NVMLError):  # as when there is no new sample
            samples = pynvml.nvmlDeviceGetProcessUtilization(handle, stamps_us[-1])
            if (newest_us := max((sample.timeStamp for sample in samples), default=0)) > stamps_us[-1]:
                stamps_us.append(newest_us)
        time.sleep(0.02)
    periods_us = [later - earlier for earlier, later in itertools.pairwise(stamps_us[1:])]
    return statistics.median(periods_us) * US if periods_us else None


def _sizes(harness: KitHarness) -> dict[str, int]:
    free_bytes, probe = harness.survey.free_bytes(), harness.bare(loads.saturate, MS, 0)
    probe.step()
    sizes = {"context_bytes": memory.held_by(harness, probe, free_bytes)}
    harness.end_probes()
    with suppress(pynvml.NVMLError):
        handle = pynvml.nvmlDeviceGetHandleByUUID(harness.survey.card.uuid)
        sizes["reserved_bytes"] = pynvml.nvmlDeviceGetMemoryInfo(handle, pynvml.nvmlMemory_v2).reserved
    return sizes


def _show(name: str, value: float) -> str:
    if name.endswith("_PER_NS"):
        return f"{value:.4g} GB/s"
    if not name.endswith("_NS"):
        return f"{value:.4g}"
    unit, scale = next((each for each in (("ms", MS), ("us", US)) if abs(value) >= each[1]), ("ns", 1))
    return f"{value / scale:.3g} {unit}"
