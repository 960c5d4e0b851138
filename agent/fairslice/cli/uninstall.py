"""`fairslice uninstall`"""

from dataclasses import asdict
from pathlib import Path

import click

from fairslice.cli import output_option
from fairslice.cli.drain import with_api
from fairslice.cli.sources import context_option, kubeconfig_option
from fairslice.cli.terminal import as_json
from fairslice.kube.cleanup import remove_leftovers


@click.command("uninstall")
@kubeconfig_option
@context_option
@output_option
def command(kubeconfig: Path | None, context: str | None, output: str) -> None:
    """Clear up after fairslice's own objects have been deleted. `helm uninstall` runs this itself.

    It takes fairslice's labels, annotations and resource names off the nodes, and fails the pods that still
    wait for its scheduler. Running pods are left alone.
    """
    removal = with_api(kubeconfig, context, remove_leftovers)
    if output == "json":
        click.echo(as_json(asdict(removal)))
        return
    lines = [f"node {name}: cleaned" for name in removal.cleaned_nodes]
    lines += [f"pod {name}: failed, as it waited for fairslice" for name in removal.ended_pods]
    click.echo("\n".join(lines) or "Nothing was left.")
