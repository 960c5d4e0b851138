"""A usage report as tables, for a terminal or a spreadsheet."""

import csv
import io
import re
from typing import NamedTuple

from fairslice.cli.terminal import columns, printable
from fairslice.core.chargeback.model import UsageLine, UsageReport
from fairslice.core.chargeback.report import NAMES
from fairslice.core.units import format_bytes

HOURS = ("reserved_gpu_hours", "used_gpu_hours", "borrowed_gpu_hours", "wasted_gpu_hours")
COSTS = ("cost", "wasted_cost")
LOANS = ("borrowed_memory_gib_hours", "suspended_hours", "wake_hours")
LOANS_TITLE = "Memory loans"
SAVINGS_TITLE = "Requests most worth lowering"


class Cells(NamedTuple):
    rows: list[list[str]]  # the headings first
    numbers_from: int


def title(report: UsageReport) -> str:
    return f"GPU-hours from {report.start:%Y-%m-%d %H:%M} to {report.end:%Y-%m-%d %H:%M} UTC"


def usage_cells(report: UsageReport) -> Cells:
    names, figures = NAMES[report.by], HOURS + COSTS * (report.total.cost is not None)

    def row(line: UsageLine) -> list[str]:
        return [getattr(line, name) or "-" for name in names] + [
            _number(getattr(line, each)) for each in figures
        ]

    headings = [each.removesuffix("_gpu_hours").replace("_", " ").capitalize() for each in (*names, *figures)]
    total = ["Total", *[""] * (len(names) - 1), *row(report.total)[len(names) :]]
    return Cells([headings, *map(row, report.lines), total], len(names))


def loan_cells(report: UsageReport) -> Cells | None:
    names = NAMES[report.by]
    rows = [
        [
            *(getattr(line, name) or "-" for name in names),
            *map(_number, (line.borrowed_memory_gib_hours, line.suspended_hours, line.wake_hours * 3600)),
        ]
        for line in report.lines
        if any(getattr(line, each) for each in LOANS)
    ]
    headings = [*map(str.capitalize, names), "Borrowed GiB-hours", "Hours suspended", "Seconds waking"]
    return Cells([headings, *rows], len(names)) if rows else None


def saving_cells(report: UsageReport) -> Cells:
    rows = [["Namespace", "Workload", "Container", "Memory", "Time share", "Saves GPU-hours", "Saves cost"]]
    rows += [
        [
            each.namespace or "-",
            each.workload,
            each.container,
            f"{format_bytes(each.memory_bytes)} to {format_bytes(each.suggested_memory_bytes)}",
            f"{each.time_share:g} to {each.suggested_time_share:g}",
            _number(each.gpu_hours),
            _number(each.cost),
        ]
        for each in report.savings
    ]
    return Cells([row[: None if report.total.cost is not None else -1] for row in rows], 5)


def as_text(report: UsageReport) -> str:
    def table(cells: Cells) -> list[str]:
        return columns([[each.upper() for each in cells.rows[0]], *cells.rows[1:]], cells.numbers_from)

    lines = [title(report), "", *table(usage_cells(report))]
    if loans := loan_cells(report):
        lines += ["", LOANS_TITLE, "", *table(loans)]
    if report.savings:
        lines += ["", SAVINGS_TITLE, "", *table(saving_cells(report))]
    return "\n".join(lines + [f"\n{printable(note)}" for note in report.notes])


def as_csv(report: UsageReport) -> str:
    """It has no total, so that a column can be summed."""
    names, text = NAMES[report.by], io.StringIO()
    writer = csv.writer(text, lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow([*names, *HOURS, *COSTS, *LOANS])
    for line in report.lines:
        figures = [getattr(line, each) for each in (*HOURS, *COSTS, *LOANS)]
        cells = [_never_a_formula(getattr(line, name)) for name in names]
        writer.writerow([*cells, *(each and round(each, 6) for each in figures)])
    return text.getvalue().removesuffix("\n")


def _never_a_formula(name: str) -> str:
    """A spreadsheet that parts cells at semicolons would begin one after each, whatever the quotes."""
    return re.sub(r"(^|;)(?=[\s\"]*[-=+@])", r"\1'", printable(name))


def _number(value: float | None) -> str:
    return "-" if value is None else f"{value:,.2f}"
