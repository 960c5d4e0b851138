"""Turns on one GPU, or on several that some tenant spans.

This joins the parts: `accounts` moves each tenant's lag as time passes, `lineup` says whose gates should be
open, and `gates` opens and closes them. The line-up is made again whenever a tenant comes, goes or has
drained, and at the end of each turn. Those who are chosen again carry on without a message.

Every method takes the time. After each, send what `take_orders` returns, and call `tick` at `wake_ns`.
"""

from dataclasses import dataclass

from fairslice.core.arbitration import accounts, hybrid, lag
from fairslice.core.arbitration.gates import DEFAULT_WINDOW_NS, Gates
from fairslice.core.arbitration.protocol import Gate, Order, Peer, Report
from fairslice.core.arbitration.selection import SLACK_NS, Lineup, line_up, mark_urgent
from fairslice.core.arbitration.tenant_state import Drain, Member, Process, Role
from fairslice.core.arbitration.timers import TURN_NS, next_wake_ns, turn_ns
from fairslice.core.shares import Share
from fairslice.core.tenants.usage import HAND_OVER_BOUNDS_NS, Histogram, Usage
from fairslice.core.units import MS, SECOND

# Processes stop waiting for an arbiter that is silent for this long, so such a gap is nobody's turn.
ABSENCE_NS = 1 * SECOND
DRAIN_MEMORY = 0.9  # how much of a long drain is still expected after a short one
LONGEST_GAP_NS = 20 * MS  # that a process is believed to have kept its gate open for


@dataclass(frozen=True)
class Policy:
    window_ns: int = DEFAULT_WINDOW_NS
    guests: bool = True
    enforce: bool = True  # if not, every gate stays open


class Turns:
    def __init__(self, policy: Policy) -> None:
        self.wake_ns: int | None = None
        self._policy = policy
        self._gates = Gates(policy.window_ns)
        self._parts = lag.Parts()
        self._members: dict[str, Member] = {}
        self._contenders: list[Member] = []  # those with a process that are not free
        self._competing: list[Member] = []  # those with work, or with an account that time still changes
        self._rates: list[float] = []  # of their lags
        self._lineup = Lineup()
        self._now_ns = self._balanced_ns = 0

    @property
    def gpus(self) -> set[str]:
        return {gpu for member in self._members.values() for gpu in member.gpus}

    def set_share(self, name: str, gpus: frozenset[str], share: Share, now_ns: int) -> None:
        self._advance(now_ns)
        if name not in self._members:
            self._members[name] = Member(share, gpus, takes_guests=self._policy.guests)
            self._gather()
        elif self._members[name].share != share:
            self._members[name].change_share(share)
            self._regroup()

    def remove(self, name: str, now_ns: int) -> None:
        """Forgets a tenant, with any processes that it still has. Until then it keeps its debts."""
        self._advance(now_ns)
        del self._members[name]
        self._regroup()

    def absorb(self, other: "Turns", now_ns: int) -> None:
        """Takes over the tenants of other GPUs, because a newcomer spans theirs and ours."""
        self._advance(now_ns)
        other._advance(now_ns)
        self._members |= other._members
        self._gates.orders += other.take_orders()
        self._regroup()

    def join(self, name: str, peer: Peer, now_ns: int) -> None:
        self._advance(now_ns)
        self._members[name].processes[peer] = Process(peer, peer.progress().work_ns, peer.footprint())
        self._regroup()

    def leave(self, name: str, peer: Peer, now_ns: int) -> None:
        self._advance(now_ns)  # while its last work can still be read
        member = self._members[name]
        if member.processes.pop(peer).gate is Gate.TURN:  # if only its link has gone, its queue still runs
            member.elapse(0, 0, member.terms[0], member.terms[0])
        self._regroup()

    def report(self, name: str, peer: Peer, report: Report, now_ns: int) -> None:
        member = self._members[name]
        process = member.processes[peer]
        if self._gates.is_heartbeat(process, report, now_ns):
            return
        member.gap_ns = min(report.idle_ns, LONGEST_GAP_NS) if member.active_processes == 1 else 0
        self._advance(now_ns)
        self._gates.hear(process, report)
        if process.busy and process.gate is Gate.PERMIT:
            member.role, member.drain, member.shared = Role.SEATED, None, True
        self._update(member)
        accounts.note_gap(member)
        self._decide()

    def tick(self, now_ns: int) -> None:
        self._advance(now_ns)
        for member in self._competing:
            if member.busy and self._gates.dismiss_silent(member):
                self._update(member)
        self._decide()

    def take_orders(self) -> list[tuple[Peer, Order]]:
        orders, self._gates.orders = self._gates.orders, []
        return orders

    def take_usage(self, name: str, now_ns: int) -> Usage:
        """The figures of time since the last call."""
        self._advance(now_ns)
        return self._members[name].take_usage()

    # Accounts

    def _advance(self, now_ns: int) -> None:
        elapsed_ns = now_ns - self._now_ns
        self._now_ns = self._gates.now_ns = now_ns
        absent = self.wake_ns is not None and min(elapsed_ns, now_ns - self.wake_ns) > ABSENCE_NS
        if elapsed_ns <= 0 or absent:
            return
        accounts.elapse(self._competing, self._rates, elapsed_ns, now_ns)
        hybrid.learn(self._competing, self._lineup.parties, elapsed_ns)
        if now_ns - self._balanced_ns >= TURN_NS:
            lag.balance(self._competing, min(now_ns - self._balanced_ns, SLACK_NS))
            self._balanced_ns = now_ns

    def _update(self, member: Member) -> None:
        """Brings a tenant's state in line with its processes'."""
        member.active_processes = busy = 0
        for process in member.processes.values():
            member.active_processes += process.wants or process.busy
            busy += process.busy
        member.set_active(member.active_processes > 0, self._now_ns)
        member.busy = busy > 0
        member.slices = -(-busy // len(member.gpus))
        if member.active and not member.busy:
            member.alone_for_ns = 0
        member.catching_up_ns *= member.busy

    def _gather(self) -> None:
        self._competing = [member for member in self._members.values() if not member.at_rest]
        self._rates = self._parts.assign(self._competing)

    # Decisions

    def _regroup(self) -> None:
        """Sorts tenants into those that are free and those that contend."""
        present = [member for member in self._members.values() if member.processes]
        self._contenders = []
        for member in present:
            member.urgent |= member.may_be_urgent
            member.concurrent = all(peer.concurrent for peer in member.processes)
            alone = all(other is member or other.gpus.isdisjoint(member.gpus) for other in present)
            if not self._policy.enforce or (alone and member.share.limit >= 1):
                self._gates.set_free(member)
            else:
                self._contenders.append(member)
                if member.role is Role.FREE:
                    self._gates.close(member)
        for member in self._members.values():
            self._update(member)
            if not member.processes:
                member.role, member.drain = Role.OUT, None
        self._parts.forget()
        self._decide()

    def _decide(self) -> None:
        now_ns, gates = self._now_ns, self._gates
        mark_urgent(self._contenders)
        for member in self._contenders:
            if member.drain:
                if gates.is_drained(member, member.drain):
                    self._end_drain(member, member.drain)
                self._update(member)
        self._gather()
        self._lineup = line_up(self._competing, now_ns)
        chosen = self._lineup.chosen
        for member in self._contenders:
            if member.role is Role.SEATED and member not in chosen:
                if member.busy:
                    gates.close(member)
                    self._update(member)
                else:
                    member.role = Role.OUT
        self._seat([member for member in chosen if member.role is Role.SEATED or self._may_start(member)])
        for member in self._contenders:
            if member.busy and member.role is Role.OUT:
                gates.free_stuck(member)
                self._update(member)
            if member.share.latency_sensitive:
                gates.set_permits(member, member.urgent)
        self.wake_ns = next_wake_ns(self._competing, self._lineup, now_ns)

    def _end_drain(self, member: Member, drain: Drain) -> None:
        took_ns = self._now_ns - drain.began_ns
        member.role, member.drain = Role.OUT, None
        member.drain_ns = max(took_ns + drain.running_ns, DRAIN_MEMORY * member.drain_ns)
        if any(
            other is not member and other.active and other.gpus & member.gpus for other in self._competing
        ):
            member.hand_overs = member.hand_overs.plus(Histogram.of(took_ns, HAND_OVER_BOUNDS_NS))

    def _may_start(self, member: Member) -> bool:
        """A dense tenant waits for another to drain, so that the time of each is known exactly."""
        others = [
            each for each in self._competing if each is not member and not each.gpus.isdisjoint(member.gpus)
        ]
        waits = any(
            each.drain and (each.needs_solitude or member.needs_solitude or (each.dense and member.dense))
            for each in others
        )
        return member.urgent or not waits or hybrid.may_start(member, others)

    def _seat(self, seated: list[Member]) -> None:
        now_ns, running = self._now_ns, dict[str, int]()
        company = seated + [member for member in self._competing if member.busy and member not in seated]
        for member in company:
            for gpu in member.gpus:
                running[gpu] = running.get(gpu, 0) + 1
        servers = [member for member in self._contenders if member.share.latency_sensitive]
        for member in company:
            shared = any(running[gpu] > 1 for gpu in member.gpus)
            if member not in seated:
                if shared and member.drain and not member.shared:
                    self._gates.warn_of_company(member)
                continue
            if member.role is not Role.SEATED or member.turn_ends_ns <= now_ns:
                member.turn_began_ns = now_ns
            if member.turn_began_ns == now_ns or not member.is_gang:  # a newcomer shortens it
                member.turn_ends_ns = max(now_ns + 1, member.turn_began_ns + turn_ns(member, self._competing))
            self._gates.open(member, shared, bool(servers) and _delays_any(member, servers, seated))
            self._update(member)


def _delays_any(member: Member, servers: list[Member], seated: list[Member]) -> bool:
    """Whether a latency-sensitive tenant's next request would wait for what this one has queued."""
    party = [each for each in seated if each.gpus & member.gpus]
    return any(
        server not in party and server.gpus & member.gpus and not hybrid.have_room([*party, server])
        for server in servers
    )
