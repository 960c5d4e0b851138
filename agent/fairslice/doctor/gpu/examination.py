"""The checks, in the order in which they run."""

import platform
from collections.abc import Callable, Collection, Iterator
from datetime import UTC, datetime
from importlib.metadata import version

from fairslice.doctor.gpu import (
    agent_log,
    capture,
    hardware,
    loans,
    lookups,
    memory,
    processes,
    pytorch,
    sharing,
    suspension,
)
from fairslice.doctor.gpu.harness import Harness
from fairslice.doctor.gpu.probe import ProbeError
from fairslice.doctor.report import DoctorReport, Finding, Verdict

CHECKS: dict[str, Callable[[Harness], Iterator[Finding]]] = {
    "lookups": lookups.check,
    "memory": memory.check,
    "capture": capture.check,
    "processes": processes.check,
    "hand-over": hardware.check_hand_over,
    "density": hardware.check_density,
    "shares": sharing.check_shares,
    "overhead": sharing.check_overhead,
    "pytorch": pytorch.check,
    "suspend": suspension.where_possible("suspend", suspension.check_self, loans.check),
    "suspend-speed": suspension.where_possible("suspend-speed", suspension.check_speed),
    "suspend-room": suspension.where_possible("suspend-room", suspension.check_room),
    "suspend-endings": suspension.where_possible("suspend-endings", suspension.check_endings),
}
# A suspension takes much host memory, and is reported to have hung a host. These run only when named.
SUSPENDING = frozenset(name for name in CHECKS if name.startswith("suspend"))


def begin(harness: Harness) -> DoctorReport:
    return DoctorReport(
        simulated=harness.simulated,
        model=harness.survey.card.model,
        driver_version=harness.survey.driver_version,
        system=platform.platform(),
        fairslice_version=version("fairslice"),
        started_at=datetime.now(UTC).isoformat(timespec="seconds"),
        measurement_seconds=harness.measurement_s,
        other_processes=len(harness.survey.processes()),
    )


def findings(harness: Harness, only: Collection[str] = ()) -> Iterator[Finding]:
    """A probe that crashes or hangs fails its own check, and the others go on."""
    for name, check in CHECKS.items():
        if name not in (only or CHECKS.keys() - SUSPENDING):
            continue
        try:
            yield from check(harness)
        except ProbeError as error:
            yield Finding(name, Verdict.FAIL, f"The check could not finish: {error}")
        finally:
            harness.end_probes()
        if trouble := agent_log.judge(harness.new_log_lines(), name):
            yield trouble
