"""`fairslice doctor`"""

import signal
import tempfile
from pathlib import Path

import click

from fairslice.cli import output_option
from fairslice.core.errors import InputError
from fairslice.doctor import examination, report
from fairslice.doctor.rig import Rig


@click.command("doctor")
@click.option("--gpu", "examine_gpu", is_flag=True, help="Try fairslice on this machine's card.")
@click.option("--index", type=click.IntRange(0), default=0, show_default=True, help="Which card to use.")
@click.option("--simulate", is_flag=True, help="Use a simulated GPU, to see what the checks do.")
@click.option(
    "--only", type=click.Choice(list(examination.CHECKS)), multiple=True, help="Run this check; repeatable."
)
@click.option(
    "--seconds",
    type=click.FloatRange(0.2, 60),
    default=3.0,
    show_default=True,
    help="The length of each timed measurement.",
)
@click.option(
    "--report",
    "report_path",
    type=click.Path(dir_okay=False, path_type=Path),
    default="fairslice-doctor.md",
    show_default=True,
    help="Where to write the report.",
)
@output_option
def command(
    examine_gpu: bool,
    index: int,
    simulate: bool,
    only: tuple[str, ...],
    seconds: float,
    report_path: Path,
    output: str,
) -> None:
    """Check on a real card what fairslice assumes, and write a report. Ends with status 1 if a check fails.

    It starts an agent of its own, needs no root, and changes no setting of the card. The card should be idle.
    """
    if not examine_gpu:
        raise InputError("the only examination that exists is that of a card: run `fairslice doctor --gpu`")
    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))  # to tidy up as for Ctrl-C
    with (
        tempfile.TemporaryDirectory(prefix="fairslice-doctor-") as folder,
        Rig(Path(folder), index, simulate, seconds) as rig,
    ):
        found = examination.begin(rig)
        _write(report_path, found)
        if output == "text":
            click.echo(report.heading(found) + "\n")
        for finding in examination.findings(rig, only):
            found.findings.append(finding)
            _write(report_path, found)  # as it goes: a driver that hangs must not cost the earlier findings
            if output == "text":
                click.echo(report.line(finding))
    found.finished = True
    _write(report_path, found)
    closing = f"\n{report.conclusion(found)} The report is in {report_path}."
    click.echo(report.as_json(found) if output == "json" else closing)
    raise SystemExit(int(found.failed))


def _write(path: Path, found: report.Report) -> None:
    try:
        path.write_text(report.as_markdown(found), encoding="utf-8")
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}; change --report") from None
