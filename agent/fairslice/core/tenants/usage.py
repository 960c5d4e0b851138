"""What a tenant has used."""

import operator
from bisect import bisect_left
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any, NamedTuple

from fairslice.core.units import MS, SECOND, US

KERNEL_BOUNDS_NS = (10 * US, 100 * US, MS, 10 * MS, 100 * MS, SECOND, 10 * SECOND)  # as in protocol.h
HAND_OVER_BOUNDS_NS = (250 * US, MS, 2500 * US, 5 * MS, 10 * MS, 25 * MS, 100 * MS, 250 * MS, SECOND)


class Histogram(NamedTuple):
    """Durations. `counts` has a place for each upper bound and one for the rest, or is empty."""

    counts: tuple[int, ...] = ()  # not cumulative
    sum_ns: int = 0

    @classmethod
    def of(cls, duration_ns: int, bounds_ns: tuple[int, ...]) -> "Histogram":
        counts = [0] * (len(bounds_ns) + 1)
        counts[bisect_left(bounds_ns, duration_ns)] = 1
        return cls(tuple(counts), duration_ns)

    def plus(self, other: "Histogram") -> "Histogram":
        if not (self.counts and other.counts):
            return self if self.counts else other
        counts = tuple(map(sum, zip_longest(self.counts, other.counts, fillvalue=0)))
        return Histogram(counts, self.sum_ns + other.sum_ns)


NO_DURATIONS = Histogram()


class Traits(NamedTuple):
    """Sums that show what kind of work it is."""

    sized_ns: int = 0  # GPU time of the kernels whose grids were seen: not graphs or copies
    filled_ns: int = 0  # the same, each times the part of the multiprocessors that its grid fills
    pauses: int = 0  # each of 10 ms or more, in which it had nothing to launch; counted as it ends
    paused_ns: int = 0
    together_ns: int = 0  # time in which the hybrid ran it side by side with others
    together_work_ns: int = 0  # what its work of that time takes alone

    def plus(self, other: "Traits") -> "Traits":
        if self is NO_TRAITS or other is NO_TRAITS:
            return other if self is NO_TRAITS else self
        return Traits(*map(operator.add, self, other))


NO_TRAITS = Traits()
_NOTHING = (0, NO_DURATIONS, NO_TRAITS)


# One that has been handed on is never changed. It is not frozen only because a scrape makes thousands.
@dataclass(unsafe_hash=True)
class Usage:
    """Use of one GPU. A turn covers all of a tenant's GPUs, so its waits are the same on each."""

    # Sums over some period
    gpu_ns: int = 0  # in which its own work ran
    entitled_ns: int = 0  # that, and what it was short of its part, given who else had work
    wait_ns: int = 0  # that it lost against running alone
    throttled_ns: int = 0  # the part of that in which its own limit held it
    kernels: Histogram = NO_DURATIONS  # measured where a launch was timed, else as last measured
    hand_overs: Histogram = NO_DURATIONS  # how long the next holder waited for its work to drain
    dropped_connections: int = 0  # by the arbiter: they broke the protocol or were too many
    refusals: int = 0
    driver_refusals: int = 0  # of memory that the quota allowed, and the GPU did not have
    traits: Traits = NO_TRAITS
    suspensions: int = 0
    wake_ns: int = 0  # for which its calls waited while it was suspended

    # The latest refusal in the period, and the highest use
    refused_bytes: int = 0
    used_at_refusal_bytes: int = 0
    peak_bytes: int = 0  # exact for one process; several are added up only when they are read
    peak_context_bytes: int = 0  # of `context_bytes` before now, so that it outlasts the processes

    # Levels at its end
    used_bytes: int = 0
    unseen_bytes: int = 0  # the part of that which no hooked call asked for
    context_bytes: int = 0  # the part that is charged for CUDA contexts
    running_ns: int = 0  # of the oldest unfinished kernel
    outside_mps: int = 0  # processes that should be MPS clients and are not

    def beside(self, other: "Usage") -> "Usage":
        """The use of two processes or tenants together."""
        refused, used_bytes = other if other.refused_bytes else self, self.used_bytes + other.used_bytes
        return Usage(
            self.gpu_ns + other.gpu_ns,
            self.entitled_ns + other.entitled_ns,
            self.wait_ns + other.wait_ns,
            self.throttled_ns + other.throttled_ns,
            self.kernels.plus(other.kernels),
            self.hand_overs.plus(other.hand_overs),
            self.dropped_connections + other.dropped_connections,
            self.refusals + other.refusals,
            self.driver_refusals + other.driver_refusals,
            self.traits.plus(other.traits),
            self.suspensions + other.suspensions,
            self.wake_ns + other.wake_ns,
            refused.refused_bytes,
            refused.used_at_refusal_bytes,
            max(self.peak_bytes, other.peak_bytes, used_bytes),
            max(self.peak_context_bytes, other.peak_context_bytes),
            used_bytes,
            self.unseen_bytes + other.unseen_bytes,
            self.context_bytes + other.context_bytes,
            max(self.running_ns, other.running_ns),
            self.outside_mps + other.outside_mps,
        )

    def ended(self) -> "Usage":
        ended = Usage(**vars(self))
        ended.peak_context_bytes = max(self.peak_context_bytes, self.context_bytes)
        ended.used_bytes = ended.unseen_bytes = ended.context_bytes = ended.running_ns = ended.outside_mps = 0
        return ended

    def then(self, later: "Usage") -> "Usage":
        return self.ended().beside(later)

    def as_json(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value not in _NOTHING}

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> "Usage":
        histograms: dict[str, Any] = {
            name: Histogram(tuple(fields[name][0]), fields[name][1])
            for name in fields.keys() & {"kernels", "hand_overs"}
        }
        traits = Traits(*fields["traits"]) if "traits" in fields else NO_TRAITS
        return cls(**{**fields, **histograms, "traits": traits})
