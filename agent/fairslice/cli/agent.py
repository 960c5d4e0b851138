"""`fairslice agent`"""

import asyncio
import contextlib
import logging
import os
import signal
from pathlib import Path

import click

from fairslice import documents
from fairslice.cli import state_dir_option
from fairslice.core.errors import InputError, quoted
from fairslice.node import config as configuration
from fairslice.node.agent import Agent
from fairslice.node.kubernetes_front import PodSource
from fairslice.node.store import Store
from fairslice.sim.machine import Machine, parse_cards

log = logging.getLogger(__name__)


@click.command("agent")
@click.option("--config", "config_path", type=click.Path(path_type=Path), help="A YAML configuration file.")
@state_dir_option
@click.option(
    "--metrics-address",
    default="127.0.0.1:9410",
    show_default=True,
    metavar="HOST:PORT",
    help="Where to serve /metrics, /healthz and /readyz.",
)
@click.option("--simulate", metavar="2x16Gi", help="Use simulated GPUs of these sizes, not the real driver.")
@click.option("--standalone", is_flag=True, help="Serve `fairslice run`, with no Kubernetes.")
def command(
    config_path: Path | None, state_dir: Path, metrics_address: str, simulate: str | None, standalone: bool
) -> None:
    """Run the node agent. /readyz answers 200 once it can enforce."""
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s agent: %(message)s")
    config = documents.load(config_path, configuration.Config) if config_path else configuration.DEFAULTS
    address = _parse_address(metrics_address)
    cards = None if simulate is None else parse_cards(simulate)
    pods = None if standalone else _node_pods()
    store = Store(state_dir)
    if cards:
        config = config.with_driver(Machine.create(state_dir / "simgpu", cards).root)
        log.warning("the GPUs are simulated: %s", simulate)
    asyncio.run(_run_until_signalled(Agent(config, store, pods), address))


def _parse_address(text: str) -> tuple[str, int]:
    host, colon, port = text.rpartition(":")
    if not (colon and port.isascii() and port.isdigit() and len(port) <= 5 and int(port) < 65536):
        raise InputError(f"--metrics-address is {quoted(text)}: write HOST:PORT, like 127.0.0.1:9410")
    return host.strip("[]"), int(port)


def _node_pods() -> PodSource:
    node_name = os.environ.get("NODE_NAME")
    if not node_name:
        raise InputError("NODE_NAME is not set: set it from the pod's spec.nodeName, or use --standalone")
    from fairslice.kube.pods import NodePods  # only here: a standalone agent never loads the client

    return NodePods(node_name)


async def _run_until_signalled(agent: Agent, address: tuple[str, int]) -> None:
    running = asyncio.create_task(agent.run(address))
    for stop in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(stop, running.cancel)
    with contextlib.suppress(asyncio.CancelledError):
        await running
    log.info("stopped; tenants run on, held to their quotas")
