"""The command line: one module a command, each imported only when it is run."""

import importlib
import math
import os
import sys
from pathlib import Path
from typing import Any

import click

from fairslice.core.errors import InputError


class _Mistake(click.ClickException):
    exit_code = 2


class NumberRange(click.FloatRange):
    """Click's own lets `nan` through, since that is neither below nor above any bound."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> float:
        number: float = super().convert(value, param, ctx)
        if math.isnan(number):
            self.fail("it must be a number.", param, ctx)
        return number


class LazyGroup(click.Group):
    """Command NAME is `command` in the module `prefix` + NAME. `summaries` spares --help the imports."""

    def __init__(self, *args: Any, prefix: str, summaries: dict[str, str], **options: Any) -> None:
        super().__init__(*args, **options)
        self._prefix, self._summaries = prefix, summaries

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self._summaries)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in self._summaries:
            return None
        command: click.Command = importlib.import_module(self._prefix + cmd_name).command
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(list(self._summaries.items()))

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except* InputError as mistakes:
            first: BaseException = mistakes
            while isinstance(first, BaseExceptionGroup):
                first = first.exceptions[0]
            mistake = _Mistake(str(first))
        raise mistake


@click.group(
    cls=LazyGroup,
    prefix="fairslice.cli.",
    summaries={
        "agent": "Run the node agent.",
        "controller": "Run the webhook, the extender and the pools.",
        "convert": "Translate the files of HKube, KAI and OSMO.",
        "demo": "Watch GPU sharing on a simulated GPU.",
        "doctor": "Check that a cluster, a node or a card is fit for fairslice.",
        "drain": "Take a node's GPUs out of service, and evict their pods.",
        "explain": "Say why a pod waits, is slow or ran out of GPU memory.",
        "mps": "Keep the MPS daemons of a node.",
        "openstack": "Set up the link to Keystone and Placement.",
        "policy": "Check files of Pools.",
        "queue": "Show a namespace's pools, its pods that wait, and what it could start.",
        "report": "Add up the GPU-hours and costs of a period, from Prometheus.",
        "resize": "Change the GPU memory of a running container.",
        "run": "Run a command as a tenant of a standalone agent.",
        "simulate": "Try a policy on a model before it is live.",
        "top": "Show what GPUs, pools and containers reserve and use.",
        "uncordon": "Put a node's GPUs back in service.",
        "uninstall": "Clear up what a removed fairslice left on nodes and pods.",
    },
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(package_name="fairslice")
def main() -> None:
    """Share NVIDIA GPUs, with memory quotas that hold and time that is divided fairly."""


def kubectl_plugin() -> None:
    """`kubectl fairslice`. kubectl's users also put its flags before the command."""
    words, place = sys.argv[1:], 0
    while place < len(words) and words[place].startswith("-"):
        place += (
            2 if words[place] in ("--kubeconfig", "--context", "-n", "--namespace", "-o", "--output") else 1
        )
    main(words[place : place + 1] + words[:place] + words[place + 1 :], prog_name="kubectl fairslice")


def _default_state_dir() -> Path:
    if os.geteuid() == 0:
        return Path("/var/lib/fairslice")
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state") / "fairslice"


state_dir_option = click.option(
    "--state-dir",
    type=click.Path(file_okay=False, resolve_path=True, path_type=Path),
    default=_default_state_dir,
    help="The agent's state folder.  [default: /var/lib/fairslice for root, else ~/.local/state/fairslice]",
)

output_option = click.option(
    "-o",
    "--output",
    type=click.Choice(["text", "json"]),
    default="text",
    show_default=True,
    help="The form of the report.",
)
