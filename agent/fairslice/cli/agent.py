"""`fairslice agent`"""

import asyncio
import logging
import os
from pathlib import Path

import click

from fairslice.cli import state_dir_option
from fairslice.cli.daemons import address_option, kubeconfig_option, run_until_signalled
from fairslice.core.errors import InputError
from fairslice.files import config_files
from fairslice.node import config as configuration
from fairslice.node.agent import Agent
from fairslice.node.state.store import Store
from fairslice.node.watchdog import keep_alive
from fairslice.service.logs import log_as
from fairslice.sim.machine import Machine, parse_cards

log = logging.getLogger(__name__)


@click.command("agent")
@click.option("--config", "config_path", type=click.Path(path_type=Path), help="A YAML configuration file.")
@state_dir_option
@address_option("--metrics-address", "127.0.0.1:9410", "Where to serve /metrics, /healthz and /readyz.")
@click.option("--simulate", metavar="2x16Gi", help="Use simulated GPUs of these sizes, not the real driver.")
@click.option("--standalone", is_flag=True, help="Serve `fairslice run`, with no Kubernetes.")
@click.option("--external-mps", is_flag=True, help="Leave the MPS daemons to `fairslice mps`.")
@kubeconfig_option
def command(
    config_path: Path | None,
    state_dir: Path,
    metrics_address: tuple[str, int],
    simulate: str | None,
    standalone: bool,
    external_mps: bool,
    kubeconfig: Path | None,
) -> None:
    """Run the node agent. /readyz answers 200 once it can enforce."""
    log_as("agent")
    config = (
        config_files.load(config_path, configuration.AgentConfig) if config_path else configuration.DEFAULTS
    )
    cards = None if simulate is None else parse_cards(simulate)
    node_name = os.environ.get("NODE_NAME", "")
    if not (standalone or node_name):
        raise InputError("NODE_NAME is not set: set it from the pod's spec.nodeName, or use --standalone")
    store = Store(state_dir)
    if cards:
        config = config.with_driver(Machine.create(state_dir / "simgpu", cards, node_name).root)
        store.boot_id += f" {simulate}"  # other cards make another machine, and not one that has lost some
        log.warning("the GPUs are simulated: %s", simulate)

    async def run_in_cluster() -> None:
        # Only here: a standalone agent never loads the Kubernetes client.
        from fairslice.kube.api import Api
        from fairslice.kube.own_node import OwnNode
        from fairslice.kube.pods import NodePods

        async with Api(kubeconfig) as api, asyncio.TaskGroup() as tasks:
            tasks.create_task(keep_alive())
            pods, node = NodePods(api, node_name), OwnNode(api, node_name)
            await Agent(config, store, pods, node, external_mps).run(metrics_address)

    run_until_signalled(
        Agent(config, store, None, None, external_mps).run(metrics_address)
        if standalone
        else run_in_cluster()
    )
    log.info("stopped; tenants run on, held to their quotas")
