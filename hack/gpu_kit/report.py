"""The kit's one report: the doctor's, with the time of each step and the logs of those that failed."""

import json
import os
import platform
from collections.abc import Iterable
from contextlib import suppress
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path

import click

from fairslice.core.errors import InputError
from fairslice.doctor import report
from fairslice.doctor.report import Finding, Verdict
from hack.gpu_kit.harness import Settings
from hack.gpu_kit.steps import FIRST

LOG_LINES = 80


class KitReport:
    def __init__(self, path: Path, settings: Settings, as_json: bool) -> None:
        self._path, self._as_json = path, as_json
        self._step_seconds: dict[str, float] = {}
        self._logs: dict[str, str] = {}
        self._report = report.DoctorReport(
            simulated=settings.simulated,
            model="an unknown card",
            driver_version="unknown",
            system=platform.platform(),
            fairslice_version=f"{version('fairslice')} ({Path(__file__).with_name('commit').read_text()})",
            started_at=datetime.now(UTC).isoformat(timespec="seconds"),
            measurement_seconds=settings.measurement_s,
            other_processes=0,
        )
        self._write()
        if settings.simulated:
            self._show(report.SIMULATED_WARNING + "\n")

    @property
    def failed(self) -> bool:
        return self._report.failed

    def add(self, finding: Finding) -> None:
        if finding.name == FIRST and finding.verdict is Verdict.NOTE:
            self._report.model = finding.figures["model"]
            self._report.driver_version = finding.figures["driver"]
            self._report.other_processes = finding.figures["other_processes"]
        self._report.findings.append(finding)
        self._write()
        self._show(report.line(finding))

    def end_step(self, name: str, seconds: float, logs: Iterable[Path]) -> None:
        self._step_seconds[name] = seconds
        for log in logs:
            if lines := log.read_text(errors="replace").splitlines()[-LOG_LINES:]:
                self._logs[f"{name}: {log.name}"] = "\n".join(lines)
        self._write()

    def finish(self) -> None:
        self._report.finished = True
        self._write()

    def close(self) -> None:
        if self._as_json:
            more = {"step_seconds": self._step_seconds, "logs": self._logs}
            click.echo(json.dumps(json.loads(report.as_json(self._report)) | more, indent=2))
        if self._report.findings:
            self._show(f"\n{report.conclusion(self._report)} The report is in {self._path}.")

    def _show(self, text: str) -> None:
        with suppress(OSError):  # a terminal that has gone must not cost the report
            click.echo(text, err=self._as_json)

    def _write(self) -> None:
        times = "".join(f"| {name} | {seconds:.1f} |\n" for name, seconds in self._step_seconds.items())
        parts = [
            "# fairslice GPU kit\n" + report.as_markdown(self._report).partition("\n")[2],
            f"## Time taken\n\n| Step | Seconds |\n|---|---|\n{times}",
            *(f"## Log of {name}\n\n````\n{text}\n````\n" for name, text in self._logs.items()),
        ]
        # On the disk at once, and whole: the next step may hang the machine.
        draft = self._path.with_name(f".{self._path.name}.{os.getpid()}")
        try:
            if self._path.is_symlink() or (self._path.exists() and not self._path.is_file()):
                raise InputError(f"{self._path} is not a plain file: change --report")
            with draft.open("w", encoding="utf-8", errors="replace") as file:
                file.write("\n".join(parts))
                file.flush()
                os.fsync(file.fileno())
            draft.replace(self._path)
        except OSError as error:
            raise InputError(f"cannot write {self._path}: {error.strerror}; change --report") from None
