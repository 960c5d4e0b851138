"""`fairslice uncordon`"""

from pathlib import Path

import click

from fairslice.cli.drain import gpu_option, with_api
from fairslice.cli.sources import context_option, kubeconfig_option
from fairslice.kube.drain import uncordon


@click.command("uncordon")
@click.argument("node")
@gpu_option
@kubeconfig_option
@context_option
def command(node: str, gpus: tuple[int | str, ...], kubeconfig: Path | None, context: str | None) -> None:
    """Put a node's GPUs back in service after `fairslice drain`."""
    with_api(kubeconfig, context, lambda api: uncordon(api, node, gpus))
