"""`fairslice explain`"""

import asyncio
import re
import shutil
import textwrap
from collections.abc import Iterator
from datetime import UTC, datetime

import click

from fairslice.cli import output_option
from fairslice.cli.sources import ClusterFlags, agent_option, ask_agent, cluster_options
from fairslice.cli.terminal import as_json, printable
from fairslice.core.errors import InputError, quoted
from fairslice.core.explain.model import Explanation
from fairslice.core.explain.pods import explain, explain_command
from fairslice.core.explain.profiles import describe
from fairslice.core.reports.pod_reports import ContainerReport
from fairslice.core.requests.request import suggest
from fairslice.core.units import format_bytes, format_duration

WIDEST = 110


@click.command("explain")
@click.argument("pod")
@cluster_options
@agent_option
@output_option
def command(pod: str, cluster: ClusterFlags, agent: str | None, output: str) -> None:
    """Say why a pod waits, is slow or ran out of GPU memory, and what it had better ask for.

    It needs only the role `view` in the pod's namespace. Under a standalone agent, POD is the --name that was
    given to `fairslice run`.
    """
    found = asyncio.run(_from_agent(agent, cluster.namespace, pod) if agent else _from_cluster(cluster, pod))
    click.echo(as_json(found) if output == "json" else "\n".join(_lines(found, datetime.now(UTC))))


async def _from_cluster(cluster: ClusterFlags, name: str) -> Explanation:
    from fairslice.kube.kubeconfig import checked_name
    from fairslice.kube.queries import look_up

    name = checked_name(re.sub("^(po|pod|pods)/", "", name), "pod")
    async with cluster.connect() as (api, namespace):
        return explain(*await look_up(api, namespace, name), datetime.now(UTC))


async def _from_agent(address: str, namespace: str | None, name: str) -> Explanation:
    pods = {pod.name: pod for pod in (await ask_agent(address)).pods if namespace in (None, pod.namespace)}
    if name not in pods:
        hint = printable(suggest(name, list(pods)[-20:])) if pods else "it has none"
        raise InputError(f"the agent knows no tenant {quoted(name)}; {hint}")
    return explain_command(pods[name], datetime.now(UTC))


def _lines(found: Explanation, now: datetime) -> Iterator[str]:
    facts = [found.phase + (f" on {found.node}" if found.node else "")]
    if found.pool and found.namespace:
        facts.append(f"pool {found.pool}")
    if found.reported_at:
        facts.append(f"figures from {format_duration((now - found.reported_at).total_seconds())} ago")
    yield _heading("/".join(filter(None, [found.namespace, found.pod])), ", ".join(facts))
    for cause in found.causes:
        yield "\n" + _heading(cause.name, _whose(found, cause.container))
        yield from map(_paragraph, filter(None, [cause.summary, cause.cure]))
    for suggestion in found.suggestions:
        yield "\n" + _heading("A better request", _whose(found, suggestion.container))
        yield _paragraph(suggestion.basis)
        for key, value in suggestion.request.items():
            yield f"    {key} {value}" if key.startswith("--") else f'    {key}: "{value}"'
        if suggestion.command:
            yield f"  Or, with no restart:\n    {printable(suggestion.command)}"
    for container in found.containers:
        yield "\n" + _heading("Figures", _whose(found, container.name))
        yield from map(_paragraph, _figures(container))
        if container.profile:
            yield "\n" + _heading("Profile", _whose(found, container.name))
            yield _paragraph(describe(container.profile))
    for each in found.remembered:
        yield "\n" + _heading("Profile", f"container {each.container}, remembered from {each.workload}")
        yield _paragraph(describe(each.profile))
    if found.events:
        yield "\n" + _heading("Warnings")
        yield from (_paragraph(f"{event.reason}: {event.message}") for event in found.events)


def _figures(container: ContainerReport) -> Iterator[str]:
    for gpu in container.gpus:
        used = "" if container.ended else f"used {format_bytes(gpu.used_bytes)}, "
        yield (
            f"GPU {gpu.index} ({gpu.model}): quota {format_bytes(gpu.quota_bytes)}, {used}"
            f"peak {format_bytes(gpu.peak_bytes)}"
        )
    if (memory := container.memory) and memory.limit_bytes:
        yield (
            f"Loans: limit {format_bytes(memory.limit_bytes)}, of which it may have "
            f"{format_bytes(memory.ceiling_bytes)} now; suspensions {memory.suspensions}; waited "
            f"{memory.wake_seconds:.1f} s for wakes"
        )
    if len(container.gpus) > 1:
        groups = {gpu.nvlink_group for gpu in container.gpus}
        is_linked = len(groups) == 1 and None not in groups
        yield f"Links: NVLink {'joins' if is_linked else 'does not join'} all its GPUs"
    time = [f"share {container.time_share:.0%}", f"limit {container.time_limit:.0%}"]
    if container.recent and not container.ended:
        time += [f"received {container.recent.busy:.0%}", f"waited {container.recent.waiting:.0%}"]
    yield f"Time: {', '.join(time)}; over its life it received {container.mean_busy:.0%}"


def _whose(found: Explanation, container: str | None) -> str:
    return f"container {container}" if container and found.namespace else ""


def _heading(title: str, detail: str = "") -> str:
    return click.style(printable(title), bold=True) + (f" ({printable(detail)})" if detail else "")


def _paragraph(text: str) -> str:
    width = min(WIDEST, shutil.get_terminal_size((WIDEST, 0)).columns)
    return textwrap.indent(textwrap.fill(printable(text), max(width - 2, 20), break_on_hyphens=False), "  ")
