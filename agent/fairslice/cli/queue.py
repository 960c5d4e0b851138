"""`fairslice queue`"""

import asyncio
from collections.abc import Iterator

import click

from fairslice.cli import output_option
from fairslice.cli.sources import ClusterFlags, cluster_options
from fairslice.cli.terminal import as_json, columns, printable
from fairslice.core.explain.queue import QueueReport, queue_report
from fairslice.core.reports.pool_views import Opening, PoolView
from fairslice.core.units import format_bytes
from fairslice.kube.queries import look_up_queue

MOST_PODS_SHOWN = 50


@click.command("queue")
@cluster_options
@output_option
def command(cluster: ClusterFlags, output: str) -> None:
    """Show a namespace's pools, what it could start now, and its pods that wait.

    It needs only the role `view` in the namespace, and shows no pod of any other.
    """

    async def look() -> QueueReport:
        async with cluster.connect() as (api, namespace):
            return queue_report(namespace, *await look_up_queue(api, namespace))

    found = asyncio.run(look())
    click.echo(as_json(found) if output == "json" else "\n".join(_lines(found)))


def _lines(found: QueueReport) -> Iterator[str]:
    if not found.pools:
        yield (
            f"No Pool names namespace {printable(found.namespace)}. "
            "Its first GPU pod shows the default pool, if there is one.\n"
        )
    for name, view in found.pools.items():
        yield from _pool(name, view)
    if not found.waiting:
        yield "No GPU pod waits here."
        return
    rows = [(str(each.place or "-"), each.pod, each.summary) for each in found.waiting[:MOST_PODS_SHOWN]]
    yield from columns([("PLACE", "POD", "WHY IT WAITS"), *rows])
    more = len(found.waiting) - len(rows)
    yield f"{more} more wait; -o json lists all." if more else "`fairslice explain POD` says what to do."


def _pool(name: str, view: PoolView) -> Iterator[str]:
    yield (
        click.style(f"Pool {printable(name)}", bold=True)
        + f" (GPUs borrowed: {view.borrowed:g}; pods waiting: {view.waiting})"
    )
    figures = [("all", view.guarantee, view.maximum, view.in_use)]
    figures += [(each.model, each.guarantee, each.maximum, each.in_use) for each in view.models]
    rows = [(model, *("none" if gpus is None else f"{gpus:g}" for gpus in rest)) for model, *rest in figures]
    yield from columns([("MODEL", "GUARANTEE", "MAXIMUM", "IN USE"), *rows], 1)
    yield ""
    openings = [
        (each.model, _words(each.preemptible), _words(each.non_preemptible)) for each in view.can_start
    ]
    yield from columns([("COULD START NOW", "PREEMPTIBLE", "NON-PREEMPTIBLE"), *openings])
    if view.in_use < view.guarantee:
        yield (
            "Within the guarantee, a pod with no class or a non-preemptible one "
            "can also take borrowed GPUs back."
        )
    yield ""


def _words(opening: Opening) -> str:
    if opening.whole_gpus:
        return (
            f"{opening.whole_gpus} whole GPU{'s' * (opening.whole_gpus > 1)} of "
            f"{format_bytes(opening.memory_bytes)}"
        )
    return f"up to {format_bytes(opening.memory_bytes)}" if opening.memory_bytes else "nothing"
