"""Whether launches go round the hooks: the interposer's own count, beside one that owes nothing to it."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

from fairslice.arbiter.wire import StatusPage
from fairslice.doctor.gpu.probe import Steps
from fairslice.doctor.report import Finding, Verdict
from hack.gpu_kit.harness import KitHarness, load
from hack.gpu_kit.probes import torch_programs
from hack.gpu_kit.probes.kernels import Kernels

CALLS = 2000
TOLERANCE = 0.05
# The interposer counts a launch when it sees it end, which it does promptly for a tenant with a limit.
FLAGS = "--time-limit 0.9"
SETTLING_S = 0.2


def check_driver(harness: KitHarness) -> Iterator[Finding]:
    load(probe := harness.start(FLAGS, count_own))
    yield judge("driver", probe.step(), CALLS, "the program")


def check_pytorch(harness: KitHarness) -> Iterator[Finding]:
    load(probe := harness.start(FLAGS, count_libraries, imports=["torch"]))
    for library, hooked in probe.step().items():
        yield judge(library, hooked, probe.step(), "the profiler")


def judge(library: str, hooked: int, counted: int, counter: str) -> Finding:
    name, figures = f"hooks/{library}", {"hooked": hooked, "counted": counted}
    if not counted:
        return Finding(name, Verdict.SKIP, "The profiler saw no kernel: CUPTI does not work here.", figures)
    summary = f"The hooks saw {hooked} launches, and {counter} counted {counted}."
    return Finding(name, Verdict.of(hooked >= (1 - TOLERANCE) * counted), summary, figures)


def count_own() -> Steps:
    gpu = Kernels()
    yield _hooked(gpu.launcher(gpu.empty, gpu.stream), gpu.synchronize)


def count_libraries() -> Steps:
    """The hooks' counts, and then the profiler's one by one: once started, it may stay in the driver."""
    import torch

    calls = torch_programs.library_calls()
    yield {library: _hooked(call, torch.cuda.synchronize) for library, call in calls.items()}
    for call in calls.values():
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            for _ in range(CALLS):
                call()
            torch.cuda.synchronize()
        on_card = [event for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA]
        # Copies over the bus take no multiprocessor, and are not hooked.
        yield sum(not event.name.startswith(("Memcpy HtoD", "Memcpy DtoH")) for event in on_card)


def _hooked(call: Callable[[], object], synchronize: Callable[[], None]) -> int:
    totals = []
    for count in (10, CALLS):  # the first calls also set the library up
        for _ in range(count):
            call()
        synchronize()
        time.sleep(SETTLING_S)
        totals.append(_status_page().kernel_totals().kernels)
    return totals[1] - totals[0]


def _status_page() -> StatusPage:
    """The interposer's figures for this process, as the arbiter reads them."""
    for link in Path("/proc/self/fd").iterdir():
        with suppress(OSError):
            if "memfd:fairslice" in os.fspath(link.readlink()):
                return StatusPage(int(link.name))
    raise RuntimeError("the interposer has not started in this process: no hook saw a launch")
