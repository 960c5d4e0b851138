"""`fairslice top`"""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable
from datetime import UTC, datetime

import click
from rich.console import Console
from rich.live import Live

from fairslice.cli import output_option, top_view
from fairslice.cli.daemons import run_until_signalled
from fairslice.cli.sources import ClusterFlags, agent_option, ask_agent, cluster_options
from fairslice.cli.terminal import as_json
from fairslice.core.errors import InputError
from fairslice.core.reports.overview import Overview, overview

REFRESH_S = 1.0
LISTING_S = 60

_Look = Callable[[], Awaitable[Overview]]


@click.command("top")
@cluster_options
@click.option("-A", "--all-namespaces", is_flag=True, help="Show the containers of every namespace.")
@click.option("--node", help="Show only this node's GPUs and containers.")
@agent_option
@click.option("--once", is_flag=True, help="Print once, as it does when the output is no terminal.")
@output_option
def command(
    cluster: ClusterFlags, all_namespaces: bool, node: str | None, agent: str | None, once: bool, output: str
) -> None:
    """Show what each GPU, pool and container reserves and uses, live. Ctrl-C ends it.

    With the role `view` in one namespace it shows the containers there.
    """
    console = Console(highlight=False)
    if agent and node:
        raise InputError("an agent knows only its own node: leave out --node or --agent")

    async def run() -> None:
        source = _agent(agent, cluster.namespace) if agent else _cluster(cluster, all_namespaces, node)
        async with source as look:
            found = await look()
            if output == "json":
                click.echo(as_json(found))
            elif once or not console.is_terminal or console.is_dumb_terminal:
                width = console.width if console.is_terminal else None
                console.print(top_view.render(found, width, console.options.ascii_only), soft_wrap=True)
            else:
                await _show_live(console, look, found)

    run_until_signalled(run())


async def _show_live(console: Console, look: _Look, found: Overview) -> None:
    with Live(console=console, screen=True, auto_refresh=False) as live:
        while True:
            live.update(
                top_view.render(found, console.width, console.options.ascii_only, console.height),
                refresh=True,
            )
            await asyncio.sleep(REFRESH_S)
            try:
                found = await look()
            except InputError as error:  # an agent may be restarting
                found = found.model_copy(update={"notes": (f"These figures are old: {error}",)})


@contextlib.asynccontextmanager
async def _agent(address: str, namespace: str | None) -> AsyncIterator[_Look]:
    async def look() -> Overview:
        report = await ask_agent(address)
        return overview({report.node: report.status}, (), report.pods, report.status.reported_at, namespace)

    yield look


@contextlib.asynccontextmanager
async def _cluster(cluster: ClusterFlags, all_namespaces: bool, node: str | None) -> AsyncIterator[_Look]:
    from fairslice.kube.kubeconfig import checked_name
    from fairslice.kube.queries import ClusterWatch

    node = node and checked_name(node, "node")
    async with cluster.connect() as (api, namespace), asyncio.TaskGroup() as tasks:
        watch = ClusterWatch(api, None if all_namespaces else namespace, node)
        following = await watch.start(tasks)
        try:
            async with asyncio.timeout(LISTING_S):
                while not watch.synced:
                    await asyncio.sleep(0.02)
        except TimeoutError:
            raise InputError(f"the API server has not listed fairslice's objects in {LISTING_S} s") from None

        async def look() -> Overview:
            return watch.overview(datetime.now(UTC))

        yield look
        for task in following:
            task.cancel()
