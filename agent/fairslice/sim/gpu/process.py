"""A process under the interposer, as `gate.c` and `arbiter_client.c` behave, knowing its queue exactly.

Its streams are told apart at the gate. On the GPU their kernels run one after another, which takes as long as
wide kernels take side by side.
"""

from collections.abc import Callable

from fairslice.core.arbitration.protocol import Gate, KernelTotals, Order, ProcessReport, Progress
from fairslice.core.units import US
from fairslice.sim.contention import MULTIPROCESSORS, Demand
from fairslice.sim.gpu.clock import Alarm, Clock
from fairslice.sim.gpu.estimate import Coverage, Estimate
from fairslice.sim.gpu.hardware import Hardware, Kernel, MpsHardware, Queue
from fairslice.sim.gpu.programs import Launch, Program, Sleep, Sync
from fairslice.sim.gpu.scenario import MAX_STREAMS
from fairslice.sim.gpu.timing import (
    FREE_LAUNCHES,
    HAND_OVER_NS,
    HEARTBEAT_NS,
    LATE_NS,
    OTHERS_SLICES_NS,
    PATIENCE_NS,
    STALL_NS,
    STEP_NS,
    STUCK_NS,
    TURN_LAUNCHES,
    WIDE_WINDOW_NS,
)

LAUNCH_NS = 4 * US
DRIVER_QUEUE = 1024
NEVER_NS = 2**62


class Process:
    """With no `send`, it runs on the bare driver. Its tenant's other processes share `siblings`."""

    def __init__(
        self,
        clock: Clock,
        gpu: Hardware | MpsHardware,
        program: Program,
        demand_at: Callable[[int], Demand],
        on_run: Callable[[int, float], None],
        send: Callable[["Process", ProcessReport], None] | None,
        siblings: Coverage | None,
    ) -> None:
        self._clock, self._gpu, self._program, self._send = clock, gpu, program, send
        self.concurrent, self._demand_at = isinstance(gpu, MpsHardware), demand_at
        self._queue = Queue(on_run, self._finished)
        self._order = Order(Gate.CLOSED if send else Gate.FREE, 0)
        self._gate = self._order.gate
        self._step: Launch | Sync | Sleep | None = None  # the one that it is waiting to take
        self._coming: Launch | Sync | Sleep | None = None
        self._on_next = self._next
        self._said_wants = self._said_busy = False
        self._queued_ns = self._head_began_ns = self._emptied_ns = self._ordered_ns = self._reported_ns = 0
        self._in_flight = self._work_ns = self._alone_since_ns = 0
        self._estimate, self._siblings = Estimate(bool(siblings)), siblings
        self._alone_ns = self._fresh_ns = (
            1  # its work with no company, and the part that no sibling's covered
        )
        self._resident = False  # the last kernel on the GPU was its own
        self._follows = False  # its running kernel was queued behind another
        self._launches: dict[int, int] = {}  # queued, by stream
        self._stream_ns = [0] * MAX_STREAMS
        self._answer_ns: int | None = None
        self._give_up_ns: int | None = None
        self._kernel_totals = KernelTotals()
        self._retry, self._client_alarm = Alarm(clock, self._resume), Alarm(clock, self._keep)
        clock.after(0, self._next)

    def progress(self) -> Progress:
        return Progress(self._work_ns, self._clock.now_ns - self._head_began_ns if self._in_flight else 0)

    def kernel_totals(self) -> KernelTotals:
        return self._kernel_totals

    @property
    def occupied_ns(self) -> float:
        return self._queue.occupied_ns

    @property
    def is_free(self) -> bool:
        return self._gate is Gate.FREE

    def obey(self, order: Order) -> None:
        if not (order.gate is self._gate is Gate.TURN):
            self._ordered_ns = self._reported_ns = self._clock.now_ns
        self._resident &= self._gate is Gate.TURN and not order.shared
        self._order, self._gate = order, order.gate
        self._alone_since_ns = NEVER_NS if order.shared else min(self._alone_since_ns, self._clock.now_ns)
        self._said_wants, self._said_busy = False, order.gate not in (Gate.FREE, Gate.PERMIT)
        quiet_ns = order.idle_ns if self._load()[0] < order.idle_ns else 0
        delay_ns = {Gate.CLOSED: quiet_ns, Gate.STEP: HAND_OVER_NS}.get(order.gate)
        self._answer_ns = None if delay_ns is None else self._clock.now_ns + delay_ns
        self._resume()
        if self._gate is Gate.STEP:  # nothing could take the step
            self._gate, self._answer_ns = Gate.CLOSED, self._clock.now_ns + STEP_NS
        self._keep()

    # The launching thread

    def _next(self) -> None:
        self._step, self._coming = self._coming or next(self._program, None), None
        if isinstance(self._step, Sleep):
            self._clock.after(self._step.duration_ns, self._on_next)
        else:
            self._resume()

    def _resume(self) -> None:
        step = self._step
        if isinstance(step, Sync) and not self._in_flight:
            self._return_from_call()
        elif isinstance(step, Launch) and self._admits(step):
            self._step = self._give_up_ns = None
            self._launch(step)
            self._return_from_call()

    def _return_from_call(self) -> None:
        """A sleep that follows is taken with it, which saves an event."""
        self._step, coming = None, next(self._program, None)
        if isinstance(coming, Sleep):
            self._clock.after(LAUNCH_NS + coming.duration_ns, self._on_next)
        else:
            self._coming = coming
            self._clock.after(LAUNCH_NS, self._on_next)

    def _admits(self, step: Launch) -> bool:
        if not self._send:
            return self._in_flight < DRIVER_QUEUE
        if self._gate is Gate.PERMIT:
            self._gate, self._ordered_ns, self._alone_since_ns = Gate.TURN, self._clock.now_ns, NEVER_NS
            self._report(busy=True)
        if self._gate is Gate.STEP and step.stream not in self._launches:
            self._gate = Gate.CLOSED
            return True
        closed = self._gate in (Gate.CLOSED, Gate.STEP)
        due_ns = min(self._released_ns(step), NEVER_NS if closed else self._room_ns(step.stream))
        if due_ns <= self._clock.now_ns:
            return True
        if self._gate is Gate.CLOSED and not self._said_wants and self._answer_ns is None:
            self._report(self._said_busy)
        self._retry.set(due_ns if due_ns < NEVER_NS else None)
        return False

    def _room_ns(self, stream: int) -> int:
        """When the stream will take a launch, if no kernel finishes first."""
        now_ns, streams = self._clock.now_ns, len(self._launches)
        if stream not in self._launches:
            return now_ns
        remaining_ns, overrun_ns = self._load()
        self._give_up_ns = self._give_up_ns or now_ns + remaining_ns + PATIENCE_NS
        wide = self.is_free or (self._order.shared and self._order.window_ns >= WIDE_WINDOW_NS)
        if self._launches[stream] * streams > (FREE_LAUNCHES if wide else TURN_LAUNCHES):
            return self._give_up_ns
        excess_ns = self._stream_ns[stream] - self._order.window_ns // streams
        head_left_ns = 0
        if self._queue.kernels and self._queue.kernels[0].stream == stream:
            excess_ns += remaining_ns - self._queued_ns
            excess_ns += max(0, overrun_ns - self._order.shared * OTHERS_SLICES_NS)
            head_left_ns = remaining_ns - (self._queued_ns - self._head_ns())
        return now_ns + excess_ns + 1 if excess_ns < head_left_ns else self._give_up_ns

    def _released_ns(self, step: Launch) -> int:
        """Behind a collective that has stalled, launches go until the next collective."""
        if step.meeting or not (self._queue.kernels and self._queue.kernels[0].meeting):
            return NEVER_NS
        return self._head_began_ns + 2 * self._head_ns() + STALL_NS

    def _launch(self, step: Launch) -> None:
        if not self._in_flight:
            self._head_began_ns = self._clock.now_ns
        self._in_flight += 1
        self._launches[step.stream] = self._launches.get(step.stream, 0) + step.count
        self._stream_ns[step.stream] += step.estimate_ns
        self._queued_ns += step.estimate_ns
        demand, beside = self._demand_at(self._clock.now_ns), self._order.shared
        kernel = Kernel(
            step.duration_ns, step.estimate_ns, demand, step.meeting, step.stream, step.count, beside
        )
        self._gpu.submit(self._queue, kernel)
        if self._gate is Gate.CLOSED:
            self._keep()

    def _finished(self, kernel: Kernel) -> None:
        if self._send:
            self._count(kernel)
        if self.concurrent:
            self._tally(kernel)
        self._in_flight -= 1
        self._stream_ns[kernel.stream] -= kernel.estimate_ns
        self._launches[kernel.stream] -= kernel.count
        if not self._launches[kernel.stream]:
            del self._launches[kernel.stream]
        self._queued_ns -= kernel.estimate_ns
        self._head_began_ns = self._emptied_ns = self._clock.now_ns
        self._resume()
        if self._send and (self._gate is not Gate.TURN or not self._in_flight):
            self._keep()

    def _count(self, kernel: Kernel) -> None:
        alone = self._head_began_ns >= self._alone_since_ns
        took_ns = self._clock.now_ns - self._head_began_ns
        follows = self._follows and not self.concurrent
        took_ns = self._estimate.learn(kernel.estimate_ns, took_ns, alone, follows, self._resident)
        if self._siblings and self._order.shared:
            took_ns = round(took_ns * self._fresh_ns / self._alone_ns)
        elif self._siblings:
            self._alone_ns += took_ns
            took_ns = self._siblings.add(self._clock.now_ns - took_ns, self._clock.now_ns)
            self._fresh_ns += took_ns
        self._work_ns += took_ns
        self._resident, self._follows = alone, self._in_flight > 1

    def _tally(self, kernel: Kernel) -> None:
        sized_ns, filled_ns, beside_ns, beside_alone_ns, kernels = self._kernel_totals
        self._kernel_totals = KernelTotals(
            sized_ns + kernel.estimate_ns,
            filled_ns + round(kernel.estimate_ns * kernel.demand.multiprocessors / MULTIPROCESSORS),
            beside_ns + kernel.beside * (self._clock.now_ns - self._head_began_ns),
            beside_alone_ns + kernel.beside * kernel.estimate_ns,
            kernels + 1,
        )

    def _head_ns(self) -> int:
        return self._queue.kernels[0].estimate_ns if self._queue.kernels else 0

    def _load(self) -> tuple[int, int]:
        """Estimated work that remains, and how far the running kernel is past its estimate."""
        if not self._in_flight:
            return 0, 0
        elapsed_ns, expected_ns = self._clock.now_ns - self._head_began_ns, self._head_ns()
        return self._queued_ns - min(elapsed_ns, expected_ns), max(0, elapsed_ns - expected_ns)

    # The thread that speaks to the arbiter

    def _is_draining(self) -> bool:
        remaining_ns, overrun_ns = self._load()
        if not self._said_busy:
            return max(remaining_ns, overrun_ns) > LATE_NS
        unsure = self._order.shared or overrun_ns > 0 or self._estimate.spread_ns > HAND_OVER_NS
        return self._in_flight > 0 and (unsure or remaining_ns > HAND_OVER_NS)

    def _report(self, busy: bool, idle_ns: int = 0) -> None:
        self._said_wants = self._gate is Gate.CLOSED and isinstance(self._step, Launch)
        self._said_busy, self._reported_ns, self._answer_ns = busy, self._clock.now_ns, None
        if not busy:
            self._alone_since_ns = NEVER_NS
        if self._send:
            remaining_ns, overrun_ns = self._load()
            stuck = overrun_ns > STUCK_NS + self._head_ns()
            self._send(
                self, ProcessReport(self._order.serial, self._said_wants, busy, remaining_ns, stuck, idle_ns)
            )

    def _keep(self) -> None:
        now_ns, wakes = self._clock.now_ns, []
        if self._gate is Gate.TURN and not self._in_flight and not isinstance(self._step, Launch):
            idle_ns = now_ns - max(self._emptied_ns, self._ordered_ns)
            ends_ns = now_ns - idle_ns + self._order.idle_ns
            if now_ns >= ends_ns:
                self._gate = Gate.CLOSED
                self._report(False, idle_ns)
            else:
                wakes.append(ends_ns)
        elif self._gate is Gate.CLOSED:
            if self._is_draining() != self._said_busy or (
                self._answer_ns is not None and now_ns >= self._answer_ns
            ):
                self._report(self._is_draining())
            wakes += [] if self._answer_ns is None else [self._answer_ns]
            remaining_ns, _ = self._load()
            if self._in_flight and not self._said_busy:
                wakes.append(now_ns + LATE_NS)
            elif self._in_flight == 1 and remaining_ns > HAND_OVER_NS and not self._order.shared:
                wakes.append(now_ns + remaining_ns - HAND_OVER_NS)
        if self._said_busy:
            if now_ns - self._reported_ns >= HEARTBEAT_NS:
                self._report(busy=True)
            wakes.append(self._reported_ns + HEARTBEAT_NS)
        self._client_alarm.set(min(wakes, default=None))
