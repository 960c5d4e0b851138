"""Runs a scenario, under the real fair queue or on the bare driver."""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import cast

from fairslice.core.arbitration.protocol import ProcessReport
from fairslice.core.arbitration.turns import ArbiterSettings, Turns
from fairslice.core.tenants.mps_limits import ceiling_percent
from fairslice.core.tenants.usage import Usage
from fairslice.core.units import SECOND, US
from fairslice.sim.contention import MULTIPROCESSORS, Demand
from fairslice.sim.gpu import programs
from fairslice.sim.gpu.clock import Alarm, Clock
from fairslice.sim.gpu.estimate import Coverage
from fairslice.sim.gpu.hardware import Hardware, Meeting, MpsHardware
from fairslice.sim.gpu.process import Process
from fairslice.sim.gpu.scenario import Scenario, TenantPlan

MESSAGE_NS = 40 * US
TIMELINE_BINS = 200
STEP_NS = 100 * US  # how closely `time_for_ns` looks


@dataclass
class Outcome:
    """What one tenant got. Time on several GPUs is averaged over them."""

    received: float = 0  # the GPU time that its work takes alone, as a part of the whole run
    occupied: float = 0  # the same, with the time in which its collectives spun
    billed: float = 0  # the GPU time that it is billed for, likewise; 0 with no arbiter
    timeline: list[float] = field(default_factory=list)  # the same, for each bin of the run
    longest_stall_ns: int = 0  # between two stretches of its work; this includes its own pauses
    latencies_ns: list[int] = field(default_factory=list)

    def latency_ns(self, percent: int) -> int:
        """0 if it answered no request."""
        ordered_ns = sorted(self.latencies_ns)
        return ordered_ns[math.ceil(len(ordered_ns) * percent / 100) - 1] if ordered_ns else 0


class Meter:
    """One tenant's work, as the modelled GPUs run it."""

    def __init__(self, clock: Clock, gpu_count: int) -> None:
        self._clock, self._gpu_count = clock, gpu_count
        self.processes: list[Process] = []
        self.busy_ns = 0.0
        self.free_ns = 0.0  # outside turns
        self.longest_stall_ns = 0
        self.ran_until_ns: int | None = None

    def note(self, ran_ns: int, speed: float) -> None:
        now_ns = self._clock.now_ns
        if self.ran_until_ns is not None:
            self.longest_stall_ns = max(self.longest_stall_ns, now_ns - ran_ns - self.ran_until_ns)
        self.ran_until_ns = now_ns
        self.busy_ns += ran_ns * speed / self._gpu_count
        if self.processes[0].is_free:
            self.free_ns += ran_ns / self._gpu_count


class Model:
    def __init__(self, scenario: Scenario, bare: bool = False, arrivals_ns: Sequence[int] = ()) -> None:
        """`arrivals_ns` feeds the tenants that serve requests and give no rate."""
        self.clock = Clock()
        self.outcomes = {plan.name: Outcome() for plan in scenario.tenants}
        self.usages: dict[str, Usage] = {}  # what the arbiter counted, once it has run
        self.scenario, self._arrivals_ns = scenario, arrivals_ns
        self._sharing = None if bare else scenario.sharing
        self._turns = (
            Turns(ArbiterSettings(guests=scenario.guests)) if self._sharing in ("turns", "hybrid") else None
        )
        self._alarm = Alarm(self.clock, self._tick)
        hardware = MpsHardware if self._sharing in ("mps", "hybrid") else Hardware
        self._gpus: dict[int, Hardware | MpsHardware] = defaultdict(lambda: hardware(self.clock))
        self._meters: dict[str, Meter] = {}
        for plan in scenario.tenants:
            self._start(plan)

    def run(self, on_progress: Callable[[], None] = lambda: None) -> dict[str, Outcome]:
        bin_ns = round(self.scenario.seconds * SECOND / TIMELINE_BINS)
        for _ in range(TIMELINE_BINS):
            self.clock.run_until(self.clock.now_ns + bin_ns)
            for gpu in self._gpus.values():
                gpu.advance()
            for name, outcome in self.outcomes.items():
                meter = self._meters[name]
                outcome.timeline.append(meter.busy_ns / bin_ns)
                outcome.longest_stall_ns, meter.busy_ns = meter.longest_stall_ns, 0.0
                outcome.received += outcome.timeline[-1] / TIMELINE_BINS
            on_progress()
        for plan in self.scenario.tenants:
            occupied_ns = sum(process.occupied_ns for process in self._meters[plan.name].processes)
            self.outcomes[plan.name].occupied = occupied_ns / len(set(plan.gpus)) / self.clock.now_ns
        if self._turns:
            for name, outcome in self.outcomes.items():
                self.usages[name] = self._turns.take_usage(name, self.clock.now_ns)
                outcome.billed = (self.usages[name].gpu_ns + self._meters[name].free_ns) / self.clock.now_ns
        return self.outcomes

    def time_for_ns(self, name: str, work_ns: float) -> int:
        """Runs until the tenant has done more than this much work, or to the end, in place of `run`."""
        end_ns = round(self.scenario.seconds * SECOND)
        while self.clock.now_ns < end_ns and (left_ns := work_ns - self._meters[name].busy_ns) >= 0:
            self.clock.run_until(min(end_ns, self.clock.now_ns + max(STEP_NS, int(left_ns))))
            for gpu in self._gpus.values():
                gpu.advance()
        return self.clock.now_ns

    @property
    def utilisation(self) -> float:
        """The part of the time so far in which a kernel ran, averaged over the GPUs."""
        return sum(gpu.busy_ns for gpu in self._gpus.values()) / len(self._gpus) / self.clock.now_ns

    def _start(self, plan: TenantPlan) -> None:
        gpus, share = sorted(set(plan.gpus)), self.scenario.share(plan)
        if self._turns:
            self._turns.set_share(plan.name, frozenset(map(str, gpus)), share, 0)
        meetings: dict[int, Meeting] = defaultdict(lambda: Meeting(len(gpus)))
        demand_at = _demands(plan, ceiling_percent(share) if self._sharing == "mps" else MULTIPROCESSORS)
        meter = self._meters[plan.name] = Meter(self.clock, len(gpus))
        send = partial(self._carry, plan.name) if self._turns else None
        siblings = Coverage() if plan.processes > 1 else None
        for gpu, copy in itertools.product(gpus, range(plan.processes)):
            rng = programs.random_for(self.scenario.seed, plan, gpu, copy)
            if len(gpus) > 1:
                program = programs.rank(max(2, round(plan.kernel_us * US)), meetings.__getitem__, rng)
            else:
                answered = self.outcomes[plan.name].latencies_ns.append
                program = programs.of(plan, rng, self.clock, self._arrivals_ns, answered)
            process = Process(self.clock, self._gpus[gpu], program, demand_at, meter.note, send, siblings)
            meter.processes.append(process)
            if self._turns:
                self._turns.join(plan.name, process, 0)
                self._send_orders(self._turns)

    # The arbiter

    def _carry(self, name: str, process: Process, report: ProcessReport) -> None:
        self.clock.after(MESSAGE_NS, partial(self._hear, name, process, report))

    def _hear(self, name: str, process: Process, report: ProcessReport) -> None:
        assert self._turns
        self._turns.report(name, process, report, self.clock.now_ns)
        self._send_orders(self._turns)

    def _tick(self) -> None:
        assert self._turns
        self._turns.tick(self.clock.now_ns)
        self._send_orders(self._turns)

    def _send_orders(self, turns: Turns) -> None:
        for peer, order in turns.take_orders():
            self.clock.after(MESSAGE_NS, partial(cast(Process, peer).obey, order))
        self._alarm.set(turns.wake_ns)


def _demands(plan: TenantPlan, ceiling: int) -> Callable[[int], Demand]:
    """What a kernel takes, by the time at which it is launched."""

    def demand_at(now_ns: int) -> Demand:
        shape = plan.shape_at(now_ns)
        return Demand(round(shape.width * MULTIPROCESSORS), shape.bandwidth, ceiling)

    steady = demand_at(0)
    return demand_at if plan.alternate else lambda _: steady
