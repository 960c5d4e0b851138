"""`fairslice drain`"""

import asyncio
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import TypeVar

import click

from fairslice.cli import NumberRange, output_option
from fairslice.cli.sources import context_option, kubeconfig_option
from fairslice.cli.terminal import as_json, printable
from fairslice.core.devices.gpus import parse_name
from fairslice.core.errors import InputError
from fairslice.kube.api import Api, ApiError
from fairslice.kube.drain import drain
from fairslice.kube.kubeconfig import locate

T = TypeVar("T")

gpu_option = click.option(
    "--gpu",
    "gpus",
    type=parse_name,
    metavar="GPU",
    multiple=True,
    help="Only this GPU, by index or UUID; repeatable.",
)


def with_api(kubeconfig: Path | None, context: str | None, work: Callable[[Api], Awaitable[T]]) -> T:
    async def run() -> T:
        async with locate(kubeconfig, context, None).api as api:
            return await work(api)

    try:
        return asyncio.run(run())
    except ApiError as error:
        raise InputError(
            f"cannot finish: {error}. Run it again, with a cluster administrator's rights"
        ) from None


@click.command("drain")
@click.argument("node")
@gpu_option
@click.option(
    "--timeout",
    type=NumberRange(0, 86_400),
    default=600,
    show_default=True,
    help="Seconds to wait for the pods.",
)
@kubeconfig_option
@context_option
@output_option
def command(
    node: str,
    gpus: tuple[int | str, ...],
    timeout: float,
    kubeconfig: Path | None,
    context: str | None,
    output: str,
) -> None:
    """Take a node's GPUs out of service, evict their pods, and wait until those have gone.

    Pods with no GPU stay, and disruption budgets hold. Without --gpu the agent also lets go of the driver, so
    that you can reset a GPU or upgrade the driver. `fairslice uncordon` undoes it.
    """

    def tell(line: str) -> None:
        if output == "text":
            click.echo(printable(line))

    evicted = with_api(kubeconfig, context, lambda api: drain(api, node, gpus, timeout, tell))
    what = f"GPU {', '.join(map(str, gpus))} of node {node}" if gpus else f"node {node}"
    click.echo(as_json({"node": node, "evicted": evicted}) if output == "json" else f"drained {what}")
