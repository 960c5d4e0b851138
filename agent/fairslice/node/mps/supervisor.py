"""Keeps an MPS daemon and its server running for each GPU that the agent has listed in its state folder.

A server's clients end with it, and every process of a container ends with the container. So in a cluster
this runs in a pod of its own, as `fairslice mps`, and all that passes between it and the agent is files.
"""

import asyncio
import contextlib
import logging
from pathlib import Path

from pydantic import ValidationError

from fairslice.gpu.driver_files import DriverError, DriverFiles
from fairslice.gpu.mps import AbsentError, Daemon, MpsError
from fairslice.node.state.mps_paths import pipes_of, problem_file
from fairslice.node.state.records import MpsRecord

log = logging.getLogger(__name__)

INTERVAL_S = 2.0
FAULTED = "a client's fatal fault has ended the work of all, and none can start until they have exited"


class MpsSupervisor:
    def __init__(self, state_dir: Path) -> None:
        self._state_dir = state_dir
        self._daemons: dict[str, Daemon] = {}  # by GPU
        self._problems: dict[str, str] = {}

    async def run(self) -> None:
        while True:
            await asyncio.to_thread(self._review)
            await asyncio.sleep(INTERVAL_S if self._daemons else INTERVAL_S / 10)

    def close(self) -> None:
        """Daemons that have clients run on, and the next supervisor takes them over."""
        for daemon in list(self._daemons.values()):
            with contextlib.suppress(MpsError, OSError):
                daemon.quit_if_unused()

    def _review(self) -> None:
        try:
            record = MpsRecord.model_validate_json((self._state_dir / MpsRecord.FILE).read_bytes())
            links = record.driver_links
            root = links if links and (links / "dev").exists() else record.driver_root
            driver = DriverFiles.find(root) if root else None
        except (OSError, ValidationError, DriverError):
            return  # the agent tells of a server that is missing
        for gpu, wanted in record.gpus.items():
            if wanted or gpu not in self._problems:  # one that is not may be left from an earlier run
                pipes = pipes_of(self._state_dir, gpu)
                self._daemons[gpu] = Daemon(gpu, pipes, pipes.with_suffix(".logs"), driver)
        for gpu, daemon in list(self._daemons.items()):
            try:
                problem = self._keep(gpu, daemon) if record.gpus.get(gpu) else self._retire(gpu, daemon)
            except (MpsError, OSError) as error:
                problem = str(error)
            self._note(gpu, problem)

    def _keep(self, gpu: str, daemon: Daemon) -> str:
        """One that does not answer is left alone: its clients may be doing well."""
        try:
            server = daemon.server()
        except AbsentError:
            daemon.start()
            log.info("started the MPS daemon of %s", gpu)
            server = None
        daemon.trim_logs()
        if server is None:
            daemon.start_server()
        return FAULTED if server and daemon.has_faulted(server) else ""

    def _retire(self, gpu: str, daemon: Daemon) -> str:
        if daemon.quit_if_unused():
            del self._daemons[gpu]
        return ""

    def _note(self, gpu: str, problem: str) -> None:
        if problem == self._problems.get(gpu):
            return
        if problem:
            log.error("MPS on %s: %s", gpu, problem)
        with contextlib.suppress(OSError):
            path = problem_file(self._state_dir, gpu)
            path.parent.mkdir(exist_ok=True)
            path.write_text(problem)
            self._problems[gpu] = problem
