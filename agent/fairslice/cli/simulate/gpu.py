"""`fairslice simulate gpu`"""

from collections.abc import Callable
from functools import reduce
from pathlib import Path
from typing import Any, TypeVar

import click
from rich.console import Console
from rich.progress import Progress

from fairslice.cli import NumberRange, output_option
from fairslice.cli.terminal import as_json
from fairslice.core.errors import InputError, quoted
from fairslice.core.units import SECOND
from fairslice.files import config_files
from fairslice.sim import figures
from fairslice.sim.gpu import view
from fairslice.sim.gpu.comparison import Comparison
from fairslice.sim.gpu.scenario import MAX_SECONDS, SHORTEST_SECONDS, Scenario
from fairslice.sim.gpu.trace import read_arrivals_ns

F = TypeVar("F", bound=Callable[..., Any])

_PATH = click.Path(path_type=Path)
_TRACE_SECONDS = 120
_TRACE_TENANTS = [
    {"name": "server", "timeShare": 0.3, "latencySensitive": True, "requests": {"workMs": 5}},
    {"name": "trainer-1", "timeShare": 0.3},
    {"name": "trainer-2", "timeShare": 0.3},
]


def run_options(plot_help: str) -> Callable[[F], F]:
    options = [
        click.option(
            "--trace", "trace_path", type=_PATH, help="CSV with a TIMESTAMP column: when requests arrive."
        ),
        click.option(
            "--speed",
            type=NumberRange(0.001, 1e6),
            default=1.0,
            help="Replay the trace this much faster.",
        ),
        click.option(
            "--seconds",
            type=NumberRange(SHORTEST_SECONDS, MAX_SECONDS),
            help="How long to simulate.",
        ),
        click.option("--plot", "plot_path", type=_PATH, help=plot_help),
    ]
    return lambda function: reduce(lambda inner, option: option(inner), reversed(options), function)


@click.command("gpu")
@click.argument("scenario_path", metavar="[SCENARIO]", type=_PATH, required=False)
@run_options("Draw the timeline in this .png, .svg or .pdf file.")
@output_option
def command(
    scenario_path: Path | None,
    trace_path: Path | None,
    speed: float,
    seconds: float | None,
    plot_path: Path | None,
    output: str,
) -> None:
    """Run the real fair queue in virtual time, beside a model of the bare driver.

    With only a trace, its first two minutes become 5 ms requests, served beside two trainers.
    """
    if plot_path:
        figures.check_path(plot_path)
    arrivals_ns = read_arrivals_ns(trace_path, speed) if trace_path else []
    scenario = _scenario(scenario_path, arrivals_ns)
    if seconds:
        scenario = scenario.model_copy(update={"seconds": seconds})

    errors = Console(stderr=True)
    with Progress(console=errors, transient=True, disable=not errors.is_terminal) as progress:
        task = progress.add_task("Simulating", total=Comparison.steps(scenario))
        comparison = Comparison.run(scenario, arrivals_ns, lambda: progress.advance(task))

    if output == "json":
        click.echo(as_json(comparison.report()))
    else:
        console = Console(highlight=False)
        for part in view.text(comparison, plain=not console.encoding.startswith("utf")):
            console.print(part)
    if plot_path:
        view.draw(comparison, plot_path)


def _scenario(path: Path | None, arrivals_ns: list[int]) -> Scenario:
    if path is None:
        if not arrivals_ns:
            raise InputError("there is nothing to simulate: give a scenario file, --trace, or both")
        seconds = min(arrivals_ns[-1] / SECOND + 1, _TRACE_SECONDS)
        return Scenario.model_validate({"version": 1, "seconds": seconds, "tenants": _TRACE_TENANTS})
    scenario = config_files.load(path, Scenario)
    traced = [plan.name for plan in scenario.tenants if plan.requests and not plan.requests.per_second]
    if traced and not arrivals_ns:
        raise InputError(
            f"{path}: tenant {quoted(traced[0])} has no arrivals: give it perSecond, or use --trace"
        )
    if arrivals_ns and not traced:
        raise InputError(f"{path}: no tenant would use the trace: give one `requests` with no perSecond")
    return scenario
