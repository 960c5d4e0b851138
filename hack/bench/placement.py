"""Measure placement on Alibaba's 2023 GPU trace: python -m hack.bench.placement FOLDER

FOLDER holds openb_node_list_gpu_node.csv and the openb_pod_list_*.csv files. The tables of
docs/explanation/benchmarks.md go to standard output. The exit status is 1 if a target is missed.
"""

import json
import statistics
import sys
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import click

from fairslice.core.devices.links import Links
from fairslice.core.errors import InputError
from fairslice.core.placement.model import Node
from fairslice.sim.placement.replay import Churn, replay
from fairslice.sim.placement.scheduler import Scheduling
from fairslice.sim.placement.trace import read_nodes, read_pods


class Goal(NamedTuple):
    """Percent allocated at 100% arrived."""

    target: float
    published_fgd: float  # Weng et al., USENIX ATC 2023


GOALS = {
    "default": Goal(95.9, 95.23),
    "gpushare100": Goal(87.7, 86.64),
    "cpu250": Goal(93.3, 93.20),
    "gpuspec33": Goal(89.5, 87.84),
    "multigpu50": Goal(97.2, 97.09),
}
INSTALLED_TARGET = 95.3
FGD_TOLERANCE = 0.3
CHURN_TOLERANCE = 0.5
FIRST_SEED = 42
PARTS = ("installed", "links", "fill", "churn")

Figures = dict[str, float]


class Bench:
    def __init__(self, folder: Path, traces: Sequence[str], journal: Path | None) -> None:
        self.nodes = read_nodes(folder / "openb_node_list_gpu_node.csv")
        self.pods = {trace: read_pods(folder / f"openb_pod_list_{trace}.csv") for trace in traces}
        self.misses: list[str] = []
        self._journal = journal
        lines = journal.read_text().splitlines() if journal and journal.exists() else []
        self._done: dict[str, Figures] = dict(map(json.loads, lines))

    def runs(
        self,
        trace: str,
        policy: str,
        seeds: int,
        churn: bool = False,
        scheduling: Scheduling = Scheduling.EXACT,
    ) -> dict[str, list[float]]:
        """Each figure, seed by seed."""
        runs = [self._run(trace, policy, FIRST_SEED + n, churn, scheduling) for n in range(seeds)]
        return {figure: [run[figure] for run in runs] for figure in runs[0]}

    def expect(self, met: bool, what: str) -> None:
        if not met:
            self.misses.append(what)

    def _run(self, trace: str, policy: str, seed: int, churn: bool, scheduling: Scheduling) -> Figures:
        key = f"{trace} {policy} {scheduling} {'churn' if churn else 'fill'} {seed}"
        if key not in self._done:
            click.echo(key, err=True)
            outcome = replay(
                self.nodes,
                self.pods[trace],
                policy,
                seed,
                churn=Churn() if churn else None,
                scheduling=scheduling,
            )
            allocated = outcome.allocated_percent()
            self._done[key] = {
                "100": allocated[100],
                "130": allocated[130],
                "steady": outcome.steady_allocated_percent(),
                "first_refusal": outcome.first_refusal_percent() or float(outcome.arrived[-1]),
                "large_refused": outcome.refused_percent().get("several_gpus", 0),
            }
            if self._journal:
                with self._journal.open("a") as journal:
                    print(json.dumps([key, self._done[key]]), file=journal)
        return self._done[key]


def mean(values: Sequence[float], digits: int = 2) -> str:
    return f"{statistics.mean(values):.{digits}f}"


def table(title: str, headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    lines = ["| " + " | ".join(map(str, row)) + " |" for row in (headings, *rows)]
    print(title, "", lines[0], "|---" * len(headings) + "|", *lines[1:], "", sep="\n", flush=True)


def fill(bench: Bench, seeds: int) -> None:
    at_100, beyond = [], []
    for trace in bench.pods:
        goal = GOALS[trace]
        pack, fgd, best_fit = (bench.runs(trace, policy, seeds) for policy in ("pack", "fgd", "best-fit"))
        bench.expect(statistics.mean(pack["100"]) >= goal.target, f"{trace}: pack is below its target")
        gap = abs(statistics.mean(fgd["100"]) - goal.published_fgd)
        bench.expect(gap <= FGD_TOLERANCE, f"{trace}: our FGD is {gap:.2f} from the published figure")
        ours = f"{mean(pack['100'])} ({statistics.pstdev(pack['100']):.2f})"
        published = f"{goal.published_fgd:.2f}"
        at_100.append([trace, goal.target, ours, mean(fgd["100"]), published, mean(best_fit["100"])])
        first_refusals = mean(pack["first_refusal"], 0), mean(fgd["first_refusal"], 0)
        beyond.append([trace, mean(pack["130"]), mean(fgd["130"]), *first_refusals])
    headings = ["Trace", "Target", "`pack` (sd)", "Our FGD", "Published FGD", "Best fit"]
    table(f"Percent allocated at 100% arrived, {seeds} seeds:", headings, at_100)
    headings = ["Trace", "`pack` at 130%", "FGD at 130%", "First refusal: `pack`", "First refusal: FGD"]
    table("At 130% arrived, and percent arrived when a GPU pod is first refused:", headings, beyond)


def churn(bench: Bench, seeds: int) -> None:
    rows = []
    for trace in bench.pods:
        pack, fgd = (bench.runs(trace, policy, seeds, churn=True) for policy in ("pack", "fgd"))
        lead = statistics.mean(pack["steady"]) - statistics.mean(fgd["steady"])
        bench.expect(lead >= -CHURN_TOLERANCE, f"{trace}: under churn pack is {-lead:.2f} below FGD")
        refused = f"{mean(pack['large_refused'], 0)} / {mean(fgd['large_refused'], 0)}"
        rows.append([trace, mean(pack["steady"]), mean(fgd["steady"]), f"{lead:+.2f}", refused])
    headings = ["Trace", "`pack`", "Our FGD", "Difference", "Multi-GPU pods refused, %: `pack` / FGD"]
    table(f"Percent allocated under churn, {seeds} seeds:", headings, rows)


def installed(bench: Bench, seeds: int) -> None:
    rows = []
    for trace in bench.pods:
        pack, fgd = (
            bench.runs(trace, policy, seeds, scheduling=Scheduling.POOLS) for policy in ("pack", "fgd")
        )
        least = max(statistics.mean(fgd["100"]), INSTALLED_TARGET * (trace == "default"))
        bench.expect(
            statistics.mean(pack["100"]) > least, f"{trace}: as installed, pack is below {least:.2f}"
        )
        refused = f"{mean(pack['large_refused'], 0)} / {mean(fgd['large_refused'], 0)}"
        rows.append(
            [trace, f"{mean(pack['100'])} ({statistics.pstdev(pack['100']):.2f})", mean(fgd["100"]), refused]
        )
    headings = ["Trace", "`pack` (sd)", "Our FGD", "Multi-GPU pods refused by 130%, %: `pack` / FGD"]
    table(
        f"Percent allocated at 100% arrived, with the chart's defaults and Pools, {seeds} seeds:",
        headings,
        rows,
    )


def links(bench: Bench, seeds: int) -> None:
    """As installed. The baseline is `pack` when it is told nothing of the links."""

    def paired(node: Node) -> Node:
        whole = len(node.gpus) // 2 * 2
        gpus = [
            gpu._replace(links=Links(nvlink_group=at // 2 * 2)) for at, gpu in enumerate(node.gpus[:whole])
        ]
        return replace(node, gpus=(*gpus, *node.gpus[whole:]))

    rows, nodes = [], list(map(paired, bench.nodes))
    for trace, pods in bench.pods.items():
        outcomes = [
            replay(nodes, pods, seed=FIRST_SEED + n, scheduling=Scheduling.POOLS) for n in range(seeds)
        ]
        got = [
            each for run in outcomes for each in run.linked[(run.gpus == 2) & (run.arrived <= 90)].tolist()
        ]
        allocated = [run.allocated_percent()[100] for run in outcomes]
        blind = bench.runs(trace, "pack", seeds, scheduling=Scheduling.POOLS)["100"]
        linked_percent, loss = (
            100 * sum(got) / max(len(got), 1),
            statistics.mean(blind) - statistics.mean(allocated),
        )
        bench.expect(
            linked_percent >= 95 or not got, f"{trace}: only {linked_percent:.1f}% get a linked pair"
        )
        bench.expect(loss <= 0.3, f"{trace}: links cost {loss:.2f} points")
        rows.append([trace, len(got), f"{linked_percent:.1f}", mean(allocated), mean(blind)])
    headings = [
        "Trace",
        "Two-GPU pods by 90% arrived",
        "Got a linked pair, %",
        "Allocated at 100%",
        "The same with no links",
    ]
    table(f"With the GPUs in linked pairs, {seeds} seeds:", headings, rows)


@click.command(help=__doc__)
@click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--part", "parts", type=click.Choice(PARTS), multiple=True, default=PARTS, show_default=True)
@click.option(
    "--trace", "traces", type=click.Choice(list(GOALS)), multiple=True, default=list(GOALS), show_default=True
)
@click.option("--seeds", type=click.IntRange(1), default=10, show_default=True)
@click.option(
    "--journal",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Keep each run's figures here, and skip runs that it has. Delete it when the code changes.",
)
def main(
    folder: Path, parts: tuple[str, ...], traces: tuple[str, ...], seeds: int, journal: Path | None
) -> None:
    try:
        bench = Bench(folder, traces, journal)
    except InputError as error:
        raise click.UsageError(str(error)) from None
    for part in (installed, links, fill, churn):
        if part.__name__ in parts:
            part(bench, seeds)
    for miss in bench.misses:
        print(f"MISSED {miss}")
    sys.exit(bool(bench.misses))


if __name__ == "__main__":
    main()
