"""`fairslice simulate placement`"""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import click
from rich.console import Console
from rich.progress import track

from fairslice.cli import output_option
from fairslice.cli.terminal import as_json
from fairslice.sim import figures
from fairslice.sim.placement import plot
from fairslice.sim.placement.replay import POLICY_NAMES, Churn, Outcome, replay
from fairslice.sim.placement.scheduler import Scheduling
from fairslice.sim.placement.trace import read_nodes, read_pods, unknown_models
from fairslice.sim.placement.workload import FILL_PERCENT, MAX_ARRIVALS, Arrival

_PATH = click.Path(path_type=Path)


@click.command("placement")
@click.option(
    "--nodes", "nodes_path", type=_PATH, required=True, help="CSV: sn,cpu_milli,memory_mib,gpu,model"
)
@click.option(
    "--pods",
    "pods_path",
    type=_PATH,
    required=True,
    help="CSV: cpu_milli,memory_mib,num_gpu,gpu_milli,gpu_spec",
)
@click.option(
    "--policy", type=click.Choice(POLICY_NAMES, case_sensitive=False), default="pack", show_default=True
)
@click.option(
    "--seed", type=click.IntRange(0), default=42, show_default=True, help="Fixes all that is random."
)
@click.option("--churn", "with_churn", is_flag=True, help="Let pods leave too, to hold the demand steady.")
@click.option(
    "--load",
    type=click.IntRange(1, 1000),
    metavar="PERCENT",
    help=f"Churn, with this demand on the GPUs.  [default: {Churn.load_percent}]",
)
@click.option(
    "--arrivals",
    type=click.IntRange(1, MAX_ARRIVALS),
    help=f"Churn, with this many pods.  [default: {Churn.arrivals}]",
)
@click.option(
    "--scheduler",
    type=click.Choice([each.value for each in Scheduling]),
    default=Scheduling.EXACT.value,
    show_default=True,
    help="What stands between the policy and the nodes. "
    "gpu-pods-only is the chart's default, and pools is that with Pools.",
)
@click.option("--plot", "plot_path", type=_PATH, help="Draw the run in this .png, .svg or .pdf file.")
@output_option
def command(
    nodes_path: Path,
    pods_path: Path,
    policy: str,
    seed: int,
    with_churn: bool,
    load: int | None,
    arrivals: int | None,
    scheduler: str,
    plot_path: Path | None,
    output: str,
) -> None:
    """Replay a trace of pods through a placement policy, and report how much of the GPUs it allocates.

    Pods arrive in random order until they have asked for 130% of the GPUs. One that fits nowhere is dropped.
    """
    if plot_path:
        figures.check_path(plot_path)
    nodes, pods = read_nodes(nodes_path), read_pods(pods_path)
    if unknown := unknown_models(nodes, pods):
        click.echo(f"Warning: {pods_path} names models that no node has: {', '.join(unknown[:10])}", err=True)
    churn = None
    if with_churn or load or arrivals:
        churn = Churn(arrivals or Churn.arrivals, load or Churn.load_percent)

    outcome = replay(
        nodes, pods, policy, seed, churn=churn, scheduling=Scheduling(scheduler), watch=_progress
    )

    report: dict[str, Any] = {"source": "model", "policy": policy, "scheduler": scheduler, "seed": seed}
    report |= {"nodes": len(nodes), "gpus": sum(len(node.gpus) for node in nodes)}
    report |= _figures(outcome, churn)
    click.echo(as_json(report) if output == "json" else _text(report))
    if churn and outcome.arrived[len(outcome.arrived) // 2] < churn.load_percent:
        click.echo("Warning: the cluster was still filling in the second half: raise --arrivals", err=True)
    if plot_path:
        title = f"{policy} on {pods_path.name}, seed {seed} (model)"
        plot.save(outcome, title, churn.load_percent if churn else FILL_PERCENT, plot_path)


def _progress(arrivals: Sequence[Arrival]) -> Iterable[Arrival]:
    console = Console(stderr=True)
    return track(arrivals, "Placing", console=console, transient=True) if console.is_terminal else arrivals


def _figures(outcome: Outcome, churn: Churn | None) -> dict[str, Any]:
    first_refusal = outcome.first_refusal_percent()
    last_percent = min(round(outcome.arrived[-1]), FILL_PERCENT) if churn else FILL_PERCENT
    allocated = outcome.allocated_percent()
    found: dict[str, Any] = {
        "arrivals": len(outcome.arrived),
        "allocated_percent": {
            str(percent): round(allocated[percent], 3) for percent in range(last_percent + 1)
        },
        "refused_percent": {kind: round(percent, 3) for kind, percent in outcome.refused_percent().items()},
        "first_refusal_percent": None if first_refusal is None else round(first_refusal, 3),
    }
    if churn:
        steady = round(outcome.steady_allocated_percent(), 3)
        found["churn"] = {"load_percent": churn.load_percent, "allocated_percent": steady}
    return found


def _text(report: dict[str, Any]) -> str:
    if churn := report.get("churn"):
        rows = {f"allocated under churn at {churn['load_percent']}% load": churn["allocated_percent"]}
    else:
        rows = {f"allocated at {at}% arrived": report["allocated_percent"][at] for at in ("90", "100", "130")}
    for kind, percent in report["refused_percent"].items():
        rows[f"refused, of pods with {kind.replace('_', ' ').replace('gpu', 'GPU')}"] = percent
    if report["first_refusal_percent"] is not None:
        rows["arrived when a GPU pod was first refused"] = report["first_refusal_percent"]
    heading = "{policy}, seed {seed}: {arrivals:,} pods on {nodes:,} nodes with {gpus:,} GPUs (a model)"
    return "\n".join(
        [heading.format_map(report), *(f"  {name:<42}{value:6.2f}%" for name, value in rows.items())]
    )
