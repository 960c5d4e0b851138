"""`fairslice doctor`"""

import asyncio
import contextlib
import dataclasses
import signal
import tempfile
from collections.abc import Iterable
from pathlib import Path

import click
from click.core import ParameterSource

from fairslice.cli import NumberRange, output_option
from fairslice.cli.sources import ClusterFlags, cluster_options
from fairslice.cli.terminal import as_json, printable
from fairslice.core.errors import InputError
from fairslice.doctor import report
from fairslice.doctor.gpu import examination
from fairslice.doctor.gpu.harness import Harness
from fairslice.doctor.report import Finding, Verdict
from fairslice.files import config_files
from fairslice.node.config import DEFAULTS, AgentConfig

# With more nodes than this, the checks that a node passes are only counted.
NODES_IN_FULL = 3

_OPTIONS = {
    "--gpu": ("examine_gpu", "index", "simulate", "only", "seconds", "report_path"),
    "--host": ("examine_host", "config_path", "state_dir", "root"),
    "a cluster": ("kubeconfig", "context", "namespace", "nodes"),
}


@click.command("doctor")
@cluster_options
@click.option(
    "--node", "nodes", multiple=True, help="Check this node of the cluster, and not all; repeatable."
)
@click.option("--host", "examine_host", is_flag=True, help="Check this machine, with no cluster or agent.")
@click.option(
    "--config", "config_path", type=click.Path(path_type=Path), help="--host: the agent's configuration file."
)
@click.option(
    "--state-dir",
    type=click.Path(path_type=Path),
    default="/var/lib/fairslice",
    show_default=True,
    help="--host: the agent's state folder.",
)
@click.option(
    "--root",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    default="/",
    help="--host: where the node's files are mounted, as in a debugging pod.",
)
@click.option("--gpu", "examine_gpu", is_flag=True, help="Try fairslice on this machine's card.")
@click.option(
    "--index", type=click.IntRange(0), default=0, show_default=True, help="--gpu: which card to use."
)
@click.option("--simulate", is_flag=True, help="--gpu: use a simulated one, to see what the checks do.")
@click.option(
    "--only",
    type=click.Choice(list(examination.CHECKS)),
    multiple=True,
    help="--gpu: run this check; repeatable.",
)
@click.option(
    "--seconds",
    type=NumberRange(0.2, 60),
    default=3.0,
    show_default=True,
    help="--gpu: the length of each timed measurement.",
)
@click.option(
    "--report",
    "report_path",
    type=click.Path(dir_okay=False, path_type=Path),
    default="fairslice-doctor.md",
    show_default=True,
    help="--gpu: where to write the report.",
)
@output_option
def command(
    cluster: ClusterFlags,
    nodes: tuple[str, ...],
    examine_host: bool,
    config_path: Path | None,
    state_dir: Path,
    root: Path,
    examine_gpu: bool,
    index: int,
    simulate: bool,
    only: tuple[str, ...],
    seconds: float,
    report_path: Path,
    output: str,
) -> None:
    """Check a cluster, a node or a card. Each failure comes with its fix, and makes the status 1.

    By itself it checks the installation and every node, with two short-lived pods on each: one reads the
    node's files, and a restricted canary tries its limits. They run in fairslice's namespace; -n moves the
    canary.

    With --gpu it starts an agent of its own, needs no root, and changes no setting of the card, which should
    be idle.
    """
    _refuse_foreign_options("--gpu" if examine_gpu else "--host" if examine_host else "a cluster")
    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))  # to tidy up as for Ctrl-C
    if examine_gpu:
        raise SystemExit(int(_examine_gpu(index, simulate, only, seconds, report_path, output)))
    sheet = _Sheet(output)
    if examine_host:
        _examine_host(
            sheet, root, config_files.load(config_path, AgentConfig) if config_path else DEFAULTS, state_dir
        )
    else:
        asyncio.run(_examine_cluster(sheet, cluster, nodes))
    raise SystemExit(int(sheet.close()))


def _refuse_foreign_options(subject: str) -> None:
    context = click.get_current_context()
    for option in context.command.params:
        owner = next((key for key, names in _OPTIONS.items() if option.name in names), subject)
        if (
            owner != subject
            and context.get_parameter_source(option.name or "") is not ParameterSource.DEFAULT
        ):
            cure = f"add {owner}" if subject == "a cluster" else f"leave it out, or {subject}"
            raise InputError(f"{option.opts[-1]} does not go with a check of {subject.lstrip('-')}: {cure}")


class _Sheet:
    """Findings about a cluster and its nodes. As text they are shown as they come."""

    def __init__(self, output: str) -> None:
        self.simulated = False
        self._is_text = output == "text"
        self._findings: list[tuple[str | None, Finding]] = []

    def add(self, node: str | None, findings: Iterable[Finding], in_full: bool = True) -> None:
        findings = list(findings)
        self._findings += [(node, finding) for finding in findings]
        shown = [finding for finding in findings if in_full or finding.verdict is not Verdict.PASS]
        if self._is_text and node and shown:
            click.secho(f"\nnode {printable(node)}", bold=True)
        for each in shown if self._is_text else ():
            name, summary, fix = map(printable, (each.name, each.summary, each.fix or ""))
            click.echo(report.line(Finding(name, each.verdict, summary, fix=fix)))

    def close(self) -> bool:
        """Returns whether a check failed."""
        verdicts = [finding.verdict for _, finding in self._findings]
        if self._is_text:
            passed, warned, failed, skipped = map(
                verdicts.count, (Verdict.PASS, Verdict.WARN, Verdict.FAIL, Verdict.SKIP)
            )
            warning = f"\n{report.SIMULATED_WARNING}" * self.simulated
            click.echo(f"\n{passed} passed, {warned} warned, {failed} failed, {skipped} skipped.{warning}")
        else:
            findings = [{"node": node} | dataclasses.asdict(finding) for node, finding in self._findings]
            click.echo(as_json({"simulated": self.simulated, "findings": findings}))
        return Verdict.FAIL in verdicts


async def _examine_cluster(sheet: _Sheet, cluster: ClusterFlags, nodes: tuple[str, ...]) -> None:
    from fairslice.doctor.cluster import neighbours
    from fairslice.doctor.cluster.examination import agents_by_node, examine
    from fairslice.doctor.cluster.installation import Installation

    async with cluster.connect() as (api, namespace):
        installation = await Installation.read(api)
        agents, sheet.simulated = await agents_by_node(api, installation, nodes), installation.simulated
        sheet.add(None, installation.check())
        sheet.add(None, await neighbours.check(api, installation))
        results = examine(
            api, installation, agents, namespace if cluster.namespace else installation.namespace
        )
        async with contextlib.aclosing(results):
            async for node, findings in results:
                sheet.add(node, findings, len(agents) <= NODES_IN_FULL)


def _examine_host(sheet: _Sheet, root: Path, config: AgentConfig, state_dir: Path) -> None:
    from fairslice.doctor.host import folders, gpus, runtime
    from fairslice.doctor.host.files import Host

    host = Host(root, config, state_dir.absolute(), config.kubelet_root)
    for subject in (gpus, folders, runtime):
        sheet.add(None, subject.check(host))


def _examine_gpu(
    index: int, simulate: bool, only: tuple[str, ...], seconds: float, report_path: Path, output: str
) -> bool:
    """Returns whether a check failed."""
    with (
        tempfile.TemporaryDirectory(prefix="fairslice-doctor-") as folder,
        Harness(Path(folder), index, simulate, seconds) as harness,
    ):
        found = examination.begin(harness)
        _write(report_path, found)
        if output == "text":
            click.echo(report.heading(found) + "\n")
        for finding in examination.findings(harness, only):
            found.findings.append(finding)
            _write(report_path, found)  # as it goes: a driver that hangs must not cost the earlier findings
            if output == "text":
                click.echo(report.line(finding))
    found.finished = True
    _write(report_path, found)
    closing = f"\n{report.conclusion(found)} The report is in {report_path}."
    click.echo(report.as_json(found) if output == "json" else closing)
    return found.failed


def _write(path: Path, found: report.DoctorReport) -> None:
    try:
        path.write_text(report.as_markdown(found), encoding="utf-8")
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}; change --report") from None
