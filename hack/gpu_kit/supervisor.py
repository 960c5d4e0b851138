"""Runs each step in a process of its own, within its time. It never calls the driver, which may hang."""

import ctypes
import dataclasses
import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

from fairslice.core.errors import InputError
from fairslice.doctor.report import Finding, Verdict
from hack.gpu_kit import worker
from hack.gpu_kit.harness import Settings
from hack.gpu_kit.report import KitReport
from hack.gpu_kit.steps import FIRST, Step

TOTAL_S = 570
STEP_S = 60
SHORTEST_S = 1
KILLING_S = 3  # the part of a step's time that is kept for ending its processes
_PR_SET_CHILD_SUBREAPER = 36


def run(
    steps: Mapping[str, Step],
    settings: Settings,
    report: KitReport,
    folder: Path,
    deadline_s: float,
    most_s: float,
) -> None:
    # The programs of a worker that has died become our children, so that they can still be ended.
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    obstacles = {name: obstacle(step, settings) for name, step in steps.items()}
    later = [step for name, step in steps.items() if not obstacles[name]]
    for name in steps:
        if reason := obstacles[name]:
            report.add(Finding(name, Verdict.SKIP, reason))
            continue
        del later[0]
        limit_s = time_limit_s(deadline_s - time.monotonic(), later, most_s)
        if limit_s < SHORTEST_S:
            report.add(Finding(name, Verdict.SKIP, f"The kit's time ran out: run it with --only {name}."))
        else:
            _run_step(name, settings, report, folder / name, limit_s)
    report.finish()


def obstacle(step: Step, settings: Settings) -> str | None:
    reasons = []
    if step.needs_card and settings.simulated:
        reasons.append(f"It needs a card: {step.needs_card}.")
    if missing := [module for module in step.needs_modules if not find_spec(module)]:
        reasons.append(f"This Python lacks {' and '.join(missing)}.")
    if step.may_hang and not settings.may_hang:
        reasons.append("It could hang this machine: add --may-hang to run it.")
    return " ".join(reasons) or None


def time_limit_s(left_s: float, later: Sequence[Step], most_s: float) -> float:
    """A step may use what earlier ones left over, but not the time that is kept for later ones."""
    return min(most_s, STEP_S - KILLING_S, left_s - sum(step.kept_s for step in later) - KILLING_S)


def _run_step(name: str, settings: Settings, report: KitReport, folder: Path, limit_s: float) -> None:
    began_s = time.monotonic()
    folder.mkdir()
    results, log = folder / worker.RESULTS, folder / "step.log"
    results.touch()
    order = json.dumps([name, str(folder), began_s + limit_s, dataclasses.asdict(settings)])
    with log.open("w") as errors:
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", worker.__name__, order],
            env=os.environ | {"TMPDIR": str(folder), "CUDA_CACHE_PATH": str(folder.parent / "cuda-cache")},
            stdin=subprocess.DEVNULL,
            stdout=errors,
            stderr=errors,
            start_new_session=True,
        )
    findings: list[Finding] = []
    try:
        for finding in _follow(results, process, began_s + limit_s):
            findings.append(finding)
            report.add(finding)
        status = process.poll()
    finally:
        survivors = _kill_descendants(process)
    last_words = " ".join(log.read_text(errors="replace").splitlines()[-1:])
    if status == worker.MISTAKE and name == FIRST:
        raise InputError(last_words)
    if status != 0 or survivors:
        crash = f"It ended with status {status}: {last_words}"
        cause = f"It was stopped after {limit_s:.0f} s." if status is None else crash
        rest = f" Processes {survivors} did not end when killed: the driver may hang." if survivors else ""
        findings.append(Finding(name, Verdict.FAIL, (cause * (status != 0) + rest).strip()))
        report.add(findings[-1])
    failed = any(finding.verdict is Verdict.FAIL for finding in findings)
    report.end_step(name, time.monotonic() - began_s, sorted(folder.glob("*.log")) if failed else [])


def _follow(results: Path, process: subprocess.Popen[bytes], deadline_s: float) -> Iterator[Finding]:
    told, over = 0, False
    while not over:
        time.sleep(0.05)
        over = process.poll() is not None or time.monotonic() >= deadline_s
        lines = results.read_text().split("\n")[:-1]  # the last may be half written
        for fields in map(json.loads, lines[told:]):
            yield Finding(**fields | {"verdict": Verdict(fields["verdict"])})
        told = len(lines)


def _kill_descendants(process: subprocess.Popen[bytes]) -> list[int]:
    """Probes and the arbiter have sessions of their own. Returns the processes that would not end."""
    deadline_s = time.monotonic() + KILLING_S - 0.5
    while (pids := _descendants()) and time.monotonic() < deadline_s:
        for pid in pids:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        time.sleep(0.02)
        process.poll()
        for pid in set(pids) - {process.pid}:
            with suppress(ChildProcessError):
                os.waitpid(pid, os.WNOHANG)
    return pids


def _descendants() -> list[int]:
    parents = {}
    for stat in Path("/proc").glob("[0-9]*"):
        with suppress(OSError, IndexError):  # it has just ended
            parents[int(stat.name)] = int((stat / "stat").read_bytes().rpartition(b")")[2].split()[1])
    family = [os.getpid()]
    for ancestor in family:
        family += [pid for pid, parent in parents.items() if parent == ancestor]
    return family[1:]
