"""One tenant as the arbiter serves it: its socket, its processes' connections and its meter."""

import contextlib
import socket
import struct
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from fairslice.arbiter import wire
from fairslice.core.gate import Progress
from fairslice.core.turns import Turns
from fairslice.core.units import SECOND
from fairslice.core.usage import Usage
from fairslice.sockets import short_path

# Work is reported when it finishes, so a collection may find a little more than the time since the last.
_CARRY_NS = 2 * SECOND
_CREDENTIALS = struct.Struct("iII")


@dataclass(eq=False)
class Connection:
    sock: socket.socket
    tenant: "Tenant"
    status: wire.StatusPage | None = None  # None until it has said hello

    @cached_property
    def pid(self) -> int:
        credentials = self.sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
        return int(_CREDENTIALS.unpack(credentials)[0])

    def progress(self) -> Progress:
        return self.status.progress() if self.status else Progress()


class Tenant:
    def __init__(self, name: str, folder: Path, gpus: list[str], turns: Turns, now_ns: int) -> None:
        self.name = name
        self.gpus = gpus
        self.turns = turns
        self.listener = _listen(folder)
        self.connections: set[Connection] = set()
        self._departed = [Usage()] * len(gpus)
        self._counted_to_ns = now_ns

    def bid_farewell(self, status: wire.StatusPage) -> bool:
        """Keeps the last figures of a process. Returns whether they show a refusal."""
        last = status.collect(len(self.gpus))
        self._departed = [
            usage.beside(each.ended()) for usage, each in zip(self._departed, last, strict=True)
        ]
        return any(each.refusals for each in last)

    def take_usage(self, now_ns: int) -> list[Usage]:
        """For each of its GPUs, what it has used since the last call."""
        usages, self._departed = self._departed, [Usage()] * len(self.gpus)
        for status in filter(None, (connection.status for connection in self.connections)):
            usages = list(map(Usage.beside, usages, status.collect(len(self.gpus))))
        charged_ns, waited_ns = self.turns.take_usage(self.name, now_ns)
        # Processes time their own work outside turns, each including the others' slices. A tenant
        # cannot have used more than the time that passed.
        gpu_ns = charged_ns + min(usages[0].gpu_ns, max(0, now_ns - self._counted_to_ns - charged_ns))
        self._counted_to_ns = max(self._counted_to_ns + gpu_ns, now_ns - _CARRY_NS)
        return [replace(usage, gpu_ns=gpu_ns, wait_ns=waited_ns) for usage in usages]


def _listen(folder: Path) -> socket.socket:
    with contextlib.ExitStack() as on_error:
        listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET | socket.SOCK_NONBLOCK)
        on_error.enter_context(listener)
        with short_path(folder / wire.SOCKET_NAME) as path:
            path.unlink(missing_ok=True)
            listener.bind(str(path))
            path.chmod(0o666)  # the tenant runs as any user; only it has this folder mounted
        listener.listen(socket.SOMAXCONN)
        on_error.pop_all()
    return listener
