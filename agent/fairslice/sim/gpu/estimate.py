"""What a process learns of its kernels' lengths from its events, as `estimate.c` does.

Events also time whatever else the GPU ran meanwhile, so a process can be wrong about its own work.
"""

from collections import deque

from fairslice.sim.gpu.timing import (
    GROWTH_PARTS,
    LONG_KERNEL_NS,
    MEAN_SAMPLES,
)


class Estimate:
    def __init__(self, has_siblings: bool) -> None:
        self._has_siblings = has_siblings
        self._stretch = 0.0  # the mean that it has learnt, over the true one
        self._samples = 0
        self.spread_ns = 0.0  # from its mean down to about its shortest recent run

    def learn(self, true_mean_ns: int, took_ns: float, alone: bool, follows: bool, resident: bool) -> int:
        """Returns what the launch counts for. It `follows` if it began as another of its process's ended, and
        the process is `resident` if nobody else's work can have run since."""
        mean_ns = true_mean_ns * self._stretch
        if alone and self._has_siblings:
            exact = follows or mean_ns >= LONG_KERNEL_NS
        elif alone:
            exact = follows or resident or took_ns >= LONG_KERNEL_NS / 2
        else:
            exact = follows and self._samples < MEAN_SAMPLES and took_ns < 2 * mean_ns < LONG_KERNEL_NS
        if exact and mean_ns:
            self._samples = min(self._samples + 1, MEAN_SAMPLES)
            mean_ns += (took_ns - mean_ns) / self._samples
        elif self._samples:
            return round(mean_ns)
        else:
            mean_ns = took_ns = min(took_ns, mean_ns + alone * mean_ns / GROWTH_PARTS) if mean_ns else took_ns
        self.spread_ns = max(mean_ns - took_ns, self.spread_ns * 7 / 8)
        self._stretch = mean_ns / true_mean_ns
        return round(took_ns)


class Coverage:
    """The moments at which some work of a tenant's is taken to have run on one GPU, as in `coverage.c`."""

    def __init__(self) -> None:
        self._spans: deque[tuple[int, int]] = deque(maxlen=256)

    def add(self, from_ns: int, to_ns: int) -> int:
        """Returns how much of this time was not covered yet. It must end no earlier than the last."""
        fresh_ns, first_ns = to_ns - from_ns, from_ns
        while self._spans and self._spans[-1][1] >= from_ns:
            first_ns, ended_ns = self._spans.pop()
            fresh_ns -= ended_ns - max(first_ns, from_ns)
        self._spans.append((min(first_ns, from_ns), to_ns))
        return fresh_ns
