"""Virtual time."""

import heapq
from collections.abc import Callable


class Clock:
    def __init__(self) -> None:
        self.now_ns = 0
        self._agenda: list[tuple[int, int, Callable[[], None]]] = []
        self._order = 0  # ties go first come, first served

    def after(self, delay_ns: int, action: Callable[[], None]) -> None:
        self._order += 1
        heapq.heappush(self._agenda, (self.now_ns + max(0, delay_ns), self._order, action))

    def run_until(self, end_ns: int) -> None:
        while self._agenda and self._agenda[0][0] <= end_ns:
            self.now_ns, _, action = heapq.heappop(self._agenda)
            action()
        self.now_ns = end_ns


class Alarm:
    """An action that is due at one time at most. To put it off makes no new event until the old one comes."""

    def __init__(self, clock: Clock, action: Callable[[], None]) -> None:
        self._clock, self._action, self._on_ring = clock, action, self._ring
        self._due_ns: int | None = None
        self._rings_ns: int | None = None

    def set(self, due_ns: int | None) -> None:
        self._due_ns = due_ns
        if due_ns is not None and (self._rings_ns is None or due_ns < self._rings_ns):
            self._rings_ns = max(due_ns, self._clock.now_ns)
            self._clock.after(due_ns - self._clock.now_ns, self._on_ring)

    def _ring(self) -> None:
        if self._rings_ns != self._clock.now_ns:
            return
        self._rings_ns = None
        if self._due_ns is not None and self._due_ns <= self._clock.now_ns:
            self._due_ns = None
            self._action()
        else:
            self.set(self._due_ns)
