"""The arbiter's event loop: one thread, no call that blocks, and no wake-up while nothing is contended."""

import contextlib
import json
import logging
import select
import socket
import time
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, cast

from fairslice.arbiter import wire
from fairslice.arbiter.session import Connection, TenantSession
from fairslice.core.arbitration.cpu_budget import PART_OF_A_CORE
from fairslice.core.arbitration.turns import ArbiterSettings, Turns
from fairslice.core.elastic.processes import ProcessMemory
from fairslice.core.shares import Share
from fairslice.core.tenants.usage import Usage
from fairslice.core.units import SECOND, US

log = logging.getLogger(__name__)

# A collection from a full node takes many turns' time, so it breaks off this often for them to go on.
LONGEST_COLLECTING_NS = 300 * US


class Arbiter:
    """Serves tenants until the agent, at the other end of `control`, goes away."""

    def __init__(self, control: socket.socket, policy: ArbiterSettings) -> None:
        self._control = control
        self._policy = policy
        self._news, self._told = set[str](), set[str]()  # since the last collection began
        self._at_rest: dict[str, list[Usage]] = {}  # the levels that the agent has of tenants with no sums
        self._unread = b""
        self._running = True
        self._tenants: dict[str, TenantSession] = {}
        self._ignored_until_ns: dict[TenantSession, int] = {}
        self._queues: list[Turns] = []
        self._poller = select.epoll()
        self._poller.register(control, select.EPOLLIN)
        self._by_descriptor: dict[int, TenantSession] = {}

    def run(self) -> None:
        while self._running:
            wakes = [turns.wake_ns for turns in self._queues if turns.wake_ns is not None]
            wakes += self._ignored_until_ns.values()
            timeout_s = max(0, min(wakes) - time.monotonic_ns()) / SECOND if wakes else None
            if self._serve_tenants(timeout_s):
                self._serve_agent()
                self._serve_tenants(0)
            self._tell_news()

    def _serve_tenants(self, timeout_s: float | None) -> bool:
        """Does what is due. True if the agent has spoken."""
        ready = [fd for fd, _ in self._poller.poll(timeout_s)]
        for fd in ready:
            if tenant := self._by_descriptor.get(fd):
                self._serve_tenant(tenant)
        # After the messages: if we were the ones who were late, nobody else was silent.
        for turns in self._queues:
            if turns.wake_ns is not None and turns.wake_ns <= (now_ns := time.monotonic_ns()):
                turns.tick(now_ns)
            self._send_orders(turns)
        for tenant, until_ns in list(self._ignored_until_ns.items()):
            if until_ns <= time.monotonic_ns():
                del self._ignored_until_ns[tenant]
                self._poller.modify(tenant, select.EPOLLIN)
        return self._control.fileno() in ready

    def _serve_tenant(self, tenant: TenantSession) -> None:
        began_ns = time.thread_time_ns()
        tenant.serve()
        self._news.add("stirred")
        now_ns = time.monotonic_ns()
        if (until_ns := tenant.cpu_budget.spend(time.thread_time_ns() - began_ns, now_ns)) > now_ns:
            tenant.warn("its messages take over %.0f%% of a core, and must wait", 100 * PART_OF_A_CORE)
            self._ignored_until_ns[tenant] = until_ns
            self._poller.modify(tenant, 0)

    def _send_orders(self, turns: Turns) -> None:
        while orders := turns.take_orders():
            for peer, order in orders:
                cast(Connection, peer).send(wire.pack_order(order))

    # The agent: a line of JSON in, a line out. Both ends are always of the same release.

    def _tell_news(self) -> None:
        """The only lines that are not answers. With them the agent need not poll an idle node."""
        for news in self._news - self._told:
            self._told.add(news)
            with contextlib.suppress(ConnectionError):
                self._control.sendall(f'"{news}"\n'.encode())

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
            "limits": self._announce_limits,
            "memory": self._memory,
        }
        return operations[op](**arguments)

    def _put(
        self, name: str, folder: str, gpus: list[str], share: dict[str, Any], sharing: str = "turns"
    ) -> None:
        now_ns = time.monotonic_ns()
        self._at_rest.pop(name, None)
        if name in self._tenants and self._tenants[name].sharing != sharing:
            self._drop(name)  # its processes will connect again
        if name not in self._tenants:
            try:
                turns = self._queue_for(gpus, now_ns)
                tenant = self._tenants[name] = TenantSession(name, Path(folder), gpus, turns, self._news.add)
            except OSError as error:
                log.error("tenant %s gets no turns and will pace itself: %s", name, error)
                return
            tenant.sharing = sharing
            if sharing == "mps":
                tenant.own_turns = Turns(self._policy)
                self._queues.append(tenant.own_turns)
            tenant.listen()
            self._by_descriptor[tenant.fileno()] = tenant
            self._poller.register(tenant, select.EPOLLIN)
        self._tenants[name].set_share(Share(**share), now_ns)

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
            self._at_rest.pop(name, None)
            self._ignored_until_ns.pop(tenant, None)
            self._poller.unregister(tenant)
            del self._by_descriptor[tenant.fileno()]
            tenant.close()

    def _observed(self, gpu: str, bytes_by_pid: dict[str, int]) -> None:
        for tenant in self._tenants.values():
            if gpu in tenant.gpus:
                tenant.pass_on(tenant.gpus.index(gpu), bytes_by_pid)

    def _announce_limits(self, name: str) -> None:
        if name in self._tenants:
            self._tenants[name].announce_limits()

    def _memory(self, names: Collection[str]) -> list[list[ProcessMemory]]:
        self._news.discard("memory")
        self._told.discard("memory")
        return [self._tenants[name].memory() if name in self._tenants else [] for name in names]

    def _usage(self, also: Collection[str] = ()) -> dict[str, list[dict[str, Any]]]:
        """Leaves out the tenants that have done nothing and hold what they held, but for those in `also`."""
        news, served_ns = {}, time.monotonic_ns()
        self._news.intersection_update({"memory"})
        self._told.intersection_update({"memory"})
        for name, tenant in self._tenants.items():
            if (now_ns := time.monotonic_ns()) - served_ns > LONGEST_COLLECTING_NS:
                self._serve_tenants(0)
                now_ns = served_ns = time.monotonic_ns()
            tenant.listen()
            usages = tenant.take_usage(now_ns)
            if usages != self._at_rest.get(name) or name in also:
                news[name] = [usage.as_json() for usage in usages]
                self._at_rest[name] = usages if all(map(_has_no_sums, usages)) else []
        return news


def _has_no_sums(usage: Usage) -> bool:
    """Counting it twice changes nothing."""
    once = usage.ended()
    return once.beside(once) == once
