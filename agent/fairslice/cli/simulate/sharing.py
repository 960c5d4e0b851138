"""`fairslice simulate sharing`"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict
from pathlib import Path

import click
from rich.console import Console

from fairslice.cli import output_option
from fairslice.cli.simulate.gpu import run_options
from fairslice.cli.terminal import as_json
from fairslice.core.errors import InputError, quoted
from fairslice.files import config_files
from fairslice.sim import figures
from fairslice.sim.gpu.scenario import Scenario
from fairslice.sim.gpu.trace import read_arrivals_ns
from fairslice.sim.sharing import live, view, virtual
from fairslice.sim.sharing.figures import POLICIES, Policy, Run, judge

MIXES = ("training", "small", "large", "shifting", "uneven")
_FOLDER = Path(view.__file__).with_name("mixes")


@click.command("sharing")
@click.argument("names", metavar="[MIX]...", nargs=-1)
@run_options("Draw the trade-off in this .png, .svg or .pdf file.")
@click.option("--real-time", is_flag=True, help="Also run real processes on the simulated GPU.")
@output_option
def command(
    names: tuple[str, ...],
    trace_path: Path | None,
    speed: float,
    seconds: float | None,
    plot_path: Path | None,
    real_time: bool,
    output: str,
) -> None:
    """Compare exclusive cards, the driver's time-slicing, turns, a fixed split under MPS, and the hybrid.

    A MIX is a scenario file, or one of training, small, large, shifting and uneven; by default all five.
    A trace replaces the arrivals of every server.
    """
    if plot_path:
        figures.check_path(plot_path)
    arrivals_ns = read_arrivals_ns(trace_path, speed) if trace_path else []
    mixes = {name: _read(name, bool(arrivals_ns), seconds) for name in names or MIXES}
    runners: dict[view.Source, Callable[[Scenario, Policy, Sequence[int]], Run]] = {"model": virtual.run}
    if real_time:
        runners["simulated GPU"] = live.run
        for mix in mixes.values():
            live.check(mix)

    def compare() -> Iterator[view.Result]:
        errors = Console(stderr=True)
        for source, runner in runners.items():
            for name, mix in mixes.items():
                with errors.status(f"Running on the {source}"):
                    runs = {policy: runner(mix, policy, arrivals_ns) for policy in POLICIES}
                achieved = {policy: judge(mix, run, runs["exclusive"]) for policy, run in runs.items()}
                yield view.Result(name, source, mix.seconds, achieved)

    results, console = [], Console(highlight=False)
    for result in compare():
        results.append(result)
        for part in view.text(result) if output != "json" else ():
            console.print(part)
    if output == "json":
        click.echo(as_json({"results": list(map(asdict, results))}))
    if plot_path:
        view.draw(results, plot_path)


def _read(name: str, traced: bool, seconds: float | None) -> Scenario:
    if name not in MIXES and not Path(name).exists():
        raise InputError(f"{quoted(name)} is neither a file nor one of the mixes {', '.join(MIXES)}")
    mix = config_files.load(_FOLDER / f"{name}.yaml" if name in MIXES else Path(name), Scenario)
    if len({gpu for plan in mix.tenants for gpu in plan.gpus}) > 1:
        raise InputError(f"{name}: the policies are compared on one GPU: remove `gpus`")
    tenants = []
    for plan in mix.tenants:
        if plan.requests and not (traced or plan.requests.per_second):
            raise InputError(
                f"{name}: tenant {quoted(plan.name)} has no arrivals: give it perSecond, or use --trace"
            )
        requests = (
            plan.requests.model_copy(update={"per_second": None})
            if plan.requests and traced
            else plan.requests
        )
        tenants.append(plan.model_copy(update={"requests": requests}))
    return mix.model_copy(update={"tenants": tuple(tenants), "seconds": seconds or mix.seconds})
