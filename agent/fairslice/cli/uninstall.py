"""`fairslice uninstall`"""

import asyncio
from dataclasses import asdict
from pathlib import Path

import click

from fairslice.cli import output_option
from fairslice.cli.sources import context_option, kubeconfig_option
from fairslice.cli.terminal import as_json
from fairslice.core.errors import InputError
from fairslice.kube.api import ApiError
from fairslice.kube.cleanup import Removal, remove_leftovers
from fairslice.kube.kubeconfig import locate


@click.command("uninstall")
@kubeconfig_option
@context_option
@output_option
def command(kubeconfig: Path | None, context: str | None, output: str) -> None:
    """Clear up after fairslice's own objects have been deleted. `helm uninstall` runs this itself.

    It takes fairslice's labels, annotations and resource names off the nodes, and fails the pods that still
    wait for its scheduler. Running pods are left alone.
    """

    async def run() -> Removal:
        async with locate(kubeconfig, context, None).api as api:
            return await remove_leftovers(api)

    try:
        removal = asyncio.run(run())
    except ApiError as error:
        raise InputError(
            f"cannot finish: {error}. Run it again, with a cluster administrator's rights"
        ) from None
    if output == "json":
        click.echo(as_json(asdict(removal)))
        return
    lines = [f"node {name}: cleaned" for name in removal.cleaned_nodes]
    lines += [f"pod {name}: failed, as it waited for fairslice" for name in removal.ended_pods]
    click.echo("\n".join(lines) or "Nothing was left.")
