"""Turns on one GPU: opens and closes the gates of tenants' processes as the fair queue directs.

One tenant, the holder, has the GPU at a time, and all its processes share the turn. It pays for the
time by the clock, from the opening of its gates until its work has drained, so neither more processes
nor deeper queues nor longer kernels buy anything. The queue is consulted every quantum and whenever
the holder falls idle; a holder that is still first carries on without a pause.

Every method takes the time. After each, send what `take_orders` returns, and call `tick` at `wake_ns`.
"""

from collections.abc import Hashable
from dataclasses import dataclass, field

from fairslice.core.fairqueue import Claim, FairQueue
from fairslice.core.gate import Gate, Order, Report
from fairslice.core.shares import Share
from fairslice.core.units import MS, SECOND, US

QUANTUM_NS = 10 * MS
# A tenant that arrives due waits no longer than this into the holder's quantum.
SHORT_QUANTUM_NS = 2 * MS

DEFAULT_WINDOW_NS = 2 * MS
# The window of each of many processes, and of everyone beside a latency-sensitive tenant.
NARROW_WINDOW_NS = 500 * US
# Even a tenant that is alone is paced: what it has queued is what a newcomer must wait for.
FREE_WINDOW_NS = 20 * MS
IDLE_NS = 1 * MS
LATENCY_IDLE_NS = 200 * US

# A drain is overdue after 2 ms plus 1.5 times the work said to remain, within these bounds. The
# first is the time that a process has to answer at all.
ANSWER_NS = 10 * MS
LONGEST_DRAIN_NS = 1 * SECOND
# A tenant whose work is still on the GPU this long after its drain fell overdue gets the next turn:
# its kernel may be waiting for one that is stuck behind its own gates.
STRAGGLER_NS = 100 * MS
# A busy process reports every 50 ms. One that misses three reports is stopped or frozen.
SILENCE_NS = 150 * MS
# A tenant that comes back this soon after being drained was never idle: it syncs between launches.
RETURN_NS = 5 * MS
# Processes stop waiting for an arbiter that is silent for this long, so such a gap is nobody's turn.
ABSENCE_NS = 1 * SECOND


@dataclass(eq=False, slots=True)
class _Process:
    key: Hashable
    gate: Gate = Gate.CLOSED
    serial: int = 0
    answered: bool = True  # it has reported since the last order
    wants: bool = False
    busy: bool = False
    remaining_ns: int = 0
    heard_ns: int = 0


@dataclass(eq=False)
class _Tenant(Claim):
    processes: dict[Hashable, _Process] = field(default_factory=dict)
    wants: bool = False
    busy: bool = False
    drained_ns: int = -RETURN_NS
    overdue_ns: int = 0
    charged_ns: float = 0
    waited_ns: int = 0

    @property
    def active(self) -> bool:
        return self.wants or self.busy


@dataclass
class _Turn:
    holder: _Tenant
    began_ns: int  # of the current quantum
    ends_ns: int  # the next review or, once closing, when the drain is overdue
    closing: bool = False
    estimated: bool = False  # `ends_ns` already rests on the processes' own estimates


class Turns:
    def __init__(self, window_ns: int = DEFAULT_WINDOW_NS) -> None:
        self.wake_ns: int | None = None
        self._window_ns = window_ns
        self._queue = FairQueue()
        self._tenants: dict[str, _Tenant] = {}
        self._present: list[_Tenant] = []  # those with a process
        self._turn: _Turn | None = None
        self._now_ns = 0
        self._orders: list[tuple[Hashable, Order]] = []

    def set_share(self, name: str, share: Share, now_ns: int) -> None:
        self._advance(now_ns)
        tenant = self._tenants.setdefault(name, _Tenant(share))
        if tenant.share != share:
            self._queue.change_share(tenant, share, now_ns)
        self._decide()

    def remove(self, name: str) -> None:
        """Forget a tenant whose processes have all left. Until then it keeps its debts."""
        del self._tenants[name]

    def join(self, name: str, key: Hashable, now_ns: int) -> None:
        self._advance(now_ns)
        tenant = self._tenants[name]
        if not tenant.processes:
            self._present.append(tenant)
        tenant.processes[key] = _Process(key)
        self._decide()

    def leave(self, name: str, key: Hashable, now_ns: int) -> None:
        self._advance(now_ns)
        tenant = self._tenants[name]
        del tenant.processes[key]
        self._update(tenant)
        if not tenant.processes:
            self._present.remove(tenant)
        self._decide()

    def report(self, name: str, key: Hashable, report: Report, now_ns: int) -> None:
        self._advance(now_ns)
        tenant = self._tenants[name]
        process = tenant.processes[key]
        process.heard_ns = now_ns
        # A report that crossed our last order describes a state that is over.
        if report.serial == process.serial and process.gate is not Gate.FREE:
            process.wants, process.busy = report.wants, report.busy
            process.remaining_ns, process.answered = report.remaining_ns, True
            if not report.busy:
                process.gate = Gate.CLOSED
            self._update(tenant)
        self._decide()

    def tick(self, now_ns: int) -> None:
        self._advance(now_ns)
        for tenant in self._present:
            if tenant.busy:
                self._dismiss_silent(tenant)
        self._decide()

    def take_orders(self) -> list[tuple[Hashable, Order]]:
        orders, self._orders = self._orders, []
        return orders

    def take_usage(self, name: str, now_ns: int) -> tuple[int, int]:
        """Nanoseconds charged and nanoseconds waited since the last call."""
        self._advance(now_ns)
        tenant = self._tenants[name]
        usage = round(tenant.charged_ns), tenant.waited_ns
        tenant.charged_ns = tenant.waited_ns = 0
        return usage

    def _advance(self, now_ns: int) -> None:
        elapsed_ns, self._now_ns = now_ns - self._now_ns, now_ns
        active = [tenant for tenant in self._present if tenant.active]
        if self.wake_ns is not None and min(elapsed_ns, now_ns - self.wake_ns) > ABSENCE_NS:
            for tenant in active:
                self._queue.return_from_idle(tenant, now_ns)
            return
        # Usually one tenant is busy. Beside a straggler the driver slices time evenly, and so do we.
        busy_count = sum(tenant.busy for tenant in active)
        overbooking = max(1.0, sum(tenant.share.guarantee for tenant in active))
        for tenant in active:
            if tenant.busy:
                tenant.charge(elapsed_ns / busy_count, overbooking)
                tenant.charged_ns += elapsed_ns / busy_count
            else:
                tenant.waited_ns += elapsed_ns

    def _update(self, tenant: _Tenant) -> None:
        """Bring a tenant's state in line with its processes'."""
        was_active, was_busy = tenant.active, tenant.busy
        tenant.wants = any(process.wants for process in tenant.processes.values())
        tenant.busy = any(process.busy for process in tenant.processes.values())
        turn, now_ns = self._turn, self._now_ns
        if was_busy and not tenant.busy and turn and turn.holder is tenant and turn.closing:
            tenant.drained_ns = now_ns
        if tenant.busy and not was_busy:
            tenant.overdue_ns = now_ns
        if tenant.active and not was_active and now_ns - tenant.drained_ns >= RETURN_NS:
            self._queue.return_from_idle(tenant, now_ns)
            if turn and not turn.closing and tenant.is_due(now_ns):
                turn.ends_ns = min(turn.ends_ns, turn.began_ns + SHORT_QUANTUM_NS)

    def _dismiss_silent(self, tenant: _Tenant) -> None:
        for process in tenant.processes.values():
            if process.busy and self._now_ns - process.heard_ns >= SILENCE_NS:
                self._order(process, Gate.CLOSED)  # its answer, if it ever wakes, brings it back
                process.wants = process.busy = False
        self._update(tenant)

    def _decide(self) -> None:
        if len(self._present) == 1 and self._present[0].share.limit >= 1:
            self._set_free(self._present[0])
            return
        if self._present and any(p.gate is Gate.FREE for p in self._present[0].processes.values()):
            self._close(self._present[0])
        if self._turn:
            self._review(self._turn)
        if not self._turn and (chosen := self._next_holder()):
            self._begin(chosen)
        self.wake_ns = self._turn.ends_ns if self._turn else self._next_change_ns()

    def _review(self, turn: _Turn) -> None:
        holder, now_ns = turn.holder, self._now_ns
        if turn.closing:
            busy = [process for process in holder.processes.values() if process.busy]
            if not turn.estimated and all(process.answered for process in busy):
                patience_ns = 2 * MS + sum(process.remaining_ns for process in busy) * 3 // 2
                turn.ends_ns, turn.estimated = now_ns + min(patience_ns, LONGEST_DRAIN_NS), True
            if not busy or now_ns >= turn.ends_ns:
                holder.overdue_ns = now_ns
                self._turn = None
        elif not holder.active:
            self._turn = None
        elif now_ns < turn.ends_ns:
            self._open(holder)
        elif self._next_holder() is holder:
            self._begin(holder)
        elif holder.busy:
            self._close(holder)
        else:
            self._turn = None

    def _next_holder(self) -> _Tenant | None:
        holder, now_ns = self._turn and self._turn.holder, self._now_ns
        for tenant in self._present:
            straggles = tenant.busy and tenant is not holder and now_ns - tenant.overdue_ns >= STRAGGLER_NS
            if straggles and not tenant.is_capped(now_ns):
                return tenant
        return self._queue.best((tenant for tenant in self._present if tenant.active), now_ns)

    def _next_change_ns(self) -> int | None:
        """With no holder, every active tenant is capped. Busy ones must also be watched for silence."""
        times = [int(tenant.allowed_ns) + 1 for tenant in self._present if tenant.active]
        if any(tenant.busy for tenant in self._present):
            times.append(self._now_ns + SILENCE_NS)
        return min(times, default=None)

    def _begin(self, tenant: _Tenant) -> None:
        self._queue.begin_turn(tenant, self._now_ns)
        self._turn = _Turn(tenant, self._now_ns, self._now_ns + QUANTUM_NS)
        self._open(tenant)

    def _open(self, tenant: _Tenant) -> None:
        active = [process for process in tenant.processes.values() if process.wants or process.busy]
        closed = [process for process in active if process.gate is Gate.CLOSED]
        if not closed:
            return
        hurried = any(other.share.latency_sensitive for other in self._present if other is not tenant)
        window_ns = NARROW_WINDOW_NS if hurried else max(NARROW_WINDOW_NS, self._window_ns // len(active))
        idle_ns = LATENCY_IDLE_NS if tenant.share.latency_sensitive else IDLE_NS
        for process in closed:
            self._order(process, Gate.TURN, window_ns, idle_ns)
        self._update(tenant)

    def _close(self, tenant: _Tenant) -> None:
        self._turn = _Turn(tenant, self._now_ns, self._now_ns + ANSWER_NS, closing=True)
        for process in tenant.processes.values():
            if process.gate is not Gate.CLOSED:
                self._order(process, Gate.CLOSED)
        self._update(tenant)

    def _set_free(self, tenant: _Tenant) -> None:
        self._turn = self.wake_ns = None
        for process in tenant.processes.values():
            if process.gate is not Gate.FREE:
                self._order(process, Gate.FREE, max(FREE_WINDOW_NS, self._window_ns))
        self._update(tenant)

    def _order(self, process: _Process, gate: Gate, window_ns: int = 0, idle_ns: int = 0) -> None:
        if not process.busy:
            process.heard_ns = self._now_ns  # only busy processes owe regular reports
        # Until it answers, a process whose gate is or was open is taken to be using the GPU.
        process.wants, process.busy = False, gate is not Gate.FREE
        process.gate, process.serial, process.answered = gate, (process.serial + 1) % 2**32, False
        self._orders.append((process.key, Order(gate, process.serial, window_ns, idle_ns)))
