"""`fairslice mps`"""

import contextlib
import stat
from pathlib import Path

import click

from fairslice.cli import state_dir_option
from fairslice.cli.daemons import run_until_signalled
from fairslice.node.mps.supervisor import MpsSupervisor
from fairslice.service.logs import log_as


@click.command("mps")
@state_dir_option
def command(state_dir: Path) -> None:
    """Keep the MPS daemons that an agent with --external-mps asks for. The chart runs this."""
    log_as("mps")
    with contextlib.suppress(OSError):  # the kubelet makes it for root alone, and tenants share it
        if not (shared := Path("/dev/shm")).stat().st_mode & stat.S_IWOTH:
            shared.chmod(0o1777)
    with contextlib.closing(MpsSupervisor(state_dir)) as supervisor:
        run_until_signalled(supervisor.run())
