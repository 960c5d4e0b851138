"""What the reader of a report must know of the machine."""

import os
import platform
from collections.abc import Iterator
from importlib.metadata import packages_distributions, version

from fairslice.core.errors import InputError
from fairslice.core.units import GIB, format_bytes
from fairslice.doctor.report import Finding, Verdict
from hack.gpu_kit.harness import KitHarness

NEEDED_BYTES = 10 * GIB  # the quotas of two trainers and a server, with room to spare
MODULES = ("torch", "triton", "transformers", "jax", "cupy", "pynvml")


def check(harness: KitHarness) -> Iterator[Finding]:
    if (free_bytes := harness.survey.free_bytes()) < NEEDED_BYTES:
        raise InputError(
            f"GPU {harness.survey.card.index} has {format_bytes(free_bytes)} free and the kit needs "
            f"{format_bytes(NEEDED_BYTES)}: stop its programs, or choose another with --index"
        )
    owners = packages_distributions()
    figures = {
        "model": harness.survey.card.model,
        "driver": harness.survey.driver_version,
        "free_bytes": free_bytes,
        "other_processes": len(harness.survey.processes()),
        "processors": len(os.sched_getaffinity(0)),
        "uid": os.geteuid(),
        "python": platform.python_version(),
        **{owners[module][0]: version(owners[module][0]) for module in MODULES if module in owners},
    }
    summary = "{model}, driver {driver}, {processors} processors, Python {python}.".format_map(figures)
    yield Finding("machine", Verdict.NOTE, summary, figures)
