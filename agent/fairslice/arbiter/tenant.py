"""One tenant as the arbiter serves it: its socket, its processes' connections and its meter."""

import contextlib
import socket
from dataclasses import dataclass
from pathlib import Path

from fairslice.arbiter import wire
from fairslice.core.turns import Turns
from fairslice.core.units import SECOND
from fairslice.core.usage import Usage
from fairslice.sockets import short_path

# Work is reported when it finishes, so a collection may find a little more than the time since the last.
_CARRY_NS = 2 * SECOND


@dataclass(eq=False)
class Connection:
    sock: socket.socket
    tenant: "Tenant"
    status: wire.StatusPage | None = None  # None until it has said hello


class Tenant:
    def __init__(self, name: str, folder: Path, gpu_count: int, turns: Turns, now_ns: int) -> None:
        self.name = name
        self.turns = turns
        self.listener = _listen(folder)
        self.connections: set[Connection] = set()
        self._usage = [Usage() for _ in range(gpu_count)]
        self._unarbitrated_ns = 0
        self._counted_to_ns = now_ns

    def collect(self, connection: Connection, alive: bool) -> None:
        if connection.status is None:
            return
        unarbitrated_ns, gpus = connection.status.collect(len(self._usage))
        self._unarbitrated_ns += unarbitrated_ns
        for usage, gpu in zip(self._usage, gpus, strict=False):
            usage.used_bytes += gpu.used_bytes if alive else 0
            usage.refusals += gpu.new_refusals
            usage.refused_bytes = gpu.refused_bytes if gpu.new_refusals else usage.refused_bytes

    def take_usage(self, now_ns: int) -> list[Usage]:
        """For each of its GPUs, what it has used since the last call."""
        for connection in self.connections:
            self.collect(connection, alive=True)
        charged_ns, waited_ns = self.turns.take_usage(self.name, now_ns)
        # Processes time their own work outside turns, each including the others' slices. A tenant
        # cannot have used more than the time that passed.
        unarbitrated_ns = min(self._unarbitrated_ns, max(0, now_ns - self._counted_to_ns - charged_ns))
        self._counted_to_ns = max(self._counted_to_ns + charged_ns + unarbitrated_ns, now_ns - _CARRY_NS)
        self._unarbitrated_ns = 0

        taken, self._usage = self._usage, [Usage() for _ in self._usage]
        for usage in taken:
            usage.gpu_ns, usage.wait_ns = charged_ns + unarbitrated_ns, waited_ns
        return taken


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
