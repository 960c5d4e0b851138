"""What a series of readings of one tenant's counters shows."""

from collections import deque
from datetime import datetime

from fairslice.core.reports.pod_reports import Pace
from fairslice.core.tenants.usage import Usage
from fairslice.core.units import SECOND

# Use is the mean over this long, so that one burst decides nothing.
WINDOW_S = 10.0

_STILL = Pace()


class Trend:
    def __init__(self, first: Usage, now_s: float, now: datetime) -> None:
        self.pace: Pace | None = None
        self.highest_demand = 0.0
        self.refused_at: datetime | None = None
        self._began_s = now_s
        self._worked_s, self._worked_at = now_s, now
        self._window = deque([(now_s, first)])

    @property
    def observed_s(self) -> float:
        return self._window[-1][0] - self._began_s

    @property
    def idle_since(self) -> datetime | None:
        """None unless it has had no work for a whole window."""
        return self._worked_at if self._window[-1][0] - self._worked_s >= WINDOW_S else None

    @property
    def idle_s(self) -> float:
        return self._window[-1][0] - self._worked_s if self.idle_since else 0

    @property
    def is_at_work(self) -> bool:
        """One that has never launched anything is not, though its start is charged a moment."""
        return bool(self._window[-1][1].kernels.counts) and not self.idle_since

    def note(self, usage: Usage, now_s: float, now: datetime) -> None:
        """`now_s` is of a steady clock, and `now` is the same moment for people to read."""
        window, last = self._window, self._window[-1][1]
        if usage.refusals > last.refusals:
            self.refused_at = now
        if usage.running_ns or (usage.gpu_ns, usage.wait_ns, usage.entitled_ns) != (
            last.gpu_ns,
            last.wait_ns,
            last.entitled_ns,
        ):
            self._worked_s, self._worked_at = now_s, now
        window.append((now_s, usage))
        while len(window) > 2 and now_s - window[1][0] >= WINDOW_S:
            window.popleft()
        first_s, first = window[0]
        if usage is first:  # an idle tenant, of which a node may have hundreds
            self.pace = _STILL if now_s > first_s else self.pace
        elif now_s > first_s:
            self.pace = _pace(first, usage, now_s - first_s)
            self.highest_demand = max(self.highest_demand, self.pace.demand)


def _pace(first: Usage, last: Usage, span_s: float) -> Pace:
    def part(grown_ns: int) -> float:
        # Time is counted when work finishes, so a span can be given more than its length.
        return round(min(1, max(0, grown_ns) / SECOND / span_s), 3)

    return Pace(
        busy=part(last.gpu_ns - first.gpu_ns),
        entitled=part(last.entitled_ns - first.entitled_ns),
        waiting=part(last.wait_ns - first.wait_ns),
        throttled=part(last.throttled_ns - first.throttled_ns),
        side_by_side=part(last.traits.together_ns - first.traits.together_ns),
    )
