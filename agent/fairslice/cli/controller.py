"""`fairslice controller`"""

import gc
import os
import sys
from pathlib import Path

import click

from fairslice.cli.daemons import address_option, kubeconfig_option, run_until_signalled
from fairslice.controller import config as configuration
from fairslice.controller.controller import Addresses, Controller
from fairslice.files import config_files
from fairslice.kube.api import Api
from fairslice.service.logs import log_as
from fairslice.service.serving import Address

# By default a pass's thread would hold up each of the extender's many calls to numpy for 5 ms.
SWITCH_INTERVAL_S = 0.0002
# In a large cluster a full collection holds everything up for a second, so they must be rare.
GC_THRESHOLDS = 10_000, 10, 1000


@click.command("controller")
@click.option("--config", "config_path", type=click.Path(path_type=Path), help="A YAML configuration file.")
@address_option("--metrics-address", "127.0.0.1:9411", "Where to serve /metrics, /healthz and /readyz.")
@address_option("--webhook-address", "127.0.0.1:9443", "Where to serve the API server, over TLS.")
@address_option("--extender-address", "127.0.0.1:9412", "Where to serve the scheduler. Keep it on loopback.")
@kubeconfig_option
def command(
    config_path: Path | None,
    metrics_address: Address,
    webhook_address: Address,
    extender_address: Address,
    kubeconfig: Path | None,
) -> None:
    """Run the webhook, the scheduler's extender and the pools."""
    log_as("controller")
    sys.setswitchinterval(SWITCH_INTERVAL_S)
    gc.set_threshold(*GC_THRESHOLDS)
    config = (
        config_files.load(config_path, configuration.ControllerConfig)
        if config_path
        else configuration.DEFAULTS
    )

    async def run() -> None:
        async with Api(kubeconfig) as api:
            controller = Controller(config, api, os.environ.get("POD_NAMESPACE", "fairslice"))
            await controller.run(Addresses(metrics_address, webhook_address, extender_address))

    run_until_signalled(run())
