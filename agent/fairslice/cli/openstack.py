"""`fairslice openstack`"""

import asyncio
import json
from collections.abc import Callable, Coroutine
from pathlib import Path
from typing import Any, TypeVar

import click

from fairslice.cli import output_option
from fairslice.cli.sources import context_option, kubeconfig_option
from fairslice.cli.terminal import as_json
from fairslice.controller.config import DEFAULT_SERVICE
from fairslice.controller.openstack.entitlements import ask, read_tie
from fairslice.core.errors import InputError
from fairslice.core.openstack.entitlements import PROJECT, Change, Problem, changes
from fairslice.kube.api import NAMESPACES, POOLS, ApiError
from fairslice.kube.kubeconfig import locate
from fairslice.openstack import keystone
from fairslice.openstack.placement import Tree
from fairslice.openstack.service import KEYSTONE, PLACEMENT, CloudError, Service, usual_clouds_file

T = TypeVar("T")


def _cloud_options(function: Callable[..., None]) -> Any:
    file = click.option(
        "--clouds-file",
        type=click.Path(dir_okay=False, path_type=Path),
        envvar="OS_CLIENT_CONFIG_FILE",
        default=usual_clouds_file,
        help="[default: clouds.yaml, where the openstack client finds it]",
    )
    cloud = click.option(
        "--os-cloud", "cloud", envvar="OS_CLOUD", required=True, help="An entry of that file."
    )
    return file(cloud(function))


_service_option = click.option(
    "--service", default=DEFAULT_SERVICE, show_default=True, help="The type of service that has the limits."
)


def _run(work: Coroutine[Any, Any, T]) -> T:
    try:
        return asyncio.run(work)
    except (CloudError, ApiError) as error:
        raise InputError(str(error)) from None


@click.group("openstack")
def command() -> None:
    """Set up, try and remove the controller's link to OpenStack."""


@command.command()
@_cloud_options
@_service_option
@click.option("--dry-run", is_flag=True, help="Only say what would be added.")
@output_option
def register(clouds_file: Path, cloud: str, service: str, dry_run: bool, output: str) -> None:
    """Register the GPU limits in Keystone. It takes an administrator, and can be repeated."""

    async def work() -> list[keystone.Addition]:
        async with Service(KEYSTONE, clouds_file, cloud) as connected:
            return await keystone.register(connected, service, dry_run)

    added = _run(work())
    if output == "json":
        click.echo(as_json({"added": [each._asdict() for each in added], "dry_run": dry_run}))
        return
    for kind, name, default in added:
        detail = "" if default is None else f", by default {default}"
        click.echo(f"{'Would add' if dry_run else 'Added'} {kind} {name}{detail}")
    if not added:
        click.echo("The limits are registered already")


@command.command("dry-run")
@_cloud_options
@_service_option
@kubeconfig_option
@context_option
@output_option
def dry_run(
    clouds_file: Path, cloud: str, service: str, kubeconfig: Path | None, context: str | None, output: str
) -> None:
    """Show the Pools that the controller would write with this credential. It changes nothing."""

    async def work() -> list[Change]:
        async with locate(kubeconfig, context, None).api as api:
            namespaces, pools = await api.get(NAMESPACES, labelSelector=PROJECT), await api.get(POOLS)
        projects = {name: project for name, project in map(read_tie, namespaces["items"]) if project}
        answer = await ask(Service(KEYSTONE, clouds_file, cloud), service, projects)
        if isinstance(answer, Problem):
            raise InputError(answer.message)
        return changes(projects, pools["items"], answer)

    rows: list[dict[str, Any]] = [
        {
            "pool": change.pool,
            "action": change.verb or ("keep" if change.old else "skip"),
            "spec": change.spec or {},
            "problems": [problem._asdict() for problem in change.problems],
        }
        for change in _run(work())
    ]
    if output == "json":
        click.echo(as_json({"pools": rows}))
        return
    for row in rows:
        click.echo(f"{row['action']} {row['pool']} {json.dumps(row['spec'], sort_keys=True)}")
        for problem in row["problems"]:
            click.echo("  {reason}: {message}".format(**problem))
    if not rows:
        click.echo(f"No namespace has the label {PROJECT}")


@command.command()
@_cloud_options
@click.option("--cluster", required=True, help="As in the controller's configuration.")
@output_option
def withdraw(clouds_file: Path, cloud: str, cluster: str, output: str) -> None:
    """Remove a cluster's providers and allocations from Placement, once its controller has stopped."""

    async def work() -> list[str]:
        async with Service(PLACEMENT, clouds_file, cloud) as placement:
            return await Tree(cluster).withdraw(placement)

    removed = _run(work())
    if output == "json":
        click.echo(as_json({"removed": removed}))
        return
    for name in removed:
        click.echo(f"Removed provider {name}")
    if not removed:
        click.echo(f"Placement has no providers of a cluster called {cluster}")
