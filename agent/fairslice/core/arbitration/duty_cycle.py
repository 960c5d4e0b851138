"""How much of the time a tenant keeps a GPU busy when nothing hinders it.

That tells whether others can use its gaps, and how far a given amount of work has brought it. A gap that
is long enough to close the tenant's gate is timed, and known to be progress. Shorter ones are not, so
they are learnt here.
"""

from dataclasses import dataclass

from fairslice.core.arbitration.protocol import POLL_NS
from fairslice.core.units import MS, SECOND

DENSE = 0.9
FULL = 0.75  # of a GPU that several share
LEAST_BUSY = 0.01
MEMORY_NS = 1 * SECOND  # of the time in which it has work
LONGEST_SAMPLE_NS = 200 * MS  # or a long time alone would outweigh the brief ones that follow
FIRST_SAMPLE_NS, FIRST_IMPRESSION_NS = 5 * MS, 60 * MS


@dataclass(slots=True)
class DutyCycle:
    sparse: bool = False  # it would leave much of a turn empty
    busy_part: float = 1  # of the time, without the gaps that closed its gate
    _seen_ns: float = 0
    _work_ns: float = 0
    _open_ns: float = 0
    _timed_gaps_ns: float = 0

    @property
    def is_first_impression(self) -> bool:
        """A program's first moments are seldom typical of it."""
        return self._seen_ns < FIRST_IMPRESSION_NS

    @property
    def is_nearly_dense(self) -> bool:
        return self._work_ns >= FULL * self._open_ns

    def learn(self, worked_ns: float, open_ns: float, timed_gap_ns: float = 0) -> None:
        self._work_ns += worked_ns
        self._open_ns += open_ns
        self._seen_ns += open_ns
        self._timed_gaps_ns += timed_gap_ns
        if self._seen_ns >= FIRST_SAMPLE_NS:
            untimed_ns = max(1, self._work_ns, self._open_ns - self._timed_gaps_ns)
            self.busy_part = max(LEAST_BUSY, self._work_ns / untimed_ns)
            self.sparse = self._work_ns + POLL_NS < DENSE * self._open_ns

    def age(self, elapsed_ns: int) -> None:
        if self._open_ns > FIRST_SAMPLE_NS:
            kept = min(MEMORY_NS / (MEMORY_NS + elapsed_ns), LONGEST_SAMPLE_NS / self._open_ns)
            self._work_ns *= kept
            self._open_ns *= kept
            self._timed_gaps_ns *= kept
