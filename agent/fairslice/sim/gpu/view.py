"""A comparison as a table, as a timeline in text, and as a picture."""

import itertools
import statistics
from collections.abc import Iterator
from pathlib import Path

from rich.console import RenderableType
from rich.table import Table
from rich.text import Text

from fairslice.sim import figures
from fairslice.sim.gpu.comparison import Comparison
from fairslice.sim.gpu.model import TIMELINE_BINS

RUNS = ("alone", "bare", "fairslice")
BINS_A_CELL = 4


def text(comparison: Comparison, plain: bool) -> Iterator[RenderableType]:
    tenants = comparison.report()["tenants"]
    yield f"Part of the GPU's time over {comparison.scenario.seconds:g} s (a model, not a GPU)"
    pooled = bool(comparison.scenario.pools)
    due = "due" if comparison.scenario.sharing == "turns" else "due in turns"
    table = _table(*["pool"] * pooled, "share", due, *RUNS, "promise", "longest stall")
    for each in tenants:
        received = (each[run]["received"] for run in RUNS)
        parts = [f"{part:.1%}" for part in (each["due"], *received, each["promise"])]
        stall = f"{each['fairslice']['longest_stall_ms']:.0f} ms"
        table.add_row(
            Text(each["name"]), *[Text(each["pool"])] * pooled, f"{each['time_share']:g}", *parts, stall
        )
    yield table

    if servers := [each for each in tenants if "requests" in each["alone"]]:
        yield "\nLatency of requests in ms, p95 / p99"
        table = _table(*RUNS)
        for each in servers:
            cells = [
                "{p95_ms} / {p99_ms}".format_map(each[run]) if "requests" in each[run] else "-"
                for run in RUNS
            ]
            table.add_row(Text(each["name"]), *cells)
        yield table

    yield "\nUnder fairslice, from start to end"
    levels = " .:-=+*#@" if plain else " ▁▂▃▄▅▆▇█"
    grid = Table.grid(padding=(0, 1), pad_edge=True)
    for name, outcome in comparison.fairslice.items():
        starts = range(0, TIMELINE_BINS, BINS_A_CELL)
        means = (statistics.fmean(outcome.timeline[start : start + BINS_A_CELL]) for start in starts)
        line = "".join(levels[min(8, max(mean > 0, round(mean * 8)))] for mean in means)
        grid.add_row(Text(name), Text(f"|{line}|"))
    yield grid


def _table(*headings: str) -> Table:
    table = Table("tenant", box=None, header_style="dim")
    for heading in headings:
        table.add_column(heading, justify="right")
    return table


def draw(comparison: Comparison, path: Path) -> None:
    step_s = comparison.scenario.seconds / TIMELINE_BINS
    times_s = list(itertools.islice(itertools.count(0, step_s), TIMELINE_BINS))
    with figures.drawing(path, (9, 5)) as figure:
        runs = {"bare driver (model)": comparison.bare, "fairslice (model)": comparison.fairslice}
        for axes, (title, outcomes) in zip(
            figure.subplots(2, sharex=True, sharey=True), runs.items(), strict=True
        ):
            bands = axes.stackplot(times_s, [each.timeline for each in outcomes.values()], step="post")
            axes.set(title=title, ylabel="GPUs busy", xlim=(0, times_s[-1]))
        axes.set_xlabel("seconds")
        figure.legend(bands[:20], list(comparison.fairslice)[:20], loc="outside right upper")
