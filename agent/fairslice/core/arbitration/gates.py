"""Carries out the selection: opens and closes a tenant's gates, and waits for its work to drain."""

from fairslice.core.arbitration.protocol import Gate, Order, Peer, ProcessReport
from fairslice.core.arbitration.tenant_state import ROUND_NS, Drain, Phase, Process, TenantState
from fairslice.core.units import MS, SECOND, US

DEFAULT_WINDOW_NS = 2 * MS
# Each process has a window, or it could not fill a slice. More than this many divide theirs.
FULL_WINDOWS = 8
# Nobody waits for a sparse tenant in company to drain. With this many windows it seldom stops at its gate.
SHARED_WINDOWS = 4
# Beside a latency-sensitive tenant, whose requests wait for whatever is queued.
HURRIED_WINDOW_NS = 250 * US
# Even a tenant that is alone is paced: what it has queued is what a newcomer must wait for.
FREE_WINDOW_NS = 20 * MS
# How long a gate stays open with no work behind it. That is longer if others can fill the gap, which spares
# two messages at each short pause.
IDLE_NS = 1 * MS
DENSE_IDLE_NS, SPARSE_IDLE_NS = 3 * MS, 10 * MS
# Nobody fills the gaps of a latency-sensitive one, so it closes sooner, unless it is mostly back at once.
LATENCY_IDLE_NS = 200 * US

# Each process may take 2 ms plus 1.5 times the work that it says remains before a drain is overdue.
# Until they have all said, they have the first of these; in all, never more than the second.
ANSWER_NS = 12 * MS
LONGEST_DRAIN_NS = 1 * SECOND
# Most drains are over this soon. A process need say nothing until then, which spares us a wake-up.
QUIET_NS = 8 * MS
# A rank that is still busy this long after its work should have ended is taken to wait for a peer.
PEER_WAIT_NS = 300 * US
STUCK_STEP_NS = 100 * MS
# A busy process reports every 50 ms. One that misses three reports is stopped or frozen.
SILENCE_NS = 150 * MS


class Gates:
    def __init__(self, window_ns: int) -> None:
        self.now_ns = 0
        self.orders: list[tuple[Peer, Order]] = []
        self._window_ns = window_ns

    def is_heartbeat(self, process: Process, report: ProcessReport, now_ns: int) -> bool:
        """Notes that the process was heard. True if it said only that it still runs, or still waits."""
        process.heard_ns = now_ns
        if report.serial != process.serial:
            return False
        if report.busy:
            return process.gate is Gate.TURN
        return report.wants and process.wants and not process.busy

    def hear(self, process: Process, report: ProcessReport) -> None:
        # A report that crossed our last order describes a state that is over.
        if report.serial != process.serial or process.gate is Gate.FREE:
            return
        process.wants, process.busy = report.wants, report.busy
        process.remaining_ns, process.answered = report.remaining_ns, True
        process.stuck = report.busy and report.stuck
        if process.ends_ns is None:
            process.ends_ns = self.now_ns + report.remaining_ns
        if not report.busy or process.gate is Gate.STEP:
            process.gate = Gate.CLOSED

    def open(self, tenant: TenantState, shared: bool, hurried: bool) -> None:
        """Opens the gates of the processes that have work. If `hurried`, requests wait for their queues."""
        window_ns = self._window_ns * FULL_WINDOWS // max(FULL_WINDOWS, tenant.active_processes)
        if shared and not tenant.dense:  # it must queue through its company's slices
            can_repay = SHARED_WINDOWS * window_ns <= tenant.part * ROUND_NS
            window_ns *= SHARED_WINDOWS if can_repay and not hurried else 1
        elif hurried:
            window_ns = HURRIED_WINDOW_NS
        terms = max(HURRIED_WINDOW_NS, window_ns), _idle_ns(tenant)
        changed = tenant.phase is not Phase.RUNNING or shared != tenant.shared or terms != tenant.terms
        tenant.phase, tenant.drain, tenant.shared, tenant.terms = Phase.RUNNING, None, shared, terms
        for process in tenant.processes.values():
            if (process.wants or process.busy) and (changed or process.gate is not Gate.TURN):
                self._order(process, Gate.TURN, *terms, shared)

    def close(self, tenant: TenantState) -> None:
        tenant.phase, tenant.drain = (
            Phase.DRAINING,
            Drain(self.now_ns, self.now_ns + ANSWER_NS, tenant.running_ns),
        )
        quiet_ns = QUIET_NS if len(tenant.gpus) == 1 else 0  # ranks that wait for a peer must be found soon
        crowded = (
            tenant.shared
            or len(tenant.gpus) > 1
            or sum(process.busy for process in tenant.processes.values()) > 1
        )
        for process in tenant.processes.values():
            if process.gate is not Gate.CLOSED:
                self._order(process, Gate.CLOSED, idle_ns=quiet_ns, shared=crowded)

    def warn_of_company(self, tenant: TenantState) -> None:
        """Another starts beside the work that it still has, which must then not be timed."""
        tenant.shared = True
        for process in tenant.processes.values():
            if process.busy and process.gate is Gate.CLOSED:
                self._order(process, Gate.CLOSED, shared=True)

    def set_free(self, tenant: TenantState) -> None:
        tenant.phase, tenant.drain = Phase.FREE, None
        for process in tenant.processes.values():
            if process.gate is not Gate.FREE:
                self._order(process, Gate.FREE, max(FREE_WINDOW_NS, self._window_ns))

    def set_permits(self, tenant: TenantState, permitted: bool) -> None:
        for process in tenant.processes.values():
            if permitted and process.gate is Gate.CLOSED and not (process.wants or process.busy):
                self._order(process, Gate.PERMIT, self._window_ns, _idle_ns(tenant))
            elif not permitted and process.gate is Gate.PERMIT and not process.busy:
                self._order(process, Gate.CLOSED)

    def free_stuck(self, tenant: TenantState) -> None:
        """Work that is stuck between turns may be waiting for a launch behind the tenant's own gates.

        It pays while it spins, so the tenant would never have another turn. While nothing else of the
        tenant's runs, one launch is let through: an idle process's or, now and then, a stuck one's own.
        Only one, because the kernels may just be long, and steps must not keep the GPU for the tenant.
        """
        processes = tenant.processes.values()
        if all(process.stuck for process in processes if process.busy):
            rested = (p for p in processes if not p.busy or self.now_ns - p.stepped_ns >= STUCK_STEP_NS)
            if process := min(
                (p for p in rested if p.wants), key=lambda p: (p.busy, p.stepped_ns), default=None
            ):
                # With one GPU a kernel has more likely grown, and the process must learn its new length.
                self._step(process, shared=len(tenant.gpus) > 1)

    def dismiss_silent(self, tenant: TenantState) -> bool:
        found = False
        for process in tenant.processes.values():
            if process.busy and self.now_ns - process.heard_ns >= SILENCE_NS:
                self._order(process, Gate.CLOSED)  # its answer, if it ever wakes, brings it back
                process.busy, found = False, True
        return found

    def is_drained(self, tenant: TenantState, drain: Drain) -> bool:
        """True also when it is no use waiting longer."""
        busy = [process for process in tenant.processes.values() if process.busy]
        if not busy:
            return True
        answered, last_ns = all(process.answered for process in busy), drain.began_ns + LONGEST_DRAIN_NS
        if len(tenant.gpus) > 1:
            drain.overdue_ns = last_ns
            if answered and self.now_ns < last_ns:
                self._level_ranks(tenant, drain, busy)
        elif answered and not drain.estimated:
            patience_ns = sum(2 * MS + process.remaining_ns * 3 // 2 for process in busy)
            drain.overdue_ns, drain.estimated = min(self.now_ns + patience_ns, last_ns), True
        return self.now_ns >= drain.overdue_ns

    def _level_ranks(self, tenant: TenantState, drain: Drain, busy: list[Process]) -> None:
        """A rank in a collective waits for a kernel that is behind a closed gate. Moving on would leave it
        spinning through everyone's turns, so those that are behind catch up, a kernel at a time.

        A step too many puts another rank ahead, and the drain begins again. So each round of steps waits
        until all work should have ended, and then asks afresh who is still busy: reports can be late.
        """
        wanting = [process for process in tenant.processes.values() if process.wants]
        late_ns = max(process.ends_ns or 0 for process in busy) + PEER_WAIT_NS
        asked, drain.asked = drain.asked, False
        if self.now_ns < late_ns:
            drain.overdue_ns = min(late_ns, drain.overdue_ns)
        elif wanting and not asked:
            drain.asked = True
            for process in busy:
                self._order(process, Gate.CLOSED, shared=True)
        else:
            # A process with several GPUs may wait for a launch of its own, but an idle peer's is likelier.
            all_busy = all(process.busy for process in wanting)
            for process in wanting:
                rested = self.now_ns - max(process.stepped_ns, drain.began_ns) >= STUCK_STEP_NS
                if all_busy or rested or not process.busy:
                    self._step(process, shared=True)

    def _step(self, process: Process, shared: bool) -> None:
        process.stepped_ns = self.now_ns
        self._order(process, Gate.STEP, shared=shared)

    def _order(
        self, process: Process, gate: Gate, window_ns: int = 0, idle_ns: int = 0, shared: bool = False
    ) -> None:
        if not process.busy:
            process.heard_ns = self.now_ns  # only busy processes owe regular reports
        if gate is not Gate.CLOSED or process.gate is not Gate.CLOSED:
            process.ends_ns = None  # it may have launched more
        # Until it answers, a process whose gate is or was open is taken to be using the GPU.
        was_open = process.busy or process.gate is Gate.FREE
        process.busy = gate in (Gate.TURN, Gate.STEP) or (gate is Gate.CLOSED and was_open)
        process.gate, process.serial = gate, (process.serial + 1) % 2**32
        process.wants = process.answered = process.stuck = False
        self.orders.append((process.peer, Order(gate, process.serial, window_ns, idle_ns, shared)))


def _idle_ns(tenant: TenantState) -> int:
    if tenant.share.latency_sensitive and not tenant.returns_soon:
        return LATENCY_IDLE_NS
    if tenant.concurrent or not tenant.takes_guests:
        return IDLE_NS
    return DENSE_IDLE_NS if tenant.dense or tenant.urgent else SPARSE_IDLE_NS
