"""The kit's command line."""

import signal
from contextlib import closing
from pathlib import Path

import click

from fairslice.cli import NumberRange, output_option
from fairslice.core.errors import InputError
from hack.gpu_kit import supervisor
from hack.gpu_kit.harness import Settings
from hack.gpu_kit.report import KitReport
from hack.gpu_kit.steps import FIRST, STEPS


@click.command(context_settings={"help_option_names": ["-h", "--help"]})
@click.option("--index", type=click.IntRange(0), default=0, show_default=True, help="Which card to use.")
@click.option("--simulate", is_flag=True, help="Use a simulated GPU, to see what the steps do.")
@click.option("--only", type=click.Choice(list(STEPS)), multiple=True, help="Run this step; repeatable.")
@click.option("--may-hang", is_flag=True, help="Also run the steps that could hang this machine.")
@click.option(
    "--seconds",
    type=NumberRange(0.1, 5),
    default=1.5,
    show_default=True,
    help="The length of each timed measurement.",
)
@click.option(
    "--step-seconds",
    type=NumberRange(supervisor.SHORTEST_S, supervisor.STEP_S),
    default=supervisor.STEP_S,
    show_default=True,
    help="The most that a step may take.",
)
@click.option(
    "--report",
    "report_path",
    type=click.Path(dir_okay=False, path_type=Path),
    default="fairslice-gpu-kit.md",
    show_default=True,
    help="Where to write the report.",
)
@output_option
@click.pass_obj
def command(
    installation: tuple[Path, float],
    index: int,
    simulate: bool,
    only: tuple[str, ...],
    may_hang: bool,
    seconds: float,
    step_seconds: float,
    report_path: Path,
    output: str,
) -> None:
    """Try fairslice on an idle card, in under 10 minutes, and write one report.

    It needs no network and no root, and changes no setting of the card. The status is 1 if a check fails.
    """
    folder, began_s = installation
    for ending in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(ending) is not signal.SIG_IGN:  # as under nohup
            signal.signal(ending, signal.default_int_handler)
    settings = Settings(index, simulate, seconds, may_hang)
    steps = {name: step for name, step in STEPS.items() if not only or name in (FIRST, *only)}
    try:
        with closing(KitReport(report_path, settings, output == "json")) as report:
            supervisor.run(steps, settings, report, folder, began_s + supervisor.TOTAL_S, step_seconds)
    except InputError as error:
        click.echo(f"Error: {error}", err=True)
        raise SystemExit(2) from None
    raise SystemExit(int(report.failed))
