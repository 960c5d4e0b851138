"""Virtual time."""

import heapq
import itertools
from collections.abc import Callable


class Clock:
    def __init__(self) -> None:
        self.now_ns = 0
        self._agenda: list[tuple[int, int, Callable[[], None]]] = []
        self._order = itertools.count()  # ties go first come, first served

    def after(self, delay_ns: int, action: Callable[[], None]) -> None:
        heapq.heappush(self._agenda, (self.now_ns + max(0, delay_ns), next(self._order), action))

    def run_until(self, end_ns: int) -> None:
        while self._agenda and self._agenda[0][0] <= end_ns:
            self.now_ns, _, action = heapq.heappop(self._agenda)
            action()
        self.now_ns = end_ns


class Alarm:
    """An action that is due at one time at most."""

    def __init__(self, clock: Clock, action: Callable[[], None]) -> None:
        self._clock, self._action = clock, action
        self._due_ns: int | None = None

    def set(self, due_ns: int | None) -> None:
        if due_ns != self._due_ns:
            self._due_ns = due_ns
            if due_ns is not None:
                self._clock.after(due_ns - self._clock.now_ns, self._ring)

    def _ring(self) -> None:
        if self._due_ns is not None and self._due_ns <= self._clock.now_ns:
            self._due_ns = None
            self._action()
