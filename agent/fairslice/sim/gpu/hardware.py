"""A GPU as the driver shares it, and as MPS does."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from fairslice.core.units import MS, US
from fairslice.sim import contention
from fairslice.sim.gpu.clock import Alarm, Clock

SLICE_NS = 2 * MS
SWITCH_NS = 25 * US


@dataclass
class Meeting:
    """A collective. Its kernels hold their GPUs, doing nothing, until all of them have begun."""

    missing: int
    waiting: list["Hardware"] = field(default_factory=list)


class Kernel:
    """One is made for each launch, so it is a plain class: that is several times faster to make."""

    def __init__(
        self,
        duration_ns: int,
        estimate_ns: int,
        demand: contention.Demand,
        meeting: Meeting | None = None,
        stream: int = 0,
        count: int = 1,
        beside: bool = False,
    ) -> None:
        self.left_ns = float(duration_ns)  # at its speed alone
        self.estimate_ns, self.demand, self.meeting, self.stream = estimate_ns, demand, meeting, stream
        self.count = count  # of the launches that it stands for
        self.beside = beside  # launched in a shared turn
        self.arrived = False

    @property
    def blocked(self) -> bool:
        return self.meeting is not None and self.meeting.missing > 0


@dataclass(eq=False)
class Queue:
    on_run: Callable[[int, float], None]  # told of each stretch of useful time as it ends, and of the speed
    on_finish: Callable[[Kernel], None]
    kernels: deque[Kernel] = field(default_factory=deque)
    occupied_ns: float = 0  # its work so far, and the time in which a collective waited for its peers


class Hardware:
    """Processes with work take turns, and an empty queue ends a turn."""

    def __init__(self, clock: Clock) -> None:
        self.busy_ns = 0
        self._clock = clock
        self._alarm = Alarm(clock, self.advance)
        self._ready: deque[Queue] = deque()  # the first is running
        self._last: Queue | None = None
        self._since_ns = self._slice_ends_ns = 0

    def submit(self, queue: Queue, kernel: Kernel) -> None:
        queue.kernels.append(kernel)
        if len(queue.kernels) == 1:
            self._ready.append(queue)
            if len(self._ready) == 1:
                self._begin_slice()
            elif len(self._ready) == 2:  # alone, the other's slices had been following one another
                behind_ns = self._clock.now_ns - self._slice_ends_ns
                self._slice_ends_ns += max(0, behind_ns // SLICE_NS + 1) * SLICE_NS
            self._plan()

    def advance(self) -> None:
        if not self._ready:
            return
        queue, now_ns = self._ready[0], self._clock.now_ns
        kernel = queue.kernels[0]
        self._count(queue, kernel)
        finished = kernel.left_ns <= 0
        if finished:
            queue.kernels.popleft()
        if not queue.kernels or (len(self._ready) > 1 and now_ns >= self._slice_ends_ns):
            self._ready.popleft()
            if queue.kernels:
                self._ready.append(queue)
            self._begin_slice()
        self._plan()
        if finished:
            queue.on_finish(kernel)

    def _count(self, queue: Queue, kernel: Kernel) -> None:
        ran_ns = self._clock.now_ns - self._since_ns
        if ran_ns > 0:
            self._since_ns = self._clock.now_ns
            if not kernel.blocked:
                kernel.left_ns -= ran_ns
                self.busy_ns += ran_ns
                queue.on_run(ran_ns, 1)
            queue.occupied_ns += ran_ns

    def _begin_slice(self) -> None:
        if self._ready:
            switch_ns = 0 if self._last in (None, self._ready[0]) else SWITCH_NS
            self._last, self._since_ns = self._ready[0], self._clock.now_ns + switch_ns
            self._slice_ends_ns = self._since_ns + SLICE_NS

    def _plan(self) -> None:
        if not self._ready:
            self._alarm.set(None)
            return
        kernel = self._ready[0].kernels[0]
        if kernel.meeting and not kernel.arrived:
            self._arrive(kernel, kernel.meeting)
        due_ns = None if kernel.blocked else self._since_ns + int(kernel.left_ns)
        if len(self._ready) > 1 and (due_ns is None or due_ns > self._slice_ends_ns):
            due_ns = self._slice_ends_ns
        self._alarm.set(due_ns)

    def _arrive(self, kernel: Kernel, meeting: Meeting) -> None:
        kernel.arrived = True
        peers = [gpu for gpu in meeting.waiting if gpu._ready] if meeting.missing == 1 else []
        for gpu in peers:
            if gpu._ready[0].kernels[0].meeting is meeting:
                gpu._count(gpu._ready[0], gpu._ready[0].kernels[0])  # its wait so far was not work
        meeting.missing -= 1
        meeting.waiting.append(self)
        for gpu in peers:
            gpu._plan()


class MpsHardware:
    """The oldest kernel of every process runs at once."""

    def __init__(self, clock: Clock) -> None:
        self.busy_ns = 0
        self._clock = clock
        self._alarm = Alarm(clock, self.advance)
        self._speeds: dict[Queue, float] = {}
        self._since_ns = 0

    def submit(self, queue: Queue, kernel: Kernel) -> None:
        queue.kernels.append(kernel)
        if len(queue.kernels) == 1:
            self.advance(queue)

    def advance(self, *joining: Queue) -> None:
        ran_ns, self._since_ns = self._clock.now_ns - self._since_ns, self._clock.now_ns
        self.busy_ns += ran_ns if self._speeds else 0
        for queue, speed in self._speeds.items() if ran_ns else ():
            queue.on_run(ran_ns, speed)
            queue.occupied_ns += ran_ns * speed
            queue.kernels[0].left_ns -= ran_ns * speed
            if queue.kernels[0].left_ns <= 0:
                self._clock.after(0, partial(queue.on_finish, queue.kernels.popleft()))
        running = [queue for queue in (*self._speeds, *joining) if queue.kernels]
        speeds = contention.speeds([queue.kernels[0].demand for queue in running])
        self._speeds = dict(zip(running, speeds, strict=True))
        waits_ns = (int(queue.kernels[0].left_ns / speed) + 1 for queue, speed in self._speeds.items())
        self._alarm.set(self._since_ns + min(waits_ns) if running else None)
