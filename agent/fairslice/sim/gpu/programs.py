"""What modelled processes do. A program yields the steps of one thread, for ever or until it ends."""

import itertools
import random
from collections.abc import Callable, Iterable, Iterator
from typing import Protocol

from fairslice.core.units import MS, SECOND, US
from fairslice.sim.gpu.hardware import Meeting
from fairslice.sim.gpu.scenario import TenantPlan

# Short kernels that follow one another without a pause are modelled as one of this length. It is below
# the narrowest window, so the queue cannot tell, and the model runs much faster.
BATCH_NS = 200 * US


class Launch:
    def __init__(
        self,
        duration_ns: int,
        estimate_ns: int,
        meeting: Meeting | None = None,
        count: int = 1,
        stream: int = 0,
    ) -> None:
        self.duration_ns, self.estimate_ns, self.meeting, self.stream = (
            duration_ns,
            estimate_ns,
            meeting,
            stream,
        )
        self.count = count  # of the short kernels that it stands for


class Sleep:
    def __init__(self, duration_ns: int) -> None:
        self.duration_ns = duration_ns


class Sync:
    pass


Program = Iterator[Launch | Sleep | Sync]


class Clock(Protocol):
    @property
    def now_ns(self) -> int: ...


def random_for(seed: int, plan: TenantPlan, gpu: int, copy: int) -> random.Random:
    """Seeded by name, so that a tenant does the same in every run, whoever its neighbours are."""
    return random.Random(f"{seed}/{plan.name}/{gpu}/{copy}")


def of(
    plan: TenantPlan,
    rng: random.Random,
    clock: Clock,
    trace_ns: Iterable[int],
    answered: Callable[[int], None],
) -> Program:
    """The program of a tenant with one GPU. `trace_ns` has the arrivals of requests that have no rate."""
    kernel_ns = round(plan.kernel_us * US)
    if plan.requests:
        rate = plan.requests.per_second
        arrivals_ns = poisson_ns(rate, rng) if rate else trace_ns
        program = requests(arrivals_ns, round(plan.requests.work_ms * MS), kernel_ns, clock, answered)
    elif plan.bursts:
        program = bursty(kernel_ns, round(plan.bursts.work_ms * MS), round(plan.bursts.pause_ms * MS), rng)
    elif plan.gap_us:
        program = launch_bound(kernel_ns, round(plan.gap_us * US), plan.depth, rng)
    else:
        program = saturating(kernel_ns, plan.depth, plan.kernel_spread, rng)
    if plan.streams > 1:
        program = across(program, plan.streams)
    if plan.active is None:
        return program
    return during(program, [(round(a * SECOND), round(b * SECOND)) for a, b in plan.active], clock)


def saturating(kernel_ns: int, depth: int, spread: float, rng: random.Random) -> Program:
    """Launches without rest, with a sync after every `depth`. Lengths vary, unseen, by +-`spread`."""
    batch = max(1, min(depth, BATCH_NS // kernel_ns))
    while True:
        for _ in range(max(1, depth // batch)):
            mean_ns = kernel_ns * batch
            duration_ns = max(1, round(mean_ns * (1 + spread * rng.uniform(-1, 1)))) if spread else mean_ns
            yield Launch(duration_ns, mean_ns, count=batch)
        yield Sync()


def launch_bound(kernel_ns: int, gap_ns: int, depth: int, rng: random.Random) -> Program:
    """Thinks between launches for about `gap_ns`, as an eager framework does."""
    for count in itertools.count(1):
        yield Launch(kernel_ns, kernel_ns)
        if count % depth == 0:
            yield Sync()
        yield Sleep(int(gap_ns * (0.1 + 1.8 * rng.random())))


def bursty(kernel_ns: int, work_ns: int, pause_ns: int, rng: random.Random) -> Program:
    """A training step, and then a wait for the next batch."""
    kernel_ns = min(max(kernel_ns, BATCH_NS), work_ns)
    while True:
        kernels = max(1, round(work_ns * rng.uniform(0.5, 1.5) / kernel_ns))
        yield from itertools.repeat(Launch(kernel_ns, kernel_ns), kernels)
        yield Sync()
        yield Sleep(round(pause_ns * rng.uniform(0.5, 1.5)))


def requests(
    arrivals_ns: Iterable[int], request_ns: int, kernel_ns: int, clock: Clock, answered: Callable[[int], None]
) -> Program:
    """Serves requests in order, and tells `answered` how long each took from its arrival."""
    kernels = max(1, round(request_ns / max(kernel_ns, BATCH_NS)))
    for arrival_ns in arrivals_ns:
        if arrival_ns > clock.now_ns:
            yield Sleep(arrival_ns - clock.now_ns)
        yield from itertools.repeat(Launch(request_ns // kernels, request_ns // kernels), kernels)
        yield Sync()
        answered(clock.now_ns - arrival_ns)


def rank(kernel_ns: int, meeting: Callable[[int], Meeting], rng: random.Random) -> Program:
    """One GPU's part of a job: a few kernels of its own, then a collective with its peers."""
    for step in itertools.count():
        for _ in range(4):
            yield Launch(round(kernel_ns * rng.uniform(0.98, 1.02)), kernel_ns)
        yield Launch(kernel_ns // 2, kernel_ns // 2, meeting(step))


def across(program: Program, streams: int) -> Program:
    """Deals the launches out to the streams in turn."""
    dealt = itertools.cycle(range(streams))
    for step in program:
        if isinstance(step, Launch):
            step = Launch(step.duration_ns, step.estimate_ns, step.meeting, step.count, next(dealt))
        yield step


def during(program: Program, spans_ns: Iterable[tuple[int, int]], clock: Clock) -> Program:
    """Runs the program only within these spans of time."""
    for start_ns, end_ns in spans_ns:
        yield Sleep(start_ns - clock.now_ns)
        while clock.now_ns < end_ns and (step := next(program, None)):
            yield step
        yield Sync()


def poisson_ns(per_second: float, rng: random.Random) -> Iterator[int]:
    at_ns = 0
    while True:
        at_ns += round(rng.expovariate(per_second) * SECOND)
        yield at_ns
