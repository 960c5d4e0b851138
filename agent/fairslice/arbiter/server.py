"""The arbiter's event loop: one thread, no call that blocks, and no wake-up while nothing is contended."""

import contextlib
import dataclasses
import json
import logging
import os
import selectors
import socket
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, cast

from fairslice.arbiter import wire
from fairslice.arbiter.tenant import Connection, Tenant
from fairslice.core.shares import Share
from fairslice.core.turns import Policy, Turns
from fairslice.core.units import SECOND

log = logging.getLogger(__name__)

# Room for as many processes as the interposer's ledger holds, and for as many again reconnecting.
MAX_CONNECTIONS_PER_TENANT = 2048


class Arbiter:
    """Serves tenants until the agent, at the other end of `control`, goes away."""

    def __init__(self, control: socket.socket, policy: Policy) -> None:
        self._control = control
        self._policy = policy
        self._agent_was_told = False
        self._unread = b""
        self._running = True
        self._tenants: dict[str, Tenant] = {}
        self._queues: list[Turns] = []
        self._selector = selectors.DefaultSelector()
        self._watch(control, self._serve_agent)

    def run(self) -> None:
        while self._running:
            wakes = [turns.wake_ns for turns in self._queues if turns.wake_ns is not None]
            timeout_s = (min(wakes) - time.monotonic_ns()) / SECOND if wakes else None
            # One message a connection each round, so that a flood cannot shut the others out.
            for key, _ in self._selector.select(timeout_s):
                if self._selector.get_map().get(key.fd) is key:  # not closed earlier in this round
                    key.data()
            # After the messages: if we were the ones who were late, nobody else was silent.
            for turns in self._queues:
                now_ns = time.monotonic_ns()
                if turns.wake_ns is not None and turns.wake_ns <= now_ns:
                    turns.tick(now_ns)
                self._send_orders(turns)

    def _watch(self, sock: socket.socket, on_readable: Callable[[], None]) -> None:
        self._selector.register(sock, selectors.EVENT_READ, on_readable)

    def _close(self, sock: socket.socket) -> None:
        self._selector.unregister(sock)
        sock.close()

    # Tenants' processes

    def _accept(self, tenant: Tenant) -> None:
        try:
            sock, _ = tenant.listener.accept()
        except OSError as error:
            log.warning("tenant %s: cannot accept a process: %s", tenant.name, error)
            return
        if len(tenant.connections) >= MAX_CONNECTIONS_PER_TENANT:
            sock.close()
            return
        sock.setblocking(False)
        connection = Connection(sock, tenant)
        tenant.connections.add(connection)
        self._watch(sock, partial(self._serve_process, connection))

    def _serve_process(self, connection: Connection) -> None:
        try:
            if connection.status is None:
                self._greet(connection)
            else:
                self._hear(connection)
        except BlockingIOError:
            pass
        except (EOFError, OSError):
            self._disconnect(connection)
        except wire.ProtocolError as error:
            log.warning("tenant %s: dropped a process that sent %s", connection.tenant.name, error)
            self._disconnect(connection)

    def _greet(self, connection: Connection) -> None:
        data, fds, _, _ = socket.recv_fds(connection.sock, wire.MESSAGE_BYTES + 1, 1)
        try:
            if not data:
                raise EOFError
            wire.check_hello(data)
            if len(fds) != 1:
                raise wire.ProtocolError("a hello without one status page")
            connection.status = wire.StatusPage(fds[0])
        finally:
            if connection.status is None:
                for fd in fds:
                    os.close(fd)
        connection.tenant.turns.join(connection.tenant.name, connection, time.monotonic_ns())

    def _hear(self, connection: Connection) -> None:
        data = connection.sock.recv(wire.MESSAGE_BYTES + 1)
        if not data:
            raise EOFError
        message, tenant = wire.parse(data), connection.tenant
        if message.report:
            tenant.turns.report(tenant.name, connection, message.report, time.monotonic_ns())
        else:
            self._tell_of_refusal()
        if message.ping:
            connection.sock.send(wire.ALIVE)

    def _send(self, connection: Connection, message: bytes) -> None:
        try:
            connection.sock.send(message)
        except OSError:  # gone, or so far behind that it had better reconnect
            self._disconnect(connection)

    def _send_orders(self, turns: Turns) -> None:
        while orders := turns.take_orders():
            for peer, order in orders:
                self._send(cast(Connection, peer), wire.pack_order(order))

    def _disconnect(self, connection: Connection) -> None:
        tenant = connection.tenant
        if connection not in tenant.connections:
            return
        tenant.connections.remove(connection)
        self._close(connection.sock)
        if connection.status is not None:
            tenant.turns.leave(tenant.name, connection, time.monotonic_ns())
            if tenant.bid_farewell(connection.status):
                self._tell_of_refusal()
            connection.status.close()

    # The agent: a line of JSON in, a line out. Both ends are always of the same release.

    def _tell_of_refusal(self) -> None:
        """The one line that is not an answer. With it the agent need not poll an idle node."""
        if not self._agent_was_told:
            self._agent_was_told = True
            with contextlib.suppress(ConnectionError):
                self._control.sendall(b'"refused"\n')

    def _serve_agent(self) -> None:
        try:
            data = self._control.recv(1 << 16)
            *lines, self._unread = (self._unread + data).split(b"\n")
            for line in lines:
                self._control.sendall(json.dumps(self._answer(**json.loads(line))).encode() + b"\n")
        except ConnectionError:
            data = b""
        self._running = bool(data)

    def _answer(self, op: str, **arguments: Any) -> Any:
        operations: dict[str, Callable[..., Any]] = {
            "put": self._put,
            "drop": self._drop,
            "usage": self._usage,
            "observed": self._observed,
        }
        return operations[op](**arguments)

    def _put(self, name: str, folder: str, gpus: list[str], share: dict[str, Any]) -> None:
        now_ns = time.monotonic_ns()
        if name not in self._tenants:
            try:
                turns = self._queue_for(gpus, now_ns)
                tenant = self._tenants[name] = Tenant(name, Path(folder), gpus, turns, now_ns)
            except OSError as error:
                log.error("tenant %s gets no turns and will pace itself: %s", name, error)
                return
            self._watch(tenant.listener, partial(self._accept, tenant))
        self._tenants[name].turns.set_share(name, frozenset(gpus), Share(**share), now_ns)

    def _queue_for(self, gpus: list[str], now_ns: int) -> Turns:
        """GPUs that one tenant spans must take their turns together."""
        self._queues = [turns for turns in self._queues if turns.gpus]
        touched = [turns for turns in self._queues if not turns.gpus.isdisjoint(gpus)]
        if not touched:
            self._queues.append(Turns(self._policy))
            return self._queues[-1]
        joint, *others = touched
        for other in others:
            joint.absorb(other, now_ns)
            self._queues.remove(other)
        for tenant in self._tenants.values():
            if tenant.turns in others:
                tenant.turns = joint
        return joint

    def _drop(self, name: str) -> None:
        if tenant := self._tenants.pop(name, None):
            self._close(tenant.listener)
            for connection in list(tenant.connections):
                self._disconnect(connection)
            tenant.turns.remove(name)

    def _observed(self, gpu: str, bytes_by_pid: dict[str, int]) -> None:
        for tenant in self._tenants.values():
            for connection in list(tenant.connections) if gpu in tenant.gpus else ():
                used_bytes = bytes_by_pid.get(str(connection.pid), 0)
                self._send(connection, wire.pack_observed(tenant.gpus.index(gpu), used_bytes))

    def _usage(self) -> dict[str, list[dict[str, int]]]:
        now_ns, self._agent_was_told = time.monotonic_ns(), False
        return {
            name: [dataclasses.asdict(usage) for usage in tenant.take_usage(now_ns)]
            for name, tenant in self._tenants.items()
        }
