"""The agent finds a GPU process's owner by the PID that NVML gives, and may lean on the driver's limits."""

import os
import shutil
import subprocess
from collections.abc import Iterator
from pathlib import Path

from fairslice.doctor.gpu.harness import Harness
from fairslice.doctor.gpu.probe import Steps
from fairslice.doctor.report import Finding, Verdict
from fairslice.gpu.survey import Survey
from fairslice.sim.workload import Gpu

# In a user namespace, so that it needs no root.
_UNSHARE = ("unshare", "--user", "--map-current-user", "--pid", "--fork", "--kill-child")


def check(harness: Harness) -> Iterator[Finding]:
    yield _pids_outside(harness)
    harness.end_probes()
    yield _pids_inside(harness)
    yield _cgroup_limits(harness)


def _pids_outside(harness: Harness) -> Finding:
    probe = harness.bare(hold_context)
    probe.step()
    listed = harness.survey.processes()
    figures = {"pid": probe.pid, "listed": sorted(listed)}
    if listed.get(probe.pid):
        return Finding(
            "pids", Verdict.PASS, "NVML lists a process by its PID here, with its memory.", figures
        )
    summary = (
        "NVML does not list a process with its memory by its PID here, so an agent cannot check tenants "
        "against it. In a container, share the host's PID namespace."
    )
    return Finding("pids", Verdict.FAIL, summary, figures)


def _pids_inside(harness: Harness) -> Finding:
    name = "pids-in-container"
    if not shutil.which(_UNSHARE[0]) or subprocess.run([*_UNSHARE, "true"], capture_output=True).returncode:
        return Finding(name, Verdict.SKIP, "`unshare` is absent, or may not make a PID namespace here.")
    library = harness.nvml_library and str(harness.nvml_library)
    seen = harness.bare(list_from_within, library, harness.survey.card.index, prefix=_UNSHARE).step()
    if seen["pid"] in seen["listed"]:
        kind = "that namespace's PIDs"
    else:
        kind = "the host's PIDs" if seen["listed"] else "no processes"
    return Finding(name, Verdict.NOTE, f"Inside a PID namespace, NVML gives {kind}.", seen)


def _cgroup_limits(harness: Harness) -> Finding:
    offered = harness.survey.offers_cgroup_limits(Path("/sys/fs/cgroup"))
    summary = (
        "The driver offers memory limits for cgroups. Whether they hold is not tried, as that would set one."
        if offered
        else "No memory limits for cgroups are on offer here: quotas rest on the interposer."
    )
    return Finding("cgroup-limits", Verdict.NOTE, summary, {"offered": offered})


def hold_context() -> Steps:
    Gpu()
    yield None


def list_from_within(library: str | None, index: int) -> Steps:
    Gpu()
    yield {
        "pid": os.getpid(),
        "listed": sorted(Survey(Path(library) if library else None, index).processes()),
    }
