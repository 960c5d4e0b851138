"""One tenant as the arbiter serves it: its socket, its processes' connections and its meter.

Its sockets are behind one descriptor of its own. So the loop gives each tenant the same attention however
many connections it has, and can look away from one that floods.
"""

import contextlib
import logging
import os
import resource
import select
import socket
import struct
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from fairslice.arbiter import wire
from fairslice.core.arbitration.cpu_budget import CpuBudget
from fairslice.core.arbitration.protocol import KernelTotals, Progress
from fairslice.core.arbitration.split import GpuSplit
from fairslice.core.arbitration.turns import Turns
from fairslice.core.elastic.processes import ProcessMemory
from fairslice.core.shares import Share
from fairslice.core.tenants.mps_limits import ceiling_percent, outside_mps
from fairslice.core.tenants.usage import Usage
from fairslice.core.units import SECOND
from fairslice.service.sockets import short_path

log = logging.getLogger(__name__)

MAX_CONNECTIONS = 1024  # as many processes as the interposer's ledger holds
# Beyond this many, a tenant gets a connection only while descriptors are plentiful.
ASSURED_CONNECTIONS = 16
MESSAGES_PER_ROUND = 16
# Or a tenant could fill the host's disk with our log.
WARNING_INTERVAL_NS = 60 * SECOND
# Work is reported when it finishes, so a collection may find a little more than the time since the last.
_CARRY_NS = 2 * SECOND
_CREDENTIALS = struct.Struct("iII")


@dataclass(eq=False)
class Connection:
    sock: socket.socket
    tenant: "TenantSession"
    status: wire.StatusPage | None = None  # None until it has said hello
    mps_client: bool = False
    version: int = 1  # the latest that it speaks
    joined: bool = False  # its queue knows of it

    @property
    def turns(self) -> Turns:
        return (self.mps_client and self.tenant.own_turns) or self.tenant.turns

    @property
    def concurrent(self) -> bool:
        return self.mps_client and self.tenant.sharing == "hybrid"

    @cached_property
    def pid(self) -> int:
        credentials = self.sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
        return int(_CREDENTIALS.unpack(credentials)[0])

    def progress(self) -> Progress:
        return self.status.progress() if self.status else Progress()

    def kernel_totals(self) -> KernelTotals:
        return self.status.kernel_totals() if self.status else KernelTotals()

    def send(self, message: bytes) -> None:
        try:
            self.sock.send(message)
        except OSError:  # gone, or so far behind that it had better reconnect
            self.tenant.disconnect(self)

    def announce_limits(self) -> None:
        if self.version >= 2:
            self.send(wire.LIMITS)

    def close(self) -> None:
        self.sock.close()
        if self.status:
            self.status.close()


class TenantSession:
    def __init__(
        self, name: str, folder: Path, gpus: list[str], turns: Turns, on_news: Callable[[str], None]
    ) -> None:
        self.name = name
        self.gpus = gpus
        self.turns = turns
        self.sharing = "turns"
        self.own_turns: Turns | None = None  # of its clients under `mps`: they meet nobody there
        self._ceiling = 1.0
        self.cpu_budget = CpuBudget()
        self._connections: dict[int, Connection] = {}  # by descriptor
        self._on_news = on_news
        self._socket_path = folder / wire.SOCKET_NAME
        self._listener: socket.socket | None = None
        self._poller = select.epoll()
        self._observed_bytes: dict[int, Mapping[str, int]] = {}  # by GPU and PID
        self._departed = [Usage()] * len(gpus)
        self._split = GpuSplit(len(gpus))
        self._dropped = 0
        self._quiet_until_ns: dict[str, int] = {}
        self._counted_to_ns = time.monotonic_ns()
        self._backlog_ns = 0

    def fileno(self) -> int:
        """Readable when `serve` has something to do."""
        return self._poller.fileno()

    def set_share(self, share: Share, now_ns: int) -> None:
        if self.own_turns:
            self._ceiling = ceiling_percent(share) / 100
            self.own_turns.set_share(self.name, frozenset({self.name}), Share.of_time(1), now_ns)
            share = outside_mps(share)
        self.turns.set_share(self.name, frozenset(self.gpus), share, now_ns)

    def listen(self) -> None:
        """Makes its socket if that is missing: it may have been deleted, or the disk may have been full."""
        try:
            if not (self._listener and self._socket_path.exists()):
                self._stop_listening()
                self._listener = _listen(self._socket_path)
                self._poller.register(self._listener, select.EPOLLIN)
        except FileNotFoundError:  # the agent has released it, and is about to say so
            pass
        except OSError as error:
            self.warn("it gets no turns and paces itself, as its socket cannot be made: %s", error)

    def serve(self) -> None:
        for fd, _ in self._poller.poll(0, MESSAGES_PER_ROUND):
            if self._listener and fd == self._listener.fileno():
                self._accept(self._listener)
            elif connection := self._connections.get(fd):
                self._serve_process(connection)

    def close(self) -> None:
        for turns in filter(None, (self.turns, self.own_turns)):
            turns.remove(self.name, time.monotonic_ns())
        while self._connections:
            self._connections.popitem()[1].close()
        self._stop_listening()
        self._poller.close()

    def disconnect(self, connection: Connection) -> None:
        if self._connections.pop(connection.sock.fileno(), None) is None:
            return
        self._poller.unregister(connection.sock)
        if connection.status and connection.joined:
            connection.turns.leave(self.name, connection, time.monotonic_ns())
            last = self._collect(connection.status)
            self._departed = list(map(Usage.beside, self._departed, map(Usage.ended, last)))
            if any(each.refusals or each.driver_refusals for each in last):
                self._on_news("refused")
        connection.close()

    def pass_on(self, gpu: int, bytes_by_pid: Mapping[str, int]) -> None:
        """Tells each process how much of the GPU NVML sees it hold."""
        self._observed_bytes[gpu] = bytes_by_pid
        for connection in list(self._connections.values()):
            connection.send(wire.pack_observed(gpu, bytes_by_pid.get(str(connection.pid), 0)))

    def announce_limits(self) -> None:
        for connection in list(self._connections.values()):
            connection.announce_limits()

    def memory(self) -> list[ProcessMemory]:
        connections = self._connections.values()
        return [c.status.memory(c.pid, len(self.gpus), c.version) for c in connections if c.status]

    def warn(self, message: str, *arguments: object, cause: Exception | None = None) -> None:
        """With a `cause`, it is an error of ours, and its traceback is logged."""
        if (now_ns := time.monotonic_ns()) >= self._quiet_until_ns.get(message, 0):
            self._quiet_until_ns[message] = now_ns + WARNING_INTERVAL_NS
            level = logging.ERROR if cause else logging.WARNING
            log.log(level, f"tenant %s: {message}", self.name, *arguments, exc_info=cause)

    def take_usage(self, now_ns: int) -> list[Usage]:
        """For each of its GPUs, what it has used since the last call."""
        usages, self._departed = self._departed, [Usage()] * len(self.gpus)
        for status in filter(None, (connection.status for connection in self._connections.values())):
            usages = list(map(Usage.beside, usages, self._collect(status)))
        in_turns, dropped, self._dropped = self.turns.take_usage(self.name, now_ns), self._dropped, 0
        # Processes time their own work outside turns, each including the others' slices. A tenant
        # cannot have used more than the time that passed. What it did use then, it was entitled to.
        outside_ns = min(usages[0].gpu_ns, max(0, now_ns - self._counted_to_ns - in_turns.gpu_ns))
        self._counted_to_ns = max(self._counted_to_ns + in_turns.gpu_ns + outside_ns, now_ns - _CARRY_NS)
        if self.own_turns:  # a client has only its ceiling's part of the GPU
            outside_ns = round(
                self._ceiling * (outside_ns + self.own_turns.take_usage(self.name, now_ns).gpu_ns)
            )
        missed = sum(bool(each.status) and not each.mps_client for each in self._connections.values())
        missed *= self.sharing != "turns"
        in_turns = replace(in_turns, dropped_connections=dropped, outside_mps=missed)
        usages = [
            in_turns.beside(replace(each, gpu_ns=outside_ns, entitled_ns=outside_ns)) for each in usages
        ]
        return self._split.apply(usages) if len(usages) > 1 else usages

    def _collect(self, status: wire.StatusPage) -> list[Usage]:
        if len(self.gpus) > 1:
            self._split.note(status.take_work_ns())
        return status.collect(len(self.gpus))

    def _stop_listening(self) -> None:
        if self._listener:
            self._listener.close()
        self._listener = None

    def _accept(self, listener: socket.socket) -> None:
        try:
            sock, _ = listener.accept()
        except OSError as error:
            self.warn("cannot accept a process: %s", error)
            return
        # Descriptors are given lowest first, and each connection will take a second.
        plentiful = sock.fileno() < resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 3
        if len(self._connections) >= (MAX_CONNECTIONS if plentiful else ASSURED_CONNECTIONS):
            self.warn(
                "refused a connection, as it has %d; a process without one takes no turns",
                len(self._connections),
            )
            self._dropped += 1
            sock.close()
            return
        sock.setblocking(False)
        self._connections[sock.fileno()] = Connection(sock, self)
        self._poller.register(sock, select.EPOLLIN)

    def _serve_process(self, connection: Connection) -> None:
        try:
            if connection.status is None:
                self._greet(connection)
            else:
                self._hear(connection)
        except BlockingIOError:
            pass
        except (EOFError, OSError):
            self.disconnect(connection)
        except wire.ProtocolError as error:
            self.warn("dropped a process that sent %s", error)
            self._dropped += 1
            self.disconnect(connection)
        except Exception as error:  # the process would connect to the next arbiter and end that one too
            self.warn("dropped a process, which takes no turns until it is served", cause=error)
            self._dropped += 1
            self.disconnect(connection)

    def _greet(self, connection: Connection) -> None:
        data, fds, _, _ = socket.recv_fds(connection.sock, wire.MESSAGE_BYTES + 1, 1)
        try:
            if not data:
                raise EOFError
            connection.mps_client, connection.version = wire.parse_hello(data)
            if len(fds) != 1:
                raise wire.ProtocolError("a hello without one status page")
            connection.status = wire.StatusPage(fds[0])
        finally:
            if connection.status is None:
                for fd in fds:
                    os.close(fd)
        # Time used while there was no arbiter lies before any that we have counted. Processes ran side by
        # side, so only the longest backlog makes room.
        longer_ns = max(0, connection.status.backlog_ns() - self._backlog_ns)
        self._backlog_ns += longer_ns
        self._counted_to_ns -= longer_ns
        connection.turns.join(self.name, connection, time.monotonic_ns())
        connection.joined = True
        connection.announce_limits()
        # Figures stop when they come to rest. One that missed the last would stay charged for an older one.
        for gpu, bytes_by_pid in self._observed_bytes.items():
            if connection.status.unseen_bytes(gpu):
                connection.send(wire.pack_observed(gpu, bytes_by_pid.get(str(connection.pid), 0)))

    def _hear(self, connection: Connection) -> None:
        data = connection.sock.recv(wire.MESSAGE_BYTES + 1)
        if not data:
            raise EOFError
        message = wire.parse(data)
        if message.report:
            connection.turns.report(self.name, connection, message.report, time.monotonic_ns())
        else:
            self._on_news("memory" if message.is_of_memory else "refused")
        if message.ping:
            connection.sock.send(wire.ALIVE)


def _listen(socket_path: Path) -> socket.socket:
    with contextlib.ExitStack() as on_error:
        listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET | socket.SOCK_NONBLOCK)
        on_error.enter_context(listener)
        with short_path(socket_path) as path:
            path.unlink(missing_ok=True)
            listener.bind(str(path))
            path.chmod(0o666)  # the tenant runs as any user; only it has this folder mounted
        listener.listen(socket.SOMAXCONN)
        on_error.pop_all()
    return listener
