"""`fairslice resize`"""

import asyncio
import re
from pathlib import Path

import click
from click.core import ParameterSource

from fairslice._proto import agent_pb2 as pb
from fairslice.cli import NumberRange, state_dir_option
from fairslice.cli.run import TIMEOUT_S, ask_standalone
from fairslice.cli.sources import ClusterFlags, cluster_options
from fairslice.cli.terminal import printable
from fairslice.core.errors import InputError
from fairslice.core.requests.memory import parse_size
from fairslice.core.units import format_bytes


@click.command("resize")
@click.argument("pod")
@click.argument("size")
@click.option("-c", "--container", help="Which, if several of the pod's have GPUs.")
@click.option(
    "--wait", type=NumberRange(1, 3600), default=15, show_default=True, help="Seconds, for the node's answer."
)
@cluster_options
@click.option("--standalone", is_flag=True, help="Ask a standalone agent. --state-dir implies it.")
@state_dir_option
def command(
    pod: str,
    size: str,
    container: str | None,
    wait: float,
    cluster: ClusterFlags,
    standalone: bool,
    state_dir: Path,
) -> None:
    """Change the GPU memory that a running container is guaranteed, on each of its GPUs.

    Under a standalone agent, POD is the --name that was given to `fairslice run`.
    """
    size_bytes = parse_size("SIZE", size)
    if (
        standalone
        or click.get_current_context().get_parameter_source("state_dir") is not ParameterSource.DEFAULT
    ):
        request = pb.ResizeRequest(name=pod.encode(errors="replace").decode(), memory_bytes=size_bytes)
        answer = ask_standalone(state_dir, lambda agent: agent.Resize(request, timeout=TIMEOUT_S))
    else:
        answer = asyncio.run(_in_cluster(cluster, pod, container, size_bytes, wait))
    outcome = "is now" if answer.is_done else "is still"
    note = f"; {answer.note}" if answer.note else ""
    click.echo(printable(f"{pod} {outcome} guaranteed {format_bytes(answer.memory_bytes)}{note}."))


async def _in_cluster(
    cluster: ClusterFlags, name: str, container: str | None, size_bytes: int, wait_s: float
) -> pb.ResizeResponse:
    from fairslice.kube.kubeconfig import checked_name
    from fairslice.kube.resize import resize

    name = checked_name(re.sub("^(po|pod|pods)/", "", name), "pod")
    async with cluster.connect() as (api, namespace):
        report = await resize(api, namespace, name, container, size_bytes, wait_s)
    stands = "The request stands, and `fairslice explain` shows what becomes of it"
    if not (report and report.memory):
        raise InputError(f"no agent has answered for pod {name} in {wait_s:g} s. {stands}")
    memory, guarantee_bytes = report.memory, min(gpu.quota_bytes for gpu in report.gpus)
    if memory.resize == "refused":
        raise InputError(
            printable(f"it cannot grow to {format_bytes(size_bytes)} now, as {memory.resize_note}. {stands}")
        )
    return pb.ResizeResponse(
        memory_bytes=guarantee_bytes, is_done=memory.resize == "done", note=memory.resize_note
    )
