"""What the doctor found, and the forms in which it is told."""

import dataclasses
import enum
import json
import textwrap
from dataclasses import dataclass, field
from typing import Any, Self

SIMULATED_WARNING = "THE GPU IS SIMULATED. Nothing here says anything about real hardware."
LOG = "log"  # among a finding's figures, lines that are shown as they are


class Verdict(enum.StrEnum):
    PASS = "pass"
    FAIL = "fail"
    WARN = "warn"  # fairslice works, but something can go round it or break it later
    NOTE = "note"  # a fact that is neither right nor wrong
    SKIP = "skip"

    @classmethod
    def of(cls, holds: bool) -> Self:
        return cls("pass" if holds else "fail")


@dataclass(frozen=True)
class Finding:
    name: str
    verdict: Verdict
    summary: str
    figures: dict[str, Any] = field(default_factory=dict)
    fix: str | None = None


@dataclass
class DoctorReport:
    simulated: bool
    model: str
    driver_version: str
    system: str
    fairslice_version: str
    started_at: str
    measurement_seconds: float
    other_processes: int
    finished: bool = False
    findings: list[Finding] = field(default_factory=list)

    @property
    def failed(self) -> bool:
        return any(finding.verdict is Verdict.FAIL for finding in self.findings)


def heading(report: DoctorReport) -> str:
    lines = [SIMULATED_WARNING] if report.simulated else []
    lines.append(
        f"{report.model}, driver {report.driver_version}, {report.system}, "
        f"fairslice {report.fairslice_version}, {report.started_at}"
    )
    if report.other_processes:
        lines.append(f"The card is not idle ({report.other_processes} on it already): timings may be wrong.")
    return "\n\n".join(lines)


def line(finding: Finding) -> str:
    label = f"{finding.verdict.upper():<6}{finding.name:<21} "
    margin = " " * len(label)
    paragraphs = [(label, finding.summary), *([(margin, f"Fix: {finding.fix}")] if finding.fix else [])]
    filled = [
        textwrap.fill(
            text,
            110,
            initial_indent=start,
            subsequent_indent=margin,
            break_long_words=False,
            break_on_hyphens=False,
        )
        for start, text in paragraphs
    ]
    return "\n".join([*filled, *(f"    {each}" for each in finding.figures.get(LOG, ()))])


def conclusion(report: DoctorReport) -> str:
    verdicts = [finding.verdict for finding in report.findings]
    passed, failed, skipped = map(verdicts.count, (Verdict.PASS, Verdict.FAIL, Verdict.SKIP))
    where = "the simulated GPU" if report.simulated else report.model
    rest = "" if report.finished else " The examination did not finish."
    return f"On {where}: {passed} passed, {failed} failed, {skipped} skipped.{rest}"


def as_json(report: DoctorReport) -> str:
    return json.dumps({"version": 1} | dataclasses.asdict(report), indent=2)


def as_markdown(report: DoctorReport) -> str:
    parts = ["# fairslice doctor --gpu", heading(report), conclusion(report)]
    for finding in report.findings:
        parts += [f"## {finding.name}: {finding.verdict}", finding.summary]
        if LOG in finding.figures:
            parts.append("\n".join(f"    {each}" for each in finding.figures[LOG]))
        elif finding.figures:
            rows = [f"| {name} | {_cell(value)} |" for name, value in finding.figures.items()]
            parts.append("\n".join(["| Figure | Value |", "|---|---|", *rows]))
    return "\n\n".join(parts) + "\n"


def _cell(value: object) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{name} {_cell(each)}" for name, each in value.items())
    return f"{value:.4g}" if isinstance(value, float) else str(value)
