"""What the arbiter remembers of a tenant and its processes."""

import enum
import math
from dataclasses import dataclass, field

from fairslice.core.arbitration.bursts import Bursts
from fairslice.core.arbitration.duty_cycle import DutyCycle
from fairslice.core.arbitration.lag import UNMATCHED_NS, LagAccount
from fairslice.core.arbitration.protocol import Gate, KernelTotals, Peer
from fairslice.core.arbitration.sm_demand import SmDemand
from fairslice.core.tenants.usage import NO_DURATIONS, NO_TRAITS, Histogram, Traits, Usage
from fairslice.core.units import MS

# This much time alone shows how a tenant runs, and lets its processes time their kernels afresh.
PROBE_NS, SHORTEST_PROBE_NS = 20 * MS, 3 * MS
# A tenant with a small part has shorter turns and probes, so that it waits about this long for the next.
ROUND_NS = 400 * MS
# An idle process would have closed its gate by then, so one that shows no work is taken to be running some.
LONGEST_UNEXPLAINED_NS = 30 * MS
QUICK_RETURN_NS, HABIT = 2 * MS, 3


class Phase(enum.Enum):
    OUT = enum.auto()  # waiting, idle, or straggling with work that outlasted its drain
    RUNNING = enum.auto()  # its gates are open
    DRAINING = enum.auto()  # its gates have closed, and its work is draining
    FREE = enum.auto()  # it has its GPUs to itself


@dataclass(eq=False, slots=True)
class Process:
    peer: Peer
    work_ns: int  # as last read
    kernel_totals: KernelTotals
    gate: Gate = Gate.CLOSED
    serial: int = 0
    answered: bool = True  # it has reported since the last order
    wants: bool = False
    busy: bool = False
    remaining_ns: int = 0
    ends_ns: int | None = None  # when its work should end, by its first report since its gate closed
    stuck: bool = False
    heard_ns: int = 0
    stepped_ns: int = 0


@dataclass(eq=False, slots=True)
class Drain:
    began_ns: int
    overdue_ns: int
    running_ns: int  # how long its oldest kernel had run by then
    estimated: bool = False  # `overdue_ns` already rests on the processes' own estimates
    asked: bool = False  # the ranks that seem to wait for a peer have been asked if they still do


@dataclass(eq=False, slots=True)
class TenantState(LagAccount):
    processes: dict[Peer, Process] = field(default_factory=dict)
    takes_guests: bool = True
    busy: bool = False
    slices: int = 0  # that it has in each round of the driver's, on each GPU: one for each busy process
    active_processes: int = 0
    phase: Phase = Phase.OUT
    drain: Drain | None = None  # while LEAVING
    drain_ns: float = 0  # about the longest that its next drain could take
    turn_began_ns: int = 0
    turn_ends_ns: int = 0
    idle_since_ns: int = 0
    quick_returns: int = 0  # from being idle, less the slow ones
    shared: bool = False  # its processes have been told that they have company
    terms: tuple[int, int] = (0, 0)  # and their window, and how long they may be idle

    duty_cycle: DutyCycle = field(default_factory=DutyCycle)
    alone_for_ns: int = 0  # without a break
    catching_up_ns: int = 0  # so much more time alone shows nothing
    measured_ns: int = 0  # time alone, towards the next `PROBE_NS`
    unmeasured_ns: float = math.inf  # time in company since it last had that much
    probe_until_ns: int = 0

    unbilled_ns: float = 0  # work that it has reported; below 0 if a running kernel has been billed in part
    running_ns: int = 0  # the age of its oldest running kernel
    unexplained_ns: int = 0  # for which it has said that it is busy, and shown no work
    long_for_ns: int = 0  # it is taken to run long kernels for so much more of its time alone
    gap_ns: int = 0  # it has just said that it had no work for so long

    # In the latest span of time in which it was busy
    company: bool = False
    worked_ns: float = 0
    others_ns: float = 0  # its company's work
    advanced_ns: float = 0  # how long it would have taken alone to get as far

    # Under the hybrid
    concurrent: bool = False  # all its processes are
    behind: bool = False
    sm_demand: SmDemand = field(default_factory=SmDemand)
    bursts: Bursts = field(default_factory=Bursts)

    # Since its usage was last taken
    billed_ns: float = 0
    waited_ns: float = 0
    throttled_ns: float = 0
    hand_overs: Histogram = NO_DURATIONS
    together_ns: int = 0
    together_work_ns: float = 0
    _shortfall_ns: float = 0  # in all, as far as it has been told

    @property
    def dense(self) -> bool:
        """While time is being lost, small gaps are not worth the switches that it takes to fill them."""
        if self.duty_cycle.sparse and self.takes_guests:
            return self.short and self.duty_cycle.is_nearly_dense
        return True

    @property
    def is_gang(self) -> bool:
        return len(self.gpus) > 1 and self.dense

    @property
    def needs_solitude(self) -> bool:
        """A gang's ranks would wait for the one that company slowed. The processes of a dense tenant slice
        each other's kernels, so only the clock can tell how much work they have done."""
        return self.dense and (len(self.gpus) > 1 or (self.active_processes > 1 and not self.concurrent))

    @property
    def returns_soon(self) -> bool:
        return self.quick_returns >= HABIT

    @property
    def probe_left_ns(self) -> float:
        return min(PROBE_NS, max(SHORTEST_PROBE_NS, self.part * ROUND_NS)) - self.measured_ns

    @property
    def size(self) -> float:
        return self.sm_demand.size(self.duty_cycle.busy_part)

    def is_in_turn(self, now_ns: int) -> bool:
        return self.phase is Phase.RUNNING and self.turn_ends_ns > now_ns and self.dense

    def set_active(self, active: bool, now_ns: int) -> None:
        if self.active and not active:
            self.idle_since_ns, self.unexplained_ns = now_ns, 0
            self.bursts.end()
        elif active and not self.active:
            idle_ns = now_ns - self.idle_since_ns
            is_quick = idle_ns < QUICK_RETURN_NS
            self.quick_returns = min(max(0, self.quick_returns + (1 if is_quick else -1)), 2 * HABIT)
            # Within a turn it pays for such a gap. Were one between turns free, short turns would gain.
            if is_quick and self.dense and self.lag_ns < 0 and not self.urgent:
                self.lag_ns -= idle_ns
        self.active = active

    def read_progress(self, elapsed_ns: int) -> None:
        """The processes of a tenant with several GPUs run on them at the same time."""
        all_ns = most_ns = self.running_ns = 0
        for process in self.processes.values():
            work_ns, running_ns = process.peer.progress()
            # A process writes its totals itself, so they may even go down.
            done_ns, process.work_ns = max(0, work_ns - process.work_ns), work_ns
            all_ns, most_ns = all_ns + done_ns, max(most_ns, done_ns)
            if process.busy and running_ns > self.running_ns:
                self.running_ns = running_ns
        self.unexplained_ns = 0 if all_ns or self.running_ns else self.unexplained_ns + elapsed_ns
        self.running_ns = max(self.running_ns, self.unexplained_ns - LONGEST_UNEXPLAINED_NS)
        self.unbilled_ns += max(most_ns, all_ns / len(self.gpus))

    def take_kernel_totals(self) -> KernelTotals:
        """Since the last call."""
        changes = [KernelTotals()]
        for process in self.processes.values():
            before, process.kernel_totals = process.kernel_totals, process.peer.kernel_totals()
            changes.append(
                KernelTotals(*(max(0, b - a) for a, b in zip(before, process.kernel_totals, strict=True)))
            )
        return KernelTotals(*map(sum, zip(*changes, strict=True)))

    def note_time_alone(self, elapsed_ns: int) -> None:
        self.alone_for_ns += elapsed_ns
        self.measured_ns += elapsed_ns
        if self.probe_left_ns <= 0:
            if self.probe_until_ns and not self.is_gang:  # that was its turn
                self.turn_ends_ns = 0
            self.measured_ns, self.unmeasured_ns, self.probe_until_ns = 0, 0.0, 0

    def note_time_together(self, elapsed_ns: int) -> None:
        self.together_ns += elapsed_ns
        self.together_work_ns += self.advanced_ns

    def note_demand(self, elapsed_ns: int) -> None:
        self.sm_demand.age(elapsed_ns)
        if self.busy:
            self.bursts.ran_ns += elapsed_ns
        else:
            self.bursts.waited_ns += elapsed_ns

    def take_usage(self) -> Usage:
        """It was entitled to its work and to what it is short of. What would take a counter down is kept."""
        billed_ns, waited_ns = round(self.billed_ns), max(0, round(self.waited_ns))
        lost_ns = self.written_off_ns * self.duty_cycle.busy_part
        owed_ns = min(self.lag_ns, self.lag_ns * self.duty_cycle.busy_part)  # it would have had gaps
        shortfall_ns = lost_ns + owed_ns - self._shortfall_ns
        entitled_ns = max(0, round(billed_ns + shortfall_ns))
        together_work_ns = min(self.together_ns, round(self.together_work_ns))
        traits = Traits(together_ns=self.together_ns, together_work_ns=together_work_ns)
        usage = Usage(
            gpu_ns=billed_ns,
            entitled_ns=entitled_ns,
            wait_ns=waited_ns,
            throttled_ns=min(waited_ns, round(self.throttled_ns)),
            hand_overs=self.hand_overs,
            traits=traits if self.together_ns else NO_TRAITS,
        )
        self._shortfall_ns += entitled_ns - billed_ns - lost_ns
        self.waited_ns = max(self.waited_ns - waited_ns, -UNMATCHED_NS)  # or it could hide later waits
        self.billed_ns = self.throttled_ns = self.written_off_ns = self.together_work_ns = 0.0
        self.hand_overs, self.together_ns = NO_DURATIONS, 0
        return usage
