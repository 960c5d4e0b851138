"""`fairslice simulate pools`"""

import dataclasses
import re
from collections.abc import Sequence
from pathlib import Path

import click
from rich.console import Console
from rich.progress import Progress

from fairslice.cli import NumberRange, output_option
from fairslice.cli.terminal import as_json
from fairslice.core.errors import InputError, quoted
from fairslice.core.placement.model import Node
from fairslice.core.pool_specs.policy import PoolPolicy
from fairslice.core.pools.model import DEFAULT_POOL
from fairslice.files import config_files, pool_files
from fairslice.sim import figures
from fairslice.sim.placement.trace import MAX_GPUS_PER_NODE, MAX_NODES, read_nodes, unknown_models
from fairslice.sim.pools import cluster, view
from fairslice.sim.pools.jobs import MAX_HOURS, Job, Play, alike_nodes
from fairslice.sim.pools.scenario import Scenario
from fairslice.sim.pools.trace import read_jobs

_PATH = click.Path(path_type=Path)
_USUAL_HOURS = 24


@click.command("pools")
@click.argument("scenario_path", metavar="[SCENARIO]", type=_PATH, required=False)
@click.option("--policy", "policy_path", type=_PATH, required=True, help="A file of Pools.")
@click.option(
    "--trace", "trace_path", type=_PATH, help="CSV: creation_time,deletion_time,num_gpu,gpu_milli,pool"
)
@click.option("--nodes", "nodes_text", metavar="25x4|FILE", help="Nodes x GPUs on each, or a CSV of nodes.")
@click.option("--hours", type=NumberRange(0.01, MAX_HOURS), help="How long to simulate.")
@click.option("--plot", "plot_path", type=_PATH, help="Draw the run in this .png, .svg or .pdf file.")
@output_option
def command(
    scenario_path: Path | None,
    policy_path: Path,
    trace_path: Path | None,
    nodes_text: str | None,
    hours: float | None,
    plot_path: Path | None,
    output: str,
) -> None:
    """Play a scenario, a trace of jobs, or both against a policy, with the controller's own decisions.

    It reports each pool's share, waits and evictions, and how fair the whole was.
    """
    if plot_path:
        figures.check_path(plot_path)
    policy = pool_files.load(policy_path)
    play = _play(policy, scenario_path, trace_path, _nodes(nodes_text) if nodes_text else None, hours)

    errors = Console(stderr=True)
    with Progress(console=errors, transient=True, disable=not errors.is_terminal) as progress:
        task = progress.add_task("Simulating", total=play.seconds)
        record = cluster.run(play, policy, lambda now_s: progress.update(task, completed=now_s))

    if output == "json":
        click.echo(as_json(record.report()))
    else:
        console = Console(highlight=False, markup=False)
        for part in view.text(record):
            console.print(part)
    if plot_path:
        view.draw(record, plot_path)


def _nodes(text: str) -> Sequence[Node]:
    if not (match := re.fullmatch(r"([0-9]{1,9}) *[xX] *([0-9]{1,9})", text)):
        if text.isdigit():
            raise InputError(f"--nodes is {quoted(text)}: add the GPUs on each, like 25x4")
        return read_nodes(Path(text))
    count, gpus = map(int, match.groups())
    if not (0 < count <= MAX_NODES and 0 < gpus <= MAX_GPUS_PER_NODE):
        raise InputError(f"--nodes is {text}: give 1 to {MAX_NODES:,} nodes of 1 to {MAX_GPUS_PER_NODE} GPUs")
    return alike_nodes(count, gpus)


def _play(
    policy: PoolPolicy,
    scenario_path: Path | None,
    trace_path: Path | None,
    nodes: Sequence[Node] | None,
    hours: float | None,
) -> Play:
    scenario = config_files.load(scenario_path, Scenario) if scenario_path else Scenario(version="1")
    if not (scenario.workloads or trace_path):
        raise InputError("there are no jobs to simulate: give a scenario with workloads, --trace, or both")
    if not (nodes := nodes or alike_nodes(scenario.nodes or 0, scenario.gpus_per_node)):
        raise InputError("there are no nodes: give --nodes, like --nodes 25x4, or `nodes` in a scenario")
    traced = _traced(trace_path, policy, nodes) if trace_path else []
    if not (hours := hours or scenario.hours):
        # Until just after the trace's last job would end, if none had to wait.
        ends_s = [job.submitted_s + job.work_s + 2 * cluster.STEP_S for job in traced]
        if (hours := max(ends_s, default=_USUAL_HOURS * 3600) / 3600) > MAX_HOURS:
            raise InputError(f"{trace_path} spans over a year: check that it is in seconds, or give --hours")
    try:
        play = scenario.play(sorted({DEFAULT_POOL, *policy.pools}), nodes, hours)
    except InputError as error:
        raise InputError(f"{scenario_path}: {error}") from None
    return dataclasses.replace(play, jobs=[*play.jobs, *traced])


def _traced(path: Path, policy: PoolPolicy, nodes: Sequence[Node]) -> list[Job]:
    jobs, dealt_to = read_jobs(path, policy)
    if dealt_to:
        _warn(f"{path} has no column pool, so its jobs go in turn to {', '.join(dealt_to[:10])}")
    if unknown := unknown_models(nodes, [job.request for job in jobs]):
        _warn(f"{path} names models that no node has: {', '.join(unknown[:10])}")
    return jobs


def _warn(message: str) -> None:
    click.echo(f"Warning: {message}", err=True)
