"""Turns on one GPU, or on several that some tenant spans.

This joins the parts: `accounts` moves each tenant's lag as time passes, `selection` says whose gates should
be open, and `gates` opens and closes them. The selection is made again whenever a tenant comes, goes or has
drained, and at the end of each turn. Those who are chosen again carry on without a message.

Every method takes the time. After each, send what `take_orders` returns, and call `tick` at `wake_ns`.
"""

from dataclasses import dataclass

from fairslice.core.arbitration import accounts, hybrid, lag
from fairslice.core.arbitration.gates import DEFAULT_WINDOW_NS, Gates
from fairslice.core.arbitration.protocol import Gate, Order, Peer, ProcessReport
from fairslice.core.arbitration.selection import SLACK_NS, Selection, mark_urgent, select
from fairslice.core.arbitration.tenant_state import Drain, Phase, Process, TenantState
from fairslice.core.arbitration.timers import TURN_NS, next_wake_ns, turn_ns
from fairslice.core.shares import Share
from fairslice.core.tenants.usage import HAND_OVER_BOUNDS_NS, Histogram, Usage
from fairslice.core.units import MS, SECOND

# Processes stop waiting for an arbiter that is silent for this long, so such a gap is nobody's turn.
ABSENCE_NS = 1 * SECOND
DRAIN_MEMORY = 0.9  # how much of a long drain is still expected after a short one
LONGEST_GAP_NS = 20 * MS  # that a process is believed to have kept its gate open for


@dataclass(frozen=True)
class ArbiterSettings:
    window_ns: int = DEFAULT_WINDOW_NS
    guests: bool = True
    enforce: bool = True  # if not, every gate stays open


class Turns:
    def __init__(self, policy: ArbiterSettings) -> None:
        self.wake_ns: int | None = None
        self._policy = policy
        self._gates = Gates(policy.window_ns)
        self._parts = lag.Parts()
        self._tenants: dict[str, TenantState] = {}
        self._contenders: list[TenantState] = []  # those with a process that are not free
        self._competing: list[TenantState] = []  # those with work, or with an account that time still changes
        self._rates: list[float] = []  # of their lags
        self._selection = Selection()
        self._now_ns = self._balanced_ns = 0

    @property
    def gpus(self) -> set[str]:
        return {gpu for tenant in self._tenants.values() for gpu in tenant.gpus}

    def set_share(self, name: str, gpus: frozenset[str], share: Share, now_ns: int) -> None:
        self._advance(now_ns)
        if name not in self._tenants:
            self._tenants[name] = TenantState(share, gpus, takes_guests=self._policy.guests)
            self._gather()
        elif self._tenants[name].share != share:
            self._tenants[name].change_share(share)
            self._regroup()

    def remove(self, name: str, now_ns: int) -> None:
        """Forgets a tenant, with any processes that it still has. Until then it keeps its debts."""
        self._advance(now_ns)
        del self._tenants[name]
        self._regroup()

    def absorb(self, other: "Turns", now_ns: int) -> None:
        """Takes over the tenants of other GPUs, because a newcomer spans theirs and ours."""
        self._advance(now_ns)
        other._advance(now_ns)
        self._tenants |= other._tenants
        self._gates.orders += other.take_orders()
        self._regroup()

    def join(self, name: str, peer: Peer, now_ns: int) -> None:
        self._advance(now_ns)
        self._tenants[name].processes[peer] = Process(peer, peer.progress().work_ns, peer.kernel_totals())
        self._regroup()

    def leave(self, name: str, peer: Peer, now_ns: int) -> None:
        self._advance(now_ns)  # while its last work can still be read
        tenant = self._tenants[name]
        if tenant.processes.pop(peer).gate is Gate.TURN:  # if only its link has gone, its queue still runs
            tenant.elapse(0, 0, tenant.terms[0], tenant.terms[0])
        self._regroup()

    def report(self, name: str, peer: Peer, report: ProcessReport, now_ns: int) -> None:
        tenant = self._tenants[name]
        process = tenant.processes[peer]
        if self._gates.is_heartbeat(process, report, now_ns):
            return
        tenant.gap_ns = min(report.idle_ns, LONGEST_GAP_NS) if tenant.active_processes == 1 else 0
        self._advance(now_ns)
        self._gates.hear(process, report)
        if process.busy and process.gate is Gate.PERMIT:
            tenant.phase, tenant.drain, tenant.shared = Phase.RUNNING, None, True
        self._update(tenant)
        accounts.note_gap(tenant)
        self._decide()

    def tick(self, now_ns: int) -> None:
        self._advance(now_ns)
        for tenant in self._competing:
            if tenant.busy and self._gates.dismiss_silent(tenant):
                self._update(tenant)
        self._decide()

    def take_orders(self) -> list[tuple[Peer, Order]]:
        orders, self._gates.orders = self._gates.orders, []
        return orders

    def take_usage(self, name: str, now_ns: int) -> Usage:
        """The figures of time since the last call."""
        self._advance(now_ns)
        return self._tenants[name].take_usage()

    # Accounts

    def _advance(self, now_ns: int) -> None:
        elapsed_ns = now_ns - self._now_ns
        self._now_ns = self._gates.now_ns = now_ns
        absent = self.wake_ns is not None and min(elapsed_ns, now_ns - self.wake_ns) > ABSENCE_NS
        if elapsed_ns <= 0 or absent:
            return
        accounts.elapse(self._competing, self._rates, elapsed_ns, now_ns)
        hybrid.learn(self._competing, self._selection.parties, elapsed_ns)
        if now_ns - self._balanced_ns >= TURN_NS:
            lag.balance(self._competing, min(now_ns - self._balanced_ns, SLACK_NS))
            self._balanced_ns = now_ns

    def _update(self, tenant: TenantState) -> None:
        """Brings a tenant's state in line with its processes'."""
        tenant.active_processes = busy = 0
        for process in tenant.processes.values():
            tenant.active_processes += process.wants or process.busy
            busy += process.busy
        tenant.set_active(tenant.active_processes > 0, self._now_ns)
        tenant.busy = busy > 0
        tenant.slices = -(-busy // len(tenant.gpus))
        if tenant.active and not tenant.busy:
            tenant.alone_for_ns = 0
        tenant.catching_up_ns *= tenant.busy

    def _gather(self) -> None:
        self._competing = [tenant for tenant in self._tenants.values() if not tenant.at_rest]
        self._rates = self._parts.assign(self._competing)

    # Decisions

    def _regroup(self) -> None:
        """Sorts tenants into those that are free and those that contend."""
        present = [tenant for tenant in self._tenants.values() if tenant.processes]
        self._contenders = []
        for tenant in present:
            tenant.urgent |= tenant.may_be_urgent
            tenant.concurrent = all(peer.concurrent for peer in tenant.processes)
            alone = all(other is tenant or other.gpus.isdisjoint(tenant.gpus) for other in present)
            if not self._policy.enforce or (alone and tenant.share.limit >= 1):
                self._gates.set_free(tenant)
            else:
                self._contenders.append(tenant)
                if tenant.phase is Phase.FREE:
                    self._gates.close(tenant)
        for tenant in self._tenants.values():
            self._update(tenant)
            if not tenant.processes:
                tenant.phase, tenant.drain = Phase.OUT, None
        self._parts.forget()
        self._decide()

    def _decide(self) -> None:
        now_ns, gates = self._now_ns, self._gates
        mark_urgent(self._contenders)
        for tenant in self._contenders:
            if tenant.drain:
                if gates.is_drained(tenant, tenant.drain):
                    self._end_drain(tenant, tenant.drain)
                self._update(tenant)
        self._gather()
        self._selection = select(self._competing, now_ns)
        chosen = self._selection.chosen
        for tenant in self._contenders:
            if tenant.phase is Phase.RUNNING and tenant not in chosen:
                if tenant.busy:
                    gates.close(tenant)
                    self._update(tenant)
                else:
                    tenant.phase = Phase.OUT
        self._start([tenant for tenant in chosen if tenant.phase is Phase.RUNNING or self._may_start(tenant)])
        for tenant in self._contenders:
            if tenant.busy and tenant.phase is Phase.OUT:
                gates.free_stuck(tenant)
                self._update(tenant)
            if tenant.share.latency_sensitive:
                gates.set_permits(tenant, tenant.urgent)
        self.wake_ns = next_wake_ns(self._competing, self._selection, now_ns)

    def _end_drain(self, tenant: TenantState, drain: Drain) -> None:
        took_ns = self._now_ns - drain.began_ns
        tenant.phase, tenant.drain = Phase.OUT, None
        tenant.drain_ns = max(took_ns + drain.running_ns, DRAIN_MEMORY * tenant.drain_ns)
        if any(
            other is not tenant and other.active and other.gpus & tenant.gpus for other in self._competing
        ):
            tenant.hand_overs = tenant.hand_overs.plus(Histogram.of(took_ns, HAND_OVER_BOUNDS_NS))

    def _may_start(self, tenant: TenantState) -> bool:
        """A dense tenant waits for another to drain, so that the time of each is known exactly."""
        others = [
            each for each in self._competing if each is not tenant and not each.gpus.isdisjoint(tenant.gpus)
        ]
        waits = any(
            each.drain and (each.needs_solitude or tenant.needs_solitude or (each.dense and tenant.dense))
            for each in others
        )
        return tenant.urgent or not waits or hybrid.may_start(tenant, others)

    def _start(self, running: list[TenantState]) -> None:
        now_ns, counts = self._now_ns, dict[str, int]()
        company = running + [tenant for tenant in self._competing if tenant.busy and tenant not in running]
        for tenant in company:
            for gpu in tenant.gpus:
                counts[gpu] = counts.get(gpu, 0) + 1
        servers = [tenant for tenant in self._contenders if tenant.share.latency_sensitive]
        for tenant in company:
            shared = any(counts[gpu] > 1 for gpu in tenant.gpus)
            if tenant not in running:
                if shared and tenant.drain and not tenant.shared:
                    self._gates.warn_of_company(tenant)
                continue
            if tenant.phase is not Phase.RUNNING or tenant.turn_ends_ns <= now_ns:
                tenant.turn_began_ns = now_ns
            if tenant.turn_began_ns == now_ns or not tenant.is_gang:  # a newcomer shortens it
                tenant.turn_ends_ns = max(now_ns + 1, tenant.turn_began_ns + turn_ns(tenant, self._competing))
            self._gates.open(tenant, shared, bool(servers) and _delays_any(tenant, servers, running))
            self._update(tenant)


def _delays_any(tenant: TenantState, servers: list[TenantState], running: list[TenantState]) -> bool:
    """Whether a latency-sensitive tenant's next request would wait for what this one has queued."""
    party = [each for each in running if each.gpus & tenant.gpus]
    return any(
        server not in party and server.gpus & tenant.gpus and not hybrid.have_room([*party, server])
        for server in servers
    )
