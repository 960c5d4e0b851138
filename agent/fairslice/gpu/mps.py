"""NVIDIA's MPS control daemon for one GPU, through its own program. Calls block, each for a bounded time."""

import contextlib
import logging
import os
import shutil
import stat
import subprocess
from pathlib import Path

from fairslice.gpu.driver_files import DriverFiles

log = logging.getLogger(__name__)

PROGRAM = "nvidia-cuda-mps-control"
SERVER_NAME = "nvidia-cuda-mps-server"
PATIENCE_S = 20.0
LONGEST_LOG_BYTES = 1 << 20
# The option that lets one server take every user's clients, as drivers spell it. 550 and earlier have none.
_MULTIUSER_OPTIONS = ("-multiuser-server", "-M")
_LONGEST_PIPES_BYTES = 107 - len("/control_privileged")  # a socket's address holds no more


class MpsError(Exception):
    """The message says what is wrong."""


class AbsentError(MpsError):
    """No daemon is running."""


class Daemon:
    def __init__(self, gpu: str, pipes: Path, logs: Path, driver: DriverFiles | None) -> None:
        self._pipes, self._logs = pipes, logs
        self._environment = {
            "PATH": os.environ.get("PATH", os.defpath),
            "LD_LIBRARY_PATH": str(driver.libraries) if driver else os.environ.get("LD_LIBRARY_PATH", ""),
            "CUDA_VISIBLE_DEVICES": gpu,
            "CUDA_MPS_PIPE_DIRECTORY": str(pipes),
            "CUDA_MPS_LOG_DIRECTORY": str(logs),
        }
        if driver:  # the daemon finds its server's program here too
            self._environment["PATH"] = str(driver.programs or "")

    def start(self) -> None:
        """It leaves our session, and outlives us.

        The program's help lists no options, so they are tried. A daemon that serves one user at a time would
        keep another's clients waiting in `cuInit` until the first's have all ended. Its folder is therefore
        closed to other users, whose processes then find no daemon and take turns.
        """
        if len(bytes(self._pipes)) > _LONGEST_PIPES_BYTES:
            raise MpsError(f"{self._pipes} is too long a path for its sockets: use a shorter --state-dir")
        for folder in (self._pipes, self._logs):
            folder.mkdir(parents=True, exist_ok=True)
            folder.chmod(0o755)
        for option in _MULTIUSER_OPTIONS if os.geteuid() == 0 else ():
            if not (failure := self._try_start("-d", option)):
                return
            log.info("%s", failure)
        self._pipes.chmod(0o700)
        if failure := self._try_start("-d"):
            raise MpsError(failure)

    def server(self) -> int | None:
        return next(iter(self._pids("get_server_list")), None)

    def start_server(self) -> None:
        self._ask(f"start_server -uid {os.geteuid()}")

    def has_faulted(self, server: int) -> bool:
        return "FAULT" in self._ask(f"get_server_status {server}").split()

    def quit_if_unused(self) -> bool:
        """Whether it has gone."""
        with contextlib.suppress(AbsentError):
            if (server := self.server()) and self._pids(f"get_client_list {server}"):
                return False
            self._ask("quit")
        return True

    def trim_logs(self) -> None:
        """The daemon writes down every command and every client, for ever."""
        for path in self._logs.glob("*.log"):
            if path.stat().st_blocks * 512 > LONGEST_LOG_BYTES:
                os.truncate(path, 0)

    def _try_start(self, *options: str) -> str | None:
        """Why it failed, if it did."""
        with (self._logs / "start.log").open("w+b") as output:  # the daemon might keep a pipe open
            if status := self._run(list(options), b"", output.fileno()).returncode:
                output.seek(0)
                said = output.read(200).decode(errors="replace").strip()
                return f"{PROGRAM} {' '.join(options)} ended with status {status}: {said}"
        return None

    def _pids(self, command: str) -> list[int]:
        words = self._ask(command).split()
        return list(map(int, words)) if all(map(str.isdecimal, words)) else []

    def _ask(self, command: str) -> str:
        result = self._run([], f"{command}\n".encode(), subprocess.PIPE)
        if result.returncode:
            raise AbsentError("its daemon is not running")
        return result.stdout.decode(errors="replace")

    def _run(self, options: list[str], commands: bytes, output: int) -> subprocess.CompletedProcess[bytes]:
        program = shutil.which(PROGRAM, path=self._environment["PATH"])
        if not program:
            raise MpsError(f"the driver's {PROGRAM} is missing: install it")
        try:
            return subprocess.run(
                [program, *options],
                input=commands,
                stdout=output,
                stderr=subprocess.STDOUT,
                env=self._environment,
                timeout=PATIENCE_S,
                start_new_session=True,
            )
        except subprocess.TimeoutExpired:
            raise MpsError("its daemon does not answer") from None


def serves_only_root(pipes: Path) -> bool:
    """Whether the daemon in this folder is root's, and had to be closed to other users."""
    with contextlib.suppress(OSError):
        folder = pipes.stat()
        return folder.st_uid == 0 and not folder.st_mode & stat.S_IXOTH
    return False


def is_server(pid: int) -> bool:
    try:
        return Path(f"/proc/{pid}/comm").read_bytes().strip() == SERVER_NAME[:15].encode()
    except OSError:
        return False
