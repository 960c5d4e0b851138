"""A usage report as one HTML page, which loads nothing and has no script."""

from collections.abc import Iterator
from html import escape

from fairslice.cli.report.tables import (
    LOANS_TITLE,
    SAVINGS_TITLE,
    Cells,
    loan_cells,
    saving_cells,
    title,
    usage_cells,
)
from fairslice.cli.terminal import printable
from fairslice.core.chargeback.model import MOMENTS, UsageReport
from fairslice.core.chargeback.report import NAMES

MOST_BARS = 15
WIDTH, HEIGHT, MARGIN, LABEL_WIDTH, BAR_HEIGHT = 900, 200, 50, 400, 24
STYLE = """
body { font: 15px system-ui, sans-serif; max-width: 60rem; margin: 2rem auto; padding: 0 1rem; color: #222 }
table { border-collapse: collapse; width: 100% }
th, td { padding: .3rem .6rem; border-bottom: 1px solid #ddd; text-align: left }
.number { text-align: right; font-variant-numeric: tabular-nums }
svg { width: 100%; font-size: 13px }
.reserved { fill: #b9cde5; color: #b9cde5 }
.used { fill: #1f5fa8; color: #1f5fa8 }
"""
LEGEND = '<p><span class="reserved">&#9632;</span> Reserved <span class="used">&#9632;</span> Used</p>'


def as_html(report: UsageReport) -> str:
    parts = [
        '<!doctype html><html lang="en"><meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width">',
        f"<title>{title(report)}</title><style>{STYLE}</style><h1>{title(report)}</h1>",
        *(f"<p>{_text(note)}</p>" for note in report.notes),
    ]
    if report.timeline:
        parts += ["<h2>GPUs over time</h2>", LEGEND, *_timeline(report)]
    if report.lines:
        parts += [f"<h2>By {report.by}</h2>", LEGEND, *_bars(report), *_table(usage_cells(report))]
    if loans := loan_cells(report):
        parts += [f"<h2>{LOANS_TITLE}</h2>", *_table(loans)]
    if report.savings:
        parts += [f"<h2>{SAVINGS_TITLE}</h2>", *_table(saving_cells(report))]
    return "\n".join([*parts, "</html>"])


def _text(words: str) -> str:
    return escape(printable(words)).encode("ascii", "xmlcharrefreplace").decode()


def _table(cells: Cells) -> Iterator[str]:
    yield "<table>"
    for number, row in enumerate(cells.rows):
        tag, kinds = "td" if number else "th", ["name"] * cells.numbers_from + ["number"] * len(row)
        tagged = (
            f'<{tag} class="{kind}">{_text(cell)}</{tag}>' for kind, cell in zip(kinds, row, strict=False)
        )
        yield f"<tr>{''.join(tagged)}</tr>"
    yield "</table>"


def _timeline(report: UsageReport) -> Iterator[str]:
    moments, width = report.timeline, WIDTH - MARGIN
    top_gpus = max(max(each.reserved_gpus, each.used_gpus) for each in moments) or 1
    yield _open_chart(HEIGHT + 20, "GPUs reserved and used over time")
    for each in moments:
        right = MARGIN + width * ((each.at - report.start) / (report.end - report.start))
        hint = f"{each.at:%Y-%m-%d %H:%M}: {each.reserved_gpus:.2f} reserved, {each.used_gpus:.2f} used"
        for kind, gpus in ("reserved", each.reserved_gpus), ("used", each.used_gpus):
            height = HEIGHT * gpus / top_gpus
            yield _box(kind, right - width / MOMENTS, HEIGHT - height, 0.9 * width / MOMENTS, height, hint)
    yield f'<text x="0" y="12">{top_gpus:.4g}</text><text x="0" y="{HEIGHT}">0</text>'
    yield f'<text x="{MARGIN}" y="{HEIGHT + 16}">{report.start:%Y-%m-%d %H:%M}</text>'
    yield f'<text x="{WIDTH}" y="{HEIGHT + 16}" text-anchor="end">{report.end:%Y-%m-%d %H:%M}</text></svg>'


def _bars(report: UsageReport) -> Iterator[str]:
    lines = report.lines[:MOST_BARS]
    scale = (WIDTH - LABEL_WIDTH) / (
        max(max(each.reserved_gpu_hours, each.used_gpu_hours) for each in lines) or 1
    )
    yield _open_chart(len(lines) * BAR_HEIGHT + 10, f"GPU-hours by {report.by}")
    for number, line in enumerate(lines):
        top, label = (
            number * BAR_HEIGHT,
            ", ".join(filter(None, (getattr(line, name) for name in NAMES[report.by]))),
        )
        hint = f"{label}: {line.reserved_gpu_hours:.2f} reserved, {line.used_gpu_hours:.2f} used"
        yield f'<text x="{LABEL_WIDTH - 8}" y="{top + 15}" text-anchor="end">{_text(label[:55])}</text>'
        yield _box("reserved", LABEL_WIDTH, top, line.reserved_gpu_hours * scale, 20, hint)
        yield _box("used", LABEL_WIDTH, top + 5, line.used_gpu_hours * scale, 10, hint)
    yield "</svg>"


def _box(kind: str, left: float, top: float, width: float, height: float, hint: str) -> str:
    place = f'x="{left:.1f}" y="{top:.1f}" width="{width:.1f}" height="{height:.1f}"'
    return f'<rect class="{kind}" {place}><title>{_text(hint)}</title></rect>'


def _open_chart(height: int, label: str) -> str:
    return f'<svg viewBox="0 0 {WIDTH} {height}" role="img" aria-label="{label}">'
